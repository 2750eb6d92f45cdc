"""The dtypes of a run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fastecb.data_pipeline.errors import InputError

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


def has_bf16(device: torch.device) -> bool:
    """In hardware: emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def resolve_precision(setting: str, device: torch.device) -> str:
    if setting == "auto":
        return "bf16" if has_bf16(device) else "fp32"
    if setting == "bf16" and device.type == "cuda" and not has_bf16(device):
        raise InputError("This GPU has no bf16: set runtime.precision=fp32")
    return setting


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    if dtype != torch.bfloat16:
        return nullcontext()
    # A cached cast would outlive the update that changes its weight.
    return torch.autocast(device.type, dtype, cache_enabled=False)


@contextmanager
def whole_float32(device: torch.device) -> Iterator[None]:
    """Without TF32, which would make a GPU's answers differ from a CPU's and from the exported model's."""
    backends: Any = torch.backends
    operations = {
        "cuda": (backends.cudnn.conv, backends.cuda.matmul),
        "cpu": (backends.mkldnn.conv, backends.mkldnn.matmul),
    }[device.type]
    lowered = [(one, one.fp32_precision) for one in operations if one.fp32_precision not in ("none", "ieee")]
    for operation, _ in lowered:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operation, before in lowered:
            operation.fp32_precision = "none"  # so that it follows torch's general setting, if it did
            if operation.fp32_precision != before:
                operation.fp32_precision = before
