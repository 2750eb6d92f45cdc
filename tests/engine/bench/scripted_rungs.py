"""The ladder's real worker, on rungs that do nothing or go wrong as `FAULTS` says."""

import json
import os
import signal
import weakref

from fastecb.engine.bench import rungs

MILLISECONDS = {"authors": 60, "autocast_compile": 20}
ALIVE = weakref.WeakSet()


class Rung:
    def __init__(self, name, workload, world, phase):
        self.name, self.fault = name, json.loads(os.environ.get("FAULTS", "{}")).get(f"{phase} {name}")
        ALIVE.add(self)
        with open(os.environ["BUILDS"], "a") as builds:  # noqa: PTH123
            print(phase, name, file=builds)

    def __call__(self):
        if self.fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "raises" or (self.fault == "needs room" and len(ALIVE) > 1):
            raise MemoryError("out of\n`memory`")


def script(patch):
    patch(rungs, "build_rung", Rung)
    patch(rungs, "seconds", lambda step, *_: MILLISECONDS.get(step.name, 10) / 1e3)
    patch(rungs, "step_flops", lambda *_, **__: 10**12)


def measure(*arguments):
    script(setattr)
    return rungs.measure(*arguments)
