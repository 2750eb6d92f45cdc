"""The losses as modules, which hold their options. A tensor among those is a buffer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fastecb.kernels import functional
from fastecb.kernels.losses.consistency import consistency_loss
from fastecb.kernels.losses.cross_entropy import cross_entropy
from fastecb.kernels.losses.discrepancy import discrepancy
from fastecb.kernels.losses.entropy import entropy
from fastecb.kernels.losses.head import head_pseudo_label_loss
from fastecb.kernels.losses.pseudo_label import pseudo_label_loss


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, fused."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(
            input, target, self.weight, None, self.ignore_index, None, self.reduction, self.label_smoothing
        )


class _Loss(nn.Module):
    """Options are attributes, and those given to a call take their place for that call."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        super().__init__()
        self._function, self._names = function, tuple(options)
        for name, value in options.items():
            (self.register_buffer if isinstance(value, Tensor) else self.__setattr__)(name, value)

    def forward(self, *inputs: Tensor, **options: Any) -> Any:
        return self._function(*inputs, **{**{name: getattr(self, name) for name in self._names}, **options})

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name)!r}" for name in self._names if name not in self._buffers
        )


class RowWeightedCrossEntropyLoss(_Loss):
    """`fastecb.kernels.cross_entropy`."""

    def __init__(self) -> None:
        super().__init__(cross_entropy)


class PseudoLabelLoss(_Loss):
    """`pseudo_label_loss`, with any of its keywords."""

    def __init__(self, threshold: float | Tensor, **options: Any) -> None:
        super().__init__(pseudo_label_loss, threshold=threshold, **options)


class HeadPseudoLabelLoss(_Loss):
    """`head_pseudo_label_loss`, with any of its keywords."""

    def __init__(self, threshold: float | Tensor, **options: Any) -> None:
        super().__init__(head_pseudo_label_loss, threshold=threshold, **options)


class ConsistencyLoss(_Loss):
    """`consistency_loss`, with any of its keywords."""

    def __init__(self, kind: str = "mse", **options: Any) -> None:
        super().__init__(consistency_loss, kind=kind, **options)


class DiscrepancyLoss(_Loss):
    def __init__(self, p: int = 1) -> None:
        super().__init__(discrepancy, p=p)


class EntropyLoss(_Loss):
    def __init__(self) -> None:
        super().__init__(entropy)
