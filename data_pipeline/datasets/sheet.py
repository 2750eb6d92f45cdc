"""`data.labels`: a table that gives labels to some of a task's unlabelled images."""

import filecmp
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fastecb.data_pipeline.datasets.columns import AUDIT_COLUMN, Columns, is_headed
from fastecb.data_pipeline.datasets.labels import check_classes
from fastecb.data_pipeline.datasets.listing import NO_LABEL, Entry, Listing, as_name
from fastecb.data_pipeline.datasets.locating import STORED, Locator
from fastecb.data_pipeline.datasets.tables import read_table
from fastecb.data_pipeline.errors import InputError

# They mark a sheet that was chosen to learn from, and a run's table with images of an earlier target.
GUESS_COLUMN, CARRIED_COLUMN = "guess", "carried"


class Sheet(NamedTuple):
    """The filled rows. The target's own images come under their names, and in their order."""

    learn: list[Entry]
    audit: list[Entry]


def read_sheet(
    sheet: Path, listing: Listing, locator: Locator, is_welcome: Callable[[Path], bool] = lambda _: False
) -> Sheet:
    """`is_welcome` says which images outside the target may be learnt too."""
    target = [*listing.labeled_target, *listing.validation, *listing.unlabeled]
    names = {os.path.normpath(locator.image(entry.name)): entry.name for entry in target}
    endings = {name.removeprefix(STORED): name for name in names.values()}
    given = {entry.name: entry.label for entry in (*listing.labeled_target, *listing.validation)}
    table = read_table(locator, str(sheet), Columns(), listing.classes, typed=True)
    check_classes(table, listing.classes)
    found: dict[str, Entry] = {}
    audit = []
    for written, class_name, part, origin in table.members:
        if not class_name:
            continue
        path, label = locator.image(written), listing.classes.index(class_name)
        name = names.get(os.path.normpath(path)) or _moved(path, endings, locator)
        if part == "test" and is_headed(table.header, AUDIT_COLUMN):
            audit.append(Entry(name or found_again(written, locator), label, origin))
            continue
        if name is None:
            name = found_again(written, locator)
            if not (is_headed(table.header, CARRIED_COLUMN) or is_welcome(locator.image(name))):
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
    if not (found or audit):
        raise InputError(
            f"{sheet} has no labels: write each image's class in a column headed `label`. "
            "A sheet that was saved from its page may be in your downloads."
        )
    order = dict.fromkeys([*names.values(), *sorted(found)])
    return Sheet([found[name] for name in order if name in found], audit)


def found_again(name: str, locator: Locator) -> str:
    """The name now of an image that was written with its full path before the data was moved."""
    parts = name.split("/")
    if not name.startswith("/") or os.path.lexists(name):
        return name
    # A file's name alone could be any image's.
    tails = ("/".join(parts[start:]) for start in range(1, len(parts) - 1))
    return next((tail for tail in tails if os.path.lexists(locator.image(tail))), name)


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
    """Its images are trained on: they were picked, and would not validate fairly. An audit's never are."""
    learn, audit = read_sheet(sheet, listing, locator)
    known, withheld = (
        {e.name for e in (*listing.labeled_target, *listing.validation)},
        {e.name for e in audit},
    )
    added = [entry for entry in learn if entry.name not in known and entry.name not in withheld]
    names = {entry.name for entry in added}
    unlabeled = [entry for entry in listing.unlabeled if entry.name not in names] or listing.unlabeled
    hidden = sorted((withheld & known) - {entry.name for entry in unlabeled})
    return listing._replace(
        labeled_target=[*(entry for entry in listing.labeled_target if entry.name not in withheld), *added],
        validation=[entry for entry in listing.validation if entry.name not in withheld],
        unlabeled=[*unlabeled, *(Entry(name, NO_LABEL) for name in hidden)],
        test=[entry for entry in listing.test if entry.name not in names],
    )
