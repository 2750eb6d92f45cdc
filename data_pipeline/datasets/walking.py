"""Finding the images under a folder, and all else that lies there."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.formats import SUFFIXES

# What systems, file managers and network drives leave among a user's files.
JUNK = (
    *("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "lost+found", "system volume information"),
    *("$recycle.bin", "recycler", "@recycle", "#recycle", "network trash folder", "temporary items"),
    *("@eadir", "@__thumb", "@tmp", "@transcode", "@recently-snapshot", "#snapshot", "~snapshot"),
)
# Among what is left out, these may hide images.
DEAD_LINKS, UNLISTABLE = "dead links", "folders that cannot be listed"
NOT_IMAGES = "files with no known image suffix"


class Found(NamedTuple):
    """Paths under the folder, with forward slashes, sorted part by part."""

    images: list[str]
    others: dict[str, list[str]]  # By what they are.


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_junk(name: str) -> bool:
    return name.lower() in JUNK


def walk(folder: Path, is_junk: Callable[[str], bool] = is_junk) -> Found:
    """Links are followed. Hidden files and what file managers leave behind are not even counted."""
    found = Found([], {})

    def skip(what: str, name: str) -> None:
        found.others.setdefault(what, []).append(name.rstrip("/"))

    def visit(prefix: str, ancestors: frozenset[str]) -> None:
        resolved = os.path.realpath(folder / prefix)
        if resolved in ancestors:
            skip("links back to a folder above", prefix)
            return
        try:
            listed = [e for e in os.scandir(folder / prefix) if e.name[0] != "." and not is_junk(e.name)]
        except OSError as error:
            if prefix:
                skip(UNLISTABLE, prefix)
                return
            raise InputError(f"Cannot list the folder {folder}: {error.strerror}.") from error
        before = len(found.images)
        for entry in sorted(listed, key=lambda entry: entry.name):
            name = prefix + entry.name
            is_dead = entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110 (which never raises)
            if not is_dead and entry.is_dir():
                visit(f"{name}/", ancestors | {resolved})
            elif is_image_name(name) and (is_dead or entry.is_file()):
                found.images.append(name)  # A dead one is refused when it is read, as any missing image is.
            else:
                skip(DEAD_LINKS if is_dead else NOT_IMAGES, name)
        if prefix and len(found.images) == before:
            skip("folders with no images", prefix)

    visit("", frozenset())
    return found
