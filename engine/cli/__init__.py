"""The `fastecb` command, one file a command. Each imports what it needs when run, so `--help` is quick."""

from importlib import import_module

import typer

from fastecb.engine.training.terminal import errors_as_exit_status

# Each is a file and the function in it, in the order of `--help`.
COMMANDS = (
    "adapt", "suggest", "train", "evaluate", "calibrate", "preview", "check", "sweep", "report",
    "predict", "export", "bench",
)  # fmt: skip

app = typer.Typer(
    help="Fast ECB domain adaptation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name in COMMANDS:
    command = getattr(import_module(f"{__name__}.{name}"), name)
    app.command("eval" if name == "evaluate" else name)(command)


def main(arguments: list[str] | None = None) -> None:
    with errors_as_exit_status():
        app(arguments, prog_name="fastecb")
