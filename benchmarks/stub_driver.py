"""Sends CPU tensors down the GPU's launch path, to a driver that does nothing. For timing the host alone.

Triton's dispatch, compiler and C launcher are the real ones. No kernel runs, so results hold no values.
"""

import ctypes
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.nvidia import driver as nvidia


def install(folder: Path) -> None:
    """This cannot be undone, so it needs a process of its own."""
    names = set(re.findall(r"\bcu[A-Z]\w+", Path(nvidia.__file__).with_suffix(".c").read_text()))
    source = "".join(f"int {name}{end}() {{ return 0; }}\n" for name in names for end in ("", "_v2"))
    library = folder / "libcuda.so.1"
    command = ["cc", "-xc", "-", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", str(library)]
    subprocess.run(command, input=source, text=True, check=True)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder))

    class Stream:
        cuda_stream = 0

        def __init__(self, **_: Any) -> None:
            pass

    stand_ins: list[tuple[Any, str, Any]] = [
        (torch.Tensor, "is_cuda", True),
        (torch.Tensor, "is_cpu", False),
        (torch._C, "_cuda_getDevice", lambda: -1),  # what a CPU tensor's get_device() gives
        (torch._C, "_cuda_getCurrentRawStream", lambda device: 0),
        (torch._C, "_cuda_getCurrentStream", lambda device: (0, 0, 0)),
        (torch.cuda, "Stream", Stream),
        (torch.cuda, "_initialized", True),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "get_device_capability", lambda device: (9, 0)),
    ]
    for owner, name, value in stand_ins:
        setattr(owner, name, value)
    driver = nvidia.CudaDriver()
    driver.utils.get_device_properties = lambda device: {"max_shared_mem": 2**17}
    driver.utils.load_binary = lambda *_: (1, 1, 0, 0, 1024)
    driver.utils.unload_module = lambda module: None
    triton.runtime.driver.set_active(driver)
