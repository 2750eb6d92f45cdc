"""The candidates for a faster step, and the choice among them by their times."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fastecb.engine.execution.fast_path import FastPath

DEFAULT, ONE_STREAM = "default", "one_stream"
# Changes to the kernels' variant, the cheapest to try first.
VARIANTS: dict[str, dict[str, Any]] = {
    "vendor_stem": {"folded_stem": False},
    "wide_norm_tiles": {"norm_columns": 64},
    "small_norm_programs": {"norm_warps": 8, "norm_programs_per_multiprocessor": 3},
}
CANDIDATES = (ONE_STREAM, *VARIANTS)

LIMIT_SECONDS = 60
# A trial that compiles kernels takes far longer than those before it, which did not.
COMPILING_SECONDS = 25
# Any less could be noise.
LEAST_GAIN = 0.01


def with_winners(path: FastPath, winners: Sequence[str]) -> FastPath:
    changes = {field: value for name in winners for field, value in VARIANTS.get(name, {}).items()}
    streams = path.streams and ONE_STREAM not in winners
    return replace(path, streams=streams, variant=path.variant._replace(**changes))


def choose(
    candidates: Sequence[str], step_ms: Callable[[list[str]], float | None], clock: Callable[[], float]
) -> tuple[list[str], dict[str, float | None]]:
    """The winners, and the times of those that were tried, each on top of the winners before it.

    `step_ms` gives None for a step that cannot run.
    """
    start = began = clock()
    best, longest = step_ms([]), 0.0
    winners: list[str] = []
    times = {DEFAULT: best}
    for name in candidates:
        now = clock()
        longest, began = max(longest, now - began), now
        if best is None or now - start + max(longest, COMPILING_SECONDS) >= LIMIT_SECONDS:
            break
        times[name] = found = step_ms([*winners, name])
        if found is not None and found < best * (1 - LEAST_GAIN):
            winners, best = [*winners, name], found
    return winners, times
