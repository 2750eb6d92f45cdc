"""Which images to label: those to learn from (active learning), or a random sample to measure with."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastecb.data_pipeline.datasets.columns import AUDIT_COLUMN
from fastecb.data_pipeline.datasets.listing import left_out
from fastecb.data_pipeline.datasets.sheet import GUESS_COLUMN
from fastecb.data_pipeline.datasets.sources import read_domain
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.survey import cache_folder, survey_files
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
from fastecb.engine.runs.task import as_path, columns_of, locator_of, with_target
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
    known = _readable(_names(data, record, audit=audit, observer=observer), data, observer)
    free = [digest for digest in known if digest not in taken]
    if len(free) < count:
        raise InputError(f"Cannot suggest {count} images: {data.target} has {len(free)} unlabelled ones.")
    if audit:
        rows = np.random.default_rng([seed, len(free)]).permutation(len(free))[:count].tolist()
        header, last = ("image", "label", AUDIT_COLUMN), ["yes"] * count
    else:
        learnt = sorted(known.keys() & {*seen["learnt"]})
        features, guesses = _as_seen(
            folder, record, {key: known[key] for key in learnt + free}, data, observer
        )
        rows = worth_labeling(features[: len(learnt)], features[len(learnt) :], count, seed).tolist()
        header, last = (
            ("image", "label", GUESS_COLUMN),
            [record.classes[guesses[len(learnt) + row]] for row in rows],
        )

    drawn = {free[row]: known[free[row]] for row in rows}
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


def _readable(names: list[str], data: DataConfig, observer: Observer) -> dict[int, str]:
    """By digest, since copies of an image need one label."""
    name_of = dict(zip(map(locator_of(data).image, names), names, strict=True))
    # In the order of a run's own survey, so that each finds what the other has cached.
    paths, cache = tuple(sorted(name_of, key=str)), cache_folder(as_path(data.cache_dir))
    _, table, faults = survey_files(paths, data.bit_depth, cache, None, data.target, observer.track)
    for note in left_out("images that cannot be read", list(map(str, faults.values()))):
        observer.warn(note)
    found = zip(table[:, -1].tolist(), paths, strict=True)
    return {digest: name_of[path] for digest, path in found if path not in faults}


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
