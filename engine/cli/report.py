"""`fastecb report`."""

from pathlib import Path
from typing import Annotated

import typer

from fastecb.engine.cli.arguments import Device
from fastecb.engine.monitoring.console import console_observer, plain_console


def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or folders that hold them.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("runs/report"),
    inspect: Annotated[
        int, typer.Option(min=0, help="How many runs get the figures that need the model and the images.")
    ] = 3,
    data_root: Annotated[Path | None, typer.Option(help="Where the images are, if they have moved.")] = None,
    data_lists: Annotated[Path | None, typer.Option(help="Where the lists are, if they have moved.")] = None,
    device: Device = "auto",
) -> None:
    """Write the runs' table as Markdown, LaTeX and CSV, and one HTML page of figures."""
    from fastecb.engine.reporting.inspection import InspectionOptions
    from fastecb.engine.reporting.report import write_report

    if not inspect and (data_root or data_lists or device != "auto"):
        raise typer.BadParameter(
            "with 0, --data-root, --data-lists and --device have no use", param_hint="--inspect"
        )
    with console_observer() as observer:
        markdown = write_report(
            runs, out, InspectionOptions(inspect, device, data_root, data_lists), observer
        )
    typer.echo(markdown.encode(), nl=False)
    plain_console(stderr=True).print(f"Wrote {out / 'report.html'}, and table.md, .tex and .csv beside it.")
