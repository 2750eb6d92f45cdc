"""One branch teaching another with its confident labels."""

import torch

from fastecb.engine.methods.step import Branch, Step
from fastecb.engine.models.heads import LOGIT_SCALE, Head
from fastecb.kernels import head_pseudo_label_loss


def teach(
    step: Step,
    name: str,
    student: Branch,
    strong: torch.Tensor,
    teacher: Head,
    weak: torch.Tensor,
    tau: float,
) -> None:
    """Update `student` on its features `strong`, towards what the head `teacher` makes of `weak`."""
    head = student.head
    pseudo = head_pseudo_label_loss(
        head.fc1(strong), head.fc2.weight, teacher.fc1(weak).detach(), teacher.fc2.weight.detach(),
        tau, scale=LOGIT_SCALE,
    )  # fmt: skip
    step.record(f"kept/{name}", pseudo.mask)
    step.update(name, pseudo.loss, *student)
