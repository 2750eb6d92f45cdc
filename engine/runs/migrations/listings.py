"""How runs that began in earlier formats read their data, which they must keep to if they are to go on."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fastecb.data_pipeline.datasets.domain import NO_CLASS, Domain, Member
from fastecb.data_pipeline.datasets.drawing import classes_of, draw_task, training_part
from fastecb.data_pipeline.datasets.listing import Listing, as_name, composed
from fastecb.data_pipeline.datasets.lists import read_lists
from fastecb.data_pipeline.datasets.locating import Locator
from fastecb.data_pipeline.datasets.walking import walk
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config
from fastecb.engine.runs.split_record import SplitRecord
from fastecb.engine.runs.task import as_path, locator_of, read_task

_UNKNOWN_TO_FORMAT_1 = (".heic", ".heif", ".hif", ".avif")


def reader_for(run: Path, began_in_format: int) -> Callable[[Config], Listing]:
    """What `load_task` is to read the data of that run with."""
    if began_in_format == 1:
        return _as_format_1
    return partial(_as_format_2, run) if began_in_format == 2 else read_task


def _as_format_1(config: Config) -> Listing:
    """It did not compare the lists' numbering, and has been choosing by copies of labelled images too."""
    data, locator = config.data, locator_of(config.data)
    if lists := as_path(data.lists):
        listing = read_lists(lists, data.sources, data.target, data.shots, compared=False)
    else:
        source, target = (_format_1_folder(locator, name) for name in (*data.sources, data.target))
        listing = draw_task([training_part(source)], target, classes_of([source]), data.shots, config.seed)
    return listing._replace(validates_on_copies=True)


def _format_1_folder(locator: Locator, name: str) -> Domain:
    """Every first folder was a class, even `train` and `val`."""
    folder = locator.domain(name)
    found = walk(folder, is_junk=("__MACOSX", "@eaDir").__contains__).images
    if not (images := [image for image in found if not image.lower().endswith(_UNKNOWN_TO_FORMAT_1)]):
        raise InputError(f"There are no images in {folder}.")
    level = int(all(image.startswith("images/") for image in images))

    def class_of(image: str) -> str:
        first, *below = image.split("/")[level:]
        return composed(first) if below and first.lower() not in ("unlabeled", "unlabelled") else NO_CLASS

    return Domain(folder, [Member(f"{os.path.normpath(name)}/{one}", class_of(one)) for one in images], [])


def _as_format_2(run: Path, config: Config) -> Listing:
    """It guessed at tables and took more folders for classes. The lists that it saved say what came of it."""
    data, lists, record = config.data, run / "lists", SplitRecord.read(run)
    if data.lists or record is None or not lists.is_dir():
        return read_task(config)
    shots = data.shots if any(lists.glob("labeled_target_images_*")) else 0
    exact = set(record.digest_of())
    saved: Any = read_lists(
        lists, data.sources, data.target, shots, compared=False,
        name_of=lambda written: written if written in exact else as_name(written),
    )[1:6]  # fmt: skip
    with suppress(InputError):
        now = read_task(config)
        is_same = all([e[:2] for e in a] == [e[:2] for e in b] for a, b in zip(now[1:6], saved, strict=True))
        if is_same and list(now.classes) == record.classes:
            return now
    note = f"The data now gives other images or labels than {run} began with. It keeps those in {lists}."
    return Listing(tuple(record.classes), *saved)._replace(notes=(note,))
