"""How a run that began in format 1 read its folders, which it must keep to if it is to go on."""

import os

from fastecb.data_pipeline.datasets.domain import NO_CLASS, UNLABELED_NAMES, Domain, Member
from fastecb.data_pipeline.datasets.folders import WRAPPER, present_in
from fastecb.data_pipeline.datasets.listing import composed
from fastecb.data_pipeline.datasets.locating import Locator
from fastecb.data_pipeline.datasets.walking import walk
from fastecb.data_pipeline.errors import InputError

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)


def read_folder_as_format_1(locator: Locator, name: str) -> Domain:
    """It knew fewer suffixes, and took every first folder for a class, even `train` and `val`."""
    folder = locator.domain(name)
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. {present_in(locator.root)}")
    images = [image for image in walk(folder).images if image.lower().endswith(_SUFFIXES)]
    if not images:
        raise InputError(f"There are no images in {folder}.")
    level = int(all(image.startswith(f"{WRAPPER}/") for image in images))

    def class_of(image: str) -> str:
        first, *below = image.split("/")[level:]
        return composed(first) if below and first.lower() not in UNLABELED_NAMES else NO_CLASS

    return Domain(
        folder, [Member(f"{os.path.normpath(name)}/{image}", class_of(image)) for image in images], []
    )
