"""Small, lossless copies of large images, so that each is decoded once and memory holds none of them."""

import hashlib
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from fastecb.data_pipeline.atomic import replacing
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.formats import reading
from fastecb.data_pipeline.images.reading import decode, resize_side

# Images of up to this many pixels, such as Office-31's, are always read as they are.
SMALL_PIXELS = 2**20
# One copy serves every image size up to this, so `adapt` can choose a size after its survey.
SHARED_IMAGE_SIZE = 224
# Of the disk, for checkpoints.
BYTES_LEFT_FREE = 4 * 2**30


def file_digest(path: Path) -> int:
    """64 bits of the SHA-256 of its bytes."""
    try:
        with path.open("rb", buffering=0) as file:
            return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8], signed=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


@dataclass(frozen=True)
class ReducedCopies:
    """Each is named by its file's content. One that is missing or damaged is made again."""

    folder: Path
    image_size: int
    bit_depth: int | None

    @property
    def side(self) -> int:
        """A copy's shorter side."""
        return resize_side(max(self.image_size, SHARED_IMAGE_SIZE))

    def covers(self, sizes: np.ndarray) -> np.ndarray:
        """Whether images of each (width, height) have a copy."""
        return np.asarray((sizes.prod(-1) > SMALL_PIXELS) & (sizes.min(-1) > self.side))

    def sizes(self, sizes: np.ndarray) -> np.ndarray:
        """Of the images as they are read."""
        scaled = np.rint(sizes * self.side / sizes.min(-1, keepdims=True)).astype(np.int64)
        return np.where(self.covers(sizes)[..., None], scaled, sizes)

    def open(self, path: Path, digest: int, size: np.ndarray) -> Image.Image:
        """`digest` and `size` are what the survey found."""
        with suppress(InputError), reading(self._file(digest)) as copy:
            return copy.convert("RGB")
        with reading(path) as image:
            decoded = decode(image, self.bit_depth, path, self.side)
        if file_digest(path) != digest:
            raise InputError(f"{path} has changed since the run started.")
        return self.keep(decoded, digest, size)

    def keep(self, decoded: Image.Image, digest: int, size: np.ndarray) -> Image.Image:
        copy = decoded.resize(self.sizes(size).tolist(), Image.Resampling.LANCZOS, reducing_gap=3)
        file = self._file(digest)
        with suppress(OSError, InputError):
            file.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(file.parent).free > BYTES_LEFT_FREE:
                with replacing(file) as scratch:
                    copy.save(scratch, "PPM")
                return copy
        _warn_once(self.folder)
        return copy

    def _file(self, digest: int) -> Path:
        name = f"{digest % 2**64:016x}"
        return self.folder / f"reduced-{self.side}px-{self.bit_depth or 0}" / name[:2] / f"{name}.ppm"


@cache
def _warn_once(folder: Path) -> None:
    logging.getLogger("fastecb").warning(
        f"{folder} is full or read-only, so large images are decoded each time that they are read. "
        "Make room there, or set data.cache_dir."
    )
