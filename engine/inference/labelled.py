"""Labelled images to measure a model by, read from a folder, a table, a sheet or a run's audits."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastecb.data_pipeline.datasets.columns import AUDIT_COLUMN, is_headed
from fastecb.data_pipeline.datasets.listing import Entry, Listing, left_out, some_of
from fastecb.data_pipeline.datasets.sheet import GUESS_COLUMN, found_again
from fastecb.data_pipeline.datasets.sources import read_domain
from fastecb.data_pipeline.datasets.splits import splits_of
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reduced import file_digest
from fastecb.engine.config.schema import DataConfig
from fastecb.engine.evaluation.metrics import Sample
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.ledger import Drawn, merged, read_ledger
from fastecb.engine.runs.task import columns_of, locator_of, surveyed, with_target


class Labelled(NamedTuple):
    names: tuple[str, ...]
    paths: tuple[Path, ...]
    labels: np.ndarray
    digests: np.ndarray
    domain: str
    sample: Sample

    def where(self, mask: np.ndarray) -> "Labelled":
        rows = np.flatnonzero(mask).tolist()
        names, paths = tuple(self.names[row] for row in rows), tuple(self.paths[row] for row in rows)
        return Labelled(names, paths, self.labels[rows], self.digests[rows], self.domain, self.sample)


def checked(
    entries: list[Entry], sample: Sample, data: DataConfig, classes: tuple[str, ...], observer: Observer
) -> Labelled:
    """Each can be read, or one error names those that cannot."""
    if not entries:
        raise InputError(f"{data.target} has no labels to score against: use `fastecb predict`.")
    entries = list({entry.name: entry for entry in entries}.values())
    splits = splits_of(Listing(classes, [], [], entries, [], entries), locator_of(data), "", data.target, 0)
    splits = surveyed(
        replace(splits, bit_depth=data.bit_depth), replace(data, backend="pillow"), observer.track
    )
    images, names = splits.whole_test, tuple(entry.name for entry in entries)
    assert images.labels is not None
    return Labelled(
        names, images.paths, images.labels, splits.digests(images), Path(data.target).name, sample
    )


def domain_entries(
    data: DataConfig, classes: tuple[str, ...], observer: Observer
) -> tuple[list[Entry], Sample]:
    """The labelled images of `data.target`. Of a sheet that holds an audit among other rows, the audit."""
    locator = locator_of(data)
    domain = read_domain(locator, data.target, columns_of(data), classes, typed=True)
    members, notes = domain.members, list(domain.notes)
    sample: Sample = "suggested" if is_headed(domain.header, GUESS_COLUMN) else "given"
    if is_headed(domain.header, AUDIT_COLUMN):
        sample = "suggested"
        if audit := [member for member in members if member.class_name and member.part == "test"]:
            others = [member.name for member in members if member.class_name and member.part != "test"]
            notes += left_out("rows that are not the audit's", others)
            members, sample = audit + [member for member in members if not member.class_name], "audit"
    notes += left_out("images with no label", [member.name for member in members if not member.class_name])
    for note in notes:
        observer.warn(note)
    members = [member for member in members if member.class_name]
    if stray := next(
        (member for member in members if member.origin and member.class_name not in classes), None
    ):
        raise InputError(
            f"{stray.origin}: the model was not trained on {stray.class_name}, but on {some_of(classes)}."
        )
    labels = labels_of({member.class_name for member in members}, classes)
    return [
        Entry(found_again(one.name, locator), labels[one.class_name], one.origin) for one in members
    ], sample


def labels_of(names: set[str], classes: tuple[str, ...]) -> dict[str, int]:
    if unknown := names - set(classes):
        raise InputError(f"The model was not trained on these classes: {', '.join(sorted(unknown))}")
    return {name: label for label, name in enumerate(classes)}


def held_out(folder: RunFolder, data: DataConfig, classes: tuple[str, ...]) -> dict[int, Drawn]:
    """What a run has drawn to measure with, by digest, with the labels in its own audit sheet too."""
    ledger = {digest: row for digest, row in read_ledger(folder).items() if row.use != "learning"}
    if folder.audit_file.is_file():
        sheet = with_target(data, folder.audit_file)
        locator, filled = locator_of(data), []
        drawn = {row.name: row for row in ledger.values()}
        for name, label, _ in domain_entries(sheet, classes, Observer())[0]:
            with suppress(InputError):  # One that is gone can be scored no more.
                row = drawn.get(name) or Drawn(name, file_digest(locator.image(name)), "audit")
                filled.append(row._replace(label=classes[label]))
        ledger = merged(ledger, filled)
    return ledger


def audited(folder: RunFolder, data: DataConfig, classes: tuple[str, ...], observer: Observer) -> Labelled:
    """The held-out images that have a label and are still as they were drawn. There may be none."""
    locator = locator_of(data)
    kept: list[Drawn] = []
    lost: list[Drawn] = []
    for row in held_out(folder, data, classes).values():
        if row.label in classes:
            path = locator.image(row.name)
            (kept if path.is_file() and file_digest(path) == row.digest else lost).append(row)
    for note in left_out(
        "images of an audit that are gone or have other content", [row.name for row in lost]
    ):
        observer.warn(note)
    return Labelled(
        tuple(row.name for row in kept),
        tuple(locator.image(row.name) for row in kept),
        np.array([classes.index(row.label) for row in kept], np.int64),
        np.array([row.digest for row in kept], np.int64),
        "held-out",
        "audit" if all(row.use == "audit" for row in kept) else "given",
    )
