"""The pseudo-label loss fused with both cosine heads, from hidden features to the loss."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from fastecb.kernels import reference
from fastecb.kernels.launch import launch, uses_kernels
from fastecb.kernels.losses import unguarded
from fastecb.kernels.losses.checks import check_matrix, check_partner, check_positive, check_threshold
from fastecb.kernels.losses.fuse import Gradients, fuse
from fastecb.kernels.losses.head_backward import head_slopes, launch_gradients
from fastecb.kernels.losses.head_forward import SUMMARIES, head_forward
from fastecb.kernels.losses.last_program import counter_for
from fastecb.kernels.losses.maps import flat
from fastecb.kernels.losses.rows import allocate_loss, strided
from fastecb.kernels.losses.selection import allocate_selection, split_threshold
from fastecb.kernels.reference import PseudoLabels

_MAX_CLASSES = 1_000_000  # CUDA allows a grid 65,535 tiles of classes
_FEW_LOGITS = 2**18  # up to here, tiles that suit tl.dot would leave most of a GPU idle
_ENOUGH_PROGRAMS = 1024
_MAX_SPLITS = 32
_LOGIT_TILES = {
    "small": {"ROWS": 4, "CLASSES": 16, "STEP": 128, "DOT": False},
    "large": {"ROWS": 64, "CLASSES": 64, "STEP": 16, "DOT": True},
    "float64": {"ROWS": 4, "CLASSES": 16, "STEP": 32, "DOT": False},
}
_GRADIENT_TILES = {
    "small": {"ROWS": 16, "COLUMNS": 32, "STEP": 32},
    "large": {"ROWS": 64, "COLUMNS": 64, "STEP": 16},
    "float64": {"ROWS": 8, "COLUMNS": 32, "STEP": 8},
}


def head_pseudo_label_loss(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    threshold: float | Tensor,
    *,
    scale: float = 20.0,
    temperature: float = 1.0,
    strict: bool = False,
) -> PseudoLabels:
    """`pseudo_label_loss` of the logits `scale * normalize(hidden) @ weight.T`, which are never stored.

    Args:
        student_hidden, teacher_hidden: `(N, D)` features. Only the student's get a gradient.
        student_weight, teacher_weight: `(C, D)` class weights. Likewise.
        scale: Multiplies both heads' logits.
        threshold, temperature, strict: As in `pseudo_label_loss`.

    Example:
        >>> hidden, weight = torch.tensor([[3.0, 0.0], [1.0, 1.0]]), torch.eye(2)
        >>> head_pseudo_label_loss(hidden, weight, hidden, weight, 0.9).mask
        tensor([ True, False])
    """
    check_matrix("student_hidden", student_hidden)
    check_matrix("student_weight", student_weight)
    shape, classes = student_hidden.shape, student_weight.shape[0]
    if not 0 < classes <= _MAX_CLASSES:
        raise ValueError(f"student_weight must have 1 to {_MAX_CLASSES:,} classes, not {classes}")
    lead = "student_hidden", student_hidden
    check_partner("student_weight", student_weight, (classes, shape[1]), *lead)
    check_partner("teacher_hidden", teacher_hidden, shape, *lead)
    check_partner("teacher_weight", teacher_weight, (classes, shape[1]), *lead)
    check_threshold(threshold, (classes,), *lead)
    check_positive("scale", scale)
    check_positive("temperature", temperature)
    tensors = student_hidden, student_weight, teacher_hidden, teacher_weight
    if unguarded.serves(*tensors) and (
        found := unguarded.head_pseudo_label_loss(*tensors, threshold, scale, temperature, strict)
    ):
        return found
    if not uses_kernels(student_hidden):
        return reference.head_pseudo_label_loss(
            *tensors, threshold, scale=scale, temperature=temperature, strict=strict
        )
    loss, _, mask, labels, confidence = _fused(
        *tensors, *split_threshold(threshold), float(scale), 1 / float(temperature), bool(strict)
    )
    return PseudoLabels(loss, mask, labels, confidence)


class _Plan(NamedTuple):
    forward_grid: tuple[int, int]
    forward: dict[str, int]
    slopes_grid: tuple[int, int]
    slopes: dict[str, int]
    gradients: dict[str, int]


@lru_cache(maxsize=1024)
def _plan(rows: int, classes: int, width: int, dtype: torch.dtype) -> _Plan:
    kind = "float64" if dtype == torch.float64 else "small" if rows * classes <= _FEW_LOGITS else "large"
    logits = {**_LOGIT_TILES[kind], "WIDTH": width}
    row_blocks, class_blocks = max(cdiv(rows, logits["ROWS"]), 1), cdiv(classes, logits["CLASSES"])
    chunks = cdiv(class_blocks, min(cdiv(_ENOUGH_PROGRAMS, row_blocks), _MAX_SPLITS))
    splits = cdiv(class_blocks, chunks)
    padded_splits = next_power_of_2(splits)
    merged_rows = min(max(next_power_of_2(rows), 32), 1024 // padded_splits)
    forward = {**logits, "CHUNKS": chunks, "SPLITS": padded_splits, "MERGED_ROWS": merged_rows}
    return _Plan((row_blocks, splits), forward, (row_blocks, class_blocks), logits, _GRADIENT_TILES[kind])


def _allocate(hidden: Tensor, *_: Any) -> list[Tensor]:
    loss, stats = allocate_loss(hidden)
    return [loss, stats, *allocate_selection(loss, hidden.shape[:1])]


def _forward(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    thresholds: Tensor | None,
    threshold: float,
    scale: float,
    sharpness: float,
    strict: bool,
) -> list[Tensor]:
    rows, (classes, width) = hidden.shape[0], weight.shape
    results, plan = _allocate(hidden), _plan(rows, classes, width, hidden.dtype)
    summaries = results[0].new_empty(rows, SUMMARIES, plan.forward["SPLITS"])
    written = *results[:2], tuple(results[2:]), summaries, counter_for(hidden)
    heads = map(strided, (hidden, weight, teacher_hidden, teacher_weight))
    settings = flat(thresholds), threshold, scale, sharpness, strict
    launch(head_forward, plan.forward_grid, *written, rows, classes, *heads, *settings, **plan.forward)
    return results


def _backward(grads: Gradients, upstream: Tensor, *saved: Any) -> None:
    hidden, weight, stats, mask, labels, scale = saved
    rows, (classes, width) = hidden.shape[0], weight.shape
    plan, slopes = _plan(rows, classes, width, hidden.dtype), stats.new_empty(rows, classes)
    args = strided(hidden), strided(weight), stats, mask, labels, slopes, rows, classes, scale
    launch(head_slopes, plan.slopes_grid, *args, **plan.slopes)
    launch_gradients(grads, upstream, plan.gradients, hidden, weight, stats, mask, slopes)


_fused = fuse(
    "head_pseudo_label_loss",
    allocate=_allocate,
    forward=_forward,
    save=lambda inputs, results: ((*inputs[:2], *results[1:4]), inputs[6:7]),
    backward=_backward,
    differentiable=2,
)
