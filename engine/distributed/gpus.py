"""Whether this build of PyTorch has code that a GPU can run."""

import re

import torch

from fastecb.data_pipeline.errors import InputError

Capability = tuple[int, int]
# `sm` is a binary and `compute` is PTX. A suffix ties either to one chip (a) or to one family (f).
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")


def _runs_on(gpu: Capability, kind: str, built: Capability, suffix: str) -> bool:
    if suffix == "a":
        return gpu == built
    # The driver compiles PTX for any later GPU; a binary runs only within its major version.
    return gpu >= built and (gpu[0] == built[0] or (kind == "compute" and not suffix))


def check_gpu(index: int) -> None:
    matches = filter(None, map(_ARCHITECTURE.fullmatch, torch.cuda.get_arch_list()))
    builds = [(match[1], (int(match[2]), int(match[3])), match[4]) for match in matches]
    gpu = torch.cuda.get_device_capability(index)
    if not builds or any(_runs_on(gpu, *build) for build in builds):
        return
    supported = sorted({built for _, built, _ in builds})
    age = "an older" if gpu < supported[0] else "another"
    raise InputError(
        f"GPU {index}, {torch.cuda.get_device_name(index)}, has compute capability {gpu[0]}.{gpu[1]}, but "
        f"PyTorch {torch.__version__} is built for {', '.join(f'{a}.{b}' for a, b in supported)}. "
        f"Install a PyTorch built for {age} CUDA version that has this GPU "
        "(https://pytorch.org/get-started/locally/), choose another GPU with CUDA_VISIBLE_DEVICES, "
        "or hide all with CUDA_VISIBLE_DEVICES= to use the CPU."
    )
