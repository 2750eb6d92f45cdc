"""`fastecb export`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fastecb.engine.cli.arguments import Run
from fastecb.engine.monitoring.console import plain_console


def export(
    run: Run,
    out: Annotated[
        Path | None,
        typer.Option(help="The file to write; by default, the run's model.onnx or model.int8.onnx."),
    ] = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise to 8 bits, and measure the agreement on real images.")
    ] = False,
    images: Annotated[
        list[Path] | None, typer.Option(help="A folder of images for --int8; by default, the run's target.")
    ] = None,
) -> None:
    """Write the model as ONNX, with a free batch size, its class names and its preprocessing."""
    if images and not int8:
        raise typer.BadParameter("it is only for --int8", param_hint="--images")
    from fastecb.engine.inference import export

    note = partial(plain_console(stderr=True).print, style="yellow")
    out, agreement = export.export(run, out, int8, images or (), note)
    plain_console().print(f"Wrote {out}. {agreement}")
