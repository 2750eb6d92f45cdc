"""Fitting a decision rule: calibrated probabilities, a cost or a recall, and the open-set threshold."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
from scipy import optimize, special, stats

from fastecb.data_pipeline.datasets.listing import some_of
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.evaluation.metrics import miss_costs
from fastecb.engine.runs.rule import Request, Rule

UNKNOWN_SHARE, MOST_UNKNOWN_SHARE, MOST_COST = 0.01, 0.5, 1e6
FEWEST_LABELS, FEWEST_OF_A_CLASS = 20, 5
# How often the labels may be so lucky a draw that the recall is not reached.
RISK = 0.05
# Standard deviations of the prior on each class's bias. Cross-validation picks one.
SPREADS, FOLDS, PLENTY_PER_CLASS = (0.1, 0.5, 3.0), 5, 100
LEAST_SCALE = 0.01
# Keeps the image that sets a threshold on its side of it, whatever the runtime's rounding.
SLACK = 1e-4


def checked_request(
    classes: Sequence[str], cost: Mapping[str, float], recall: Mapping[str, float], unknown: float
) -> Request:
    if strangers := sorted(map(str, {*cost, *recall} - {*classes})):
        raise InputError(f"The model has no class {strangers[0]}. It has: {some_of(classes)}.")
    if len(recall) + bool(cost) > 1:
        raise InputError("Give costs, or the recall of one class: a rule cannot promise more.")
    for name, value in cost.items():
        if not (isinstance(value, Real) and 1 / MOST_COST <= value <= MOST_COST):
            raise InputError(f"The cost of {name} is {value!r}, but must be from a millionth to a million.")
    for name, value in recall.items():
        if not (isinstance(value, Real) and 0 < value < 1):
            raise InputError(
                f"The recall of {name} is {value!r}, but must lie between 0 and 1, as 0.95 does."
            )
    if not (isinstance(unknown, Real) and 0 <= unknown <= MOST_UNKNOWN_SHARE):
        raise InputError(f"The unknown share is {unknown!r}, but must be from 0 to {MOST_UNKNOWN_SHARE}.")
    return Request(
        cost={name: float(value) for name, value in cost.items()},
        recall={name: float(value) for name, value in recall.items()},
        unknown=float(unknown),
    )


def check_enough(labels: np.ndarray, classes: Sequence[str], request: Request) -> None:
    """The error says how many labels it would take."""
    needs = dict.fromkeys(request["cost"], FEWEST_OF_A_CLASS)
    for name, recall in request["recall"].items():
        fewest = math.ceil(math.log(RISK) / math.log1p(-_may_miss(recall, request)))
        needs[name] = max(FEWEST_OF_A_CLASS, fewest)
    for name, needed in needs.items():
        if (has := int((labels == classes.index(name)).sum())) < needed:
            what = f"A recall of {request['recall'][name]:g}" if request["recall"] else "A cost"
            more = math.ceil((needed - has) * len(labels) / has) if has else 0
            raise InputError(
                f"{what} for {name} takes at least {needed} labelled images of it, and there are {has}."
                + f" At this mix, that is about {max(FEWEST_LABELS, len(labels) + more)} labels in all."
                * bool(has)
            )
    if len(labels) < FEWEST_LABELS:
        raise InputError(
            f"Calibration takes at least {FEWEST_LABELS} labelled images that the model has not learnt, "
            f"and there are {len(labels)}."
        )
    if (others := len(labels) - np.bincount(labels).max()) < FEWEST_OF_A_CLASS:
        raise InputError(
            f"Calibration takes at least {FEWEST_OF_A_CLASS} labelled images of other classes than "
            f"{classes[int(np.bincount(labels).argmax())]}, and there are {others}."
        )


def fit_rule(
    logits: np.ndarray,
    distances: np.ndarray | None,
    labels: np.ndarray,
    classes: Sequence[str],
    request: Request,
    digests: Sequence[int] = (),
) -> Rule:
    """The images must be a random sample of those to come. `distances` are their open-set scores."""
    check_enough(labels, classes, request)
    logits = logits.astype(np.float64)
    scale, bias = _scaling(logits, labels, _best_spread(logits, labels))
    # The class of least expected cost has the highest probability times its cost.
    lift = np.log(miss_costs(classes, request["cost"]))
    for name, recall in request["recall"].items():
        label = classes.index(name)
        lift[label] = _lift_for(scale * logits[labels == label] + bias, label, _may_miss(recall, request))

    farthest = None
    if distances is not None and (share := _unknown_share(request)):
        farthest = [_upper_bound(distances, share) + SLACK] * len(classes)
        # A class that matters may be the one that looks strange, and unknown in its place is a costly miss.
        for name, cost in (request["cost"] | dict.fromkeys(request["recall"], 1.0)).items():
            label = classes.index(name)
            own = _upper_bound(distances[labels == label], share / max(cost, 1)) + SLACK
            farthest[label] = max(farthest[label], own)
    name = "unknown"
    while name in classes:
        name += "_"
    return Rule(request, scale, bias.tolist(), lift.tolist(), farthest, name, list(digests))


def _unknown_share(request: Request) -> float:
    return min([request["unknown"], *((1 - recall) / 10 for recall in request["recall"].values())])


def _may_miss(recall: float, request: Request) -> float:
    """An answer of unknown is a miss too."""
    return 1 - recall - _unknown_share(request)


def _scaling(logits: np.ndarray, labels: np.ndarray, spread: float) -> tuple[float, np.ndarray]:
    """A temperature and a bias for each class. The labels are smoothed, so that no probability is 1."""
    count, classes = logits.shape
    logits = logits - logits.mean(1, keepdims=True)
    targets = np.full(logits.shape, 1 / ((count + 2) * (classes - 1)))
    targets[np.arange(count), labels] = (count + 1) / (count + 2)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        scale, bias = values[0], values[1:]
        logs = special.log_softmax(scale * logits + bias, 1)
        errors = np.exp(logs) - targets
        slopes = np.append((errors * logits).sum(), errors.sum(0) + bias / spread**2)
        return bias @ bias / (2 * spread**2) - (targets * logs).sum(), slopes

    bounds = [(LEAST_SCALE, None), *[(None, None)] * classes]
    best = optimize.minimize(loss, np.append(1.0, np.zeros(classes)), jac=True, bounds=bounds).x
    return float(best[0]), best[1:]


def _best_spread(logits: np.ndarray, labels: np.ndarray) -> float:
    if len(labels) >= PLENTY_PER_CLASS * logits.shape[1]:
        return SPREADS[-1]
    folds = labels.argsort(kind="stable").argsort() % FOLDS

    def held_out_loss(spread: float) -> float:
        total = 0.0
        for held in (folds == fold for fold in range(FOLDS)):
            scale, bias = _scaling(logits[~held], labels[~held], spread)
            logs = special.log_softmax(scale * logits[held] + bias, 1)
            total -= logs[np.arange(len(logs)), labels[held]].sum()
        return total

    return min(SPREADS, key=held_out_loss)


def _lift_for(scaled: np.ndarray, label: int, may_miss: float) -> float:
    """A distribution-free tolerance bound (Wilks, 1941) on the margins of the class's own images."""
    margins = np.sort(scaled[:, label] - np.delete(scaled, label, 1).max(1))
    is_safe = stats.binom.cdf(np.arange(len(margins)), len(margins), may_miss) <= RISK
    return max(0.0, SLACK - float(margins[is_safe.sum() - 1]))


def _upper_bound(scores: np.ndarray, share: float) -> float:
    """What that share of new scores will pass. Beyond the sample's reach, a gamma tail stands in."""
    count = len(scores)
    if (rank := math.ceil((count + 1) * (1 - share))) <= count:
        return float(np.sort(scores)[rank - 1])
    roots = np.cbrt(scores)  # which makes a gamma distribution nearly normal (Wilson and Hilferty, 1931)
    reach = stats.t.isf(share, count - 1) * roots.std(ddof=1) * math.sqrt(1 + 1 / count)
    return float(max(scores.max(), (roots.mean() + reach) ** 3))
