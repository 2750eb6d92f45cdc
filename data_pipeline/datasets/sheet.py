"""`data.labels`: a table that gives labels to some of a task's unlabelled images."""

import difflib
import os
from pathlib import Path

from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.domain import folded
from fastecb.data_pipeline.datasets.listing import Entry, Listing
from fastecb.data_pipeline.datasets.locating import Locator
from fastecb.data_pipeline.datasets.tables import read_table
from fastecb.data_pipeline.errors import InputError


def read_sheet(sheet: Path, listing: Listing, locator: Locator) -> list[Entry]:
    """Its filled rows, under the names and in the order that the listing has them."""
    target = [*listing.labeled_target, *listing.validation, *listing.unlabeled]
    names = {os.path.normpath(locator.image(entry.name)): entry.name for entry in target}
    given = {entry.name: entry.label for entry in (*listing.labeled_target, *listing.validation)}
    found: dict[str, Entry] = {}
    for member in read_table(locator, str(sheet), Columns()).members:
        if not member.class_name:
            continue
        if (name := names.get(os.path.normpath(locator.image(member.name)))) is None:
            raise InputError(f"{member.origin}: {member.name} is not among the target's images to adapt on.")
        label = _label(member.class_name, listing.classes, member.origin)
        if given.get(name, label) != label:
            raise InputError(
                f"{member.origin}: {name} has the label {member.class_name}, "
                f"but {listing.classes[given[name]]} in the target itself."
            )
        found[name] = Entry(name, label, member.origin)
    if not found:
        raise InputError(f"{sheet} has no labels: write each image's class in its `label` column.")
    return [found[name] for name in names.values() if name in found]


def _label(typed: str, classes: tuple[str, ...], origin: str) -> int:
    if typed in classes:
        return classes.index(typed)
    # A spreadsheet turns the class 007 into 7.
    alike = [
        label
        for label, name in enumerate(classes)
        if folded(name) == folded(typed) or (typed.isdecimal() and name.lstrip("0") == typed.lstrip("0"))
    ]
    if len(alike) == 1:
        return alike[0]
    nearest = difflib.get_close_matches(typed, classes, n=1)
    hint = f" (the nearest is {nearest[0]})" if nearest else ""
    raise InputError(
        f"{origin} has the label {typed}, which is not one of the source's classes{hint}. "
        "Correct it, or leave the cell empty if the image is of no class."
    )


def with_sheet(listing: Listing, sheet: Path, locator: Locator) -> Listing:
    """Its images are trained on. They were picked, so they would not be a fair validation set."""
    known = {entry.name for entry in (*listing.labeled_target, *listing.validation)}
    added = [entry for entry in read_sheet(sheet, listing, locator) if entry.name not in known]
    names = {entry.name for entry in added}
    return listing._replace(
        labeled_target=[*listing.labeled_target, *added],
        unlabeled=[entry for entry in listing.unlabeled if entry.name not in names] or listing.unlabeled,
        test=[entry for entry in listing.test if entry.name not in names],
    )
