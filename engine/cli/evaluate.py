"""`fastecb eval`."""

import json
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fastecb.engine.cli.arguments import ImagesAndOverrides, Model, images_and_overrides
from fastecb.engine.monitoring.console import console_observer, plain_console

if TYPE_CHECKING:
    from fastecb.engine.evaluation.metrics import Assessment


def evaluate(
    model: Model,
    arguments: ImagesAndOverrides = None,
    form: Annotated[Literal["text", "json"], typer.Option("--format", help="Of the output.")] = "text",
) -> None:
    """Say how good a model is, and how sure that is: on labelled images, or its run's test set or audit."""
    images, overrides = images_and_overrides(arguments)
    from fastecb.engine.inference import assessing

    with console_observer() as observer:
        found = assessing.evaluate(model, images, overrides, observer)
    if form == "json":
        typer.echo(json.dumps(found))
    else:
        print_assessment(found)


def print_assessment(found: "Assessment") -> None:
    from tabulate import tabulate

    from fastecb.engine.reporting.assessment import class_rows, confusion_rows, sentences
    from fastecb.engine.text_formats import printable

    console = plain_console()
    console.print(
        printable(f"CNN accuracy: {found['accuracy']:.2f}% of {found['images']} {found['domain']} images")
    )
    console.print(*sentences(found), sep="\n")
    for rows in filter(None, (class_rows(found), confusion_rows(found))):
        console.print("\n" + tabulate(rows, "firstrow", disable_numparse=True))
