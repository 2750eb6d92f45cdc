"""A torch or Hugging Face data set, written once into the cache folder under a name made from its content."""

import csv
import hashlib
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from PIL import Image

from fastecb.data_pipeline.atomic import creating_folder, discard_leftovers
from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.domain import NO_CLASS, PARTS, Domain, Member, Part
from fastecb.data_pipeline.datasets.listing import NO_LABEL
from fastecb.data_pipeline.datasets.locating import STORED, STORED_TABLE, Locator
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.arrays import Array, to_pillow

_IMAGE_KEYS = ("image", "img")
_LABEL_KEYS = ("label", "labels", "class", "category")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class Example(NamedTuple):
    image: bytes | Image.Image  # A file's content, or pixels.
    class_name: str
    part: Part


def is_dataset(value: Any, *, or_list: bool = True) -> bool:
    if isinstance(value, torch.utils.data.Dataset) or hasattr(value, "column_names"):  # Hugging Face's
        return True
    is_collection = hasattr(value, "__getitem__") or hasattr(value, "__iter__")
    return or_list and is_collection and not isinstance(value, str | bytes | os.PathLike)


def store_dataset(dataset: Any, folder: Path, columns: Columns) -> str:
    """The name under which it serves as a domain."""
    if isinstance(dataset, Iterator):
        raise InputError("A data set must be readable twice, and an iterator is not: make a list of it.")
    digest = _digest(_examples(dataset, columns))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{digest}.lock"):
            if not (folder / digest).is_dir():
                discard_leftovers(folder, digest)
                with creating_folder(folder / digest) as scratch:
                    if _digest(_written(_examples(dataset, columns), scratch)) != digest:
                        raise InputError(
                            "The data set gives other images each time it is read. "
                            "Remove its random transforms and shuffling: fastecb does both itself."
                        )
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Set data.cache_dir.") from error
    return STORED + digest


def read_stored(locator: Locator, name: str) -> Domain:
    folder = locator.domain(name)
    if not (folder / STORED_TABLE).is_file():
        raise InputError(f"{name} is no longer in {folder.parent}: give the data set to fastecb.train again.")
    with (folder / STORED_TABLE).open(encoding="utf-8", newline="") as table:
        members = [
            Member(f"{name}/{file}", class_name, PARTS[part], f"item {index} of {name}")
            for index, (file, class_name, part) in enumerate(csv.reader(table))
        ]
    return Domain(folder, members, [], is_table=True)


def _digest(examples: Iterator[Example]) -> str:
    digest, count = hashlib.sha256(), 0
    for image, class_name, part in examples:
        if isinstance(image, bytes):
            content, form = image, None
        else:
            content = image.tobytes()
            shown = (image.getpalette(), image.info.get("transparency"), image.info.get("exif"))
            form = (image.mode, image.size, *shown)
        digest.update(repr((len(content), form, class_name, part)).encode())
        digest.update(content)
        count += 1
    if not count:
        raise InputError("The data set is empty.")
    return digest.hexdigest()[:16]


def _written(examples: Iterator[Example], folder: Path) -> Iterator[Example]:
    with (folder / STORED_TABLE).open("w", encoding="utf-8", newline="") as table:
        rows = csv.writer(table)
        for index, example in enumerate(examples):
            # Images are read by their content, whatever their suffix.
            name, image = f"{index // 1000:06d}/{index:09d}.png", example.image
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(image if isinstance(image, bytes) else _encoded(image))
            rows.writerow((name, example.class_name, example.part))
            yield example


def _encoded(image: Image.Image) -> bytes:
    """Without loss, and with what says which way is up."""
    stream = io.BytesIO()
    options = {"exif": image.info["exif"]} if "exif" in image.info else {}
    image.save(stream, "PNG" if image.mode in _PNG_MODES else "TIFF", compress_level=1, **options)
    return stream.getvalue()


def _examples(dataset: Any, columns: Columns, part: Part = "train") -> Iterator[Example]:
    if isinstance(dataset, Mapping):  # a DatasetDict
        for name, split in dataset.items():
            if str(name).lower() not in PARTS:
                raise InputError(f"The data set's split {name} is not train, validation or test: pass one.")
            yield from _examples(split, columns, PARTS[name.lower()])
        return
    features = getattr(dataset, "features", None)
    features = features if isinstance(features, Mapping) else {}
    for key, feature in features.items():
        if type(feature).__name__ == "Image":  # The files' own bytes are smaller, and quicker to get.
            dataset = dataset.cast_column(key, type(feature)(decode=False))
    names = _class_names(dataset)
    for index, item in enumerate(_items(dataset)):
        image, label = item, None
        if isinstance(item, Mapping):
            image_key, label_key = _keys(item, features, columns)
            image, label = item[image_key], item.get(label_key)
            names = getattr(features.get(label_key), "names", names)
        elif isinstance(item, tuple | list):
            image, label = item[0], item[1] if len(item) > 1 else None
        try:
            yield Example(_image(image), _class_name(label, names), part)
        except (InputError, OSError) as error:
            raise InputError(f"Item {index} of the data set: {error}") from error


def _items(dataset: Any) -> Iterator[Any]:
    if hasattr(dataset, "__iter__"):
        return iter(dataset)
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        return (dataset[index] for index in range(len(dataset)))
    raise InputError(
        f"A domain is a folder's or a table's name, or a data set, not {type(dataset).__name__}."
    )


def _class_names(dataset: Any) -> Sequence[str] | None:
    if isinstance(dataset, torch.utils.data.Subset):
        return _class_names(dataset.dataset)
    if isinstance(dataset, torch.utils.data.ConcatDataset):
        first, *others = map(_class_names, dataset.datasets)
        if any(names != first for names in others):
            raise InputError("The parts of a ConcatDataset have different classes: pass them as a list.")
        return first
    return getattr(dataset, "classes", None)


def _keys(item: Mapping[str, Any], features: Mapping[str, Any], columns: Columns) -> tuple[str, str]:
    """Of the image and the label. An item may lack the second."""

    def choose(wanted: str | None, kind: str, usual: tuple[str, ...], setting: str, needed: bool) -> str:
        typed = [key for key, feature in features.items() if type(feature).__name__ == kind]
        found = [wanted] if wanted else [key for key in usual if key in item] or typed
        if len(found) == 1 and found[0] in item:
            return found[0]
        if needed:
            raise InputError(f"Set {setting} to one of the data set's columns: {', '.join(item)}.")
        return ""

    image = choose(columns.image, "Image", _IMAGE_KEYS, "data.image_column", True)
    return image, choose(columns.label, "ClassLabel", _LABEL_KEYS, "data.label_column", len(item) > 1)


def _image(value: Any) -> bytes | Image.Image:
    if isinstance(value, Mapping):  # Hugging Face's image, not yet decoded
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str | os.PathLike):
        return Path(value).read_bytes()
    if isinstance(value, bytes | Image.Image):
        return value
    if not isinstance(value, Array):
        raise InputError(
            f"expected a Pillow image, a path, a tensor or an array, but found {type(value).__name__}."
        )
    return to_pillow(value, None, "its image")


def _class_name(label: Any, names: Sequence[str] | None) -> str:
    if isinstance(label, torch.Tensor | np.ndarray | np.generic):
        with suppress(ValueError, RuntimeError):
            label = label.item()
    if isinstance(label, str):
        return label.strip()
    if label is None:
        return NO_CLASS
    if (
        not isinstance(label, Integral)
        or label < NO_LABEL
        or (names is not None and int(label) >= len(names))
    ):
        raise InputError(f"its label, {label!r}, is neither a class's name nor its number.")
    if label == NO_LABEL:
        return NO_CLASS
    return str(label if names is None else names[int(label)])
