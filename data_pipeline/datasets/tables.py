"""A domain given as a table of images and labels, as spreadsheets and labelling tools save them."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fastecb.data_pipeline.datasets.columns import (
    IMAGE_HEADER,
    LABEL_HEADERS,
    Columns,
    Table,
    image_column,
    plain,
    read_columns,
)
from fastecb.data_pipeline.datasets.domain import Domain, Member
from fastecb.data_pipeline.datasets.labels import with_class_names
from fastecb.data_pipeline.datasets.listing import left_out
from fastecb.data_pipeline.datasets.locating import Locator
from fastecb.data_pipeline.datasets.table_paths import Finder
from fastecb.data_pipeline.datasets.text import read_text
from fastecb.data_pipeline.datasets.walking import is_image_name
from fastecb.data_pipeline.errors import InputError

DELIMITERS = ",;\t|"
SAMPLED_ROWS = 200
_FILE_NAME = re.compile(r".+\.[A-Za-z][A-Za-z0-9]{1,2}")


class NoImages(InputError):
    """The table is about something else."""


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(
    locator: Locator, name: str, columns: Columns, classes: Collection[str] = (), *, typed: bool = False
) -> Domain:
    """In the order that the same images would have in folders, whatever the order of the rows."""
    path = locator.domain(name)
    if not path.is_file():
        raise InputError(f"There is no table {path}. {locator.present()}")
    text, finder = read_text(path), Finder(locator, path)
    rows = list(_rows(text, _delimiter(text, path), path))
    # Only a search on disk tells an id from any other cell.
    has_suffixes = any(is_image_name(cell) for row in rows for cell in row.cells)
    is_known = cache(finder.knows)
    whole = _table(name, rows, is_image_name if has_suffixes else is_known, path)
    image = image_column(whole, _holding_images(whole, is_known, columns), columns)

    cells = whole.cells(image)
    base, notes = finder.base([cell for cell in cells[:: -(-len(cells) // SAMPLED_ROWS)] if cell])
    are_ids = not any(map(is_image_name, cells))
    table, names, strays = Table(name, whole.header, [], []), [], []
    for cell, row, origin in zip(cells, whole.rows, whole.origins, strict=True):
        found = finder.find(base, cell)
        if (
            found or is_image_name(cell) or (are_ids and re.search("[0-9]", cell))
        ):  # One that is missing is named when it is read.
            names.append(found or finder.name(base, cell))
            table.rows.append(row)
            table.origins.append(origin)
        else:
            strays.append(origin)
    labels, parts, unused = read_columns(table, image, columns, classes)
    notes += left_out("rows that name no image", strays) + unused
    domain = Domain(path, list(map(Member, names, labels, parts, table.origins)), notes, tuple(table.header))
    domain = with_class_names(domain, classes, typed=typed)

    members: dict[str, Member] = {}
    for member in domain.members:
        members[member.name] = _reconciled(members.get(member.name, member), member)
    return domain._replace(members=sorted(members.values(), key=lambda member: member.name.split("/")))


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(cells := [cell.strip().strip("\u200b\ufeff") for cell in cells]):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path.name} line {line}: {error}. Is a quote left open?") from error


def _delimiter(text: str, path: Path) -> str:
    """The one that sets the image paths apart. Titles and notes mislead `csv.Sniffer`."""

    def fit(delimiter: str) -> tuple[int, int]:
        sample: list[Row] = []
        with suppress(InputError):
            sample.extend(islice(_rows(text[: 2**20], delimiter, path), SAMPLED_ROWS))
        parted = [row.cells for row in sample if len(row.cells) > 1]
        return sum(any(map(is_image_name, cells)) for cells in parted), len(parted)

    return max(DELIMITERS, key=fit)


def _table(name: str, rows: list[Row], names_image: Callable[[str], bool], path: Path) -> Table:
    """The rows below the header, all of one width."""
    for line, cells in rows:
        if any("\n" in cell and re.search(r"\.(jpe?g|png)\b", cell, re.I) for cell in cells):
            raise InputError(f"{path.name} line {line}: a cell runs over other rows. Is a quote left open?")
    searched = rows if names_image is is_image_name else rows[:SAMPLED_ROWS]
    first = next((index for index, row in enumerate(searched) if any(map(names_image, row.cells))), None)
    if first is None:
        raise NoImages(f"{path} has no column of image paths, such as photos/001.jpg, or of their ids.")
    # Rows for files of an unknown suffix may come before it, and are no header.
    while first and _filled(above := rows[first - 1].cells) > 1 and any(map(_FILE_NAME.fullmatch, above)):
        first -= 1
    # A title fills one cell. The header has a usual word, or else is the fullest and nearest row.
    fewest = min(2, _filled(rows[first].cells))
    headers = [i for i in range(first) if _filled(rows[i].cells) + (rows[i].cells[:1] == [""]) >= fewest]
    at = max(headers, key=lambda i: (_has_usual_word(rows[i].cells), _filled(rows[i].cells), i), default=None)
    header = [] if at is None else rows[at].cells
    rows = [row for row in rows[first if at is None else at + 1 :] if row.cells != header]
    width = len(header) or max(len(row.cells) for row in rows)
    for line, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"{path.name} line {line} has {len(cells)} cells, but the header has {width}. "
                "Put quotes around a cell that holds the delimiter."
            )
    padded = [(row.cells + [""] * width)[:width] for row in rows]
    return Table(name, header or [""] * width, padded, [f"{name} line {row.line}" for row in rows])


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _has_usual_word(cells: list[str]) -> bool:
    return any(pattern.fullmatch(plain(cell)) for cell in cells for pattern in (IMAGE_HEADER, *LABEL_HEADERS))


def _holding_images(table: Table, is_known: Callable[[str], bool], wanted: Columns) -> list[int]:
    """Columns of paths or, where there are none, of ids."""
    columns, named = range(len(table.header)), table.named(wanted.image)
    counts = [sum(map(is_image_name, table.cells(column))) for column in columns]
    if any(counts[column] for column in named or columns):
        return (
            named
            or [c for c in columns if 2 * counts[c] > len(table.rows)]
            or [c for c in columns if counts[c]]
        )
    # Numbered classes may name files too, but they name few.
    counts = [sum(map(is_known, set(table.cells(column)[:SAMPLED_ROWS]))) for column in columns]
    return [c for c in columns if counts[c] and (c in named or 2 * counts[c] > max(counts))]


def _reconciled(first: Member, again: Member) -> Member:
    if first.part != again.part:
        raise InputError(f"{again.origin}: {again.name} is for {again.part}, but for {first.part} above.")
    if first.class_name and again.class_name and first.class_name != again.class_name:
        raise InputError(
            f"{again.origin}: {again.name} has label {again.class_name}, "
            f"but {first.class_name} on {first.origin}."
        )
    return first if first.class_name else again
