"""Inputs for each loss, and the contenders that compute it."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastecb import kernels

Loss = Callable[..., Tensor]
THRESHOLD = 0.6


class Case(NamedTuple):
    loss: str
    rows: int
    classes: int
    width: int = 512
    pixels: tuple[int, ...] = ()

    def inputs(
        self, device: torch.device | str, dtype: torch.dtype = torch.float32, seed: int = 0
    ) -> list[Any]:
        """Seeded arguments, spread so that the threshold keeps some rows and drops others."""
        generator = None if str(device) == "meta" else torch.Generator(device).manual_seed(seed)

        def draw(rows: int, columns: int, spread: float, trained: bool) -> Tensor:
            values = spread * torch.randn(rows, columns, *self.pixels, generator=generator, device=device)
            return values.to(dtype).requires_grad_(trained)

        logits = partial(draw, self.rows, self.classes, 4.0)
        hidden = partial(draw, self.rows, self.width, 1.0)
        weight = partial(draw, self.classes, self.width, 0.2)
        match self.loss:
            case "cross_entropy" | "functional_cross_entropy":
                return [logits(True), logits(False).argmax(1)]
            case "pseudo_label_loss" | "soft_pseudo_label_loss":
                return [logits(True), logits(False), THRESHOLD]
            case "head_pseudo_label_loss":
                return [hidden(True), weight(True), hidden(False), weight(False), THRESHOLD]
            case "discrepancy":
                return [logits(True), logits(True)]
            case "consistency_loss":
                return [logits(True), logits(False)]
            case "masked_kl":
                return [logits(True), logits(False), logits(False)[:, 0] > 0]
            case "smoothed_cross_entropy":
                return [logits(True), logits(False).argmax(1), logits(False).flatten()[: self.classes].abs()]
            case _:
                return [logits(True)]


def trained(inputs: list[Any]) -> list[Tensor]:
    return [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]


def loss_of(result: Tensor | kernels.PseudoLabels) -> Tensor:
    return result if isinstance(result, Tensor) else result.loss


def _pseudo_label_loss(student: Tensor, teacher: Tensor, threshold: float) -> Tensor:
    confidence, labels = teacher.softmax(1).max(1)
    return (F.cross_entropy(student, labels, reduction="none") * (confidence >= threshold)).mean()


def _through_heads(pseudo_label_loss: Loss) -> Loss:
    def head_loss(
        hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, threshold: float
    ) -> Tensor:
        teacher = F.linear(F.normalize(teacher_hidden), teacher_weight) * 20
        return pseudo_label_loss(F.linear(F.normalize(hidden), weight) * 20, teacher, threshold)

    return head_loss


def _entropy(logits: Tensor) -> Tensor:
    log_probs = logits.log_softmax(1)
    return -(log_probs.exp() * log_probs).sum(1).mean()


# The fewest operations that a trainer would write. Our references guard more, so are slower and no baseline.
EAGER: dict[str, Loss] = {
    "cross_entropy": lambda logits, target: F.cross_entropy(logits, target),
    "pseudo_label_loss": _pseudo_label_loss,
    "head_pseudo_label_loss": _through_heads(_pseudo_label_loss),
    "discrepancy": lambda a, b: (a.softmax(1) - b.softmax(1)).abs().mean(),
    "entropy": _entropy,
    "consistency_loss": lambda student, teacher: F.mse_loss(student.softmax(1), teacher.softmax(1)),
}


def _soft_pseudo_label_loss(student: Tensor, teacher: Tensor, threshold: float) -> Tensor:
    mask = teacher.softmax(1).max(1).values >= threshold
    return (F.cross_entropy(student, (teacher / 0.5).softmax(1), reduction="none") * mask).mean()


def _masked_kl(student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
    return (F.kl_div(student.log_softmax(1), teacher.softmax(1), reduction="none").sum(1) * mask).mean()


# Ours, then the eager lines.
PAIRS: dict[str, tuple[Callable[..., Any], Loss]] = {
    name: (getattr(kernels, name), lines) for name, lines in EAGER.items()
}
PAIRS |= {
    "functional_cross_entropy": (kernels.functional.cross_entropy, EAGER["cross_entropy"]),
    "smoothed_cross_entropy": (
        partial(kernels.functional.cross_entropy, label_smoothing=0.1),
        partial(F.cross_entropy, label_smoothing=0.1),
    ),
    "soft_pseudo_label_loss": (
        partial(kernels.pseudo_label_loss, soft=True, label_temperature=0.5),
        _soft_pseudo_label_loss,
    ),
    "masked_kl": (partial(kernels.consistency_loss, kind="kl"), _masked_kl),
}
SEGMENTATION = [
    Case(loss, 8, 19, pixels=(512, 1024))
    for loss in ("pseudo_label_loss", "functional_cross_entropy", "consistency_loss")
]


def _liger(loss: str) -> Loss:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    summed = LigerCrossEntropyLoss(reduction="sum")

    def pseudo_label_loss(student: Tensor, teacher: Tensor, threshold: float) -> Tensor:
        confidence, labels = teacher.softmax(1).max(1)
        return summed(student, torch.where(confidence >= threshold, labels, -100)) / len(student)

    if loss == "cross_entropy":
        return LigerCrossEntropyLoss()
    return pseudo_label_loss if loss == "pseudo_label_loss" else _through_heads(pseudo_label_loss)


def contenders(case: Case, device: torch.device) -> list[str]:
    if device.type != "cuda":
        return ["eager", "fastecb"]
    is_ligers = (
        case.loss in ("cross_entropy", "pseudo_label_loss", "head_pseudo_label_loss") and not case.pixels
    )
    has_liger = is_ligers and importlib.util.find_spec("liger_kernel")
    return ["compile", "eager", "fastecb", *["liger"] * bool(has_liger)]


def make_step(case: Case, contender: str, inputs: list[Any]) -> Callable[[], tuple[Tensor, ...]]:
    """One forward and backward, which returns the loss and the gradients."""
    if contender == "compile":
        torch.compiler.reset()  # each size gets kernels of its own, and none meets the recompile limit
        function = torch.compile(PAIRS[case.loss][1], fullgraph=True, dynamic=False)
    elif contender == "liger":
        function = _liger(case.loss)
    else:
        function = PAIRS[case.loss][contender == "eager"]
    leaves = trained(inputs)

    def step() -> tuple[Tensor, ...]:
        loss = loss_of(function(*inputs))
        return loss, *torch.autograd.grad(loss, leaves)

    return step
