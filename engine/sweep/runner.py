"""Runs a sweep's jobs, each in a process of its own and one to a GPU."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field

import torch

from fastecb.data_pipeline.atomic import write_text
from fastecb.engine.config_yaml import as_yaml
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.sweep.plan import LOG_NAME, Job, Sweep
from fastecb.engine.training.interrupts import Interrupted, deferred_signals

POLL_SECONDS = 0.2

# A GPU as `CUDA_VISIBLE_DEVICES` names it, or None for the CPU.
Slot = str | None


def find_slots(sweep: Sweep) -> list[Slot]:
    count = torch.cuda.device_count()
    if not count or all(run.config.runtime.device == "cpu" for run in sweep.runs):
        return [None]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [str(gpu).strip() for gpu in (visible.split(",")[:count] if visible else range(count))]


def run_sweep(sweep: Sweep, slots: list[Slot], observer: Observer) -> list[Job]:
    """Returns the jobs that failed, or whose warm-up did."""
    with RunFolder(sweep.output).locked():
        queue = _Queue(sweep.remaining(observer), slots, observer)
        warmups = {run.warmup for run in sweep.runs}
        for job in queue.waiting:
            job.folder.path.mkdir(parents=True, exist_ok=True)
            if not job.folder.config_file.exists():  # so that a report knows what is still missing
                job.folder.write_config(job.config)
            if job in warmups and not job.can_lend():
                _reopen(job.folder)
        return queue.work()


def _reopen(warmup: RunFolder) -> None:
    """Its checkpoint is all that a shared warm-up is for, and a run that has no model is trained again."""
    with warmup.locked():
        for path in (warmup.model_file, warmup.checkpoints.after_warmup):
            path.unlink(missing_ok=True)


@dataclass
class _Queue:
    waiting: list[Job]
    slots: list[Slot]
    observer: Observer
    running: dict[Slot, tuple[Job, subprocess.Popen[bytes]]] = field(default_factory=dict)
    failed: list[Job] = field(default_factory=list)
    told: set[str] = field(default_factory=set)

    def work(self) -> list[Job]:
        with deferred_signals() as signals:
            try:
                while (self.waiting or self.running) and not signals:
                    self.start_ready()
                    time.sleep(POLL_SECONDS)
                    if not signals:
                        self.collect()
            finally:
                self.stop()
        if signals:
            raise Interrupted("The sweep has stopped. Run the same command again to go on.", signals[0])
        return self.failed

    def start_ready(self) -> None:
        for slot in (slot for slot in self.slots if slot not in self.running):
            unfinished = {*self.waiting, *(job for job, _ in self.running.values())}
            if job := next((job for job in self.waiting if job.warmup not in unfinished), None):
                self.waiting.remove(job)
                self.running[slot] = job, self._launch(job, slot)
                where = f" on GPU {slot}" if slot else ""
                self.observer.note(f"Started {job.name}{where}; {len(self.waiting)} waiting.")

    def _launch(self, job: Job, slot: Slot) -> subprocess.Popen[bytes]:
        # Not config.yaml, which the run itself replaces once it has checked that it may.
        request = job.folder.path / ".requested.yaml"
        write_text(request, as_yaml(job.config.to_dict()))
        # The runs on a machine share its cores, as ranks do.
        environment = os.environ | {"LOCAL_WORLD_SIZE": str(len(self.slots))}
        environment |= {"CUDA_VISIBLE_DEVICES": slot} if slot else {}
        with (job.folder.path / LOG_NAME).open("ab") as log:
            command = [sys.executable, "-P", "-m", "fastecb.engine.sweep.worker", str(request)]
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment)

    def collect(self) -> None:
        for slot, (job, process) in list(self.running.items()):
            if process.poll() is None:
                continue
            process.communicate()
            del self.running[slot]
            if process.returncode == 0:
                self.observer.note(f"Finished {job.name}.")
                self._tell_what_was_left_out(job)
                continue
            stranded = [waiting for waiting in self.waiting if waiting.warmup is job]
            self.waiting = [waiting for waiting in self.waiting if waiting.warmup is not job]
            self.failed += [job, *stranded]
            log = job.folder.path / LOG_NAME
            ending = log.read_text(encoding="utf-8", errors="replace").splitlines()[-3:]
            skipped = f", so the {len(stranded)} runs that need it are skipped" if stranded else ""
            how = f"failed with status {process.returncode}"
            if process.returncode == -signal.SIGKILL:
                how = "was killed, as the system does when it runs out of memory"
            summary = f"{job.name} {how}{skipped}. The end of {log}:"
            self.observer.warn("\n  ".join([summary, *ending]))

    def _tell_what_was_left_out(self, job: Job) -> None:
        result = job.folder.result()
        for note in result["data"].get("left_out", []) if result else []:
            if note not in self.told:
                self.told.add(note)
                self.observer.warn(note)

    def stop(self) -> None:
        for _, process in self.running.values():
            process.terminate()
        for _, process in self.running.values():
            process.communicate()
