"""The masked consistency loss of Mean Teacher and its kin."""

from torch import Tensor

from fastecb.kernels import reference
from fastecb.kernels.launch import uses_kernels
from fastecb.kernels.losses import distillation, unguarded
from fastecb.kernels.losses.checks import check_row_weight, check_teaching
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
    """How far `p = softmax(student)` is from `q = softmax(teacher / temperature)`, over all rows.

    Args:
        student, teacher: `(N, C, ...)` logits. Only the student gets a gradient.
        mask: A bool or a float that multiplies each row's loss.
        kind: "mse" for the mean of `(p - q) ** 2`, or "kl" for the sum of `q * log(q / p)`.
        temperature: Divides the teacher's logits.
        probabilities: Whether the teacher holds probabilities.
        reduction: "mean", "sum" or "none".

    Example:
        >>> consistency_loss(torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]), probabilities=True)
        tensor(0.2500)
    """
    check_teaching(student, teacher, temperature, probabilities, reduction)
    if kind not in ("mse", "kl"):
        raise ValueError(f"kind must be 'mse' or 'kl', not {kind!r}")
    if mask is not None:
        check_row_weight("mask", mask, "student", student)
        mask = mask.detach()
    options = kind, temperature, probabilities, reduction
    if (
        unguarded.serves(student, teacher)
        and (loss := unguarded.consistency_loss(student, teacher, mask, *options)) is not None
    ):
        return loss
    if not uses_kernels(student):
        return reference.consistency_loss(
            student, teacher, mask, kind=kind, temperature=temperature, probabilities=probabilities,
            reduction=reduction,
        )  # fmt: skip
    sharpness = 1 / float(temperature)
    (loss,) = distillation.fused(
        as_map(student), as_map(teacher.detach()), mask, None, 0.0, sharpness, False, False, sharpness,
        bool(probabilities), distillation.KINDS.index(kind), REDUCTIONS.index(reduction),
    )  # fmt: skip
    return loss.view(row_shape(student)) if loss.ndim and student.ndim > 4 else loss
