"""Which of a table's columns hold the images, the labels and the split."""

import re
from pathlib import Path
from typing import NamedTuple

from fastecb.data_pipeline.datasets.domain import PARTS
from fastecb.data_pipeline.datasets.walking import is_image_name
from fastecb.data_pipeline.errors import InputError

_LABEL_HEADER = re.compile(r"(labels?|class(es)?|category|choice)( ?name)?")
_SPLIT_HEADERS = ("split", "set", "subset", "partition")
# With this many rows, a column that never repeats itself holds no classes.
_ROWS_TO_TELL = 20


class Columns(NamedTuple):
    """`data.image_column` and `data.label_column`."""

    image: str | None = None
    label: str | None = None


def choose_columns(
    table: Path, header: list[str], rows: list[list[str]], wanted: Columns
) -> tuple[int, int | None, int | None]:
    """The numbers of the image column and, where there is one, of the label and the split column."""
    names = [plain(name) for name in header]
    values = [{cells[column] for cells in rows} - {""} for column in range(len(header))]

    def shown(columns: list[int]) -> str:
        return ", ".join(header[column] or f"column {column + 1}" for column in columns)

    def named(name: str, setting: str) -> int:
        every = list(range(len(header)))
        matches = [c for c in every if plain(name) in (names[c], f"column {c + 1}")]
        if len(matches) != 1:
            count = "several columns" if matches else "no column"
            raise InputError(f"{setting}: {table} has {count} named {name}. It has: {shown(every)}.")
        return matches[0]

    def only(columns: list[int], what: str, setting: str) -> int:
        if len(columns) > 1:
            raise InputError(f"{table} could have its {what} in any of: {shown(columns)}. Set {setting}.")
        return columns[0]

    images = [column for column, cells in enumerate(values) if any(map(is_image_name, cells))]
    mostly = [c for c in images if 2 * sum(is_image_name(cells[c]) for cells in rows) > len(rows)]
    if wanted.image:
        image = named(wanted.image, "data.image_column")
        if image not in images:
            raise InputError(f"data.image_column: {wanted.image} in {table} holds no image paths.")
    else:
        image = only(mostly or images, "images", "data.image_column")

    rows = [cells for cells in rows if is_image_name(cells[image])]
    values = [{cells[column] for cells in rows} - {""} for column in range(len(header))]
    splits = [c for c, name in enumerate(names) if name in _SPLIT_HEADERS and values[c]]
    part = next((c for c in splits if {cell.lower() for cell in values[c]} <= PARTS.keys()), None)
    others = [column for column in range(len(header)) if column not in (image, part, *mostly)]
    if wanted.label and others:
        return image, named(wanted.label, "data.label_column"), part
    headed = [column for column in others if _LABEL_HEADER.fullmatch(names[column])]
    possible = [c for c in others if values[c] and not _is_identifier(names[c], values[c], len(rows))]
    label = only(headed or possible, "labels", "data.label_column") if headed or possible else None
    return image, label, part


def plain(header: str) -> str:
    return " ".join(header.casefold().replace("_", " ").split())


def _is_identifier(name: str, values: set[str], rows: int) -> bool:
    counts_rows = values in ({str(start + row) for row in range(rows)} for start in (0, 1))
    return len(values) == rows and (rows >= _ROWS_TO_TELL or (counts_rows and name in ("", "id", "index")))
