"""The warm-up step: each branch learns the labelled images on its own."""

from functools import partial

from fastecb.engine.methods.base import Batch, Step
from fastecb.engine.methods.parts.head_losses import head_cross_entropy


def warm_up(step: Step, batch: Batch) -> None:
    def supervise(role: str) -> None:
        encoder, head = step.branches[role]
        loss = head_cross_entropy(head, encoder(batch.labeled), batch.labels)
        step.update(f"supervised_{role}", loss, encoder, head)

    if "vit" in step.branches:
        step.independently(partial(supervise, "cnn"), partial(supervise, "vit"))
    else:
        supervise("cnn")
