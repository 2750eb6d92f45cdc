"""`python hung_step.py TIMEOUT [SIGNAL]`: a step that never ends, and a main thread blocked in C."""

import ctypes
import itertools
import os
import sys

from fastecb.engine.distributed import watchdog
from fastecb.engine.training.interrupts import deferred_signals

watchdog.POLL_SECONDS = 0.001
marks, seconds = iter([lambda: True, lambda: False]), itertools.count()


def clock():
    if (now := next(seconds)) == 3 and sys.argv[2:]:
        os.kill(os.getpid(), int(sys.argv[2]))
    return now


with watchdog.Watchdog(marks.__next__, int(sys.argv[1]), clock).running() as dog, deferred_signals():
    with dog.watching():
        pass
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):  # like waiting for CUDA, the second call ignores signals
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
