"""The supervised warm-up: each branch learns the labelled images on its own."""

from functools import partial

from fastecb.engine.methods.parts.head_losses import head_cross_entropy
from fastecb.engine.stages.base import Batch, Stage, Step


class WarmUp(Stage):
    name, title = "warmup", "warm-up"
    trains_vit = True

    def step(self, step: Step, batch: Batch) -> None:
        def supervise(role: str) -> None:
            encoder, head = step.branches[role]
            loss = head_cross_entropy(head, encoder(batch.labeled), batch.labels)
            step.update(f"supervised_{role}", loss, encoder, head)

        if "vit" in step.branches:
            step.independently(partial(supervise, "cnn"), partial(supervise, "vit"))
        else:
            supervise("cnn")
