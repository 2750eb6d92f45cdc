"""Work spread over threads, and its progress.

Pillow and file reads release the GIL. Threads, unlike processes, start at once, never see a signal and
cannot outlive the trainer.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# Takes the items, a description and their count, and yields the items while it shows progress.
Track = Callable[[Iterable[Any], str, int], Iterable[Any]]


def no_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    return items


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def prefetch[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int
) -> Generator[Result, None, None]:
    """`map(work, items)`, with `ahead` results in the making. With no workers it runs in this thread."""
    if workers == 0:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="fastecb-data")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
