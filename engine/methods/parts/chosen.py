"""Unlabelled images that a method has labelled, in a table that holds -1 for the rest."""

import torch

from fastecb.data_pipeline.batch import Batch
from fastecb.engine.methods.step import DrawnSet


def empty_table(images: int) -> torch.Tensor:
    return torch.full((images,), -1)


def labels_with(table: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Of all the labelled rows. While the table is empty the chosen rows are any images, and have -1."""
    assert batch.labeled_indices is not None
    rows = batch.chosen_rows
    return torch.cat([batch.labels[: rows.start], table[batch.labeled_indices[rows]]])


def drawing(weights: torch.Tensor) -> dict[DrawnSet, torch.Tensor]:
    return {"chosen": weights} if weights.any() else {}
