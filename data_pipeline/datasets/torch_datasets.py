"""What torch's data sets say of their classes, and how an `ImageFolder` is to load its files."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from fastecb.data_pipeline.datasets.domain import PARTS
from fastecb.data_pipeline.datasets.listing import NO_LABEL
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.formats import reading
from fastecb.data_pipeline.images.reading import open_image, upright_turn


def class_names(dataset: Any) -> dict[int, str] | None:
    """By the numbers that its items carry."""
    if isinstance(dataset, Subset):
        return class_names(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = map(class_names, dataset.datasets)
        if any(names != first for names in others):
            raise InputError("The parts of a ConcatDataset have different classes: pass them as a list.")
        return first
    if (classes := getattr(dataset, "classes", None)) is None:
        return None
    pairs = set(enumerate(map(str, classes)))
    if hasattr(dataset, "samples") and hasattr(dataset, "class_to_idx"):
        pairs = _of_folders(dataset, pairs)
    elif (numbers := getattr(dataset, "class_to_idx", {})).keys() == {name for _, name in pairs}:
        pairs = {(number, name) for name, number in numbers.items()}
    cause = "class_to_idx"
    if transform := getattr(dataset, "target_transform", None):
        moved = [(transform(number), name) for number, name in pairs]
        try:
            pairs, cause = (
                {(int(n), name) for n, name in moved if not isinstance(n, str | None)},
                "target_transform",
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError("The data set's target_transform gives no class number: remove it.") from error
    names = {number: name for number, name in pairs if number != NO_LABEL}
    if merged := sorted((name, names[number]) for number, name in pairs if names.get(number, name) != name):
        raise InputError(
            f"The data set's {cause} gives {' and '.join(merged[0])} one number, which then has no name. "
            "Let its target_transform return each class's name."
        )
    return names


def _of_folders(dataset: Any, listed: set[tuple[int, str]]) -> set[tuple[int, str]]:
    """Subclasses and later edits leave `classes`, `class_to_idx` or both out of step with the samples."""
    folders = {Path(path).parent: number for path, number, *_ in dataset.samples}
    root, classes = Path(getattr(dataset, "root", "")), {name for _, name in listed}
    found = {(number, f.relative_to(root).parts[0]) for f, number in folders.items() if root in f.parents}
    if len(classes) > 1 and all(name.lower() in PARTS for name in classes):
        raise InputError(
            f"{root} holds split folders, which ImageFolder takes for classes. Give the folder itself."
        )
    if {name for _, name in found} == classes and len(dict(found)) == len(found) == len(classes):
        return found
    numbers = dataset.class_to_idx
    return {(number, name) for name, number in numbers.items()} if numbers.keys() == classes else listed


def loading_as_seen(dataset: Any, bit_depth: int | None) -> Any:
    """torchvision's loader drops opacity and clips deep levels, and a transform drops the orientation."""
    loader = getattr(dataset, "loader", None)
    if isinstance(dataset, Subset):
        return (
            Subset(loading_as_seen(dataset.dataset, bit_depth), dataset.indices)
            if type(dataset) is Subset
            else dataset
        )
    if type(dataset) is ConcatDataset:
        return ConcatDataset([loading_as_seen(part, bit_depth) for part in dataset.datasets])
    if loader and getattr(loader, "__module__", "") == "torchvision.datasets.folder":
        dataset = copy.copy(dataset)
        dataset.loader = partial(_load, loader, bit_depth, getattr(dataset, "transform", None) is not None)
    return dataset


def _load(
    usual: Callable[[str], Image.Image], bit_depth: int | None, is_transformed: bool, path: str
) -> Image.Image:
    with reading(Path(path)) as image:
        is_misread = image.has_transparency_data or image.mode[0] in "IF" or (bit_depth or 16) < 16
        is_misread = is_misread or (is_transformed and upright_turn(image) is not None)
    return open_image(Path(path), bit_depth) if is_misread else usual(path)
