"""Users' names in files that other programs interpret, where they must stay text."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any


def printable(text: str) -> str:
    """With line breaks, control characters and a file name's undecodable bytes spelt as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def markdown_text(text: str) -> str:
    # An underscore inside a word is no emphasis, and names such as source_only are full of them.
    return re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def as_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "".join(csv_lines(header, rows))


def csv_lines(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    """A cell that a spreadsheet would run as a formula gets an apostrophe first."""
    from defusedcsv import csv  # here, as training needs only `printable` and must run without it

    text = io.StringIO()
    writer = csv.writer(text)
    for row in chain([header], rows):
        text.seek(0)
        text.truncate()
        writer.writerow(map(_guarded, row))
        yield text.getvalue()


def _guarded(cell: Any) -> Any:
    """defusedcsv looks at the first character only, and spreadsheets skip blanks to find a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"[\s\x00-\x1f]+[=+\-@]", cell) else cell


def json_lines(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    """A list of objects, one a line."""
    yield "["
    for number, row in enumerate(rows):
        yield f"{',' * bool(number)}\n  {json.dumps(dict(zip(header, row, strict=True)))}"
    yield "\n]\n"
