"""What can be said of the selected model without any target label."""

import torch

from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.engine.evaluation.criteria import WITHOUT_LABELS
from fastecb.engine.evaluation.scoring import Evaluator
from fastecb.engine.evaluation.selector import Selector
from fastecb.engine.runs.records import Predictions, Verdict

LEAST_CERTAIN = 10


def verdict(evaluator: Evaluator, selector: Selector, stages: dict[str, float | None]) -> Verdict:
    """The learner holds the selected weights. `stages` has the earlier stages' scores."""
    learner, splits = evaluator.learner, evaluator.splits
    branch = learner.delivered(learner.method.deployed)

    def classify(views: torch.Tensor) -> torch.Tensor:
        confidence, predicted = branch(views).softmax(1).max(1)
        return torch.stack([confidence.double(), predicted.double()], 1)

    confidence, predicted = evaluator.read(classify, splits.unlabeled).unbind(1)
    return {
        "criterion": WITHOUT_LABELS,
        "before": next(iter(stages.values()), None),
        "after": stages[selector.stage] if selector.stage in stages else selector.score_without_labels(),
        "stages": stages,
        **predictions_in_brief(confidence, predicted.long(), splits),
    }


def predictions_in_brief(confidence: torch.Tensor, predicted: torch.Tensor, splits: Splits) -> Predictions:
    """Of the unlabelled images."""
    counts = predicted.bincount(minlength=len(splits.classes)).tolist()
    return {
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
