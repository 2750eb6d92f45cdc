"""`make gpu-check`: measures and tests the GPU path offline, on images and weights that it makes.

The headline comes first. Each part runs in a process of its own and is saved as it goes, and the same
command goes on from where the time limit stopped it.
"""

import argparse
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any

import torch

from fastecb.data_pipeline.workers import usable_cores
from fastecb.engine.bench.apart import Failed, OutOfTime, run_apart
from fastecb.engine.bench.ladder import ADAPT_FIRST, BATCH_SIZE, HEADLINE, NAMES, PEER, Heat, Ladder, heats
from fastecb.engine.bench.results import MINUTES, origin, read_results, write_results

HERE = Path(__file__).parent
PARTS = (
    "headline", "peer", "traces", "profile", "training", "resnet34", "losses",
    "tests", "capture", "precision", "distributed", "resnet50", "feeding",
)  # fmt: skip
# The first two are the start of `resnet34`, whose figures stand at the top of the file.
LADDERS = {"headline": "resnet34", "peer": "resnet34", "resnet34": "resnet34", "resnet50": "resnet50"}
# These time nothing, so they can share a large GPU.
SIDE_BY_SIDE = ("capture", "precision", "distributed")
WORKER = "benchmarks.gpu_parts:run"


class Check:
    def __init__(self, options: argparse.Namespace, device: torch.device, deadline: float) -> None:
        self.options, self.device, self.deadline, self.toy = options, device.type, deadline, options.toy
        self.origin, self._saving = origin(device, HERE), Lock()
        name = re.sub(r"\W+", "-", self.origin["hardware"]["device"].lower()).strip("-")
        folder = options.out or (Path("build") if self.toy else HERE / "results")
        self.path = folder / f"{'rehearsal' if self.toy else name}.json"
        self.results = read_results(self.path, self.origin)
        self.statuses: dict[str, dict[str, Any]] = self.results.setdefault("parts", {})
        memory = self.origin["hardware"].get("memory_gb", 0)
        self.at_once = min(4, usable_cores()) if memory > 70 else 1

    def ladder(self, part: str) -> Ladder:
        options, cnn = self.options, LADDERS[part]
        # A rehearsal on a CPU takes the GPU's rungs.
        kind, bf16 = "cuda" if self.toy else self.device, self.origin["hardware"].get("bf16", True)
        chosen: list[Heat] = heats(kind, bf16, options.rungs, options.phases)
        if part != cnn:
            chosen = [("adapt", HEADLINE if part == "headline" else PEER)]
        elif part == "resnet50" and kind == "cuda" and not options.rungs:
            chosen = [heat for heat in chosen if heat[1] in (HEADLINE, PEER)]
        record = self.results if cnn == "resnet34" else self.results.setdefault(cnn, {})
        workload = {"cnn": cnn, "batch_size": BATCH_SIZE[self.device], "toy": self.toy}
        return Ladder(record, workload, self.device, chosen, options.turns, counts=part == cnn)

    def is_done(self, part: str) -> bool:
        if part in LADDERS:
            return not self.ladder(part).left()
        return bool(self.statuses.get(part, {}).get("passed"))

    def is_trouble(self, part: str) -> bool:
        """It failed or may hang, so it must not take the others' time again."""
        status = self.statuses.get(part, {})
        return "error" in status or status.get("stops", 0) > 1

    def forget(self, parts: list[str]) -> None:
        """A ladder's parts share their figures, so they go together."""
        ladders = {LADDERS.get(part) for part in parts} - {None}
        gone = {*parts, *(part for part, cnn in LADDERS.items() if cnn in ladders)}
        for key in list(self.results):
            is_of_resnet34 = key not in (*self.origin, *PARTS, "parts")
            if key in gone or (is_of_resnet34 and "resnet34" in gone):
                del self.results[key]
        for part in gone:
            self.statuses.pop(part, None)

    def tell(self, line: str) -> None:
        with self._saving:
            write_results(self.path, self.results)
            print(line, flush=True)

    def run(self, part: str) -> bool:
        """Whether it passed. One that the time limit stops has not."""
        start, before = time.monotonic(), self.statuses.get(part, {})
        if start >= self.deadline:
            return False
        status: dict[str, Any] = {"passed": False}
        found: dict[str, Any] = {}
        try:
            if part in LADDERS:
                self._climb(part)
            else:
                [found[part]] = run_apart(WORKER, part, self.device, self.toy, deadline=self.deadline)
            status["passed"], outcome = True, "passed"
        except Failed as error:
            print(error.log[-20_000:], file=sys.stderr)
            status["error"], outcome = str(error), f"FAILED ({error})"
        except OutOfTime:
            status["stops"], outcome = before.get("stops", 0) + 1, "stopped"
        seconds = round(time.monotonic() - start)
        with self._saving:
            self.results |= found
            self.statuses[part] = status | {"seconds": seconds + before.get("seconds", 0)}
        self.tell(f"{part}: {outcome} after {seconds} s")
        return status["passed"]

    def _climb(self, part: str) -> None:
        ladder = self.ladder(part)
        compiles = any(job[:3] == ("time", "adapt", "autocast_compile") for job in ladder.left())
        if compiles and self.at_once > 1 and not self.toy:
            if ladder.heats[0][1] == HEADLINE:  # which must not wait for the compiler
                replace(ladder, heats=ladder.heats[:1], counts=False).climb(self.deadline, self.tell)
            with ThreadPoolExecutor(self.at_once) as pool:
                shapes = ("vit", 32), ("vit", 64), ("cnn", 64), ("cnn", 96)
                list(pool.map(lambda shape: self._compile(LADDERS[part], *shape), shapes))
        ladder.climb(self.deadline, self.tell)
        if ladder.failures:
            raise Failed("; ".join(f"{place}: {error}" for place, error in ladder.failures.items()))

    def _compile(self, *shape: object) -> None:
        """Fills the compiler's cache for one encoder and batch of `autocast_compile`."""
        with suppress(Failed):  # the rung will meet the same error, and report it
            list(run_apart("benchmarks.gpu_parts:compile_ahead", *shape, deadline=self.deadline))

    def run_all(self, parts: list[str]) -> bool:
        if all(map(self.is_done, parts)):
            self.forget(parts)
        left = sorted((part for part in parts if not self.is_done(part)), key=self.is_trouble)
        passed: dict[str, bool] = {}
        for part in left:
            if part in SIDE_BY_SIDE and part not in passed and self.at_once > 1:
                together = [other for other in left if other in SIDE_BY_SIDE]
                with ThreadPoolExecutor(self.at_once) as pool:
                    passed |= zip(together, pool.map(self.run, together), strict=True)
            elif part not in passed:
                passed[part] = self.run(part)
        for phase in ADAPT_FIRST:
            for name, ratios in self.results.get(f"{phase}_speedup", {}).items():
                against = ", ".join(f"{ratio:.2f}x as fast as {other}" for other, ratio in ratios.items())
                taken = self.results[f"{phase}_step_ms"][name]
                print(f"ResNet-34, {phase}: {name} {taken:,.1f} ms, {against}")
        if undone := [part for part in left if not passed[part]]:
            print(f"Failed or left to do: {', '.join(undone)}. The same command goes on with them.")
        print(f"The results are in {self.path}")
        return not undone


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"by default all: {' '.join(PARTS)}")
    add("--minutes", type=float, default=MINUTES, help="the time limit (default: %(default)g)")
    add("--rung", dest="rungs", action="append", default=[], choices=NAMES, help="time only these rungs")
    add("--phase", dest="phases", action="append", default=[], choices=ADAPT_FIRST, help="only this phase")
    add("--turns", type=int, default=0, help="by default 5 on a GPU and 3 on a CPU")
    add("--toy", action="store_true", help="run at toy size, and write to build/")
    add("--cpu", action="store_true", help="measure on the CPU: for resnet34 and resnet50")
    add("--rehearse", action="store_true", help="the same as --toy --cpu")
    add("--out", type=Path, help="the folder for <device>.json")
    options = parser.parse_intermixed_args(arguments)
    options.toy, options.cpu = options.toy or options.rehearse, options.cpu or options.rehearse
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if not options.minutes > 0 or options.turns < 0:
        parser.error("--minutes and --turns must be above 0")
    if not options.cpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. `make gpu-check ARGS=--rehearse` runs at toy size on the CPU.")
    return options


def main() -> None:
    options = parse()
    device = torch.device("cpu" if options.cpu else "cuda")
    check = Check(options, device, time.monotonic() + 60 * options.minutes)
    sys.exit(not check.run_all([part for part in PARTS if part in (options.parts or PARTS)]))


if __name__ == "__main__":
    main()
