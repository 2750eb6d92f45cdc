"""The masked consistency loss of Mean Teacher and its kin."""

from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.launch import uses_kernels
from fastecb.kernels.losses import lesson, usual_lines
from fastecb.kernels.losses.checks import (
    check_positive,
    check_reduction,
    check_row_weight,
    check_student_and_teacher,
)
from fastecb.kernels.losses.maps import REDUCTIONS, as_map, row_shape


def consistency_loss(
    student: Tensor,
    teacher: Tensor,
    mask: Tensor | None = None,
    *,
    kind: str = "mse",
    temperature: float = 1.0,
    probabilities: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """How far `p = softmax(student)` is from `q = softmax(teacher / temperature)`, averaged over all rows.

    Both are `(N, C, ...)` logits, but `teacher` may hold `probabilities`. A row's loss is the mean of
    `(p - q) ** 2` for "mse", or the sum of `q * log(q / p)` for "kl", times its `mask`: a bool or a float.
    Only `student` gets a gradient.
    """
    if not (is_usual := usual_lines.serve(student, teacher)):
        check_student_and_teacher(student, teacher, probabilities)
    check_positive("temperature", temperature)
    check_reduction(reduction)
    if kind not in ("mse", "kl"):
        raise ValueError(f"kind must be 'mse' or 'kl', not {kind!r}")
    if mask is not None:
        check_row_weight("mask", mask, "student", student)
        mask = mask.detach()
    options = kind, temperature, probabilities, reduction
    if is_usual and (loss := usual_lines.consistency_loss(student, teacher, mask, *options)) is not None:
        return loss
    if not uses_kernels(student):
        return reference.consistency_loss(
            student, teacher, mask, kind=kind, temperature=temperature, probabilities=probabilities,
            reduction=reduction,
        )  # fmt: skip
    sharpness = 1 / float(temperature)
    (loss,) = lesson.fused(
        as_map(student), as_map(teacher.detach()), mask, None, 0.0, sharpness, False, False, sharpness,
        bool(probabilities), lesson.KINDS.index(kind), REDUCTIONS.index(reduction),
    )  # fmt: skip
    return loss.view(row_shape(student)) if loss.ndim and student.ndim > 4 else loss
