"""Distillation: the students learn the soft pseudo-labels of a frozen teacher."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb.data_pipeline.datasets.splits import SETS, Splits
from fastecb.engine.config.schema import Config
from fastecb.engine.runs.storage import Tensors, tensors_if_whole, write_tensors
from fastecb.engine.stages.base import Batch, Drawing, Run, Sizes, Stage, Step
from fastecb.engine.teacher.labeling import label_target
from fastecb.engine.teacher.probe import Labeled
from fastecb.engine.teacher.teacher import Teacher
from fastecb.engine.teacher.variants import Task
from fastecb.kernels import cross_entropy

SOURCE_SHARE = 0.2
# Of the target's share. A shot is drawn more often than an unlabelled image, but a few must not fill it.
SHOT_WEIGHT, MOST_SHOTS_SHARE = 4.0, 0.5


class Distillation(Stage):
    """Its tables have a row for each source, labelled target and unlabelled image, in that order.

    A ViT that is the teacher stays frozen, and its head learns from the stored features.
    """

    name, recorded_as, title = "distillation", "head_start", "distillation"
    # All three sets are drawn as one, so a step takes three batches of them.
    drawing = Drawing(batches=3, pooled=True)

    def __init__(self, config: Config) -> None:
        super().__init__(config, config.schedule.head_start_steps)
        self.trains_vit = config.teacher.model is not None
        self._stored: Tensors = {}
        self._tables: Tensors = {}

    def step(self, step: Step, batch: Batch) -> None:
        self.teach(step, batch, "distilled")

    def teach(self, step: Step, batch: Batch, loss: str) -> None:
        tables, rows = self._on_device(step.sizes, step.progress), batch.labeled_indices
        assert rows is not None
        labels = tables["labels"].index_select(0, rows)
        for role in ("cnn", "vit") if self.trains_vit and "vit" in step.branches else ("cnn",):
            student = step.branches[role]
            step.update(f"{loss}_{role}", cross_entropy(student(batch.labeled), labels), *student)
        if not self.trains_vit:
            head = step.modules["vit_head"]
            logits = head(tables["features"].index_select(0, rows))
            step.update(f"{loss}_vit_head", cross_entropy(logits, labels), head)

    def _on_device(self, sizes: Sizes, like: Tensor) -> Tensors:
        """Blank ones serve the dry run, which comes before the teacher has read anything."""
        if not self._tables:
            rows = sizes.source + sizes.labeled_target + sizes.unlabeled
            stored = self._stored or {
                "labels": torch.full((rows, sizes.classes), 1 / sizes.classes),
                "features": torch.ones((rows, sizes.features)),
            }
            names = ("labels",) if self.trains_vit else ("labels", "features")
            self._tables = {name: stored[name].to(like) for name in names}
        return self._tables

    def set_up(self, run: Run) -> None:
        """A resumed run takes the labels that it began with."""
        file = run.folder.teacher_file
        stored = run.world.from_first(lambda: tensors_if_whole(file)) if run.progress.step else {}
        self._stored, self._tables, self._sizes = stored or self._label(run), {}, run.sizes

    def _label(self, run: Run) -> Tensors:
        world, splits = run.world, run.backend.splits
        features, run.progress.teacher_checksum = Teacher.of(self.config).read(
            splits.pooled, run.backend, world, run.observer, run.progress.teacher_checksum
        )
        if not self.trains_vit:
            features = F.pad(features, (0, run.sizes.features - features.shape[1]))

        def label() -> tuple[Tensors, dict[str, Any]]:
            task = _task(features.to(world.device), splits)
            found = label_target(task, self.config.schedule.head_start_variant)
            given = F.one_hot(torch.cat([task.source.labels, task.shots.labels]), task.classes)
            labels = torch.cat([given.to(features.dtype), F.normalize(found.probabilities.square(), 1)])
            tables = {"labels": labels.cpu(), "is_far": found.is_far.cpu()}
            found_out = {
                "variant": found.variant,
                "agreements": found.agreements,
                "far": int(found.is_far.sum()),
            }
            write_tensors(run.folder.teacher_file, tables | {"features": features}, found_out)
            return tables, found_out

        tables, details = world.from_first(label)
        self.details.update(details)
        run.observer.note(
            f"The teacher is {details['variant']}, and leaves out {details['far']} images "
            "that are far from every class."
        )
        return tables | {"features": features}

    def sampling(self) -> dict[str, Tensor]:
        shots, others = self._sizes.labeled_target, int((~self._stored["is_far"]).sum())
        most = max(MOST_SHOTS_SHARE, shots / (shots + others))
        of_shots = min(SHOT_WEIGHT * shots / (SHOT_WEIGHT * shots + others), most)
        return self.shared_out(
            SOURCE_SHARE, (1 - SOURCE_SHARE) * of_shots, (1 - SOURCE_SHARE) * (1 - of_shots)
        )

    def shared_out(self, *shares: float) -> dict[str, Tensor]:
        """Those shares of the draws for the source, the shots and the unlabelled images that are not far."""
        sizes = self._sizes
        sets = (torch.ones(sizes.source), torch.ones(sizes.labeled_target), ~self._stored["is_far"])
        pairs = zip(shares, (drawn.double() for drawn in sets), strict=True)
        return {"pooled": torch.cat([share * drawn / max(float(drawn.sum()), 1) for share, drawn in pairs])}

    def tear_down(self) -> None:
        self._stored, self._tables = {}, {}


def _task(features: Tensor, splits: Splits) -> Task:
    source, shots, unlabeled = features.split([len(getattr(splits, name)) for name in SETS])
    labels = [torch.tensor(s.labels, device=features.device) for s in (splits.source, splits.labeled_target)]
    return Task.of(Labeled(source, labels[0]), Labeled(shots, labels[1]), unlabeled, len(splits.classes))


class WarmUpBesideTeacher(Stage):
    """The supervised warm-up where the ViT must stay frozen: distillation's step on the labelled images."""

    name, title, drawing = "warmup", "warm-up", Distillation.drawing

    def __init__(self, distillation: Distillation) -> None:
        super().__init__(distillation.config, distillation.config.schedule.warmup_steps)
        self._distillation = distillation

    def step(self, step: Step, batch: Batch) -> None:
        self._distillation.teach(step, batch, "supervised")

    def sampling(self) -> dict[str, Tensor]:
        return self._distillation.shared_out(0.5, 0.5, 0.0)
