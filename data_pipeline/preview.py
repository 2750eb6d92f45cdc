"""A contact sheet of what one step trains on."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageDraw, ImageFont
from torch import Tensor

from fastecb.data_pipeline.atomic import replacing
from fastecb.data_pipeline.backends import Backend
from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.formats import reading
from fastecb.data_pipeline.images.reading import MEAN, STD
from fastecb.data_pipeline.plan import MAGNITUDES, Distortions, Planner
from fastecb.data_pipeline.views import PAPER_VIEWS, Augmentation
from fastecb.kernels.augment.operations import Operation

COLUMNS = 8
TILE = 160
GAP = 8
HEADING_HEIGHT = 26
LINE_HEIGHT = 15
# In a sheet's EXIF, by which the next preview knows that it may replace the file.
SIGNATURE = "fastecb preview"


def to_pixels(views: Tensor) -> np.ndarray:
    """Undo the normalisation: uint8 NHWC."""
    levels = (views.cpu().double().permute(0, 2, 3, 1) * torch.tensor(STD) + torch.tensor(MEAN)) * 255
    return levels.round().clamp(0, 255).byte().numpy()


def write_contact_sheet(
    backend: Backend, planner: Planner, splits: Splits, path: Path, step: int = 0
) -> None:
    """The first views of each kind in an adaptation step, with their labels and operations."""
    file_format = Image.registered_extensions().get(path.suffix.lower())
    if file_format not in Image.SAVE:
        raise InputError(f"Cannot write the contact sheet {path}: end its name in .png or .jpg.")
    if os.path.lexists(path) and not _is_contact_sheet(path):
        raise InputError(
            f"{path} exists and is not a sheet from fastecb preview: give another --out, or delete it."
        )
    with backend.feed(planner, step, step + 1, PAPER_VIEWS) as feed:
        feed.load()
        feed.render()
        labeled, weak, strong = (to_pixels(getattr(feed.batch, view)) for view in PAPER_VIEWS)
    plan, share = planner.plan(step), planner.share
    classes = [splits.classes[label] for label in plan.labels]
    files = [splits.paths[number].name for number in plan.unlabeled]
    operations = [describe_operations(plan.distortions["strong"], row) for row in range(share)]
    bands = [
        _band(f"Source ({splits.source_name}), weak", labeled[:share], classes[:share]),
        _band(f"Labelled target ({splits.target_name}), weak", labeled[share:], classes[share:]),
        _band(f"Unlabelled target ({splits.target_name}), weak", weak, files),
        _band(f"The same images, strong: {_describe_strong(planner.augmentation)}", strong, operations),
    ]
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = SIGNATURE
    with suppress(OSError):  # Writing the file then says what is wrong.
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, ValueError, advice="Give another --out.") as scratch:
        Image.fromarray(np.concatenate(bands)).save(scratch, file_format, exif=exif)


def _is_contact_sheet(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with reading(path) as image:
            return image.getexif().get(ExifTags.Base.Software) == SIGNATURE
    except InputError:
        return False


def _describe_strong(augmentation: Augmentation) -> str:
    operations = "three operations" if augmentation.operations else "no operations"
    return f"{operations}, {'then a' if augmentation.cutout else 'and no'} cutout"


def describe_operations(drawn: Distortions, row: int) -> str:
    lines = []
    for code, magnitude in zip(drawn.operations[row].tolist(), drawn.magnitudes[row].tolist(), strict=True):
        operation = Operation(code)
        amount = f" {int(magnitude)} bits" if operation == Operation.POSTERIZE else f" {magnitude:.2f}"
        lines.append(operation.name.lower().replace("_", " ") + (amount if operation in MAGNITUDES else ""))
    return "\n".join(lines)


def _band(heading: str, views: np.ndarray, captions: list[str]) -> np.ndarray:
    width = GAP + COLUMNS * (TILE + GAP)
    if not captions:
        return np.empty((0, width, 3), np.uint8)
    caption_height = LINE_HEIGHT * len(captions[0].splitlines())
    band = Image.new("RGB", (width, HEADING_HEIGHT + TILE + caption_height + GAP), (232, 232, 232))
    draw = ImageDraw.Draw(band)
    draw.text((GAP, 4), heading, "black", ImageFont.load_default(16))
    for column, (view, caption) in enumerate(zip(views[:COLUMNS], captions, strict=False)):
        left = GAP + column * (TILE + GAP)
        band.paste(Image.fromarray(view).resize((TILE, TILE)), (left, HEADING_HEIGHT))
        for number, line in enumerate(caption.splitlines()):
            top = HEADING_HEIGHT + TILE + number * LINE_HEIGHT
            draw.text((left, top + 1), line[:24], "black", ImageFont.load_default(12))
    return np.asarray(band)
