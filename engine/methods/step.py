"""All that a method may know of the engine. It hides devices, ranks, precision, graphs and logging."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import torch
from torch import nn

from fastecb.engine.models.encoder import Encoder
from fastecb.engine.models.heads import Head

# The validation and test images are not among them, so no method can learn from their labels.
SetName = Literal["source", "labeled_target", "unlabeled"]
# "chosen" is a second draw from the unlabelled images.
DrawnSet = SetName | Literal["chosen"]


class Sizes(NamedTuple):
    """Of the task: classes, the width of an encoder's features, and the images in each set."""

    classes: int
    features: int
    source: int
    labeled_target: int
    unlabeled: int


class Branch(NamedTuple):
    encoder: Encoder
    head: Head

    def __call__(self, *views: torch.Tensor) -> torch.Tensor:
        """The logits of the views, as one batch."""
        return self.head(self.encoder(*views))


class Networks(Protocol):
    branches: dict[str, Branch]
    # The parts of the branches "vit" and "cnn".
    vit: Encoder
    cnn: Encoder
    vit_head: Head
    cnn_head: Head
    modules: nn.ModuleDict
    sizes: Sizes
    # What `Method.state` declared. Assigning to an entry writes into it.
    state: dict[str, torch.Tensor]
    # The steps of the phase that are done, and their share of it. A graph would freeze a Python number.
    number: torch.Tensor
    progress: torch.Tensor


class Step(Networks, Protocol):
    def update(self, name: str, loss: torch.Tensor, *modules: Encoder | nn.Module) -> None:
        """One update of `modules`, and no others, on `loss`: a mean over rows, or over gathered rows."""

    def record(self, name: str, value: torch.Tensor) -> None:
        """Log the mean of `value`."""

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """One set's rows from the whole batch, whatever the number of ranks, with their gradient."""

    def share_of(self, rows: torch.Tensor) -> torch.Tensor:
        """The rows that this rank gave to `gather`."""

    def independently[First, Second](
        self, first: Callable[[], First], second: Callable[[], Second]
    ) -> tuple[First, Second]:
        """Run two parts of a step that share no module."""


class Pause(Networks, Protocol):
    """What a periodic hook gets: networks in eval mode, no gradient kept, and values free to read back."""

    def over(self, images: SetName, read: Callable[[torch.Tensor], torch.Tensor] | Branch) -> torch.Tensor:
        """What `read` gives for the plain view of every image of a set, a row each and in order."""

    def labels(self, images: Literal["source", "labeled_target"]) -> torch.Tensor: ...

    def start_again(self, origin: str) -> None:
        """Give the CNN the weights of the branch `origin`, remake the extra modules, and clear momentum."""

    @property
    def labels_left(self) -> int:
        """How many more labels a method that `asks_for_labels` may have."""

    def askable(self) -> torch.Tensor:
        """The unlabelled images whose labels are known, have not been asked for and select no weights."""

    def ask(self, images: torch.Tensor) -> torch.Tensor:
        """The labels of some of those, which then leave the test set."""
