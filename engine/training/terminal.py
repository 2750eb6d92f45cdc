"""A run as a process of its own: what it prints, and the status that it exits with."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fastecb.data_pipeline.errors import InputError, exhausted_memory
from fastecb.engine.config.schema import Config
from fastecb.engine.monitoring.console import console_observer, plain_console, print_summary
from fastecb.engine.training.interrupts import Interrupted

_MEMORY_ADVICE = (
    "Close other programs that use it. A run needs less with a lower schedule.batch_size, "
    "data.image_size or data.workers, or with smaller networks."
)


def train_in_terminal(config: Config) -> None:
    from fastecb.engine.training import run  # which loads PyTorch, as `fastecb --help` must not

    if os.environ.get("RANK", "0") != "0":
        run.train(config)
        return
    with console_observer() as observer:
        result = run.train(config, observer)
    print_summary(result, config.output)


@contextmanager
def errors_as_exit_status() -> Iterator[None]:
    """A mistake that the user can mend ends in one message, with no traceback."""
    console = plain_console(stderr=True)
    try:
        yield
    except Interrupted as stop:
        if os.environ.get("RANK", "0") == "0":
            console.print(str(stop))
        sys.exit(stop.exit_status)
    except (InputError, OSError) as error:
        console.print(f"Error: {error}", style="red")
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and say so at length
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        if not (place := exhausted_memory(error)):
            raise
        console.print(f"Error: {place} ran out of memory. {_MEMORY_ADVICE}", style="red")
        sys.exit(1)
