"""`make gpu-check`: tests and measures the GPU path offline, on images and weights that it makes.

Each part runs in a process of its own and is saved as it ends, so one crash loses nothing else.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import Any

import torch

from benchmarks import gpu_parts
from fastecb.data_pipeline.atomic import write_text
from fastecb.data_pipeline.workers import usable_cores
from fastecb.engine.distributed.world import World, choose_device
from fastecb.engine.runs.environment import hardware, versions

RESULTS = Path(__file__).parent / "results"
# These time nothing, so they share the GPU while the baseline compiles.
CHECKS = ("tests", "traces", "capture", "precision", "distributed")
TIMED = ("resnet34", "resnet50", "profile", "training", "losses", "feeding")
LONGEST_PART_SECONDS = 1200


def _compilations(parts: list[str]) -> list[str]:
    """Every encoder and batch shape of the `autocast_compile` rung, to be compiled side by side."""
    ladders = [part for part in parts if part.startswith("resnet")]
    vit = [f"resnet34:vit:{rows}" for rows in (32, 64) if ladders]
    return vit + [f"{cnn}:cnn:{rows}" for cnn in ladders for rows in (64, 96)]


def _run_here(part: str, world: World, toy: bool, output: Path) -> None:
    if ":" in part:
        cnn, role, rows = part.split(":")
        gpu_parts.compile_ahead(world, cnn, role, int(rows))
        output.write_text("{}")
    else:
        output.write_text(json.dumps(getattr(gpu_parts, part)(world, toy)))


def _run_apart(part: str, flags: list[str], toy: bool) -> dict[str, Any]:
    start = time.perf_counter()
    # A rehearsal checks our code, and would spend most of its time in the C++ compiler.
    environment = os.environ | ({"TORCH_COMPILE_DISABLE": "1"} if toy else {})
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "part.json"
        command = [sys.executable, "-m", "benchmarks.gpu_check", *flags, "--child", str(output), part]
        try:
            subprocess.run(
                command,
                env=environment,
                capture_output=True,
                text=True,
                check=True,
                timeout=LONGEST_PART_SECONDS,
            )
            result = {"passed": True} | json.loads(output.read_text())
        except subprocess.SubprocessError as error:
            print(getattr(error, "stderr", ""), file=sys.stderr)
            result = {"passed": False, "error": str(getattr(error, "stderr", error))[-1000:]}
    result["seconds"] = round(time.perf_counter() - start)
    print(f"{part}: {'passed' if result['passed'] else 'FAILED'} in {result['seconds']} s", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {' '.join(CHECKS + TIMED)}")
    parser.add_argument("--toy", action="store_true", help="run at toy size, and write to build/")
    parser.add_argument("--rehearse", action="store_true", help="the same as --toy --cpu")
    parser.add_argument("--cpu", action="store_true", help="measure on the CPU: for resnet34 and resnet50")
    parser.add_argument("--out", type=Path, help="the folder for <device>.json")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    parts = options.parts or [*CHECKS, *TIMED]
    toy, on_cpu = options.toy or options.rehearse, options.cpu or options.rehearse
    if not on_cpu and not torch.cuda.is_available():
        parser.error(
            "PyTorch sees no GPU. `make gpu-check ARGS=--rehearse` runs every part at toy size on the CPU."
        )
    world = World(choose_device("cpu" if on_cpu else "cuda"))
    if options.child:
        _run_here(parts[0], world, toy, options.child)
        return
    if unknown := set(parts) - {*CHECKS, *TIMED}:
        parser.error(f"no such part: {', '.join(sorted(unknown))}")

    machine = {"hardware": hardware(world.device), "versions": versions()}
    name = "rehearsal" if toy else re.sub(r"\W+", "-", machine["hardware"]["device"].lower()).strip("-")
    path = (options.out or (Path("build") if toy else RESULTS)) / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    earlier = json.loads(path.read_text()) if path.exists() else {}
    # Parts run one at a time add up, as long as they are of one machine.
    report = earlier if machine.items() <= earlier.items() else machine
    flags, saving = ["--toy"] * toy + ["--cpu"] * on_cpu, Lock()

    def run(part: str) -> bool:
        result = _run_apart(part, flags, toy)
        if ":" not in part:
            with saving:
                status = {key: result.pop(key) for key in ("passed", "seconds", "error") if key in result}
                report.setdefault("parts", {})[part] = status
                report.update(result if part == "resnet34" else {part: result})  # the headline ladder
                write_text(path, json.dumps(report, indent=1) + "\n")
            return status["passed"]
        return True

    # A small GPU has no room for several steps at once.
    side_by_side = 1 if on_cpu or machine["hardware"]["memory_gb"] < 70 else min(11, usable_cores())
    with ThreadPoolExecutor(side_by_side) as pool:
        passed = list(
            pool.map(run, ([] if on_cpu or toy else _compilations(parts)) + [p for p in parts if p in CHECKS])
        )
    passed += [run(part) for part in parts if part in TIMED]
    print(f"Wrote {path}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
