"""What can be said of the selected model without any target label."""

from typing import TYPE_CHECKING, Any

import torch

from fastecb.engine.evaluation.scoring import read_all
from fastecb.engine.evaluation.selection import WITHOUT_LABELS

if TYPE_CHECKING:
    from fastecb.engine.training.loop import Loop

LEAST_CERTAIN = 10


def verdict(loop: "Loop") -> dict[str, Any]:
    """The learner holds the selected weights. `before` is None if an earlier fastecb did the warm-up."""
    learner, splits, stages = loop.learner, loop.splits, loop.progress.target_scores
    branch = learner.delivered(loop.deployed)

    def classify(views: torch.Tensor) -> torch.Tensor:
        confidence, predicted = branch(views).softmax(1).max(1)
        return torch.stack([confidence.double(), predicted.double()], 1)

    with learner.evaluating():
        confidence, predicted = read_all(classify, loop.backend, splits.unlabeled, loop.world).cpu().unbind(1)
    predicted, stage = predicted.long(), loop.choice.stage
    counts = predicted.bincount(minlength=len(splits.classes)).tolist()
    return {
        "criterion": WITHOUT_LABELS,
        "before": next(iter(stages.values()), None),
        "after": stages[stage] if stage in stages else loop.choice.score_without_labels(),
        "stages": stages,
        "counts": dict(zip(splits.classes, counts, strict=True)),
        "least_certain": [
            {
                "image": splits.listing.unlabeled[row].name,
                "class": splits.classes[predicted[row]],
                "confidence": round(float(confidence[row]), 4),
            }
            for row in confidence.argsort(stable=True)[:LEAST_CERTAIN].tolist()
        ],
    }
