"""A domain given as a folder: `<class>/<image>`, perhaps under `train/`, `val/` and `test/`."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.domain import NO_CLASS, PARTS, Domain, Member, Part, is_unlabeled
from fastecb.data_pipeline.datasets.labels import with_class_names
from fastecb.data_pipeline.datasets.listing import composed, left_out, some_of
from fastecb.data_pipeline.datasets.locating import WRAPPER, Locator
from fastecb.data_pipeline.datasets.tables import NoImages, read_table
from fastecb.data_pipeline.datasets.walking import NOT_IMAGES, UNLISTABLE, walk
from fastecb.data_pipeline.errors import InputError

# Hugging Face's and Roboflow's, in the folder or in each of its split folders.
OWN_TABLE = re.compile(r"([^/]+/)?(metadata\.[ct]sv|_classes\.csv)", re.IGNORECASE)

Folders = tuple[str, ...]


def read_folder(locator: Locator, name: str, columns: Columns, classes: Collection[str] = ()) -> Domain:
    """A folder named after one of `classes` is that class, even if it is called `train`."""
    folder, prefix = locator.domain(name), os.path.normpath(name)
    if folder.is_file():
        raise InputError(
            f"{folder} is neither a folder nor a table of labels. "
            "Save a spreadsheet as CSV, and unpack an archive."
        )
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. {locator.present()}")
    images, others = walk(folder)
    if UNLISTABLE in others:
        raise InputError(f"Cannot list these folders in {folder}: {some_of(others[UNLISTABLE])}.")
    tables = []
    for own in filter(OWN_TABLE.fullmatch, list(others.get(NOT_IMAGES, []))):
        with suppress(NoImages):
            tables.append(read_table(locator, f"{prefix}/{own}", columns, classes))
            others[NOT_IMAGES].remove(own)
    notes = [
        note for what, names in others.items() for note in left_out(what, [f"{prefix}/{n}" for n in names])
    ]
    if not images:
        raise InputError(" ".join([f"There are no images in {folder}.", *notes]))
    parents = [image.rpartition("/")[0] for image in images]
    places = _places(folder, {parent: tuple(filter(None, parent.split("/"))) for parent in parents}, classes)
    members = [
        Member(f"{prefix}/{image}", *places[parent]) for image, parent in zip(images, parents, strict=True)
    ]
    domain = Domain(folder, members, notes)
    return with_class_names(_with_tables(domain, tables, locator) if tables else domain, classes)


def _with_tables(domain: Domain, tables: list[Domain], locator: Locator) -> Domain:
    """Class folders keep their names, so long as the tables' labels are only other names for them."""
    rows = {os.path.normpath(locator.image(row.name)): row for table in tables for row in table.members}
    pairs = [(own, rows.pop(os.path.normpath(locator.image(own.name)), None)) for own in domain.members]
    named = {(own.class_name, row.class_name) for own, row in pairs if row and row.class_name}
    folders, labels = ({pair[side] for pair in named} - {NO_CLASS} for side in (0, 1))
    if len(folders) > 1 and not len(named) == len(folders) == len(labels):
        raise InputError(
            f"{tables[0].path} sorts the images otherwise than their folders do. "
            "Name it as the domain to use its labels, or rename it to use the folders."
        )
    are_labels_new = bool(labels) and len(folders) < 2
    members = list(rows.values()) if are_labels_new else []  # Those that are missing are named when read.
    for own, row in pairs:
        part = row.part if row and row.part != "train" else own.part
        listed = row or Member(own.name, NO_CLASS, origin=own.name)
        members.append((listed if are_labels_new else own)._replace(part=part))
    notes = domain.notes + [note for table in tables for note in table.notes]
    return Domain(domain.path, members, notes, tables[0].header)


def _places(folder: Path, below: dict[str, Folders], classes: Collection[str]) -> dict[str, tuple[str, Part]]:
    """The class and the part of each folder that holds images."""
    below = _unwrapped(below)
    if not _is_split(folder, below.values(), classes):
        return {parent: (_class_of(folders, classes), "train") for parent, folders in below.items()}
    by_top: dict[str, dict[str, Folders]] = defaultdict(dict)
    for parent, folders in below.items():
        top = _class_of(folders)
        by_top[top][parent] = folders[1:] if top else ()
    return {
        parent: (_class_of(folders, classes), _part_of(top) or "train")
        for top, group in by_top.items()
        for parent, folders in _unwrapped(group).items()
    }


def _unwrapped(below: dict[str, Folders]) -> dict[str, Folders]:
    if all(folders[:1] == (WRAPPER,) for folders in below.values()):
        return {parent: folders[1:] for parent, folders in below.items()}
    return below


def _class_of(folders: Folders, classes: Collection[str] = ()) -> str:
    name = composed(folders[0]) if folders else NO_CLASS
    return NO_CLASS if name not in classes and is_unlabeled(name) else name


def _part_of(name: str) -> Part | None:
    """Also of `train2017` or `seg_test`."""
    parts = {PARTS[word] for word in re.findall("[a-z]+", name.lower()) if word in PARTS}
    return parts.pop() if len(parts) == 1 else None


def _is_split(folder: Path, below: Collection[Folders], classes: Collection[str]) -> bool:
    classed = [folders for folders in below if _class_of(folders)]
    tops, nesting = {folders[0] for folders in classed}, {folders[0] for folders in classed if folders[1:]}
    plainly = {top for top in tops if top.lower() in PARTS}
    others = sorted(top for top in tops - plainly if not (nesting and _part_of(top)))
    if others and len(both := sorted(plainly & nesting)) > 1:
        raise InputError(
            f"{folder} has split folders ({some_of(both)}) beside others ({some_of(others)}), which could be "
            "splits or classes. Move those into a split folder, or out of the domain."
        )
    # `train` may be the one class that a target has.
    are_classes = all(top in classes and not set(rest[:1]) & set(classes) for top, *rest in classed)
    return not others and not are_classes
