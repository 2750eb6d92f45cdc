"""The versions and the hardware that a result or a benchmark came from."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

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
        "timm": version("timm"),  # importing it takes seconds
    }


def hardware(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return {"device": gpu.name, "memory_gb": round(gpu.total_memory / 1e9, 1)}
    return processor() | {"threads": torch.get_num_threads()}


def processor() -> dict[str, Any]:
    """A virtual machine may give only the brand, so AMD's generation is read from the family."""
    facts = dict(re.findall(r"(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text().partition("\n\n")[0]))
    name, flags = facts.get("model name", platform.machine()), facts.get("flags", "").split()
    family, model = int(facts.get("cpu family", 0)), int(facts.get("model", 0))
    bf16, vnni = "avx512_bf16" in flags, "avx512_vnni" in flags or "avx_vnni" in flags
    zen = {23: 2 if model >= 48 else 1, 25: 4 if bf16 else 3, 26: 5}.get(family)
    if zen and facts["vendor_id"] == "AuthenticAMD":
        name += f" (Zen {zen})"
    return {"device": name, "family": family, "model": model, "bf16": bf16, "vnni": vnni}
