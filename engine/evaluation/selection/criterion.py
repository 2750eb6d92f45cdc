"""What a criterion is, and all that it may know. Test labels are no part of that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from fastecb.engine.evaluation.scoring import Scores


class Outputs(NamedTuple):
    """A branch's, for the same sample of unlabelled target images each time."""

    features: Tensor
    probabilities: Tensor


@dataclass
class Candidate:
    """The weights at the end of a stage of the warm-up, or at a validation during adaptation."""

    validation: Scores
    # A pass of "cnn" or "vit" over the sample, which is made only if a criterion asks.
    read: Callable[[str], Outputs]

    @cached_property
    def cnn(self) -> Outputs:
        return self.read("cnn")

    @cached_property
    def vit(self) -> Outputs:
        return self.read("vit")


# The highest merit is selected, and a tie goes to the further adapted. With none, the last step is.
Criterion = Callable[[Candidate], float | None]
