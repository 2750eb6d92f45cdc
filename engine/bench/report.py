"""`fastecb bench`: the ladder on this machine, as Markdown that can be pasted into a bug report."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.survey import cache_folder
from fastecb.engine.bench.apart import OutOfTime
from fastecb.engine.bench.ladder import ADAPT_FIRST, BATCH_SIZE, NAMES, Ladder, heats
from fastecb.engine.bench.results import MINUTES, origin, read_results, write_results
from fastecb.engine.distributed.world import choose_device
from fastecb.engine.models.precision import has_bf16

NETS = {"resnet34": "ResNet-34", "resnet50": "ResNet-50"}
LARGEST_BATCH = 1024
_PHASES = {"adapt": "Adaptation", "warmup": "Warm-up"}


def ladder_table(record: dict[str, Any]) -> str:
    """A row for each rung in a `Ladder`'s record, then our ratios and what failed."""
    rows: dict[str, dict[str, Any]] = {name: {} for name in NAMES}
    notes = []
    for phase, title in _PHASES.items():
        for name, (least, most) in record.get(f"{phase}_spread_ms", {}).items():
            rows[name][f"{title}, ms"] = f"{record[f'{phase}_step_ms'][name]:.1f} ({least:.1f} to {most:.1f})"
        for name in ("fastecb", "fastecb_fp32"):
            if ratios := record.get(f"{phase}_speedup", {}).get(name):
                against = [f"{ratio:.2f}x as fast as `{other}`" for other, ratio in ratios.items()]
                notes.append(f"- {title}: `{name}` is {' and '.join(against)}.")
    for key, title in (("adapt_launches", "Launches"), ("adapt_peak_memory_gb", "Peak GB")):
        for name, value in record.get(key, {}).items():
            rows[name][title] = value
    ours, peak = record.get("adapt_step_ms", {}).get("fastecb"), record.get("matmul_peak_tflops")
    if ours and peak and "adapt_tflop" in record:
        share = record["adapt_tflop"] / ours * 1e3 / peak
        notes.append(f"- Our adaptation step runs at {share:.0%} of the measured peak, {peak:.0f} TFLOP/s.")
    for place, error in record.get("failures", {}).items():
        notes.append(f"- {place} failed: `{error.replace('`', chr(39))}`")
    columns = dict.fromkeys(title for row in sorted(rows.values(), key=len, reverse=True) for title in row)
    shown = [{"Rung": f"`{name}`"} | columns | row for name, row in rows.items() if row]
    table = tabulate(shown, "keys", "github", disable_numparse=True, missingval="-")
    return "\n\n".join(filter(None, (table, "\n".join(notes))))


def bench(
    cnn: str, batch_size: int | None, device: str, *, toy: bool = False, minutes: float = MINUTES,
    rungs: Sequence[str] = (), phases: Sequence[str] = (), tell: Callable[[str], None] = print,
) -> tuple[str, bool]:  # fmt: skip
    """The report, and whether it is whole. A ladder that was stopped goes on from the cache folder."""
    deadline = time.monotonic() + 60 * minutes
    choices = ("--cnn", [cnn], NETS), ("--rung", rungs, NAMES), ("--phase", phases, ADAPT_FIRST)
    for option, given, known in choices:
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"{option} must be one of {', '.join(known)}, not {unknown[0]!r}")
    if batch_size is not None and not 1 <= batch_size <= LARGEST_BATCH:
        raise InputError(f"--batch-size must be from 1 to {LARGEST_BATCH}, not {batch_size}")
    if not minutes > 0:
        raise InputError(f"--minutes must be above 0, not {minutes}")
    chosen = choose_device(device)
    workload = {"cnn": cnn, "batch_size": batch_size or BATCH_SIZE[chosen.type], "toy": toy}
    path = Path(cache_folder(None), f"bench-{chosen.type}-{'-'.join(map(str, workload.values()))}.json")
    record = read_results(path, origin(chosen) | {"rungs": list(rungs), "phases": list(phases)})
    ladder = Ladder(record, workload, chosen.type, heats(chosen.type, has_bf16(chosen), rungs, phases))

    def save(line: str) -> None:
        write_results(path, record)
        tell(line)

    try:
        ladder.climb(deadline, save)
        path.unlink(missing_ok=True)
        stopped = ""
    except OutOfTime:
        stopped = f"Stopped at the limit of {minutes:g} minutes. The same command goes on from here."
    sizes = record.get("sizes", workload) | {"precision": record.get("precision"), "turns": ladder.turns}
    facts = {"Hardware": record["hardware"], "Versions": record["versions"], "Workload": sizes}
    lines = [f"- {title}: {', '.join(f'{k} {v}' for k, v in each.items())}" for title, each in facts.items()]
    text = "\n\n".join(filter(None, ("\n".join(lines), ladder_table(record), stopped)))
    return text, not (stopped or ladder.failures)
