"""Choosing and opening the backend that turns plans into batches."""

from importlib.util import find_spec
from pathlib import Path

import torch

from fastecb.data_pipeline.backends.base import REDUCED, Backend
from fastecb.data_pipeline.backends.cache import CacheBackend
from fastecb.data_pipeline.backends.decoder import Decoder
from fastecb.data_pipeline.backends.feed import Feed
from fastecb.data_pipeline.backends.pillow import PillowBackend
from fastecb.data_pipeline.backends.store import Store, store_bytes
from fastecb.data_pipeline.batch import ViewFormat
from fastecb.data_pipeline.datasets.checking import check_images
from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reduced import ReducedCopies
from fastecb.data_pipeline.images.survey import cache_folder
from fastecb.data_pipeline.workers import Track, no_progress

__all__ = ["REDUCED", "Backend", "Feed", "choose_backend", "has_dali", "open_backend"]


def has_dali() -> bool:
    return find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None


def spare_bytes(device: torch.device, reserved_bytes: int) -> int:
    """GPU memory that the model will not need. A CPU has none: its page cache already holds the store."""
    if device.type != "cuda":
        return 0
    unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(torch.cuda.mem_get_info(device)[0] + unused_by_torch - reserved_bytes, 0)


def choose_backend(splits: Splits, view_format: ViewFormat, reserved_bytes: int) -> tuple[str, str]:
    """The backend's name, and the reason in one line. `reserved_bytes` is what the model has yet to take."""
    if view_format.device.type != "cuda":
        return "pillow", "training runs on a CPU"
    needed = store_bytes(len(splits.paths), view_format.image_size)
    spare = spare_bytes(view_format.device, reserved_bytes)
    images, room = f"the images ({needed / 1e9:.1f} GB)", f"the {spare / 1e9:.1f} GB beside the model"
    if needed <= spare:
        return "cache", f"{images} fit in {room}"
    if has_dali():
        return "dali", f"{images} do not fit in {room}, so they are streamed"
    return "cache", f"{images} do not fit in {room} and DALI is not installed, so they are paged from disk"


def open_backend(
    name: str,
    splits: Splits,
    view_format: ViewFormat,
    *,
    workers: int,
    cache_dir: Path | None,
    reserved_bytes: int,
    track: Track = no_progress,
) -> Backend:
    """A name may end in `REDUCED`, which it loses unless the task's survey has found large images."""
    copies = ReducedCopies(cache_folder(cache_dir), view_format.image_size, splits.bit_depth)
    is_reduced = name.endswith(REDUCED) and splits.survey and copies.covers(splits.survey.sizes).any()
    name, decoder = name.removesuffix(REDUCED), Decoder(splits, copies if is_reduced else None)
    if name == "pillow":
        return PillowBackend(decoder, view_format, workers)
    if name == "cache":
        store = Store(decoder, view_format.image_size, cache_dir, track)
        fits = store_bytes(len(store), view_format.image_size) <= spare_bytes(
            view_format.device, reserved_bytes
        )
        return CacheBackend(decoder, view_format, workers, store, fits, track)
    if not has_dali():
        raise InputError(
            "data.backend=dali needs DALI: pip install '.[dali]' in the checkout, or use data.backend=cache."
        )
    from fastecb.data_pipeline.backends.dali import DaliBackend

    return DaliBackend(decoder, view_format, workers, check_images(splits, track, cache_dir))
