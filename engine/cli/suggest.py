"""`fastecb suggest`."""

import itertools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fastecb.engine.cli.arguments import Run
from fastecb.engine.monitoring.console import console_observer, plain_console

if TYPE_CHECKING:
    from fastecb.engine.config.schema import DataConfig


def suggest(
    run: Run,
    count: Annotated[int, typer.Option(min=1, help="How many images you will label.")],
    images: Annotated[
        Path | None, typer.Argument(help="A folder or a table to draw from; by default, the run's target.")
    ] = None,
    audit: Annotated[
        bool, typer.Option("--audit", help="Draw at random, to measure with. These are never trained on.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(help="The sheet to write; by default, the run's to-label.csv or audit.csv.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the draw.")] = 0,
) -> None:
    """Write a sheet of images to label, and a page to label them on."""
    from fastecb.engine.adapting import suggesting
    from fastecb.engine.runs.folder import RunFolder

    with console_observer() as observer:
        sheet, page, data = suggesting.suggest(run, images, count, out, observer, audit=audit, seed=seed)
    run, sheet = RunFolder.around(run).path.absolute(), sheet.absolute()
    command = (
        ["eval", run, sheet] if audit else ["adapt", *_domains(data), "--labels", sheet, *_successor(run)]
    )
    plain_console().print(
        f"Wrote {sheet}. Fill in its `label` column, or label on {page.absolute().as_uri()} and save the "
        f"sheet in its place. Then run:\n\n{shlex.join(['fastecb', *map(str, command)])}"
    )


def _domains(data: "DataConfig") -> list[str]:
    source = data.source if isinstance(data.source, str) else f"[{','.join(data.source)}]"
    return [source, data.target, f"data.root={data.root}"]


def _successor(run: Path) -> list[str | Path]:
    names = (f"{run.resolve()}-labelled{f'-{turn}' * (turn > 1)}" for turn in itertools.count(1))
    return ["--from", run, "--out", next(name for name in names if not Path(name).exists())]
