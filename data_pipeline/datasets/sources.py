"""A task's listing, from whichever form its domains have."""

import os
from collections.abc import Collection, Sequence
from itertools import permutations
from pathlib import Path

from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.domain import Domain
from fastecb.data_pipeline.datasets.drawing import classes_of, draw_task, training_part
from fastecb.data_pipeline.datasets.folders import read_folder
from fastecb.data_pipeline.datasets.in_memory import read_stored
from fastecb.data_pipeline.datasets.listing import Listing, Shots
from fastecb.data_pipeline.datasets.lists import read_lists
from fastecb.data_pipeline.datasets.locating import STORED, TABLE_SUFFIXES, Locator
from fastecb.data_pipeline.datasets.tables import read_table
from fastecb.data_pipeline.errors import InputError


def read_domain(locator: Locator, name: str, columns: Columns, classes: Collection[str] = ()) -> Domain:
    if name.startswith(STORED):
        return read_stored(locator, name)
    if name.lower().endswith(TABLE_SUFFIXES) and not locator.domain(name).is_dir():
        return read_table(locator, name, columns)
    return read_folder(locator, name, classes)


def read_listing(
    locator: Locator,
    lists: Path | None,
    sources: Sequence[str],
    target: str,
    shots: Shots,
    seed: int,
    columns: Columns,
) -> Listing:
    if not locator.root.is_dir():
        raise InputError(f"data.root: {locator.root} is not a folder.")
    if target in sources:
        raise InputError(f"data.source and data.target are both {target}: name two different domains.")
    if not all(sources) or len(set(sources)) < len(sources):
        raise InputError(f"data.source is {list(sources)}: name each domain once.")
    if lists is not None:
        return read_lists(lists, sources, target, shots)
    _check_apart(locator, [*sources, target])
    domains = [training_part(read_domain(locator, name, columns)) for name in sources]
    classes = classes_of(domains)
    return draw_task(domains, read_domain(locator, target, columns, classes), classes, shots, seed)


def _check_apart(locator: Locator, names: list[str]) -> None:
    places = {name: Path(os.path.realpath(locator.domain(name))) for name in names}
    for (name, place), (other, other_place) in permutations(places.items(), 2):
        if place == other_place:
            raise InputError(f"{name} and {other} are two names for {place}: name two different domains.")
        if place.is_dir() and other_place in place.parents:
            raise InputError(f"The domain {name} lies inside the domain {other}: move it out.")
