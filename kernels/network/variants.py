"""The forms of the encoders' kernels between which only a timing on the GPU can choose."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Variant(NamedTuple):
    """No field changes a result by more than its rounding."""

    # Wider tiles read longer runs of memory, and leave each program more partial sums to add up.
    norm_columns: int = 32
    norm_warps: int = 16
    norm_programs_per_multiprocessor: int = 1
    folded_stem: bool = True


DEFAULT_VARIANT = Variant()
_current = DEFAULT_VARIANT


def current_variant() -> Variant:
    return _current


@contextmanager
def using_variant(variant: Variant) -> Iterator[None]:
    """It holds on every thread: autograd has its own."""
    global _current
    before, _current = _current, variant
    try:
        yield
    finally:
        _current = before
