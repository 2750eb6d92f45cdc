"""The error for a mistake that the user can mend, and how to tell that memory ran out."""

import errno
import re

_HOST_EXHAUSTED = r"DefaultCPUAllocator|Cannot allocate memory|bad_alloc|Failed to allocate memory"
_DEVICE_EXHAUSTED = r"out of memory|_ALLOC_FAILED|cudaErrorMemoryAllocation|Can't allocate"


class InputError(Exception):
    """Its message names the cause, and the command line prints it with no traceback."""


def exhausted_memory(error: BaseException | None) -> str | None:
    """Whose memory ran out, if that caused `error`: "This machine" or "The GPU"."""
    while error is not None:
        # Most failed allocations are RuntimeErrors, so only the text tells. A file's name must not count.
        text = "" if isinstance(error, InputError | OSError) else str(error)
        on_host = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
        if on_host or re.search(_HOST_EXHAUSTED, text):
            return "This machine"
        if re.search(_DEVICE_EXHAUSTED, text):
            return "The GPU"
        error = error.__cause__
    return None
