"""The versions and the hardware that a result or a benchmark came from."""

import platform
from typing import Any

import timm
import torch
import triton

from fastecb import __version__


def versions() -> dict[str, str | None]:
    return {
        "fastecb": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "triton": triton.__version__,
        "timm": timm.__version__,
    }


def hardware(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return {"device": gpu.name, "memory_gb": round(gpu.total_memory / 1e9, 1)}
    return {"device": torch.cpu.get_capabilities()["cpu_name"], "threads": torch.get_num_threads()}
