"""Reading an image as a person sees it, and the square that its views are cropped from."""

import struct
import threading
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile

from fastecb.data_pipeline.images.depth import Storage, storage_of, to_eight_bits
from fastecb.data_pipeline.images.formats import open_stream, reading

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
SLIVER = 100  # Height over width.
JPEG_FORMATS = ("JPEG", "MPO")

# Each side of a larger image is divided by `SHRINK` as it is read, and one thread at a time reads one.
LARGE_PIXELS = 80_000_000
SHRINK = 4
_READING_LARGE = threading.Lock()
_BAND_ROWS = 64 * SHRINK

_UPRIGHT_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = [_UPRIGHT_TURNS[orientation] for orientation in (5, 6, 7, 8)]


def open_image(path: Path, bit_depth: int | None = None) -> Image.Image:
    """Upright 8-bit RGB, with anything transparent over white. `bit_depth` is what deeper images use."""
    with reading(path) as image:
        return decode(image, bit_depth, path)


def as_seen(image: Image.Image, bit_depth: int | None = None) -> Image.Image:
    """The same of a Pillow image, which is left as it is."""
    return _seen(image, Storage(), bit_depth, "A Pillow image")


def decode(image: ImageFile.ImageFile, bit_depth: int | None, path: Path, side: int = 0) -> Image.Image:
    """Use up an image that `reading` gave. With `side`, a JPEG may come with sides as short as that."""
    large, stream = _is_large(image), image.fp
    assert stream is not None
    if image.format in JPEG_FORMATS and (side or large):
        image.draft(None, (side, side) if side else (image.width // SHRINK, image.height // SHRINK))
    with _READING_LARGE if large else nullcontext():
        seen = _seen(image, storage_of(image, partial(open_stream, stream)), bit_depth, path)
        image.close()
    return seen


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    """Only the orientation is read: `ImageOps.exif_transpose` writes all tags back, and fails on odd ones."""
    try:
        return _UPRIGHT_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return None  # A viewer ignores EXIF that it cannot read.


def seen_size(jpeg: Image.Image) -> tuple[int, int]:
    """From the header alone, the size that `open_image` gives."""
    width, height = _shrunk_size(jpeg) if _is_large(jpeg) else jpeg.size
    return (height, width) if upright_turn(jpeg) in _QUARTER_TURNS else (width, height)


def _seen(image: Image.Image, storage: Storage, bit_depth: int | None, name: object) -> Image.Image:
    image.load()
    turn = upright_turn(image)
    image = to_eight_bits(image, storage, bit_depth, name)
    seen = _shrunk(image) if _is_large(image) else _over_white(image)
    seen.info = {}
    return seen if turn is None else seen.transpose(turn)


def _over_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _is_large(image: Image.Image) -> bool:
    return image.width * image.height > LARGE_PIXELS


def _shrunk_size(image: Image.Image) -> tuple[int, int]:
    return -(-image.width // SHRINK), -(-image.height // SHRINK)


def _shrunk(image: Image.Image) -> Image.Image:
    """A band at a time, so that there is never a second copy at full size."""
    small = Image.new("RGB", _shrunk_size(image))
    for top in range(0, image.height, _BAND_ROWS):
        band = image.crop((0, top, image.width, min(top + _BAND_ROWS, image.height)))
        small.paste(_over_white(band).reduce(SHRINK), (0, top // SHRINK))
    return small


def resize_side(image_size: int) -> int:
    """The side of the square that views are cropped from: 256 for 224."""
    return round(image_size * 8 / 7)


def centre_offset(side: int, image_size: int) -> int:
    return round((side - image_size) / 2)


def resize_to_square(image: Image.Image, image_size: int) -> np.ndarray:
    side = resize_side(image_size)
    # Each pass rounds, and Pillow 13 would choose their order anew. A sliver's rows have always come first.
    if image.height <= SLIVER * image.width:
        image = image.resize((side, image.height), Image.Resampling.BICUBIC)
    return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC))


def evaluation_view(image: Image.Image, image_size: int) -> np.ndarray:
    """The centre crop, as uint8 HWC."""
    start = centre_offset(resize_side(image_size), image_size)
    return resize_to_square(image, image_size)[start : start + image_size, start : start + image_size].copy()
