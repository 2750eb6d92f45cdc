"""`data.labels`: a table that gives labels to some of a task's unlabelled images."""

import filecmp
import os
from pathlib import Path

from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.labels import check_classes
from fastecb.data_pipeline.datasets.listing import Entry, Listing, as_name
from fastecb.data_pipeline.datasets.locating import STORED, Locator
from fastecb.data_pipeline.datasets.tables import read_table
from fastecb.data_pipeline.errors import InputError


def read_sheet(sheet: Path, listing: Listing, locator: Locator) -> list[Entry]:
    """Its filled rows, under the names and in the order that the listing has them."""
    target = [*listing.labeled_target, *listing.validation, *listing.unlabeled]
    names = {os.path.normpath(locator.image(entry.name)): entry.name for entry in target}
    endings = {name.removeprefix(STORED): name for name in names.values()}
    given = {entry.name: entry.label for entry in (*listing.labeled_target, *listing.validation)}
    table = read_table(locator, str(sheet), Columns(), listing.classes, typed=True)
    check_classes(table, listing.classes)
    found: dict[str, Entry] = {}
    for written, class_name, part, origin in table.members:
        if not class_name:
            continue
        path, label = locator.image(written), listing.classes.index(class_name)
        if (name := names.get(os.path.normpath(path)) or _moved(path, endings, locator)) is None:
            raise InputError(f"{origin}: {written} is not among the target's images to adapt on.")
        if part != "train":
            raise InputError(
                f"{origin} is marked for {part}, but a sheet's labels are trained on: remove the row."
            )
        if given.setdefault(name, label) != label:
            where = f"on {found[name].origin}" if name in found else "in the target itself"
            raise InputError(
                f"{origin}: {name} has the label {class_name}, but {listing.classes[given[name]]} {where}."
            )
        found[name] = Entry(name, label, origin)
    if not found:
        raise InputError(f"{sheet} has no labels: write each image's class in a column headed `label`.")
    return [found[name] for name in names.values() if name in found]


def _moved(path: Path, endings: dict[str, str], locator: Locator) -> str | None:
    """The image whose name ends a path that was written where the data lay before."""
    forms = (str(path).split("/"), as_name(str(path)).split("/"))
    tails = ("/".join(parts[start:]) for parts in forms for start in range(len(parts)))
    name = next((endings[tail] for tail in tails if tail in endings), None)
    if name and os.path.isfile(path):  # noqa: PTH113 (which never raises)
        return (
            name if locator.image(name).is_file() and filecmp.cmp(path, locator.image(name), False) else None
        )
    return name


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
