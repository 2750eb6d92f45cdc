"""A task given as the field's split lists."""

import hashlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from fastecb.data_pipeline.datasets.drawing import VALIDATION_SHOTS
from fastecb.data_pipeline.datasets.listing import (
    NO_LABEL,
    Entry,
    Listing,
    Shots,
    as_name,
    read_list,
    write_list,
)
from fastecb.data_pipeline.datasets.numbering import check_numbering, check_range, class_names, usual_labels
from fastecb.data_pipeline.errors import InputError

_SOURCE = "labeled_source_images_{}.txt"
_LABELED = "labeled_target_images_{{}}_{}.txt"
_UNLABELED = "unlabeled_target_images_{{}}_{}.txt"
_TEST = "test_target_images_{{}}_{}.txt"
_VALIDATION = f"validation_target_images_{{}}_{VALIDATION_SHOTS}.txt"

_WHOLE, _MINI_TRAIN, _MINI_TEST = "{}.txt", "{}_train_mini.txt", "{}_test_mini.txt"
_DOMAINNET_TRAIN, _DOMAINNET_TEST = "{}_train.txt", "{}_test.txt"
# Its paths start in the domain's own folder.
_VISDA = "{}/image_list.txt"
_LAST_RESORTS = (_DOMAINNET_TRAIN, "{}_list.txt", _VISDA)
_UDA_SOURCE = (_MINI_TRAIN, _WHOLE, _SOURCE, *_LAST_RESORTS)
_UDA_TARGET = (_MINI_TRAIN, _WHOLE, "unlabeled_target_images_{}.txt", _SOURCE, *_LAST_RESORTS)
_LONGEST_STEM = 160


def read_lists(
    folder: Path,
    sources: Sequence[str],
    target: str,
    shots: Shots,
    *,
    compared: bool = True,
    name_of: Callable[[str], str] = as_name,
) -> Listing:
    """Unless `compared`, lists that number the classes differently are taken as they are."""
    if not folder.is_dir():
        raise InputError(f"data.lists: {folder} is not a folder.")
    read, read_if_there = partial(_read, folder, name_of), partial(_read_if_there, folder, name_of)
    if _has_source_list(folder, "+".join(sources)):  # as a run saves its several sources
        sources = ["+".join(sources)]
    # With no shots, a run that was given a sheet of labels still saves a labelled list.
    has_shots = bool(shots or _find(folder, target, _LABELED.format(0)))
    each_source = [read(name, *((_SOURCE,) if has_shots else _UDA_SOURCE)) for name in sources]
    labeled: list[Entry] = []
    validation: list[Entry] = []
    if has_shots:
        labeled = read(target, _LABELED.format(shots))
        unlabeled = read(target, _UNLABELED.format(shots))
        validation = read_if_there(target, _VALIDATION)
        test = read_if_there(target, _TEST.format(shots)) or unlabeled
    else:
        unlabeled = read(target, *_UDA_TARGET)
        is_domainnets = _find(folder, target, *_UDA_TARGET) == _find(folder, target, _DOMAINNET_TRAIN)
        tests = (_MINI_TEST, _DOMAINNET_TEST) if is_domainnets else (_MINI_TEST,)
        test = read_if_there(target, *tests) or unlabeled

    source = [entry for entries in each_source for entry in entries]
    for entry in (*source, *labeled, *validation):
        if entry.label == NO_LABEL:
            raise InputError(f"{entry.origin}: {entry.name} needs a label, counted from 0.")
    folders = usual_labels(each_source[0])
    for entries in each_source[1:]:
        check_numbering(entries, folders)
        folders = usual_labels(entries, folders) | folders
    classes = class_names([*source, *labeled], folders)
    for entries in (labeled, validation, test):
        if compared:
            check_numbering(entries, folders)
        check_range(entries, len(classes))
    return Listing(classes, source, labeled, unlabeled, validation, test)


def write_lists(folder: Path, listing: Listing, source: str, target: str, shots: Shots) -> None:
    """Write what `read_lists` reads back as the same task."""
    labelled = [entry for entry in listing.unlabeled if entry.label != NO_LABEL]
    test = [] if listing.test == labelled else listing.test
    if listing.labeled_target:
        files = {
            (source, _SOURCE): listing.source,
            (target, _LABELED.format(shots)): listing.labeled_target,
            (target, _UNLABELED.format(shots)): listing.unlabeled,
            (target, _VALIDATION): listing.validation,
            (target, _TEST.format(shots)): test,
        }
    else:
        files = {(source, _WHOLE): listing.source, (target, _WHOLE): listing.unlabeled}
        files[target, _MINI_TEST] = test
    folder.mkdir(parents=True, exist_ok=True)
    for (domain, pattern), entries in files.items():
        path = folder / pattern.format(_stem(domain))
        if entries:
            write_list(path, entries)
        else:
            path.unlink(missing_ok=True)


def _has_source_list(folder: Path, source: str) -> bool:
    return _find(folder, source, *_UDA_SOURCE) is not None


def _stem(domain: str) -> str:
    """One file name for each domain, be it nested or long."""
    stem = os.path.normpath(domain).replace("/", "%2F")
    if len(os.fsencode(stem)) <= _LONGEST_STEM:
        return stem
    return f"{stem[-_LONGEST_STEM // 5 :]}~{hashlib.sha256(os.fsencode(stem)).hexdigest()[:12]}"


def _find(folder: Path, domain: str, *patterns: str) -> Path | None:
    paths = (folder / pattern.format(stem) for pattern in patterns for stem in (domain, _stem(domain)))
    return next((path for path in paths if os.path.lexists(path)), None)


def _read_if_there(folder: Path, name_of: Callable[[str], str], domain: str, *patterns: str) -> list[Entry]:
    path = _find(folder, domain, *patterns)
    if path is None:
        return []
    if path != folder / _VISDA.format(domain):
        return read_list(path, name_of=name_of)
    entries, prefix = read_list(path, _VISDA.format(domain)), f"{os.path.normpath(domain)}/"
    if all(entry.name.startswith((prefix, "/")) for entry in entries):
        return entries
    return [entry._replace(name=prefix + entry.name) for entry in entries]


def _read(folder: Path, name_of: Callable[[str], str], domain: str, *patterns: str) -> list[Entry]:
    if entries := _read_if_there(folder, name_of, domain, *patterns):
        return entries
    names = [pattern.format(domain) for pattern in patterns]
    present = sorted(path.name for path in folder.glob("*.txt"))
    alike = [name for name in present if name.startswith(names[0].split("_images_")[0])] or present
    advice = "Check data.source, data.target and data.shots."
    if patterns == (_SOURCE,) and _has_source_list(folder, domain):
        advice = "Its lists have no labelled target images: set data.shots=0."
    raise InputError(
        f"{folder} has no {' or '.join(names)}. {advice} It has: {', '.join(alike[:24]) or 'no .txt file'}."
    )
