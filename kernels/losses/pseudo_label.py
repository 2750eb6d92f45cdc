"""The masked pseudo-label loss of ECB, FixMatch and their successors."""

from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.launch import uses_kernels
from fastecb.kernels.losses import distillation, unguarded
from fastecb.kernels.losses.checks import check_positive, check_row_weight, check_teaching, check_threshold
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

    Args:
        student, teacher: `(N, C, ...)` logits. Only the student gets a gradient.
        threshold: The top probability that keeps a row: a float, a 0-d tensor, or one value per class.
        temperature: Divides the teacher's logits.
        strict: Whether a row must exceed the threshold, and not just reach it.
        per_row: Whether a `threshold` tensor has one value per row instead.
        weight: A bool or a float that multiplies each row's loss.
        soft: Whether the label is the teacher's whole distribution.
        label_temperature: Sharpens a soft label further. The mask does not see it.
        probabilities: Whether the teacher holds probabilities.
        reduction: "mean", "sum" or "none".

    Example:
        >>> pseudo_label_loss(torch.zeros(2, 2), torch.tensor([[0.0, 9.0], [0.0, 0.1]]), 0.95)[:3]
        (tensor(0.3466), tensor([ True, False]), tensor([1, 1]))
    """
    check_teaching(student, teacher, temperature, probabilities, reduction)
    check_threshold(threshold, row_shape(student) if per_row else (student.shape[1],), "student", student)
    check_positive("label_temperature", label_temperature)
    if weight is not None:
        check_row_weight("weight", weight, "student", student)
        weight = weight.detach()
    options = temperature, strict, per_row, weight, soft, label_temperature, probabilities, reduction
    if unguarded.serves(student, teacher) and (
        found := unguarded.pseudo_label_loss(student, teacher, threshold, *options)
    ):
        return found
    if not uses_kernels(student):
        return reference.pseudo_label_loss(
            student, teacher, threshold, temperature=temperature, strict=strict, per_row=per_row,
            weight=weight, soft=soft, label_temperature=label_temperature, probabilities=probabilities,
            reduction=reduction,
        )  # fmt: skip
    sharpness = 1 / float(temperature)
    results = distillation.fused(
        as_map(student), as_map(teacher.detach()), weight, *split_threshold(threshold), sharpness,
        bool(strict), bool(per_row), sharpness / float(label_temperature), bool(probabilities),
        distillation.KINDS.index("soft" if soft else "hard"), REDUCTIONS.index(reduction),
    )  # fmt: skip
    if student.ndim > 4:
        results = [result.view(row_shape(student)) if result.ndim else result for result in results]
    return PseudoLabels(*results)
