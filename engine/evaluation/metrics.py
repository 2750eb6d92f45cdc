"""How good some decisions are, and how sure that figure is."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal, NotRequired, TypedDict

import numpy as np
from scipy.stats import binomtest

CONFIDENCE = 0.95

# Where the labels came from. The last two flatter or wrong a model, and so get no interval.
Sample = Literal["test", "audit", "given", "suggested", "calibration"]
BIASED = ("suggested", "calibration")


class ClassFigures(TypedDict):
    images: int
    recall: float | None
    recall_interval: list[float] | None
    precision: float | None


class Assessment(TypedDict):
    """In per cent, but for the counts and the costs. docs/evaluating.md describes each key."""

    domain: str
    sample: Sample
    images: int
    accuracy: float
    interval: list[float] | None
    majority: float
    class_mean: float
    classes: dict[str, ClassFigures]
    answers: list[str]
    confusion: list[list[int]]
    cost: NotRequired[float]
    constant_cost: NotRequired[float]
    whole_test: NotRequired[dict[str, float]]


def interval(right: int, count: int) -> list[float]:
    """Clopper and Pearson's, which holds the truth at least as often as it says, however few the labels."""
    return [100 * float(end) for end in binomtest(right, count).proportion_ci(CONFIDENCE, "exact")]


def miss_costs(classes: Sequence[str], cost: Mapping[str, float]) -> np.ndarray:
    return np.array([cost.get(name, 1.0) for name in classes])


def mean_cost(labels: np.ndarray, decisions: np.ndarray, costs: np.ndarray) -> float:
    return float((costs[labels] * (decisions != labels)).mean())


def assess(
    labels: np.ndarray,
    decisions: np.ndarray,
    classes: Sequence[str],
    answers: Sequence[str],
    domain: str,
    sample: Sample,
    cost: Mapping[str, float],
) -> Assessment:
    """`answers` are the classes and perhaps one for the unknown, which is never right."""
    answers = answers[: max(len(classes), decisions.max() + 1)]
    cells = np.bincount(labels * len(answers) + decisions, minlength=len(classes) * len(answers))
    confusion = cells.reshape(len(classes), -1)
    right, sizes, named = (
        counts.tolist() for counts in (confusion.diagonal(), confusion.sum(1), confusion.sum(0))
    )

    def bounds(hits: int, count: int) -> list[float] | None:
        return interval(hits, count) if count and sample not in BIASED else None

    def share(hits: int, count: int) -> float | None:
        return 100 * hits / count if count else None

    found: Assessment = {
        "domain": domain,
        "sample": sample,
        "images": len(labels),
        "accuracy": 100 * sum(right) / len(labels),
        "interval": bounds(sum(right), len(labels)),
        "majority": 100 * max(sizes) / len(labels),
        "class_mean": 100 * fmean(hits / count for hits, count in zip(right, sizes, strict=True) if count),
        "classes": {
            name: ClassFigures(
                images=sizes[label],
                recall=share(right[label], sizes[label]),
                recall_interval=bounds(right[label], sizes[label]),
                precision=share(right[label], named[label]),
            )
            for label, name in enumerate(classes)
        },
        "answers": list(answers),
        "confusion": confusion.tolist(),
    }
    if cost:
        costs = miss_costs(classes, cost)
        found["cost"] = mean_cost(labels, decisions, costs)
        found["constant_cost"] = float(costs @ sizes - (costs * sizes).max()) / len(labels)
    return found
