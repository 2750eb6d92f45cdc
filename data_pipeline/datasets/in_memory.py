"""Lists, arrays, DataFrames, and torch's and Hugging Face's data sets, as one example after another."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from numbers import Integral, Number, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from fastecb.data_pipeline.datasets.columns import Columns, Table, image_column, label_column, read_columns
from fastecb.data_pipeline.datasets.domain import NO_CLASS, PARTS, Part
from fastecb.data_pipeline.datasets.listing import NO_LABEL
from fastecb.data_pipeline.datasets.torch_datasets import class_names, loading_as_seen
from fastecb.data_pipeline.datasets.walking import is_image_name, is_junk
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.arrays import Array, to_pillow

_NAME = "the data set"
Names = Mapping[int, str] | None
ByColumn = Mapping[str, dict[int, str]]


class Example(NamedTuple):
    image: bytes | Image.Image  # A file's content, or pixels.
    label: str
    part: Part


def is_dataset(value: Any) -> bool:
    is_collection = hasattr(value, "__getitem__") or hasattr(value, "__iter__")
    return is_collection and not isinstance(value, str | bytes | os.PathLike)


def as_domains(value: Any) -> list[Any]:
    """A list may be of domains, or be itself a data set."""

    def is_domain(one: Any) -> bool:
        if isinstance(one, str | int | os.PathLike):
            return not is_image_name(str(one))
        return (
            isinstance(one, torch.utils.data.Dataset)
            or hasattr(one, "column_names")
            or hasattr(one, "columns")
        )

    is_several = isinstance(value, list | tuple) and value and all(map(is_domain, value))
    return list(value) if is_several else [value]


class Examples:
    """It can be read many times. Items with keys are read as a table's rows are."""

    def __init__(self, dataset: Any, columns: Columns, root: Path, bit_depth: int | None) -> None:
        self._columns, self._root, self._bit_depth = columns, root, bit_depth
        self._splits: list[tuple[Part, Any]] = []
        for name, split in dataset.items() if isinstance(dataset, Mapping) else [("train", dataset)]:
            if str(name).lower() not in PARTS:
                raise InputError(f"The data set's split {name} is not train, validation or test: pass one.")
            self._splits.append((PARTS[name.lower()], _readable(split)))
        self.header: list[str] = []
        self.declared: set[str] = set()  # The classes that it lists.
        self.as_read: list[tuple[str, Part]] = []
        self._cells: list[dict[str, str]] = []
        self._keys: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._image_key = ""

    def __iter__(self) -> Iterator[Example]:
        self.as_read, self._cells = [], []
        for part, dataset in self._splits:
            own, names = class_names(dataset), _class_labels(dataset)
            self.declared.update(name for some in (own or {}, *names.values()) for name in some.values())
            for index, item in enumerate(_items(loading_as_seen(dataset, self._bit_depth))):
                try:
                    image, label, cells = self._parts_of(item, own, names)
                    if own and (is_junk(label) or re.match(r"\.\D\w", label)):  # a folder that is no class
                        continue
                    example = Example(self._image(image), label, part)
                except (InputError, OSError) as error:
                    raise InputError(f"Item {index} of the data set: {error}") from error
                self.as_read.append((label, part))
                self._cells.append(cells)
                yield example

    def _parts_of(self, item: Any, own: Names, names: ByColumn) -> tuple[Any, str, dict[str, str]]:
        """Its image, its label and its cells."""
        if isinstance(item, tuple | list):
            return item[0], _label(item[1] if item[1:] else None, own), {}
        if not isinstance(item, Mapping) or item.keys() == {"bytes", "path"}:
            return item, NO_CLASS, {}
        if tuple(item) not in self._keys:
            self._keys[tuple(item)] = self._choose_keys(item, names)
        image_key, label_key = self._keys[tuple(item)]
        label = _label(item.get(label_key), names.get(label_key, own))
        cells = {str(key): label if key == label_key else _cell(item[key], names.get(key)) for key in item}
        return item[image_key], label, cells | {str(image_key): ""}

    def labels_and_parts(self) -> tuple[list[tuple[str, Part]], list[str]]:
        """After a reading: with what its other columns say, and notes on those that say nothing."""
        if not self.header:
            return self.as_read, []
        rows = [[cells.get(key, "") for key in self.header] for cells in self._cells]
        table = Table(_NAME, self.header, rows, [f"item {index}" for index in range(len(rows))])
        labels, parts, notes = read_columns(table, self.header.index(self._image_key), self._columns)
        read = zip(self.as_read, labels, parts, strict=True)
        final = [(own or label, part if split == "train" else split) for (own, split), label, part in read]
        return final, notes

    def _choose_keys(self, item: Mapping[Any, Any], names: ByColumn) -> tuple[Any, Any]:
        """Of the image and the label. An item may lack the second."""
        keys, table = list(item), Table(_NAME, list(map(str, item)), [], [])
        holding = [column for column, value in enumerate(item.values()) if _is_image(value)]
        if not (holding := holding + [c for c in table.named(self._columns.image) if c not in holding]):
            raise InputError(f"none of its columns holds an image: {table.shown(range(len(keys)))}.")
        usual = [c for c in holding if keys[c] in ("image", "img") and not self._columns.image]
        image = image_column(table, usual or holding, self._columns)
        label = label_column(table, self._columns, (c for c in range(len(keys)) if c != image))
        typed = [c for c, key in enumerate(keys) if key in names and set(names[key].values()) - set(PARTS)]
        if label is None and typed:
            label = table.only(typed, "label")
            self._columns = self._columns._replace(label=table.header[label])
        self.header += [name for name in table.header if name not in self.header]
        self._image_key = table.header[image]
        return keys[image], None if label is None else keys[label]

    def _image(self, value: Any) -> bytes | Image.Image:
        if isinstance(value, Mapping):  # Hugging Face's image, not yet decoded
            value = value.get("bytes") or value.get("path")
            if isinstance(value, str) and "://" in value:  # as in an archive
                import fsspec

                with fsspec.open(value) as file:
                    value = file.read()
        if isinstance(value, str | os.PathLike):
            path = Path(value).expanduser()
            return (path if path.exists() else self._root / path).read_bytes()
        if isinstance(value, bytes | Image.Image):
            return value
        if not isinstance(value, Array):
            raise InputError(
                f"expected a Pillow image, a path, a tensor or an array, not {type(value).__name__}."
            )
        return to_pillow(value, self._bit_depth, "its image")


def _is(feature: Any, kind: str) -> bool:
    """Without importing Hugging Face's package."""
    return type(feature).__name__ == kind


def _class_labels(dataset: Any) -> ByColumn:
    features = getattr(dataset, "features", None)
    columns = features.items() if isinstance(features, Mapping) else ()
    return {key: dict(enumerate(feature.names)) for key, feature in columns if _is(feature, "ClassLabel")}


def _items(dataset: Any) -> Iterable[Any]:
    return dataset if isinstance(dataset, Iterable) else map(dataset.__getitem__, range(len(dataset)))


def _readable(dataset: Any) -> Any:
    """As something that gives the same items at every reading."""
    if isinstance(dataset, zip):
        return list(dataset)
    if isinstance(dataset, Iterator):
        raise InputError("A data set must be readable twice, and an iterator is not: make a list of it.")
    if hasattr(dataset, "columns") and hasattr(dataset, "to_dict") and not hasattr(dataset, "column_names"):
        rows = dataset.to_numpy(object)  # of a DataFrame
        return [dict(zip(dataset.columns, row, strict=True)) for row in rows]
    if isinstance(dataset, tuple) and len(dataset) == 2 and _are_images_and_labels(*dataset):
        images, labels = dataset
        if len(images) != len(labels):
            raise InputError(f"The data set has {len(images)} images, but {len(labels)} labels.")
        return list(zip(images, labels, strict=True))
    # A transform expects its images decoded.
    if hasattr(dataset, "cast_column") and getattr(dataset, "format", {}).get("type") != "custom":
        for key, feature in (dataset.features or {}).items():
            if _is(feature, "Image"):  # The files' own bytes are smaller, and quicker to get.
                dataset = dataset.cast_column(key, type(feature)(decode=False))
    if not isinstance(dataset, Iterable | Sized):
        raise InputError(
            f"A domain is a folder's or a table's name, or a data set, not {type(dataset).__name__}."
        )
    return dataset


def _are_images_and_labels(images: Any, labels: Any) -> bool:
    """As against two items."""
    if not all(is_dataset(one) and hasattr(one, "__len__") for one in (images, labels)):
        return False
    return all(map(_is_image, images)) and not any(map(_is_image, labels))


def _is_image(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return is_image_name(str(value)) or os.path.isfile(value)  # noqa: PTH113 (which never raises)
    if isinstance(value, Array):
        return value.ndim == 2 or (value.ndim == 3 and min(value.shape) <= 4)
    return isinstance(value, bytes | Image.Image) or (isinstance(value, Mapping) and "bytes" in value)


def _scalar(value: Any) -> Any:
    """As Python's own type, or None where pandas or numpy has a gap."""
    if isinstance(value, Array | np.generic):
        with suppress(ValueError, RuntimeError):
            value = value.item()
    if _is(value, "NAType") or (isinstance(value, Real) and value != value):
        return None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _cell(value: Any, names: Names) -> str:
    value = _scalar(value)
    if names and isinstance(value, int):
        return names.get(value, "")
    if value is None:
        return ""
    return str(value).strip() if isinstance(value, str | Number) else type(value).__name__


def _label(value: Any, names: Names) -> str:
    label = _scalar(value)
    if isinstance(label, str):
        return label.strip()
    if label is None or (isinstance(label, Integral) and label == NO_LABEL):
        return NO_CLASS
    if not isinstance(label, Integral) or int(label) < 0 or (names is not None and label not in names):
        raise InputError(f"its label, {label!r}, is neither one class's name nor its number.")
    return str(label) if names is None else names[int(label)]
