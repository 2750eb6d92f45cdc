"""Where a sweep's jobs run: in processes on this machine, one to a GPU, or on a cluster through submitit."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.sweep.plan import Sweep
from fastecb.engine.sweep.worker import train_into_log

# A GPU as `CUDA_VISIBLE_DEVICES` names it, a cluster's place by number, or None for the CPU.
Slot = str | int | None
CLUSTER_DEFAULTS = {"name": "fastecb", "timeout_min": 24 * 60, "cpus_per_task": 8}


class Process(Protocol):
    def poll(self) -> int | None:
        """Its exit status, once it has one."""

    def terminate(self) -> None: ...

    def communicate(self) -> object:
        """Wait for it to end."""


def _uses_cpus(sweep: Sweep) -> bool:
    return all(run.config.runtime.device == "cpu" for run in sweep.runs)


def find_slots(sweep: Sweep) -> list[Slot]:
    count = torch.cuda.device_count()
    if not count or _uses_cpus(sweep):
        return [None]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [str(gpu).strip() for gpu in (visible.split(",")[:count] if visible else range(count))]


class ThisMachine:
    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots

    def start(self, request: Path, log: Path, slot: Slot) -> tuple[Process, str]:
        """Train the config in `request`. Also says where, in words."""
        # The runs on a machine share its cores, as ranks do.
        environment = os.environ | {"LOCAL_WORLD_SIZE": str(len(self.slots))}
        environment |= {"CUDA_VISIBLE_DEVICES": str(slot)} if slot else {}
        with log.open("ab") as file:
            command = [sys.executable, "-P", "-m", "fastecb.engine.sweep.worker", str(request)]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=file, stderr=file, env=environment
            )
        return process, f" on GPU {slot}" if slot else ""


class Cluster:
    """`kind` is submitit's "slurm" or "local", and `options` are its executor's parameters."""

    def __init__(self, sweep: Sweep, kind: str, options: Mapping[str, Any], at_once: int) -> None:
        try:
            import submitit
        except ModuleNotFoundError as error:
            raise InputError("--cluster needs submitit: install fastecb's `slurm` extra.") from error
        self.slots: list[Slot] = list(range(at_once))
        gpus = {"gpus_per_node": 1} if kind == "slurm" and not _uses_cpus(sweep) else {}
        try:
            self._executor = submitit.AutoExecutor(sweep.output / ".submitit", cluster=kind)
            self._executor.update_parameters(**{**CLUSTER_DEFAULTS, **gpus, **options})
        except (RuntimeError, NameError, ValueError, AssertionError) as error:
            raise InputError(f"--cluster {kind}: {error}") from error

    def start(self, request: Path, log: Path, slot: Slot) -> tuple[Process, str]:
        from submitit.core.utils import FailedJobError

        try:
            job = self._executor.submit(train_into_log, str(request), str(log))
        except FailedJobError as error:
            raise InputError(f"The cluster refused {request.parent.name}: {error}") from error
        return _Submitted(job, log), f" as job {job.job_id}"


Launcher = ThisMachine | Cluster


class _Submitted:
    def __init__(self, job: Any, log: Path) -> None:
        self._job, self._log = job, log

    def poll(self) -> int | None:
        if not self._job.done():
            return None
        if (error := self._job.exception()) is None:
            return int(self._job.result())
        with self._log.open("a", encoding="utf-8") as file:
            file.write(
                f"{error}\nJob {self._job.job_id} ended as {self._job.state}: see {self._job.paths.stderr}\n"
            )
        return 1

    def terminate(self) -> None:
        self._job.cancel(check=False)

    def communicate(self) -> None:
        """The cluster gives a cancelled job its time to save."""
