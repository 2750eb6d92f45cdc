"""`fastecb bench`: the ladder on this machine, as Markdown that can be pasted into a bug report."""

from collections.abc import Callable
from typing import Any

from tabulate import tabulate

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.bench import ladder
from fastecb.engine.bench.workload import Workload
from fastecb.engine.distributed.world import World, choose_device
from fastecb.engine.runs.environment import hardware, versions

NETS = {"resnet34": "ResNet-34", "resnet50": "ResNet-50"}
_PHASES = {"warmup": "Warm-up", "adapt": "Adaptation"}


def ladder_table(result: dict[str, Any]) -> str:
    """A row for each rung of what `ladder.measure` returned."""
    rows = []
    for name in dict.fromkeys(name for phase in _PHASES for name in result[f"{phase}_step_ms"]):
        row = {"Rung": f"`{name}`"}
        for phase, title in _PHASES.items():
            median, spread = (result[f"{phase}_{key}_ms"].get(name) for key in ("step", "spread"))
            row[f"{title}, ms"] = f"{median:.1f} ({spread[0]:.1f} to {spread[1]:.1f})" if spread else "failed"
        for key, title in (("adapt_launches", "Launches"), ("adapt_peak_memory_gb", "Peak GB")):
            if key in result:
                row[title] = result[key].get(name)
        rows.append(row)
    table = tabulate(rows, "keys", "github", disable_numparse=True, missingval="-")
    if "adapt_share_of_peak" not in result:
        return table
    peak = f"the measured matmul peak of {result['matmul_peak_tflops']:.0f} TFLOP/s"
    return f"{table}\n\nOur adaptation step runs at {result['adapt_share_of_peak']:.0%} of {peak}."


def bench(
    cnn: str, batch_size: int | None, device: str, *, toy: bool = False, tell: Callable[[str], None] = print
) -> tuple[str, bool]:
    """The report, and whether every rung ran. One that fails is named with its error, and the rest go on."""
    if cnn not in NETS:
        raise InputError(f"--cnn must be {' or '.join(NETS)}, not {cnn!r}")
    if batch_size is not None and not 1 <= batch_size <= ladder.LARGEST_BATCH:
        raise InputError(f"--batch-size must be from 1 to {ladder.LARGEST_BATCH}, not {batch_size}")
    world = World(choose_device(device))
    on_gpu = world.device.type == "cuda"
    workload = Workload(cnn, batch_size or (Workload.batch_size if on_gpu else ladder.CPU_BATCH), toy)
    failures: dict[str, str] = {}
    names = ladder.GPU_LADDER if on_gpu else ladder.CPU_LADDER
    result = ladder.measure(workload, world, names, failures=failures, tell=tell)
    facts = {
        "Hardware": hardware(world.device),
        "Versions": versions(),
        "Workload": result["sizes"] | {"turns": result["turns"]},
    }
    lines = [f"- {title}: {', '.join(f'{k} {v}' for k, v in each.items())}" for title, each in facts.items()]
    errors = [f"- {place} failed: `{error.replace('`', chr(39))}`" for place, error in failures.items()]
    return "\n\n".join(
        filter(None, ("\n".join(lines), ladder_table(result), "\n".join(errors)))
    ), not failures
