"""What the columns of a table or a data set say. One is used only when its header or a setting says so."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from statistics import fmean
from typing import NamedTuple

from fastecb.data_pipeline.datasets.domain import NO_CLASS, PARTS, Domain, Part, is_unlabeled
from fastecb.data_pipeline.datasets.labels import resembles_any
from fastecb.data_pipeline.datasets.listing import some_of
from fastecb.data_pipeline.errors import InputError

NO_SPLIT = "none"
# Says yes for the rows of `fastecb suggest --audit`, which are test rows to every reader.
AUDIT_COLUMN = "audit_sample"
IMAGE_HEADER = re.compile(r"(image|img|photo|picture|file)? ?(file)? ?(path|name|id|url)?(?<=.)")
# The first that any column has counts, so that names come before their numbers.
LABEL_HEADERS = (
    re.compile(r"(labels?|class(es)?|category|choice)( ?name)?"),
    re.compile(r"(label|class|category) ?id|target|ground truth"),
)
_SPLIT_HEADER = re.compile(r"(data ?(set)? ?)?split( name)?|set|subset|partition")
# These mark a split only where they hold a part's name.
_LIKELY_SPLIT_HEADER = re.compile(r"data ?set|usage|phase|stage|mode|train ?(/|or)? ?test")
_DOUBTFUL_HEADER = re.compile(r"split|(\b|k)folds?\b|hold ?out|held ?out|\b(test|train|val(id(ation)?)?\b)")
_FLAG_HEADER = re.compile(r"(?:is )?(test|train|val)(?:ing|id|idation)?(?: image| set)?")
_FLAG_WORDS = {"true": True, "yes": True, "false": False, "no": False}


class Columns(NamedTuple):
    """`data.image_column`, `data.label_column` and `data.split_column`."""

    image: str | None = None
    label: str | None = None
    split: str | None = None


class Table(NamedTuple):
    name: str
    header: list[str]  # Blank where a column has none.
    rows: list[list[str]]
    origins: list[str]

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def shown(self, columns: Iterable[int]) -> str:
        return ", ".join(self.header[column] or f"column {column + 1}" for column in columns)

    def headed(self, pattern: re.Pattern[str], among: Iterable[int]) -> list[int]:
        return [column for column in among if pattern.fullmatch(plain(self.header[column]))]

    def named(self, name: str | None) -> list[int]:
        names = [(plain(own), f"column {column + 1}") for column, own in enumerate(self.header)]
        return [column for column, own in enumerate(names) if name and plain(name) in own]

    def only(self, columns: list[int], role: str) -> int:
        if len(columns) > 1:
            raise InputError(
                f"{self.name} could have its {role}s in any of: {self.shown(columns)}. "
                f"Set data.{role}_column."
            )
        return columns[0]


def plain(header: str) -> str:
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_.-]", " ", header).casefold().split())


def is_headed(header: Iterable[str], name: str) -> bool:
    """Whether it has a column that we wrote under `name`, however that has been retyped."""
    return plain(name) in map(plain, header)


def check_settings(domains: Sequence[Domain], wanted: Columns) -> None:
    """A setting serves each of the domains that has such a column, and one of them must."""
    tables = [Table(str(domain.path), list(domain.header), [], []) for domain in domains if domain.header]
    for role, name in wanted._asdict().items():
        if tables and name not in (None, NO_SPLIT) and not any(table.named(name) for table in tables):
            first = tables[0]
            raise InputError(
                f"data.{role}_column: {first.name} has no column named {name}. "
                f"It has: {first.shown(range(len(first.header)))}."
            )


def image_column(table: Table, holding_images: list[int], wanted: Columns) -> int:
    if named := table.named(wanted.image):
        if named[0] not in holding_images:
            raise InputError(f"data.image_column: {wanted.image} in {table.name} holds no images.")
        return table.only(named, "image")
    headed = table.headed(IMAGE_HEADER, holding_images)
    return table.only(headed if len(headed) == 1 else holding_images, "image")


def label_column(table: Table, wanted: Columns, among: Iterable[int]) -> int | None:
    among = list(among)
    found = [table.named(wanted.label), *(table.headed(pattern, among) for pattern in LABEL_HEADERS)]
    return next((table.only(columns, "label") for columns in found if columns), None)


def read_columns(
    table: Table, image: int, wanted: Columns, classes: Collection[str] = ()
) -> tuple[list[str], list[Part], list[str]]:
    """Each row's label and part, and notes that name the columns that were not used."""
    values = [set(table.cells(column)) - {""} for column in range(len(table.header))]
    rest = [column for column in range(len(values)) if column != image]
    label, notes = label_column(table, wanted, rest), []
    rest = [column for column in rest if values[column] and column != label]
    if label is None and len(rest) == 1 and not any(table.header) and rest != table.named(wanted.split):
        label = rest.pop()
        notes.append(f"{table.name} has no header, so its labels are taken from {table.shown([label])}.")
    if label is None:
        labels, used = _one_hot(table, [c for c in rest if c not in table.named(wanted.split)], classes)
        rest = [column for column in rest if column not in used]
    else:
        labels = table.cells(label)

    # Only a row that has a label can leak one.
    rows = [row for row, one in enumerate(labels) if one in classes or (one and not is_unlabeled(one))]
    parts: list[Part] = ["train"] * len(labels)
    known = {*classes, *labels}
    if wanted.split != NO_SPLIT and (split := _split_column(table, rest, rows, wanted, known)) is not None:
        parts = _parts(table, split, rows)
        rest = [column for column in rest if column != split]
    # pandas saves its row numbers under no header.
    if rest := [
        c for c in rest if table.header[c] or not (any(table.header) and "".join(values[c]).isdigit())
    ]:
        hint = "" if any(labels) else " None is headed as labels: to use one, set data.label_column."
        notes.append(f"Not used, columns of {table.name}: {table.shown(rest)}.{hint}")
    return labels, parts, notes


def _flag(cell: str) -> bool | None:
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    return _FLAG_WORDS.get(cell.lower())


def _one_hot(table: Table, columns: list[int], classes: Collection[str]) -> tuple[list[str], list[int]]:
    """The labels that a column of 0 and 1 for each class gives, and those columns."""
    flag = cache(_flag)
    flags = [
        column
        for column in columns
        if table.header[column]
        and not re.match("(is|has) ", plain(table.header[column]))
        and fmean(flag(cell) is not None for cell in table.cells(column) if cell) > 2 / 3
    ]
    marked = [[column for column in flags if flag(row[column])] for row in table.rows]
    if classes:
        is_one_hot = sum(resembles_any(table.header[column], classes) for column in flags) > 1
    else:
        is_one_hot = len(flags) > 1 and fmean(map(bool, marked)) > 1 / 2
    if not is_one_hot:
        return [NO_CLASS] * len(marked), []
    for row, ones, origin in zip(table.rows, marked, table.origins, strict=True):
        if odd := [column for column in flags if row[column] and flag(row[column]) is None]:
            raise InputError(
                f"{origin} has {row[odd[0]]!r} for the class {table.shown(odd[:1])}: write 0 or 1."
            )
        if len(ones) > 1:
            raise InputError(
                f"{origin} holds several labels ({table.shown(ones)}), but an image has one class. "
                "Keep one, remove columns that are no class, or set data.label_column."
            )
    return [table.shown(ones) for ones in marked], flags


def _split_column(
    table: Table, columns: list[int], rows: list[int], wanted: Columns, classes: Collection[str]
) -> int | None:
    """Stops at any other column that may mark rows for testing."""
    if named := table.named(wanted.split):
        return table.only(named, "split")
    headed, doubtful = [], []
    for column in columns if rows else ():
        name, cells = _as_flag(table.header[column]), {table.rows[row][column] for row in rows}
        parts = {_part(cell) for cell in cells.difference(classes)} - {None}
        # `is_valid` may as well say that a row is sound.
        is_flag = _FLAG_HEADER.fullmatch(name) and name.startswith("is t")
        if _SPLIT_HEADER.fullmatch(name) or is_flag or (parts and _LIKELY_SPLIT_HEADER.fullmatch(name)):
            headed.append(column)
        elif parts - {"train"} or (
            len(cells) > 1 and (_DOUBTFUL_HEADER.search(name) or (parts and len(cells) < 4))
        ):
            doubtful.append(column)
    if doubtful:
        raise InputError(
            f"{table.name} may mark test rows in: {table.shown(headed + doubtful)}. Set data.split_column to "
            f"the column that does. If none does, remove them or set it to {NO_SPLIT}."
        )
    return table.only(headed, "split") if headed else None


def _as_flag(header: str) -> str:
    return "is test" if is_headed([header], AUDIT_COLUMN) else plain(header)


def _part(cell: str) -> Part | None:
    return PARTS.get(re.sub(" ?(set|data)$", "", plain(cell)))


def _parts(table: Table, column: int, rows: list[int]) -> list[Part]:
    cells = table.cells(column)
    meanings = {cell: _part(cell) for cell in set(cells)}
    if flag := _FLAG_HEADER.fullmatch(_as_flag(table.header[column])):
        yes, no = PARTS[flag[1]], PARTS["test" if flag[1] == "train" else "train"]
        meanings |= {cell: yes if _flag(cell) else no for cell in meanings if _flag(cell) is not None}
    if "train" not in meanings.values():  # Only the rows that are set aside are marked.
        meanings[""] = "train"
    if unknown := {cells[row]: table.origins[row] for row in reversed(rows) if not meanings[cells[row]]}:
        found = some_of([f"{cell!r} ({origin})" for cell, origin in sorted(unknown.items())])
        raise InputError(
            f"The column {table.shown([column])} of {table.name} may mark test rows with {found}. "
            "Write train, validation or test there. If every row may be trained on, remove the column "
            f"or set data.split_column={NO_SPLIT}."
        )
    return [meanings[cell] or "train" for cell in cells]
