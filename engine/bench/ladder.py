"""Step times from the authors' way up to ours: which rungs take turns, and the record of what they took.

Rungs are timed in heats. In each turn of a heat its rungs run one after another in one process, and a
ratio only ever compares times of the same turn.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple

from fastecb.engine.bench.apart import Failed, run_apart
from fastecb.engine.config.schema import Phase

_OFF = {"lean": False, "fusion": "none", "cuda_graph": False, "streams": False}
# Each rung adds one thing to the one before. The first has flat SGD, the fused losses and bf16.
RUNGS: dict[str, dict[str, Any]] = {
    "engine": _OFF,
    "+lean": _OFF | {"lean": True},
    "+fusion": {"cuda_graph": False, "streams": False},
    "+cuda_graph": {"streams": False},
    # The whole of fastecb, with one part swapped or none.
    "fastecb_fp32": {"precision": "fp32"},
    "fastecb": {},
    "fastecb_compile": {"fusion": "compile"},
    "fastecb_apex": {},
}
BASELINES = ("authors", "autocast_compile")
NAMES = (*BASELINES, *RUNGS)
HEADLINE, PEER = ("authors", "fastecb"), ("autocast_compile", "fastecb")
ADAPT_FIRST: tuple[Phase, ...] = ("adapt", "warmup")
# A CPU takes tens of seconds for a step, even of a small batch.
BATCH_SIZE, TURNS = {"cuda": 32, "cpu": 4}, {"cuda": 5, "cpu": 3}
WORKER = "fastecb.engine.bench.rungs:measure"

Heat = tuple[Phase, tuple[str, ...]]


def heats(device: str, bf16: bool, rungs: Collection[str] = (), phases: Collection[str] = ()) -> list[Heat]:
    """The headline first. `rungs` and `phases` choose others than the device's usual ones."""
    groups: list[tuple[str, ...]]
    if rungs:
        groups = [tuple(name for name in NAMES if name in rungs)]
    elif device == "cpu":
        groups = [(*HEADLINE, "fastecb_fp32", "autocast_compile") if bf16 else HEADLINE]
    else:
        apex = ["fastecb_apex"] if find_spec("amp_C") else []
        groups = [HEADLINE, PEER, ("engine", "+lean", "+fusion", "+cuda_graph", "fastecb", *apex)]
    return [(phase, group) for phase in ADAPT_FIRST if phase in (phases or ADAPT_FIRST) for group in groups]


class Job(NamedTuple):
    """`kind` is time, flops or launches."""

    kind: str
    phase: Phase
    rung: str = ""
    turn: int = 0

    @property
    def place(self) -> str:
        """The name of its failure. A profiler that fails on one rung would fail on all."""
        return f"`{self.rung}` in {self.phase}" if self.kind == "time" else f"Counting {self.kind}"


@dataclass
class Ladder:
    """Fills `record`, which is plain JSON, and goes on from whatever it holds.

    `workload` has the arguments of a `Workload`. Without `counts` it only takes times.
    """

    record: dict[str, Any]
    workload: dict[str, Any]
    device: str
    heats: list[Heat]
    turns: int = 0
    counts: bool = True

    def __post_init__(self) -> None:
        self.turns = self.turns or (1 if self.workload["toy"] else TURNS[self.device])
        self.failures: dict[str, str] = {}

    def left(self) -> list[Job]:
        return [job for job in self._jobs() if job.place not in self.failures]

    def _jobs(self) -> Iterator[Job]:
        timed: dict[Phase, dict[str, None]] = {}
        for number, (phase, rungs) in enumerate(self.heats):
            live = [name for name in rungs if Job("time", phase, name).place not in self.failures]
            timed.setdefault(phase, {}).update(dict.fromkeys(live))
            taken = sum(set(live) <= set(turn) for turn in self.record.get(f"{phase}_turns_ms", ()))
            for turn in range(taken, self.turns):
                yield from (Job("time", phase, name, number * self.turns + turn) for name in live)
        if self.counts:
            yield from (Job("flops", phase) for phase in timed if f"{phase}_tflop" not in self.record)
        # Last, since the profiler slows every later launch, and so the baselines most.
        for phase in timed if self.counts and self.device == "cuda" else ():
            counted = self.record.get(f"{phase}_launches", ())
            yield from (Job("launches", phase, name) for name in timed[phase] if name not in counted)

    def climb(self, deadline: float, tell: Callable[[str], None]) -> None:
        """Calls `tell` whenever the record has changed. Raises `OutOfTime` at the deadline."""
        keep = True
        while jobs := self.left():
            done = 0
            try:
                figures = run_apart(WORKER, self.workload, self.device, jobs, keep, deadline=deadline)
                self.record |= next(figures)
                for found in figures:
                    job = jobs[done]
                    is_new_turn = not done or jobs[done - 1].turn != job.turn
                    done += 1
                    tell(self._note(job, found, is_new_turn))
            except Failed as error:
                if "sizes" not in self.record:  # it did not start, which is no rung's doing
                    raise
                job = jobs[min(done, len(jobs) - 1)]
                had_company = any(each.phase == job.phase and each.rung != job.rung for each in jobs[:done])
                if keep and had_company and job.kind == "time":
                    keep = False
                    tell(f"{job.place} failed beside other rungs, so each is now built for its turn: {error}")
                else:
                    keep, self.failures[job.place] = True, str(error)
                    self.record.setdefault("failures", {})[job.place] = str(error)
                    tell(f"{error.log[-3000:]}{job.place} failed: {error}")

    def _note(self, job: Job, found: dict[str, float], is_new_turn: bool) -> str:
        record, phase = self.record, job.phase
        record.get("failures", {}).pop(job.place, None)
        if job.kind == "flops":
            record[f"{phase}_tflop"] = found.pop("tflop")
            record |= found
            return f"{phase}: {record[f'{phase}_tflop']:.3g} TFLOP a step"
        for key in found.keys() - {"ms"}:
            record.setdefault(f"{phase}_{key}", {})[job.rung] = found[key]
        if job.kind == "launches":
            return f"{phase}: {job.rung} makes {found['launches']:,} launches"
        turns = record.setdefault(f"{phase}_turns_ms", [])
        turns += [{}] * is_new_turn
        turns[-1][job.rung] = found["ms"]
        record |= {f"{phase}_{key}": value for key, value in _summary(turns).items()}
        line = f"{phase}, turn {job.turn % self.turns + 1} of {self.turns}: {job.rung} {found['ms']:,.1f} ms"
        ratios = _summary(turns[-1:])["speedup"].get(job.rung, {})
        return line + "".join(f", {ratio:.2f}x as fast as {name}" for name, ratio in ratios.items())


def _summary(turns: list[dict[str, float]]) -> dict[str, Any]:
    times = {name: found for name in NAMES if (found := [turn[name] for turn in turns if name in turn])}
    speedup: dict[str, dict[str, float]] = {}
    for ours in (name for name in times if name in RUNGS):
        for other in BASELINES:
            if ratios := [turn[other] / turn[ours] for turn in turns if {ours, other} <= turn.keys()]:
                speedup.setdefault(ours, {})[other] = round(median(ratios), 3)
    return {
        "step_ms": {name: round(median(values), 2) for name, values in times.items()},
        "spread_ms": {name: [round(min(values), 2), round(max(values), 2)] for name, values in times.items()},
        "speedup": speedup,
    }
