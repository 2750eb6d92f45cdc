"""The `fastecb` command, one file a command. Each imports what it needs when run, so `--help` is quick."""

import typer

from fastecb.engine.cli import (
    adapt,
    bench,
    check,
    evaluate,
    export,
    predict,
    preview,
    report,
    suggest,
    sweep,
    train,
)
from fastecb.engine.training.terminal import errors_as_exit_status

app = typer.Typer(
    help="Fast ECB domain adaptation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(adapt.adapt)
app.command()(suggest.suggest)
app.command()(train.train)
app.command("eval")(evaluate.evaluate)
app.command()(preview.preview)
app.command()(check.check)
app.command()(sweep.sweep)
app.command()(report.report)
app.command()(predict.predict)
app.command()(export.export)
app.command()(bench.bench)


def main(arguments: list[str] | None = None) -> None:
    with errors_as_exit_status():
        app(arguments, prog_name="fastecb")
