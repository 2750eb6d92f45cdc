"""Which files open as images, and an error that names any that does not."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from fastecb.data_pipeline.errors import InputError

# A "200 megapixel" sensor has 201.3.
MAX_PIXELS = 210_000_000
MAX_PNG_METADATA = 64 * 2**20
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".heic", ".heif", ".hif", ".avif"),
)


@cache
def _prepare_pillow() -> None:
    """Pillow's limits are global, so they are raised only as far as ours, and only once an image is read."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_PNG_METADATA)
    # These name no file, and the picture is read all the same.
    warnings.filterwarnings("ignore", "Corrupt EXIF|Metadata Warning|Tag data", module="PIL.TiffImagePlugin")


@cache
def _prepare_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


def open_stream(stream: IO[bytes]) -> ImageFile.ImageFile:
    """By content. Given a path, Pillow would map an uncompressed TIFF, and scramble one that is turned."""
    _prepare_pillow()
    stream.seek(0)
    start = stream.read(64)
    if start[4:8] != b"ftyp":
        return Image.open(stream, formats=FORMATS)
    brands = start[8 : int.from_bytes(start[:4])]
    if b"avif" in brands or b"avis" in brands:
        return Image.open(stream, formats=("AVIF",))
    _prepare_heif()
    return Image.open(stream, formats=("HEIF",))


@contextmanager
def reading(path: Path, content: bytes | None = None) -> Iterator[ImageFile.ImageFile]:
    """The image with only its header read. A failure to decode it inside the block names the file.

    Given its `content`, `path` is only a name.
    """
    too_large = f"{path}: more than the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        source: IO[bytes] = path.open("rb") if content is None else io.BytesIO(content)
        with source as stream, open_stream(stream) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            yield image
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except UnidentifiedImageError as error:
        cause = f"not an image in a known format ({', '.join(FORMATS)}, HEIC, AVIF)"
        size = path.stat().st_size if content is None else len(content)
        raise InputError(f"{path}: {cause if size else 'the file is empty'}") from error
    except ImportError as error:
        raise InputError(f"{path}: reading HEIC needs a plug-in: pip install pillow-heif") from error
    except Exception as error:  # Pillow's decoders raise nearly every kind on a damaged file.
        cause = getattr(error, "strerror", None) or str(error).strip()
        if "MAX_TEXT" in cause:
            cause = f"more than the limit of {MAX_PNG_METADATA >> 20} MiB of metadata"
        raise InputError(f"{path}: {cause}") from error
