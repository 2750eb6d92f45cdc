"""What several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

ConfigName = Annotated[str, typer.Option("--config", help="A YAML file, or a preset's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.shots=1.")
]
Run = Annotated[Path, typer.Argument(help="A run folder.")]
Model = Annotated[Path, typer.Argument(help="A run folder, or a model file.")]
ImagesAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[LABELLED_IMAGES] [KEY=VALUE]...",
        help="A folder of classes, a table or a filled sheet; and settings, such as data.root=photos.",
    ),
]
Device = Annotated[
    Literal["auto", "cuda", "cpu"], typer.Option(help="`auto` takes a GPU where there is one.")
]

# Some of the work was done and some failed. 1 is for an error that stops it all, and 2 for a misused command.
PARTLY_FAILED = 3


def is_override(word: str) -> bool:
    return "=" in word and not os.path.lexists(word)


def images_and_overrides(arguments: list[str] | None) -> tuple[Path | None, dict[str, Any]]:
    from fastecb.engine.config.loading import parse_overrides

    paths = [Path(word) for word in arguments or () if not is_override(word)]
    if len(paths) > 1:
        raise typer.BadParameter(f"give one folder or table of labelled images, not {len(paths)}")
    return paths[0] if paths else None, parse_overrides(filter(is_override, arguments or ()))


def source_setting(word: str) -> str | list[str]:
    """Several are written `[one,two]`."""
    from fastecb.engine.config.loading import parse_overrides

    return word if os.path.lexists(word) else parse_overrides([f"data.source={word}"])["data.source"]
