"""The masked pseudo-label loss of ECB, FixMatch and their successors."""

from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.launch import uses_kernels
from fastecb.kernels.losses import lesson, usual_lines
from fastecb.kernels.losses.checks import (
    check_positive,
    check_reduction,
    check_row_weight,
    check_student_and_teacher,
    check_threshold,
)
from fastecb.kernels.losses.maps import REDUCTIONS, as_map, row_shape
from fastecb.kernels.losses.selection import split_threshold
from fastecb.kernels.reference import PseudoLabels


def pseudo_label_loss(
    student: Tensor,
    teacher: Tensor,
    threshold: float | Tensor,
    *,
    temperature: float = 1.0,
    strict: bool = False,
    per_row: bool = False,
    weight: Tensor | None = None,
    soft: bool = False,
    label_temperature: float = 1.0,
    probabilities: bool = False,
    reduction: str = "mean",
) -> PseudoLabels:
    """Cross-entropy of `student` against `teacher`'s argmax on the confident rows, averaged over all rows.

    Both are `(N, C, ...)` logits, but `teacher` may hold `probabilities`. A row is kept if the top
    probability of `softmax(teacher / temperature)` reaches `threshold`, or exceeds it if `strict`.
    `threshold` is a float, a 0-d tensor, or one value per class, or per row if `per_row`. `weight` multiplies
    each row's loss. A `soft` label is that whole distribution, sharpened again by `label_temperature`.
    Only `student` gets a gradient.
    """
    if not (is_usual := usual_lines.serve(student, teacher)):
        check_student_and_teacher(student, teacher, probabilities)
    check_positive("temperature", temperature)
    check_reduction(reduction)
    check_threshold(threshold, row_shape(student) if per_row else (student.shape[1],), "student", student)
    check_positive("label_temperature", label_temperature)
    if weight is not None:
        check_row_weight("weight", weight, "student", student)
        weight = weight.detach()
    options = temperature, strict, per_row, weight, soft, label_temperature, probabilities, reduction
    if is_usual and (found := usual_lines.pseudo_label_loss(student, teacher, threshold, *options)):
        return found
    if not uses_kernels(student):
        return reference.pseudo_label_loss(
            student, teacher, threshold, temperature=temperature, strict=strict, per_row=per_row,
            weight=weight, soft=soft, label_temperature=label_temperature, probabilities=probabilities,
            reduction=reduction,
        )  # fmt: skip
    sharpness = 1 / float(temperature)
    results = lesson.fused(
        as_map(student), as_map(teacher.detach()), weight, *split_threshold(threshold), sharpness,
        bool(strict), bool(per_row), sharpness / float(label_temperature), bool(probabilities),
        lesson.KINDS.index("soft" if soft else "hard"), REDUCTIONS.index(reduction),
    )  # fmt: skip
    if student.ndim > 4:
        results = [result.view(row_shape(student)) if result.ndim else result for result in results]
    return PseudoLabels(*results)
