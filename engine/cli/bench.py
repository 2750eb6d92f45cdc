"""`fastecb bench`."""

from functools import partial
from typing import Annotated, Literal

import typer

from fastecb.engine.cli.arguments import PARTLY_FAILED, Device


def bench(
    cnn: Annotated[
        Literal["resnet34", "resnet50"], typer.Option(help="The CNN beside the ViT.")
    ] = "resnet34",
    batch_size: Annotated[int | None, typer.Option(help="By default 32 on a GPU and 4 on a CPU.")] = None,
    device: Device = "auto",
    toy: Annotated[bool, typer.Option("--toy", help="Tiny networks, to see that it runs.")] = False,
    minutes: Annotated[float, typer.Option(help="Stop after this long. The same command then goes on.")] = 9,
    rung: Annotated[list[str] | None, typer.Option(help="Time only this rung. May be repeated.")] = None,
    phase: Annotated[list[str] | None, typer.Option(help="Time only this phase: adapt or warmup.")] = None,
) -> None:
    """Time a step from the authors' way up to ours, and print a table to paste into a bug report."""
    from fastecb.engine.bench.report import bench

    tell = partial(typer.echo, err=True)
    text, complete = bench(
        cnn, batch_size, device, toy=toy, minutes=minutes, rungs=rung or (), phases=phase or (), tell=tell
    )
    typer.echo(text)
    if not complete:
        raise typer.Exit(PARTLY_FAILED)
