"""Every image, decoded and resized once, in a file for each domain that later runs and other ranks reuse."""

import os
import shutil
import weakref
from contextlib import closing
from pathlib import Path

import numpy as np
from filelock import FileLock

from fastecb.data_pipeline.atomic import discard_leftovers, replacing
from fastecb.data_pipeline.backends.decoder import Decoder
from fastecb.data_pipeline.datasets.checking import check_images
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reading import resize_side, resize_to_square
from fastecb.data_pipeline.images.survey import cache_folder
from fastecb.data_pipeline.workers import Track, no_progress, prefetch, usable_cores

_REMEDY = "Make room there, name another folder in data.cache_dir, or set data.backend to dali or pillow."


def store_bytes(images: int, image_size: int) -> int:
    return images * resize_side(image_size) ** 2 * 3


class Store:
    """The uint8 squares of `splits.paths`, built if they are missing or an image has changed."""

    def __init__(
        self, decoder: Decoder, image_size: int, cache_dir: Path | None, track: Track = no_progress
    ) -> None:
        splits = decoder.splits
        survey = check_images(splits, track, cache_dir)
        self.sizes, self.side = survey.sizes, resize_side(image_size)
        self._decoder, self._image_size, self._source_count = decoder, image_size, len(splits.domains[0])
        self._descriptors: list[int] = []
        folder, kind = cache_folder(cache_dir), f"{'reduced' if decoder.copies else ''}{self.side}px"
        names = (splits.source_name, splits.target_name)
        domains = (range(self._source_count), range(self._source_count, len(self)))
        for name, numbers, key in zip(names, domains, survey.keys, strict=True):
            try:
                self._descriptors.append(self._open(folder / f"{kind}-{key}.squares", numbers, name, track))
            except OSError as error:
                cause = f"Cannot write the image cache in {folder}: {error.strerror}."
                raise InputError(f"{cause} {_REMEDY}") from error
            weakref.finalize(self, os.close, self._descriptors[-1])

    def __len__(self) -> int:
        return len(self.sizes)

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """Safe in any thread. Unlike a memory map, it waits for the disk without holding the GIL."""
        squares = np.empty((len(numbers), self.side, self.side, 3), np.uint8)
        for square, number in zip(squares, numbers.tolist(), strict=True):
            in_target = number >= self._source_count
            offset = (number - in_target * self._source_count) * square.nbytes
            if os.preadv(self._descriptors[in_target], [square.data], offset) != square.nbytes:
                raise InputError("The image cache was cut short during the run. Start again to rebuild it.")
        return squares

    def _open(self, file: Path, numbers: range, name: str, track: Track) -> int:
        """Only a whole store ever has its final name, and only the lock's holder writes or removes one."""
        same_images, needed = file.stem.rpartition("-")[0], store_bytes(len(numbers), self._image_size)
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f"{same_images}.lock")):
            if not file.exists() or file.stat().st_size != needed:
                discard_leftovers(file.parent, same_images)
                for outdated in file.parent.glob(f"{same_images}-*"):
                    outdated.unlink()
                if (free := shutil.disk_usage(file.parent).free) < needed:
                    raise InputError(
                        f"The image cache of {name} needs {needed / 1e9:.1f} GB, "
                        f"but {file.parent} has {free / 1e9:.1f} GB free. {_REMEDY}"
                    )
                made = prefetch(self._square, numbers, usable_cores(), 8 * usable_cores())
                with replacing(file, advice=_REMEDY) as scratch, scratch.open("wb") as stream, closing(made):
                    stream.writelines(square.data for square in track(made, f"Caching {name}", len(numbers)))
            return os.open(file, os.O_RDONLY)

    def _square(self, number: int) -> np.ndarray:
        return resize_to_square(self._decoder.open(number), self._image_size)
