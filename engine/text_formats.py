"""Users' names in files that other programs interpret, where they must stay text."""

import io
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from defusedcsv import csv


def printable(text: str) -> str:
    """With line breaks, control characters and a file name's undecodable bytes spelt as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def markdown_text(text: str) -> str:
    # An underscore inside a word is no emphasis, and names such as source_only are full of them.
    return re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def as_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A cell that a spreadsheet would run as a formula gets an apostrophe first."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_guarded, row) for row in (header, *rows))
    return text.getvalue()


def _guarded(cell: Any) -> Any:
    """defusedcsv looks at the first character only, and spreadsheets skip blanks to find a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"[\s\x00-\x1f]+[=+\-@]", cell) else cell


def as_json(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return json.dumps([dict(zip(header, row, strict=True)) for row in rows], indent=2) + "\n"
