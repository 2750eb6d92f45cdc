"""A domain given as a folder: `<class>/<image>`, perhaps under `train/`, `val/` and `test/`."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from fastecb.data_pipeline.datasets.domain import NO_CLASS, PARTS, UNLABELED_NAMES, Domain, Member, Part
from fastecb.data_pipeline.datasets.listing import composed, left_out, some_of
from fastecb.data_pipeline.datasets.locating import TABLE_SUFFIXES, Locator
from fastecb.data_pipeline.datasets.walking import UNLISTABLE, walk
from fastecb.data_pipeline.errors import InputError

# Office-31 keeps its classes one level down, in this.
WRAPPER = "images"

Folders = tuple[str, ...]


def read_folder(locator: Locator, name: str, classes: Collection[str] = ()) -> Domain:
    """A folder named after one of `classes` is that class, even if it is called `train`."""
    folder, prefix = locator.domain(name), os.path.normpath(name)
    if folder.is_file():
        raise InputError(f"{folder} is neither a folder nor a table of labels. Save a spreadsheet as CSV.")
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. {present_in(locator.root)}")
    images, others = walk(folder)
    if UNLISTABLE in others:
        raise InputError(f"Cannot list these folders in {folder}: {some_of(others[UNLISTABLE])}.")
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
    return Domain(folder, members, notes)


def present_in(root: Path) -> str:
    names = sorted(p.name for p in root.glob("[!.]*") if p.is_dir() or p.suffix.lower() in TABLE_SUFFIXES)
    return f"{root} has: {', '.join(names[:24]) or 'none'}."


def _places(folder: Path, below: dict[str, Folders], classes: Collection[str]) -> dict[str, tuple[str, Part]]:
    """The class and the part of each folder that holds images."""
    below = _unwrapped(below)
    if not _is_split(folder, below.values(), classes):
        return {parent: (_class_of(folders), "train") for parent, folders in below.items()}
    by_top: dict[str, dict[str, Folders]] = defaultdict(dict)
    for parent, folders in below.items():
        top = _class_of(folders)
        by_top[top][parent] = folders[1:] if top else ()
    return {
        parent: (_class_of(folders), _part_of(top) or "train")
        for top, group in by_top.items()
        for parent, folders in _unwrapped(group).items()
    }


def _unwrapped(below: dict[str, Folders]) -> dict[str, Folders]:
    if all(folders[:1] == (WRAPPER,) for folders in below.values()):
        return {parent: folders[1:] for parent, folders in below.items()}
    return below


def _class_of(folders: Folders) -> str:
    return composed(folders[0]) if folders and folders[0].lower() not in UNLABELED_NAMES else NO_CLASS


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
