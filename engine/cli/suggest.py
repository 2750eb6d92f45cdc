"""`fastecb suggest`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fastecb.engine.cli.arguments import Run
from fastecb.engine.monitoring.console import console_observer, plain_console


def suggest(
    run: Run,
    count: Annotated[int, typer.Option(min=1, help="How many images you will label.")],
    out: Annotated[
        Path | None, typer.Option(help="The file to write; by default, the run's to-label.csv.")
    ] = None,
) -> None:
    """Write a sheet of the target images most worth labelling."""
    from fastecb.engine.adapting import sheets

    with console_observer() as observer:
        sheet = sheets.suggest(run, count, out, observer)
    options = shlex.join(["--labels", str(sheet), "--from", str(run)])
    plain_console().print(
        f"Wrote {sheet}. Fill in its `label` column, and run: fastecb adapt SOURCE TARGET {options}"
    )
