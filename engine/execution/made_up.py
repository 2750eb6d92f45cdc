"""A batch of noise in a stage's shapes, for steps that are only tried."""

import torch

from fastecb.data_pipeline.batch import Batch, ViewFormat
from fastecb.data_pipeline.views import is_labeled
from fastecb.engine.execution.learner import Learner
from fastecb.kernels.launch import accumulator


def made_up_batch(learner: Learner, stage: str) -> Batch:
    config, sizes, device = learner.config, learner.sizes, learner.world.device
    drawing = learner.stages[stage].drawing
    rows = drawing.batches * config.schedule.batch_size // learner.world.size
    has_shots, chosen = bool(sizes.labeled_target) and not drawing.pooled, drawing.chosen
    labeled = rows * (1 + has_shots + chosen)
    view_format = ViewFormat(config.data.image_size, device, learner.dtype)
    views = {
        name: view_format.zeros(labeled if is_labeled(name) else rows).normal_() for name in drawing.views
    }
    numbers = torch.arange(rows, device=device)
    indices = [numbers % sizes.source] + [sizes.source + numbers % max(sizes.labeled_target, 1)] * has_shots
    indices += [numbers % sizes.unlabeled] * chosen
    draws = torch.rand((rows, drawing.draws), dtype=accumulator(learner.dtype), device=device)
    return Batch(
        labeled=views.pop("labeled"),
        labels=torch.arange(labeled, device=device) % sizes.classes,
        weak=views.pop("weak", None),
        strong=views.pop("strong", None),
        more=views,
        labeled_indices=torch.cat(indices),
        unlabeled_indices=numbers % sizes.unlabeled,
        draws=draws if drawing.draws else None,
        source_count=rows,
        chosen_count=rows * chosen,
    )
