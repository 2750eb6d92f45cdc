"""Runs a sweep's jobs, each once its warm-up has finished and a slot is free."""

import signal
import time
from dataclasses import dataclass, field

from fastecb.data_pipeline.atomic import write_text
from fastecb.engine.config.yaml_text import as_yaml
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.sweep.launchers import Launcher, Process, Slot
from fastecb.engine.sweep.plan import LOG_NAME, Job, Sweep
from fastecb.engine.sweep.progress import outcome, so_far
from fastecb.engine.training.interrupts import Interrupted, deferred_signals

POLL_SECONDS, SHOW_SECONDS = 0.2, 5.0
# The status of a run that has saved itself on Slurm's warning that its time is nearly up.
OUT_OF_TIME = 128 + signal.SIGUSR2
_ENDINGS = {
    OUT_OF_TIME: "reached its time limit again with no step taken (raise timeout_min with --submit-with)",
    -signal.SIGKILL: "was killed, as the system does when it runs out of memory",
}


def run_sweep(sweep: Sweep, launcher: Launcher, observer: Observer) -> list[Job]:
    """Returns the jobs that failed, or whose warm-up did."""
    with RunFolder(sweep.output).locked():
        queue = _Queue(sweep.remaining(observer), launcher, observer)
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
    launcher: Launcher
    observer: Observer
    running: dict[Slot, tuple[Job, Process]] = field(default_factory=dict)
    failed: list[Job] = field(default_factory=list)
    told: set[str] = field(default_factory=set)
    timed_out_at: dict[Job, str] = field(default_factory=dict)
    shown_at: float = field(default_factory=time.monotonic)

    def work(self) -> list[Job]:
        with deferred_signals() as signals:
            try:
                while (self.waiting or self.running) and not signals:
                    self.start_ready()
                    time.sleep(POLL_SECONDS)
                    if not signals:
                        self.collect()
                        self.show()
            finally:
                self.stop()
        if signals:
            raise Interrupted("The sweep has stopped. Run the same command again to go on.", signals[0])
        return self.failed

    def start_ready(self) -> None:
        unfinished = {*self.waiting, *(job for job, _ in self.running.values())}
        free = [slot for slot in self.launcher.slots if slot not in self.running]
        ready = [job for job in self.waiting if job.warmup not in unfinished]
        for slot, job in zip(free, ready, strict=False):
            # Not config.yaml, which the run itself replaces once it has checked that it may.
            request = job.folder.path / ".requested.yaml"
            write_text(request, as_yaml(job.config.to_dict()))
            process, where = self.launcher.start(request, job.folder.path / LOG_NAME, slot)
            self.waiting.remove(job)
            self.running[slot] = job, process
            self.observer.note(f"Started {job.name}{where}; {len(self.waiting)} waiting.")

    def show(self) -> None:
        if time.monotonic() - self.shown_at >= SHOW_SECONDS:
            self.shown_at = time.monotonic()
            self.observer.running({job.name: so_far(job) for job, _ in self.running.values()})

    def collect(self) -> None:
        for slot, (job, process) in list(self.running.items()):
            if (status := process.poll()) is None:
                continue
            process.communicate()
            del self.running[slot]
            if status == OUT_OF_TIME and self.timed_out_at.get(job) != so_far(job):
                self.timed_out_at[job] = so_far(job)
                self.waiting.insert(0, job)
                continue
            if status == 0:
                self.observer.note(f"Finished {job.name}.{outcome(job)}")
                self._tell_what_was_left_out(job)
                continue
            stranded = [waiting for waiting in self.waiting if waiting.warmup is job]
            self.waiting = [waiting for waiting in self.waiting if waiting.warmup is not job]
            self.failed += [job, *stranded]
            log = job.folder.path / LOG_NAME
            ending = log.read_text(encoding="utf-8", errors="replace").splitlines()[-3:]
            skipped = f", so the {len(stranded)} runs that need it are skipped" if stranded else ""
            how = _ENDINGS.get(status, f"failed with status {status}")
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
