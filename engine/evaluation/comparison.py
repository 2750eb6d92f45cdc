"""Whether a retrained model is worse than the one before it. Each pair has the earlier one's first."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.stats import binom

from fastecb.engine.evaluation.metrics import mean_cost, miss_costs
from fastecb.engine.runs.records import Comparison
from fastecb.engine.runs.rule import Request

# Learnt images flatter both models, and adapting may forget a little, so only a clear fall counts.
CLEAR_FALL, CHANCE = 0.1, 0.05
# A class may truly be rare, so a model has collapsed only when it gives hardly any image another.
COLLAPSED, VARIED = 99.5, 90.0


def by_labels(
    by: str,
    labels: np.ndarray,
    decisions: Sequence[np.ndarray],
    classes: Sequence[str],
    request: Request | None,
) -> Comparison:
    """On labels that neither has learnt. A tie goes to the retrained model."""
    cost = request["cost"] if request else {}
    losses = [mean_cost(labels, each, miss_costs(classes, cost)) for each in decisions]
    figures = losses if cost else [100 * (1 - loss) for loss in losses]
    return _comparison(by, "cost" if cost else "accuracy", len(labels), figures, losses[1] > losses[0])


def without_held_out_labels(
    right: Mapping[str, Sequence[np.ndarray]], predicted: Sequence[np.ndarray]
) -> Comparison:
    """This can tell a broken model, and not a better one. `right` is by set of learnt images."""
    for name, (before, after) in right.items():
        lost, won = int((before & ~after).sum()), int((after & ~before).sum())
        if lost - won > CLEAR_FALL * len(before) and binom.cdf(won, lost + won, 0.5) < CHANCE:
            return _comparison(name, "accuracy", len(before), [100 * before.mean(), 100 * after.mean()], True)
    shares = [100 * int(np.bincount(each).max()) / len(each) for each in predicted]
    has_collapsed = shares[0] < VARIED and shares[1] >= COLLAPSED
    return _comparison("unlabelled", "largest class share", len(predicted[0]), shares, has_collapsed)


def _comparison(by: str, measure: str, images: int, figures: Sequence[float], is_worse: bool) -> Comparison:
    return Comparison(
        by=by,
        measure=measure,
        images=images,
        earlier=float(figures[0]),
        retrained=float(figures[1]),
        delivered="earlier" if is_worse else "retrained",
    )
