"""What the survey learns by reading one image."""

import os
from pathlib import Path

import numpy as np

from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.formats import reading
from fastecb.data_pipeline.images.reading import JPEG_FORMATS, decode, seen_size, upright_turn
from fastecb.data_pipeline.images.reduced import ReducedCopies, file_digest

_START_OF_SCAN = 0xDA
# Baseline, extended and progressive frames, their tables and restart interval, comments and metadata.
_COMMON_SEGMENTS = frozenset((0xC0, 0xC1, 0xC2, 0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))


def inspect_image(
    path: Path, bit_depth: int | None = None, copies: ReducedCopies | None = None
) -> tuple[int, int, bool, int] | InputError:
    """The width and height that `open_image` gives, whether all decoders read it alike, and its digest."""
    try:
        with reading(path) as image:
            if image.format not in JPEG_FORMATS:
                decoded = decode(image, bit_depth, path)
                size, is_plain = np.array(decoded.size), False
            else:
                size = np.array(seen_size(image))
                is_luma_chroma = image.mode in ("RGB", "L") and image.info.get("adobe_transform") != 0
                is_as_stored = tuple(size) == image.size and upright_turn(image) is None
                is_plain = (
                    image.format == "JPEG" and is_luma_chroma and is_as_stored and _has_tidy_header(path)
                )
                # A JPEG decoded at an eighth of its size still has every byte read.
                decoded = decode(image, bit_depth, path, copies.side if copies and copies.covers(size) else 1)
        digest = file_digest(path)
        if copies and copies.covers(size):
            copies.keep(decoded, digest, size)
        return size[0], size[1], is_plain, digest
    except InputError as error:
        return InputError(str(error))  # Without the traceback, which would keep the pixels alive.


def _has_tidy_header(path: Path) -> bool:
    """Common segments, end to end. Pillow skips stray bytes between them, where DALI stops."""
    with path.open("rb") as jpeg:
        jpeg.seek(2)
        while len(start := jpeg.read(4)) == 4 and start[0] == 0xFF:
            length = int.from_bytes(start[2:])
            if start[1] not in _COMMON_SEGMENTS or length < 2:
                return start[1] == _START_OF_SCAN
            jpeg.seek(length - 2, os.SEEK_CUR)
    return False
