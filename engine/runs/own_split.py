"""Whether the data is still what a run began with."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.workers import Track, no_progress
from fastecb.engine.config.schema import Config
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.migrations import FORMAT
from fastecb.engine.runs.migrations.listings import reader_for
from fastecb.engine.runs.split_record import FILE_NAME, SplitRecord
from fastecb.engine.runs.storage import DamagedFile, read_description
from fastecb.engine.runs.task import load_task

# A result's `data`, or a checkpoint's progress: `fingerprint`, `digests`, `settings`, `began_in_format`.
Identity = dict[str, Any]


def digests_of(splits: Splits) -> dict[str, str]:
    """Of what the fingerprint leaves out: the classes' names, the files' content and the test set."""
    shaping = (splits.source, splits.labeled_target, splits.validation, splits.unlabeled)
    test = splits.whole_test
    assert test.labels is not None
    tested = np.stack([splits.digests(test), test.labels], axis=1)
    return {
        "classes": _digest(json.dumps(splits.classes).encode()),
        "images": _digest(*(splits.digests(images).tobytes() for images in shaping)),
        "test": _digest(tested[np.lexsort(tested.T)].tobytes()),
    }


def domains_digest(splits: Splits) -> str:
    """Of both domains' images and labels, whichever of them a seed draws."""
    assert splits.survey is not None
    listing = splits.listing
    lists = (listing.source, listing.labeled_target, listing.validation, listing.unlabeled, listing.test)
    labels = sorted({(entry.name, entry.label) for entries in lists for entry in entries})
    return _digest(splits.survey.digests.tobytes(), json.dumps([splits.classes, labels]).encode())


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]


def stored_identity(folder: RunFolder) -> Identity | None:
    """None for a run that has saved nothing yet."""
    if folder.config_file.exists() and (result := folder.result()):
        return {
            **result["data"],
            "settings": result.get("settings", {}),
            "backend": result["fast_paths"].get("backend"),
        }
    for path in reversed(folder.checkpoints.paths()):
        with suppress(DamagedFile):
            return read_description(path)
    return None


def began_in_format(folder: RunFolder) -> int:
    """By whose rules its data is read."""
    return int((stored_identity(folder) or {}).get("began_in_format", FORMAT))


def recorded_backend(folder: RunFolder) -> str:
    """So that its model is given the pixels that it was trained on."""
    return (stored_identity(folder) or {}).get("backend") or ""


def check_same_data(identity: Identity, splits: Splits, folder: RunFolder) -> None:
    stored, now = identity.get("digests") or {}, digests_of(splits)
    differing = {name for name, digest in now.items() if stored.get(name, digest) != digest}
    changes = []
    if identity["fingerprint"] != splits.fingerprint():
        differing.add("images")
    if not stored:  # With no digests, there are at most counts to go by.
        counts = {"classes": len(splits.classes), "listed_test": len(splits.listing.test)}
        for (name, count), part in zip(counts.items(), ("classes", "test"), strict=True):
            if identity.get(name, count) != count:
                differing.add(part)
                changes.append(f"{name.replace('_', ' ')}: {identity[name]} then, {count} now")
    if not differing:
        return
    if record := SplitRecord.read(folder.path):
        changes = record.changes(SplitRecord.of(splits))
    named = "".join(f"\n  {change}" for change in changes)
    if differing == {"test"}:
        raise InputError(
            f"{folder.path} has another test set than the data now gives.{named}\nRestore it, or score the "
            f"model on the new one with `fastecb eval` and data.target={splits.target_name}."
        )
    raise InputError(
        f"{folder.path} was trained on other images or labels than data.root and data.lists now give.{named}"
        "\nRestore them, or choose another output."
    )


def load_own_task(folder: RunFolder, config: Config, track: Track = no_progress) -> Splits:
    """The split of the run in `folder`, read from where `config` says that its data now lies."""
    identity = stored_identity(folder)
    splits = load_task(config, track, reader_for(folder.path, began_in_format(folder)))
    if identity:
        check_same_data(identity, splits, folder)
    return splits


def recover_record(folder: RunFolder, config: Config, track: Track = no_progress) -> SplitRecord:
    """For a run that holds no record. The lists that it saved outlast a change to its folders."""
    try:
        return SplitRecord.of(load_own_task(folder, config, track))
    except InputError:
        saved = replace(config.data, lists=str(folder.path / "lists"))
        if not config.data.lists:
            with suppress(InputError):
                return SplitRecord.of(load_own_task(folder, replace(config, data=saved), track))
        raise


def record_split(folder: RunFolder, config: Config, splits: Splits) -> None:
    """Once a run has saved anything its split is fixed, and only what is missing is written."""
    is_new = stored_identity(folder) is None
    if is_new or not (folder.path / FILE_NAME).exists():
        SplitRecord.of(splits).write(folder.path)
    if not config.data.lists and (is_new or not (folder.path / "lists").exists()):
        splits.save_lists(folder.path / "lists")
