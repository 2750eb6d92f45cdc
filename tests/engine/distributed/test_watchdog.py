"""The GPU and the clock are scripted."""

import signal
import sys
from pathlib import Path

import pytest

from fastecb.engine.distributed.watchdog import Watchdog
from tests.engine.distributed import jobs

HUNG_STEP = [sys.executable, Path(__file__).with_name("hung_step.py")]


class Gpu:
    """It has passed the first `passed` of the marks in its queue."""

    def __init__(self):
        self.marks = self.passed = self.now = 0
        self.watchdog = Watchdog(self.mark, 600, lambda: self.now)

    def mark(self):
        self.marks = number = self.marks + 1
        return lambda: self.passed >= number

    def launch(self, steps):
        for _ in range(steps):
            with self.watchdog.watching():
                pass

    def stall_after(self, seconds):
        self.watchdog.stalled_seconds()
        self.now += seconds
        return self.watchdog.stalled_seconds()


def test_no_work_before_between_or_after_steps_counts():
    gpu = Gpu()
    assert gpu.stall_after(10**6) == 0  # compiling
    gpu.launch(2)
    assert gpu.stall_after(10**6) == 0  # the first is queued behind other work
    gpu.passed = 2
    assert gpu.stall_after(10**6) == 0  # a pass over a set
    gpu.passed = 4
    assert gpu.stall_after(10**6) == 0  # validating and saving


def test_each_of_many_queued_steps_has_the_whole_time():
    gpu = Gpu()
    gpu.launch(50)
    for gpu.passed in range(1, 100, 2):
        assert gpu.stall_after(599) == 599
    assert gpu.stall_after(2) == 601


def test_a_launch_that_never_returns_counts():
    gpu = Gpu()
    with gpu.watchdog.watching():
        gpu.passed = 1
        assert gpu.stall_after(601) == 601


def test_a_signal_during_a_live_run_is_left_to_its_handler():
    received, before = [], signal.set_wakeup_fd(-1)
    handler = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        with Gpu().watchdog.running():
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert received == [signal.SIGTERM] and signal.set_wakeup_fd(before) == -1


def test_a_hung_step_ends_the_process_at_the_timeout():
    output = jobs.finish(jobs.start([*HUNG_STEP, "60"]), 1)
    assert "A step has not ended within runtime.timeout_seconds=60" in output and "Traceback" not in output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_hung_step_without_waiting_for_the_timeout(number):
    output = jobs.finish(jobs.start([*HUNG_STEP, str(10**9), str(number.value)]), 128 + number)
    assert f"{number.name} came, but the step has hung" in output and "last checkpoint" in output
