"""A domain given as a table: a column of image paths and one of labels, as spreadsheets save them."""

import csv
import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fastecb.data_pipeline.datasets.columns import Columns, choose_columns
from fastecb.data_pipeline.datasets.domain import NO_CLASS, PARTS, UNLABELED_NAMES, Domain, Member, folded
from fastecb.data_pipeline.datasets.folders import WRAPPER, present_in
from fastecb.data_pipeline.datasets.listing import as_name, composed, left_out
from fastecb.data_pipeline.datasets.locating import Locator
from fastecb.data_pipeline.datasets.text import read_text
from fastecb.data_pipeline.datasets.walking import is_image_name
from fastecb.data_pipeline.errors import InputError

DELIMITERS = ",;\t|"
SAMPLED_ROWS = 200
# What tools and people write for a missing label, though each could be a class.
_PLACEHOLDERS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "-", "–", "—", "?", "-1")  # noqa: RUF001
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_FILE_NAME = re.compile(r".+\.[A-Za-z][A-Za-z0-9]{1,2}")
# pandas writes whole numbers so once their column has a gap.
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)[.,]0+")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(locator: Locator, name: str, columns: Columns) -> Domain:
    """In the order that the same images would have in folders, whatever the order of the rows."""
    path = locator.domain(name)
    if not path.is_file():
        raise InputError(f"There is no table {path}. {present_in(locator.root)}")
    header, rows = _header_and_rows(path)
    image, label, part = choose_columns(path, header, [row.cells for row in rows], columns)
    strays = [f"{name} line {row.line}" for row in rows if not is_image_name(row.cells[image])]
    rows = [row for row in rows if is_image_name(row.cells[image])]
    base = _base(locator, path, [as_name(row.cells[image]) for row in rows[:SAMPLED_ROWS]])

    members: dict[str, Member] = {}
    for line, cells in rows:
        origin = f"{name} line {line}"
        member = Member(
            _under_root(locator.root, base, as_name(cells[image])),
            NO_CLASS if label is None else _class_name(cells[label], origin),
            "train" if part is None else PARTS.get(cells[part].lower(), "train"),
            origin,
        )
        members[member.name] = _reconciled(members.get(member.name, member), member)
    _check_spellings(members)
    ordered = sorted(members.values(), key=lambda member: member.name.split("/"))
    return Domain(path, ordered, left_out("rows that name no image of a known suffix", strays), is_table=True)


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


def _header_and_rows(path: Path) -> tuple[list[str], list[Row]]:
    """All of one width. The header is blank where the table has none."""
    text = read_text(path)
    rows = list(_rows(text, _delimiter(text, path), path))
    for line, cells in rows:
        if any("\n" in cell and re.search(r"\.(jpe?g|png)\b", cell, re.I) for cell in cells):
            raise InputError(f"{path.name} line {line}: a cell runs over other rows. Is a quote left open?")
    first = next((index for index, row in enumerate(rows) if any(map(is_image_name, row.cells))), None)
    if first is None:
        raise InputError(f"{path} has no column of image paths, such as photos/001.jpg.")
    # Rows for files of an unknown suffix may come before it, and are no header.
    while first and _filled(above := rows[first - 1].cells) > 1 and any(map(_FILE_NAME.fullmatch, above)):
        first -= 1
    # A title fills one cell. Above that the fullest row is the header, and of equals the nearest.
    header = max((row.cells for row in reversed(rows[:first])), key=_filled, default=[])
    if _filled(header) < min(2, _filled(rows[first].cells) - (len(header) > 1 and not header[0])):
        header = []
    rows = [row for row in rows[first:] if row.cells != header]
    width = len(header) or max(len(row.cells) for row in rows)
    for line, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"{path.name} line {line} has {len(cells)} cells, but the header has {width}. "
                "Put quotes around a cell that holds the delimiter."
            )
        cells[:] = (cells + [""] * width)[:width]
    return header or [""] * width, rows


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _base(locator: Locator, table: Path, sample: list[str]) -> str:
    """The folder that the table's paths start from."""
    candidates = (locator.root, table.parent, table.with_suffix(""), table.parent / WRAPPER)
    found = {
        str(base): sum(locator.image(_under_root(locator.root, str(base), name)).exists() for name in sample)
        for base in candidates
    }
    best, *rivals = (base for base, count in found.items() if count == max(found.values()))
    for rival in rivals if found[best] else ():
        for one, other in ((Path(best, name), Path(rival, name)) for name in sample):
            if one.exists() and other.exists() and not one.samefile(other):
                raise InputError(
                    f"{table} could mean {one} or {other}. Give its paths in full, or from data.root."
                )
    return best


def _under_root(root: Path, base: str, name: str) -> str:
    """Relative where it can be, so that the data may move."""
    path = os.path.normpath(name if name.startswith("/") else f"{base}/{name}")
    return path.removeprefix(f"{os.path.normpath(root)}/")


def _class_name(cell: str, origin: str) -> str:
    name = whole[1] if (whole := _WHOLE_NUMBER.fullmatch(cell)) else composed(" ".join(cell.split()))
    if name.lower() in _PLACEHOLDERS or _SPREADSHEET_ERROR.fullmatch(name):
        raise InputError(
            f"{origin}: the label {cell!r} could be a class or a missing label. "
            "Leave the cell empty if the image has none, or else rename the class."
        )
    return NO_CLASS if name.lower() in UNLABELED_NAMES else name


def _reconciled(first: Member, again: Member) -> Member:
    if first.part != again.part:
        raise InputError(f"{again.origin}: {again.name} is for {again.part}, but for {first.part} above.")
    if first.class_name and again.class_name and first.class_name != again.class_name:
        raise InputError(
            f"{again.origin}: {again.name} has label {again.class_name}, "
            f"but {first.class_name} on {first.origin}."
        )
    return first if first.class_name else again


def _check_spellings(members: dict[str, Member]) -> None:
    examples = {member.class_name: member for member in reversed(members.values())}
    spelt: dict[str, Member] = {}
    for name, member in examples.items():
        other = spelt.setdefault(folded(name), member)
        if other is not member:
            raise InputError(
                f"{member.origin} has the label {name}, but {other.origin} has {other.class_name}. "
                "Spell one class in one way."
            )
