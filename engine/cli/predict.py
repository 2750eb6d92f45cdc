"""`fastecb predict`."""

import itertools
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.cli.arguments import PARTLY_FAILED, Device, Run
from fastecb.engine.monitoring.console import plain_console


def predict(
    run: Run,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.", readable=False)],
    form: Annotated[Literal["csv", "json"], typer.Option("--format", help="Of the output.")] = "csv",
    device: Device = "auto",
    bit_depth: Annotated[
        int | None,
        typer.Option(help="Bits that 16-bit images really use; by default, the run's data.bit_depth."),
    ] = None,
    top_k: Annotated[int, typer.Option(min=1, help="How many of the likeliest classes to print.")] = 1,
    none_of_these: Annotated[
        bool, typer.Option("--none-of-these", help="Add a score that is higher for images of no known class.")
    ] = False,
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Add each image's unit vector of features.")
    ] = False,
) -> None:
    """Print each image's class and confidence. The status is 3 if any image cannot be read."""
    from fastecb.engine.inference import columns
    from fastecb.engine.inference.predict import Predictor
    from fastecb.engine.text_formats import csv_lines, json_lines

    errors: list[InputError] = []
    console = plain_console(stderr=True)
    note, flat = partial(console.print, style="yellow"), form == "csv"
    predictor = Predictor(run, device, bit_depth, note)
    predictions = predictor.stream(
        images, errors.append, note, top_k=top_k, embeddings=embeddings, none_of_these=none_of_these
    )
    ranks = min(top_k, len(predictor.classes))
    header = columns.header(ranks, none_of_these=none_of_these, embeddings=embeddings, flat=flat)
    # Nothing is written unless the model gets through its first batch.
    predictions, counter = (
        itertools.chain(list(itertools.islice(predictions, 1)), predictions),
        itertools.count(),
    )
    rows = (columns.row(one, flat=flat) for one, _ in zip(predictions, counter, strict=False))
    lines = (csv_lines if flat else json_lines)(header, rows)
    sys.stdout.buffer.writelines(line.encode(errors="surrogateescape") for line in lines)
    sys.stdout.flush()
    for error in errors:
        console.print(f"Skipped {error}", style="red")
    if errors:
        console.print(f"Predicted {next(counter)} images, and skipped {len(errors)}.")
        raise typer.Exit(PARTLY_FAILED)
