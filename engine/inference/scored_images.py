"""Which images `eval` and `calibrate` take: never one that the model learnt from or chose by."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.listing import NO_LABEL, Entry, left_out, some_of
from fastecb.data_pipeline.datasets.lists import read_lists
from fastecb.data_pipeline.datasets.splits import Seen, all_seen
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.loading import override_stored
from fastecb.engine.config.schema import Config, DataConfig, with_values
from fastecb.engine.inference.exported import Exported
from fastecb.engine.inference.labelled import Labelled, audited, checked, domain_entries, labels_of
from fastecb.engine.inference.predict import Predictor
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.ledger import Drawn, add_to_ledger, read_ledger
from fastecb.engine.runs.lineage import seen_by
from fastecb.engine.runs.own_split import recover_record
from fastecb.engine.runs.split_record import SplitRecord
from fastecb.engine.runs.task import as_path, with_absolute_paths, with_target

Scorable = Predictor | Exported

# Naming one of these asks for the data as it is now, and not for the run's own split.
_OTHER_DATA = ("target", "lists", "label_column", "image_column", "split_column")
# The model settles the rest.
_KEYS, _SETTLED = ("data.", "runtime.device"), ("data.image_size", "data.labels", "data.active")


class ScoredImages:
    """`labelled` is never empty. `chose` are those of the run's own test list that selected its model."""

    def __init__(
        self,
        model: Scorable,
        images: Any,
        overrides: Mapping[str, Any],
        observer: Observer,
        audit_first: bool = False,
    ) -> None:
        self._model, self._observer, self._folder = model, observer, _run_of(model)
        stored = self._folder.config() if self._folder else _bare_config(model)
        self._stored, (self.data, self._given) = stored, _data_settings(stored, images, overrides)
        seen = self._seen()
        whole = self._chosen_images(audit_first)
        is_learnt = np.isin(whole.digests, seen["learnt"])
        for note in left_out("images that the model has learnt", whole.where(is_learnt).names):
            observer.note(note)
        whole = whole.where(~is_learnt)
        is_chooser = np.isin(whole.digests, seen["chose"])
        self.labelled = self._as_drawn(whole.where(~is_chooser))
        self.chose = whole.where(is_chooser & (whole.sample == "test"))
        if not self.labelled.paths:
            raise InputError(
                f"Every image to be scored trained or chose {model.path}, or a model that it started from. "
                "Name other labelled images."
            )

    def remember(self, use: Literal["audit", "calibration"]) -> None:
        """In the run's ledger, so that its successor is compared and calibrated on the same labels."""
        labelled, classes = self.labelled, self._model.classes
        if self._folder and (labelled.sample == "audit" or use == "calibration"):
            use = "audit" if labelled.sample == "audit" else use
            is_moved = self.data.root != self._stored.data.root
            names = map(str, labelled.paths) if is_moved else labelled.names
            rows = zip(names, labelled.digests.tolist(), labelled.labels, strict=True)
            with suppress(InputError):  # A folder that cannot be written can still be scored.
                add_to_ledger(
                    self._folder, (Drawn(name, key, use, classes[label]) for name, key, label in rows)
                )

    def _seen(self) -> Seen:
        model, folder = self._model, self._folder
        if isinstance(model, Predictor):
            seen = seen_by(model.path)
        else:
            seen = model.seen or (seen_by(folder.path) if folder else all_seen())
        if not (seen["learnt"] or folder):
            self._observer.warn(
                f"{model.path} has no record of the images that it learnt from, so they are scored too. "
                "Its run folder has one."
            )
        return seen

    def _chosen_images(self, audit_first: bool) -> Labelled:
        folder, data, classes, observer = self._folder, self.data, self._model.classes, self._observer
        if not folder and "target" not in self._given:
            raise InputError(f"{self._model.path} lies in no run folder: name the labelled images too.")
        record = folder and (
            SplitRecord.read(folder.path) or _recovered(folder, self._stored, data, observer)
        )
        if folder and record and self._given <= {"root"}:
            has_test = bool(record.sets["whole_test"].names)
            if (audit_first or not has_test) and (audit := audited(folder, data, classes, observer)).paths:
                return audit
            if has_test:
                if own := self._own_split(record):
                    return own
            elif not self._given:
                has_labels = record.sets["labeled_target"].names or record.sets["validation"].names
                cause = (
                    "Every label of its target trained or chose"
                    if has_labels
                    else "Its target had no labels for"
                )
                raise InputError(
                    f"{folder.path} has no test images, and so no accuracy. {cause} the model. "
                    "Name other labelled images, or label a sheet from `fastecb suggest --audit`."
                )
        if data.lists:
            found = checked(_listed(data, classes), "given", data, classes, observer)
        else:
            found = checked(*domain_entries(data, classes, observer), data, classes, observer)
        return self._unseen(found, record) if record else found

    def _own_split(self, record: SplitRecord) -> Labelled | None:
        own, data = record.sets["whole_test"], self.data
        try:
            found = checked(
                list(map(Entry, own.names, own.labels)), "test", data, self._model.classes, self._observer
            )
            if changed := found.where(found.digests != own.digests).names:
                raise InputError(
                    f"{len(changed)} of the run's test images have other content: {some_of(changed)}."
                )
        except InputError as error:
            if not self._given:
                raise InputError(
                    f"{error}\nRestore them, give data.root if they have moved, "
                    f"or score the domain as it is now with data.target={data.target}."
                ) from error
            self._observer.note(
                f"{data.root} does not hold the run's own test images, so it is scored as new data."
            )
            return None
        return found

    def _unseen(self, found: Labelled, record: SplitRecord) -> Labelled:
        """Known by content, and by name where the image may have been edited in place."""
        seen = record.digest_of("source", "labeled_target", "validation")
        has_name = np.array([name in seen for name in found.names])
        is_seen = np.isin(found.digests, list(seen.values())) | (
            has_name & (self.data.root == self._stored.data.root)
        )
        if is_seen.all():
            raise InputError(
                f"The run learnt from, or chose its model by, every image of {self.data.target}."
            )
        for note in left_out("images that the run learnt from or chose by", found.where(is_seen).names):
            self._observer.note(note)
        if namesakes := found.where(has_name & ~is_seen).names:
            self._observer.warn(
                f"{len(namesakes)} images have other content than the run's labelled ones of the same names, "
                f"and are scored as new: {some_of(namesakes)}. Remove any that are resized or edited copies."
            )
        return found.where(~is_seen)

    def _as_drawn(self, found: Labelled) -> Labelled:
        """The ledger knows a sheet that has lost its marks, and an image that has been overwritten since."""
        if not self._folder or found.sample == "test":
            return found
        ledger = read_ledger(self._folder)
        if found.sample == "audit":
            names = {row.name for row in ledger.values() if row.use == "audit"}
            is_other = np.array([name in names for name in found.names]) & ~np.isin(
                found.digests, list(ledger)
            )
            for note in left_out(
                "images with other content than the audit drew", found.where(is_other).names
            ):
                self._observer.warn(note)
            return found.where(~is_other)
        uses = [ledger[digest].use if digest in ledger else "" for digest in found.digests.tolist()]
        if set(uses) == {"audit"}:
            return found._replace(sample="audit")
        return found._replace(sample="suggested") if 2 * uses.count("learning") > len(uses) else found


def _run_of(model: Scorable) -> RunFolder | None:
    folder = RunFolder(model.path.parent)
    if not (folder.config_file.is_file() and folder.has_work()):
        return None
    record = SplitRecord.read(folder.path)
    if record:
        return folder if tuple(record.classes) == model.classes else None
    return folder if folder.result_file.exists() or folder.checkpoints.paths() else None


def _bare_config(model: Scorable) -> Config:
    data = {"root": str(Path.cwd()), "source": os.curdir, "target": os.curdir, "bit_depth": model.bit_depth}
    return with_values(Config(), {f"data.{key}": value for key, value in data.items()})


def _data_settings(stored: Config, images: Any, overrides: Mapping[str, Any]) -> tuple[DataConfig, set[str]]:
    """With the keys that the user gave, even if only to repeat the run's."""
    named = dict(overrides)
    for key in named:
        if not key.startswith(_KEYS) or key in _SETTLED:
            raise InputError(f"{key} has no effect on scoring a finished model.")
    given = {key for key in ("root", *_OTHER_DATA) if f"data.{key}" in named}
    if images is None:
        return with_absolute_paths(override_stored(stored, named)).data, given
    if twice := given & {"target", "lists"}:
        raise InputError(f"The images are given twice: as an argument, and as data.{min(twice)}.")
    data = with_absolute_paths(override_stored(stored, named)).data
    columns = Columns(*(named.get(f"data.{role}_column") for role in Columns._fields))
    return with_target(data, images, columns), given | {"target"}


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
    labels = labels_of({listing.classes[entry.label] for entry in entries}, classes)
    return [entry._replace(label=labels[listing.classes[entry.label]]) for entry in entries]
