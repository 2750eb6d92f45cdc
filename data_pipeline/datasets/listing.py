"""One split list: its `relative/path label` lines, read and written."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Literal, NamedTuple

from fastecb.data_pipeline.atomic import replacing
from fastecb.data_pipeline.datasets.text import encoded, read_text
from fastecb.data_pipeline.datasets.walking import is_image_name
from fastecb.data_pipeline.errors import InputError

Shots = int | Literal["all"]

NO_LABEL = -1
NAMES_SHOWN = 5
_LABEL = re.compile(r"-1|[0-9]{1,9}")
_PUNCTUATED = re.compile(r"(.*\S)\s*[,;]\s*(-1|[0-9]{1,9})")


class Entry(NamedTuple):
    name: str  # The path under the data root, with forward slashes.
    label: int
    origin: str = ""  # The file and line that gave it.


class Listing(NamedTuple):
    """The images of one task, before any is looked for on disk. Test images may lack labels."""

    classes: tuple[str, ...]
    source: list[Entry]
    labeled_target: list[Entry]
    unlabeled: list[Entry]
    validation: list[Entry]
    test: list[Entry]
    notes: tuple[str, ...] = ()  # What was left out.
    validates_on_copies: bool = False  # Otherwise copies of labelled images leave the validation set.


def composed(name: str) -> str:
    """macOS spells an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def as_name(written: str) -> str:
    return composed(written.strip('"').replace("\\", "/").removeprefix("./"))


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def left_out(what: str, names: Sequence[str]) -> list[str]:
    """A note that counts and names them, if there are any."""
    return [f"Left out, {what} ({len(names)}): {some_of(names)}."] if names else []


def read_list(path: Path, shown: str = "", name_of: Callable[[str], str] = as_name) -> list[Entry]:
    lines = ((number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1))
    filled = dropwhile(lambda pair: _is_heading(pair[1]), (pair for pair in lines if not _is_blank(pair[1])))
    shown = shown or path.name
    parsed = [_parse(line, f"{shown} line {number}") for number, line in filled]
    if not parsed:
        raise InputError(f"The list {path} is empty: it has no line with an image's path.")
    parsed = [(entry._replace(name=name_of(entry.name)), has_label) for entry, has_label in parsed]
    bare = [entry for entry, has_label in parsed if not has_label]
    if 0 < len(bare) < len(parsed):
        raise InputError(
            f"{bare[0].origin}: {bare[0].name} has no label, though other lines have. "
            f"Add it, or {NO_LABEL} for an unlabelled target image."
        )
    entries = [entry for entry, _ in parsed]
    first_seen: dict[str, Entry] = {}
    for entry in entries:
        first = first_seen.setdefault(entry.name, entry)
        if first.label != entry.label:
            raise InputError(
                f"{entry.origin}: {entry.name} has label {entry.label}, but {first.label} on {first.origin}."
            )
    return entries


def write_list(path: Path, entries: Iterable[Entry]) -> None:
    # A name must not start as a comment does, or with a space.
    lines = "".join(f"{'./' * e.name.startswith(('# ', ' '))}{e.name} {e.label}\n" for e in entries)
    with replacing(path) as scratch:
        scratch.write_bytes(encoded(lines))


def _is_blank(line: str) -> bool:
    """Or a comment."""
    return not line or line == "#" or line.startswith("# ")


def _is_heading(line: str) -> bool:
    """Words above the first image, such as `path label`, with nothing that could be a path or a label."""
    return not re.search(r"[/\\]|\.\w|\d$", line)


def _parse(line: str, origin: str) -> tuple[Entry, bool]:
    *before, last = line.rsplit(maxsplit=1)
    if before and _LABEL.fullmatch(last) and not before[0].endswith((",", ";")):
        return Entry(before[0], int(last), origin), True
    if is_image_name(line.strip('"')):
        return Entry(line, NO_LABEL, origin), False
    if match := _PUNCTUATED.fullmatch(line):
        return Entry(match[1], int(match[2]), origin), True
    raise InputError(
        f"{origin}: expected an image's path, a space and its class number, but found {line[:200]!r}."
    )
