"""All that `predict` takes, as one image after another."""

import io
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from fastecb.data_pipeline.datasets.walking import DEAD_LINKS, UNLISTABLE, walk
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.arrays import Array, to_pillow
from fastecb.data_pipeline.images.formats import reading
from fastecb.data_pipeline.images.reading import as_seen, decode, evaluation_view, open_image
from fastecb.data_pipeline.workers import prefetch, usable_cores

Encoded = bytes | bytearray | memoryview
OneImage = Path | Image.Image | Array | Encoded | IO[bytes]
Source = str | os.PathLike[str] | OneImage
Sources = Source | Iterable[Source]
OnError = Callable[[InputError], None]
OnNote = Callable[[str], None]

MOST_WORKERS, CROPS_AHEAD = 16, 128
log_note: OnNote = logging.getLogger("fastecb").warning

# Unlike a file of another kind, these may be images that the user expects an answer for.
_FAULTS = {DEAD_LINKS: "a link to nothing", UNLISTABLE: "the folder cannot be listed"}


class Found(NamedTuple):
    image: OneImage
    # Gives upright 8-bit RGB, on any thread, or raises an `InputError` that names the image.
    read: Callable[[], Image.Image]


def raise_error(error: InputError) -> None:
    raise error


def find(images: Sources, bit_depth: int | None, on_error: OnError, on_note: OnNote) -> Iterator[Found]:
    """An image in memory is named by its place in `images`, and by its row if it is in a batch."""
    is_one = isinstance(images, str | os.PathLike | Array | Encoded | io.IOBase)
    sources = enumerate(images) if isinstance(images, Iterable) and not is_one else [(None, images)]
    for place, source in sources:
        name = "images" if place is None else f"images[{place}]"
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            for file in _images_under(path, on_error, on_note) if path.is_dir() else [path]:
                yield Found(file, partial(open_image, file, bit_depth))
        elif isinstance(source, Image.Image):
            source.load()  # here, as two threads must not both read its file
            yield Found(source, partial(as_seen, source, bit_depth))
        elif isinstance(source, Array):
            yield from _in_array(source, bit_depth, name, on_error)
        elif isinstance(source, Encoded):
            yield Found(source, partial(_decode, bytes(source), bit_depth, name))
        elif isinstance(source, io.IOBase) and not isinstance(source, io.TextIOBase):
            yield Found(source, partial(_decode, source.read(), bit_depth, name))  # type: ignore[arg-type]
        else:
            raise InputError(
                f"Cannot classify {name}, of type {type(source).__name__}: give paths, Pillow images, "
                "arrays, tensors, bytes or files open in binary mode"
            )


def centre_crops(
    found: Iterable[Found], image_size: int, on_error: OnError
) -> Iterator[tuple[OneImage, np.ndarray]]:
    """Of the readable images, as uint8 HWC."""

    def crop_of(one: Found) -> tuple[OneImage, np.ndarray | InputError]:
        try:
            return one.image, evaluation_view(one.read(), image_size)
        except InputError as error:
            return one.image, error

    for image, crop in prefetch(crop_of, found, min(usable_cores(), MOST_WORKERS), CROPS_AHEAD):
        if isinstance(crop, InputError):
            on_error(crop)
        else:
            yield image, crop


def _decode(content: bytes, bit_depth: int | None, name: str) -> Image.Image:
    with reading(Path(name), content) as image:
        return decode(image, bit_depth, Path(name))


def _in_array(array: Array, bit_depth: int | None, name: str, on_error: OnError) -> Iterator[Found]:
    is_batch = array.ndim == 4
    for row, one in enumerate(array if is_batch else [array]):
        try:
            image = to_pillow(one, bit_depth, f"{name}[{row}]" if is_batch else name)
        except InputError as error:
            on_error(error)
        else:
            yield Found(one, partial(as_seen, image))


def _images_under(folder: Path, on_error: OnError, on_note: OnNote) -> list[Path]:
    try:
        found = walk(folder)
    except InputError as error:
        on_error(error)
        return []
    for kind, names in found.others.items():
        if kind in _FAULTS:
            for name in names:
                on_error(InputError(f"{folder / name}: {_FAULTS[kind]}"))
        else:
            on_note(f"Left out of {folder}, {kind} ({len(names)}): {', '.join(names)}")
    if not found.images:
        on_error(InputError(f"{folder}: the folder holds no images"))
    return [folder / name for name in found.images]
