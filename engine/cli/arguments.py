"""What several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

ConfigName = Annotated[str, typer.Option("--config", help="A YAML file, or a preset's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.shots=1.")
]
Run = Annotated[Path, typer.Argument(help="A run folder.")]
Device = Annotated[
    Literal["auto", "cuda", "cpu"], typer.Option(help="`auto` takes a GPU where there is one.")
]

# Some of the work was done and some failed. 1 is for an error that stops it all, and 2 for a misused command.
PARTLY_FAILED = 3
