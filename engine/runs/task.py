"""From a run's `data` settings to its splits."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastecb.data_pipeline.datasets.checking import check_images
from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.digits import DIGITS, digits_folder
from fastecb.data_pipeline.datasets.in_memory import as_domains, is_dataset
from fastecb.data_pipeline.datasets.listing import Listing
from fastecb.data_pipeline.datasets.locating import Locator
from fastecb.data_pipeline.datasets.sheet import with_sheet
from fastecb.data_pipeline.datasets.sources import read_listing
from fastecb.data_pipeline.datasets.splits import Splits, splits_of
from fastecb.data_pipeline.datasets.stored import store_dataset
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.survey import cache_folder
from fastecb.data_pipeline.workers import Track, no_progress
from fastecb.engine.config.schema import Config, DataConfig

_DOMAIN_KEYS = ("data.source", "data.target")


def as_path(setting: str | None) -> Path | None:
    return Path(setting).expanduser().absolute() if setting else None


def with_absolute_paths(config: Config) -> Config:
    """So that the stored config finds the data from any working directory."""
    paths = {name: as_path(getattr(config.data, name)) for name in ("root", "lists", "labels", "cache_dir")}
    if config.data.root == DIGITS:
        del paths["root"]
    data = replace(config.data, **{name: str(path) for name, path in paths.items() if path})  # type: ignore[arg-type]
    return replace(config, data=data)


def locator_of(data: DataConfig) -> Locator:
    root = digits_folder(cache_folder(as_path(data.cache_dir))) if data.root == DIGITS else as_path(data.root)
    return Locator(root or Path(), _datasets_folder(data.cache_dir))


def columns_of(data: DataConfig) -> Columns:
    return Columns(data.image_column, data.label_column, data.split_column)


def read_task(config: Config) -> Listing:
    data, locator = config.data, locator_of(config.data)
    listing = read_listing(
        locator, as_path(data.lists), data.sources, data.target, data.shots, config.seed, columns_of(data)
    )
    return with_sheet(listing, sheet, locator) if (sheet := as_path(data.labels)) else listing


def list_task(config: Config, read: Callable[[Config], Listing] = read_task) -> Splits:
    """No image is opened, so copies of labelled images are still among those to be scored."""
    data = config.data
    splits = splits_of(read(config), locator_of(data), "+".join(data.sources), data.target, data.shots)
    return replace(splits, bit_depth=data.bit_depth)


def surveyed(splits: Splits, data: DataConfig, track: Track = no_progress) -> Splits:
    """With every image read once, or known from an earlier start."""
    reduced_for = data.image_size if data.backend == "auto" else None
    return replace(splits, survey=check_images(splits, track, as_path(data.cache_dir), reduced_for))


def load_task(
    config: Config, track: Track = no_progress, read: Callable[[Config], Listing] = read_task
) -> Splits:
    splits = surveyed(list_task(config, read), config.data, track).without_copies()
    return splits.without_shots() if config.data.active else splits


def store_datasets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides that put a name in the place of each data set among `settings`, which are dotted."""
    given = {key: as_domains(settings[key]) for key in _DOMAIN_KEYS if key in settings}
    are_datasets = [is_dataset(domain) for domains in given.values() for domain in domains]
    if not any(are_datasets):
        return {}
    folder = _datasets_folder(settings.get("data.cache_dir"))
    columns = Columns(*(settings.get(f"data.{role}_column") for role in Columns._fields))
    reading = (as_path(settings.get("data.root")) or Path(), settings.get("data.bit_depth"))
    overrides: dict[str, Any] = {"data.lists": None}
    for key, domains in given.items():
        names = [store_dataset(one, folder, columns, *reading) if is_dataset(one) else one for one in domains]
        overrides[key] = names[0] if len(names) == 1 else names
    if all(are_datasets) and len(given) == len(_DOMAIN_KEYS):
        overrides["data.root"] = str(folder)
    elif not settings.get("data.root"):
        overrides["data.root"] = os.curdir
    return overrides


def with_target(data: DataConfig, images: Any, columns: Columns | None = None) -> DataConfig:
    """`images` are a data set, or a path from the working directory. They have their own `columns`."""
    image, label, split = columns = columns or Columns()
    if isinstance(images, str | os.PathLike):
        name = locator_of(data).name_under(Path(images).expanduser())
    elif is_dataset(images):
        name = store_dataset(images, _datasets_folder(data.cache_dir), columns, Path(), data.bit_depth)
    else:
        raise InputError(f"Cannot read images from a {type(images).__name__}: give a path or a data set.")
    return replace(data, target=name, lists=None, image_column=image, label_column=label, split_column=split)


def _datasets_folder(cache_dir: str | None) -> Path:
    return cache_folder(as_path(cache_dir)).parent / "datasets"
