"""Which images to label: those to learn from (active learning), or a random sample to measure with."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastecb.data_pipeline.datasets.columns import AUDIT_COLUMN
from fastecb.data_pipeline.datasets.listing import some_of
from fastecb.data_pipeline.datasets.sheet import GUESS_COLUMN
from fastecb.data_pipeline.datasets.sources import read_domain
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.inspection import inspect_image
from fastecb.data_pipeline.workers import prefetch, usable_cores
from fastecb.engine.adapting.page import write_sheet_and_page
from fastecb.engine.config.schema import DataConfig
from fastecb.engine.inference.predict import Predictor
from fastecb.engine.inference.unfinished import record_of
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.ledger import Drawn, add_to_ledger, read_ledger
from fastecb.engine.runs.lineage import seen_by
from fastecb.engine.runs.split_record import SplitRecord
from fastecb.engine.runs.storage import read_tensors
from fastecb.engine.runs.task import columns_of, locator_of, with_target
from fastecb.engine.teacher.suggestions import worth_labeling

MOST = 20_000


class Suggested(NamedTuple):
    sheet: Path
    page: Path
    data: DataConfig  # The run's, with the images that were drawn from as its target.


def suggest(
    run: Path, images: Any, count: int, out: Path | None, observer: Observer, *, audit: bool, seed: int
) -> Suggested:
    """From `images`, or else from the run's target as it is now."""
    folder = RunFolder.around(run)
    data = folder.config().data if images is None else with_target(folder.config().data, images)
    sheet = (out or (folder.audit_file if audit else folder.path / "to-label.csv")).expanduser()
    page = sheet.with_name(f"{sheet.name.removesuffix('.csv')}.html")
    _check_request(count, seed, sheet)

    record, seen, ledger = record_of(folder), seen_by(folder.path), read_ledger(folder)
    taken = {*seen["learnt"], *seen["chose"], *(key for key, row in ledger.items() if row.use != "learning")}
    names = _names(data, record, audit=audit, observer=observer)
    if audit:
        order = np.random.default_rng([seed, len(names), len(taken)]).permutation(len(names))
        with closing(_readable([names[row] for row in order], data, observer)) as found:
            drawn = dict(islice(_once(pair for pair in found if pair[0] not in taken), count))
        _check_count(count, len(drawn), data)
        header, last = ("image", "label", AUDIT_COLUMN), ["yes"] * count
    else:
        known = dict(_once(_readable(observer.track(names, "Checking", len(names)), data, observer)))
        learnt, free = list(known.keys() & {*seen["learnt"]}), [key for key in known if key not in taken]
        _check_count(count, len(free), data)
        features, guesses = _as_seen(
            folder, record, {key: known[key] for key in sorted(learnt) + free}, data, observer
        )
        rows = worth_labeling(features[: len(learnt)], features[len(learnt) :], count, seed).tolist()
        drawn = {free[row]: known[free[row]] for row in rows}
        header, last = (
            ("image", "label", GUESS_COLUMN),
            [record.classes[guesses[len(learnt) + row]] for row in rows],
        )

    paths = list(map(locator_of(data).image, drawn.values()))
    write_sheet_and_page(sheet, page, header, paths, last, record.classes, data.bit_depth)
    try:
        add_to_ledger(
            folder, (Drawn(name, key, "audit" if audit else "learning") for key, name in drawn.items())
        )
    except InputError as error:
        observer.warn(f"{error} Only the sheet's last column now tells what it was drawn for: keep it.")
    return Suggested(sheet, page, data)


def _check_request(count: int, seed: int, sheet: Path) -> None:
    if not (isinstance(count, int | np.integer) and 1 <= count <= MOST):
        raise InputError(f"The count is {count!r}, but must be a whole number from 1 to {MOST}.")
    if not (isinstance(seed, int | np.integer) and 0 <= seed < 2**63):
        raise InputError(f"The seed is {seed!r}, but must be a whole number from 0.")
    if os.path.lexists(sheet):
        raise InputError(f"{sheet} exists, and may hold your labels: move it, or name another file.")


def _check_count(count: int, available: int, data: DataConfig) -> None:
    if available < count:
        raise InputError(f"Cannot suggest {count} images: {data.target} has {available} unlabelled ones.")


def _names(data: DataConfig, record: SplitRecord, *, audit: bool, observer: Observer) -> list[str]:
    if data.lists:
        return record.sets["unlabeled"].names
    domain = read_domain(locator_of(data), data.target, columns_of(data), record.classes)
    for note in domain.notes:
        observer.warn(note)
    # A label that a run would use need not be given again, but an audit must leave no kind of image out.
    learnt = {*record.sets["labeled_target"].names}
    return [
        member.name
        for member in domain.members
        if audit
        or not member.class_name
        or member.name in learnt
        or (member.part == "train" and data.shots != "all")
    ]


def _readable(names: Iterable[str], data: DataConfig, observer: Observer) -> Generator[tuple[int, str]]:
    """Each one's digest and name."""
    locator, cores, faults = locator_of(data), usable_cores(), []

    def inspect(name: str) -> tuple[str, Any]:
        return name, inspect_image(locator.image(name), data.bit_depth)

    try:
        for name, found in prefetch(inspect, names, cores, 4 * cores):
            if isinstance(found, InputError):
                faults.append(str(found))
            else:
                yield found[3], name
    finally:
        if faults:
            observer.warn(f"Left out, images that cannot be read ({len(faults)}): {some_of(faults)}.")


def _once(pairs: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Copies of an image need one label."""
    digests = set()
    for digest, name in pairs:
        if digest not in digests:
            digests.add(digest)
            yield digest, name


def _as_seen(
    folder: RunFolder, record: SplitRecord, images: dict[int, str], data: DataConfig, observer: Observer
) -> tuple[torch.Tensor, list[int]]:
    """Their features and classes: the teacher's if it has read them all, or else the CNN's."""
    digests = [key for role in ("source", "labeled_target", "unlabeled") for key in record.sets[role].digests]
    row_of = {key: row for row, key in enumerate(digests)}
    if folder.teacher_file.exists() and images.keys() <= row_of.keys():
        stored, rows = read_tensors(folder.teacher_file)[0], [row_of[key] for key in images]
        return stored["features"][rows], stored["labels"][rows].argmax(1).tolist()
    paths = map(locator_of(data).image, images.values())
    predictor = Predictor(folder.path, bit_depth=data.bit_depth, on_note=observer.note)
    reading = predictor.read(observer.track(paths, "Reading", len(images)))
    return reading.features, reading.logits.argmax(1).tolist()
