"""A task's listing, from whichever form its domains have."""

import os
from collections.abc import Collection, Sequence
from itertools import permutations, takewhile
from pathlib import Path

from fastecb.data_pipeline.datasets.columns import Columns, check_settings
from fastecb.data_pipeline.datasets.domain import PARTS, Domain
from fastecb.data_pipeline.datasets.drawing import classes_of, draw_task, training_part
from fastecb.data_pipeline.datasets.folders import read_folder
from fastecb.data_pipeline.datasets.listing import Listing, Shots
from fastecb.data_pipeline.datasets.lists import read_lists
from fastecb.data_pipeline.datasets.locating import STORED, TABLE_SUFFIXES, Locator
from fastecb.data_pipeline.datasets.stored import read_stored
from fastecb.data_pipeline.datasets.tables import read_table
from fastecb.data_pipeline.errors import InputError


def read_domain(
    locator: Locator, name: str, columns: Columns, classes: Collection[str] = (), *, typed: bool = False
) -> Domain:
    """A domain by itself, which must then have every column that a setting names."""
    domain = _read(locator, name, columns, classes, typed)
    check_settings([domain], columns)
    return domain


def _read(
    locator: Locator, name: str, columns: Columns, classes: Collection[str] = (), typed: bool = False
) -> Domain:
    if name.startswith(STORED):
        return read_stored(locator, name, classes)
    if not name.lower().endswith(TABLE_SUFFIXES) or locator.domain(name).is_dir():
        return read_folder(locator, name, columns, classes)
    table = read_table(locator, name, columns, classes, typed=typed)
    return table if columns.split else _split_by_folders(table)


def _split_by_folders(table: Domain) -> Domain:
    """A table that marks no rows keeps to the split folders that its images lie in."""
    paths = [member.name.split("/")[:-1] for member in table.members]
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))))
    tops = [path[shared] if path[shared:] else "" for path in paths]
    parts = [
        None if top == one.class_name else PARTS.get(top.lower())
        for top, one in zip(tops, table.members, strict=True)
    ]
    if "train" not in parts or any(member.part != "train" for member in table.members):
        return table
    members = [one._replace(part=part or "train") for one, part in zip(table.members, parts, strict=True)]
    return table._replace(members=members)


def read_listing(
    locator: Locator,
    lists: Path | None,
    sources: Sequence[str],
    target: str,
    shots: Shots,
    seed: int,
    columns: Columns,
) -> Listing:
    if not locator.root.is_dir() and not all(name.startswith(STORED) for name in (*sources, target)):
        raise InputError(f"data.root: {locator.root} is not a folder.")
    if target in sources:
        raise InputError(f"data.source and data.target are both {target}: name two different domains.")
    if not all(sources) or len(set(sources)) < len(sources):
        raise InputError(f"data.source is {list(sources)}: name each domain once.")
    if lists is not None:
        return read_lists(lists, sources, target, shots, name_of=locator.name_of)
    _check_apart(locator, [*sources, target])
    domains = [training_part(_read(locator, name, columns)) for name in sources]
    classes = classes_of(domains)
    adapted = _read(locator, target, columns, classes)
    check_settings([*domains, adapted], columns)
    return draw_task(domains, adapted, classes, shots, seed)


def _check_apart(locator: Locator, names: list[str]) -> None:
    places = {name: Path(os.path.realpath(locator.domain(name))) for name in names}
    for (name, place), (other, other_place) in permutations(places.items(), 2):
        if place == other_place:
            raise InputError(f"{name} and {other} are two names for {place}: name two different domains.")
        if place.is_dir() and other_place in place.parents:
            raise InputError(f"The domain {name} lies inside the domain {other}: move it out.")
