"""No adaptation: the CNN branch goes on with the labelled images alone. In SSDA the field calls it S+T."""

from fastecb.engine.methods.base import Batch, Method, NoSettings, Step
from fastecb.engine.methods.parts.head_losses import head_cross_entropy


class SourceOnly(Method):
    Settings = NoSettings
    unlabeled_views = ()

    def adapt(self, step: Step, batch: Batch) -> None:
        loss = head_cross_entropy(step.cnn_head, step.cnn(batch.labeled), batch.labels)
        step.update("supervised_cnn", loss, step.cnn, step.cnn_head)
