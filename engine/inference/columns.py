"""Predictions as the rows that `fastecb predict` prints."""

from collections.abc import Sequence
from typing import Any

from fastecb.engine.inference.predict import Prediction
from fastecb.engine.models.heads import HIDDEN_WIDTH

DIGITS = 6


def header(ranks: int, *, none_of_these: bool, embeddings: bool, flat: bool) -> list[str]:
    """With `flat`, each number of an embedding has a column."""
    names = ["image", "class", "confidence"]
    names += [f"{name}_{rank}" for rank in range(2, ranks + 1) for name in ("class", "confidence")]
    if none_of_these:
        names.append("none_of_these")
    if embeddings:
        names += [f"embedding_{i}" for i in range(HIDDEN_WIDTH)] if flat else ["embedding"]
    return names


def row(prediction: Prediction, *, flat: bool) -> Sequence[Any]:
    cells: list[Any] = [str(prediction.image)]
    for label, confidence in prediction.top or [prediction[1:]]:
        cells += [label, round(confidence, DIGITS)]
    if prediction.none_of_these is not None:
        cells.append(round(prediction.none_of_these, DIGITS))
    if prediction.embedding is not None:
        numbers = prediction.embedding.astype(float).round(DIGITS).tolist()
        cells += numbers if flat else [numbers]
    return cells
