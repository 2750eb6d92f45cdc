"""Which images `fastecb eval` scores: never one that the run learnt from or chose by."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastecb.data_pipeline.datasets.listing import NO_LABEL, Entry, Listing, left_out, some_of
from fastecb.data_pipeline.datasets.lists import read_lists
from fastecb.data_pipeline.datasets.sources import read_domain
from fastecb.data_pipeline.datasets.splits import Splits, splits_of
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config, DataConfig
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.own_split import recover_record
from fastecb.engine.runs.split_record import SplitRecord
from fastecb.engine.runs.task import as_path, columns_of, locator_of, surveyed, with_absolute_paths

# Naming one of these asks for the data as it is now, and not for the run's own split.
_OTHER_DATA = ("target", "lists", "label_column", "image_column", "split_column")


class Scored(NamedTuple):
    """`splits` has only test images. Those in `whole_test` alone chose the model."""

    splits: Splits
    is_own_split: bool


def scored_images(
    folder: RunFolder, config: Config, classes: tuple[str, ...], named: Collection[str], observer: Observer
) -> Scored:
    """`named` are the settings that the user gave, even if only to repeat the run's."""
    stored, data = folder.config(), with_absolute_paths(config).data
    record = SplitRecord.read(folder.path) or _recovered(folder, stored, data, observer)
    given = {
        key
        for key in ("root", *_OTHER_DATA)
        if f"data.{key}" in named or getattr(data, key) != getattr(stored.data, key)
    }
    if record and not given and not record.sets["whole_test"].names:
        has_labels = record.sets["labeled_target"].names or record.sets["validation"].names
        cause = "Every label of its target trained or chose" if has_labels else "Its target had no labels for"
        raise InputError(
            f"{folder.path} has no test images. {cause} the model. "
            "Name other labelled images as data.target, or use `fastecb predict`."
        )
    if record and given <= {"root"} and record.sets["whole_test"].names:
        try:
            return Scored(_own_split(record, data, classes, observer), is_own_split=True)
        except InputError as error:
            if not given:
                raise InputError(
                    f"{error}\nRestore them, give data.root if they have moved, "
                    f"or score the domain as it is now with data.target={data.target}."
                ) from error
            observer.note(
                f"{data.root} does not hold the run's own test images, so it is scored as new data."
            )
    entries = _listed(data, classes) if data.lists else _whole_domain(data, classes, observer)
    splits = _surveyed(entries, data, classes, observer)
    if record:
        splits = _unseen(splits, record, data.root == stored.data.root, observer)
    return Scored(splits, is_own_split=False)


def _recovered(folder: RunFolder, stored: Config, data: DataConfig, observer: Observer) -> SplitRecord | None:
    """From the run's data, where it was or where the user now points."""
    was = replace(stored.data, cache_dir=data.cache_dir)
    for place in (was, replace(was, root=data.root), replace(was, root=data.root, lists=data.lists)):
        try:
            return recover_record(folder, replace(stored, data=place), observer.track)
        except InputError as error:
            cause = error
    unknown = f"{folder.path} has no record of the images that it learnt from, and they cannot be found"
    if data.target in (was.target, *was.sources) and data.root == was.root:
        raise InputError(f"{unknown}: {cause}")
    observer.warn(f"{unknown}. Any of them that {data.target} holds are scored too.")
    return None


def _own_split(record: SplitRecord, data: DataConfig, classes: tuple[str, ...], observer: Observer) -> Splits:
    own = record.sets["whole_test"]
    splits = _surveyed(list(map(Entry, own.names, own.labels)), data, classes, observer)
    digests = splits.digests(splits.whole_test)
    if changed := [own.names[row] for row in np.flatnonzero(digests != own.digests)]:
        raise InputError(f"{len(changed)} of the run's test images have other content: {some_of(changed)}.")
    chose = np.isin(digests, record.sets["validation"].digests)
    return replace(splits, test=splits.whole_test.take(np.flatnonzero(~chose)))


def _surveyed(entries: list[Entry], data: DataConfig, classes: tuple[str, ...], observer: Observer) -> Splits:
    if not entries:
        raise InputError(f"The target {data.target} has no labels to score against: use `fastecb predict`.")
    listing = Listing(classes, [], [], entries, [], entries)
    splits = replace(splits_of(listing, locator_of(data), "", data.target, 0), bit_depth=data.bit_depth)
    return surveyed(splits, data, observer.track)


def _whole_domain(data: DataConfig, classes: tuple[str, ...], observer: Observer) -> list[Entry]:
    domain = read_domain(locator_of(data), data.target, columns_of(data), classes)
    loose = [member.name for member in domain.members if not member.class_name]
    for note in (*domain.notes, *left_out("images with no label", loose)):
        observer.warn(note)
    labelled = [member for member in domain.members if member.class_name]
    labels = _labels_of({member.class_name for member in labelled}, classes)
    return [Entry(member.name, labels[member.class_name], member.origin) for member in labelled]


def _listed(data: DataConfig, classes: tuple[str, ...]) -> list[Entry]:
    """A test list of its own, or else all of the target's lists."""
    lists = as_path(data.lists)
    assert lists is not None
    listing = read_lists(lists, data.sources, data.target, data.shots)
    others = (*listing.labeled_target, *listing.validation) if listing.test is listing.unlabeled else ()
    entries = [entry for entry in (*others, *listing.test) if entry.label != NO_LABEL]
    numbers = tuple(map(str, range(len(classes))))
    if classes == numbers and len(listing.classes) == len(classes):  # It was trained on bare numbers.
        return entries
    labels = _labels_of({listing.classes[entry.label] for entry in entries}, classes)
    return [entry._replace(label=labels[listing.classes[entry.label]]) for entry in entries]


def _labels_of(names: set[str], classes: tuple[str, ...]) -> dict[str, int]:
    if unknown := names - set(classes):
        raise InputError(f"The model was not trained on these classes: {', '.join(sorted(unknown))}")
    return {name: label for label, name in enumerate(classes)}


def _unseen(splits: Splits, record: SplitRecord, is_same_root: bool, observer: Observer) -> Splits:
    """Known by content, and by name where the image may have been edited in place."""
    images, entries = splits.whole_test, splits.entries()
    names, digests = [entries[path].name for path in images.paths], splits.digests(images)
    seen = record.digest_of("source", "labeled_target", "validation")
    has_content, has_name = np.isin(digests, list(seen.values())), np.array([name in seen for name in names])
    is_seen = has_content | (has_name & is_same_root)
    if is_seen.all():
        raise InputError(f"The run learnt from, or chose its model by, every image of {splits.target_name}.")
    for note in left_out("images that the run learnt from or chose by", _where(names, is_seen)):
        observer.note(note)
    if namesakes := _where(names, has_name & ~is_seen):
        observer.warn(
            f"{len(namesakes)} images have other content than the run's labelled ones of the same names, and "
            f"are scored as new: {some_of(namesakes)}. If they are resized or edited copies, remove them."
        )
    unseen = images.take(np.flatnonzero(~is_seen))
    return replace(splits, test=unseen, whole_test=unseen)


def _where(names: list[str], mask: np.ndarray) -> list[str]:
    return [names[row] for row in np.flatnonzero(mask)]
