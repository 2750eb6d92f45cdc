"""Arrays and tensors as images. A layout or a range that could mean two things is refused."""

import numpy as np
import torch
from PIL import Image

from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.depth import Storage, to_eight_bits

Array = np.ndarray | torch.Tensor
# Grey, RGB and RGBA.
_CHANNELS = (1, 3, 4)


def to_pillow(array: Array, bit_depth: int | None, name: str) -> Image.Image:
    """One image, in memory of its own: its caller may write the next frame over `array`."""
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    levels = _eight_bits(_channels_last(array, name), bit_depth, name).copy()
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def _channels_last(array: np.ndarray, name: str) -> np.ndarray:
    shaped = f"{name} has the shape {array.shape}"
    if not array.size:
        raise InputError(f"{shaped}, and so no pixels")
    if array.ndim == 2:
        return array[..., None]
    first, last = (array.ndim == 3 and array.shape[axis] in _CHANNELS for axis in (0, -1))
    if first and last:
        raise InputError(f"{shaped}, so its channels could be first or last. Give it as a Pillow image.")
    if not (first or last):
        raise InputError(
            f"{shaped}, but an image is (H, W), (H, W, C) or (C, H, W) with 1, 3 or 4 channels. "
            "A batch has four dimensions, as in (N, H, W, 1) for grey images."
        )
    return array if last else array.transpose(1, 2, 0)


def _eight_bits(levels: np.ndarray, bit_depth: int | None, name: str) -> np.ndarray:
    kind, size = levels.dtype.kind, levels.dtype.itemsize
    if (kind, size) == ("u", 1):
        return levels
    if (kind, size) == ("u", 2):
        if levels.shape[2] == 4:
            raise InputError(f"{name} has 16 bits and opacity, which may differ in range. Give it as uint8.")
        rows = Image.fromarray(levels.astype(np.uint16).reshape(len(levels), -1))
        return np.asarray(to_eight_bits(rows, Storage(), bit_depth, name)).reshape(levels.shape)
    if kind not in "fb":
        raise InputError(
            f"{name} holds {levels.dtype}, which has no fixed range. "
            "Give uint8, uint16, or floating-point levels from 0 to 1."
        )
    scaled = np.rint(255 * levels.astype(np.promote_types(levels.dtype, np.float32)))
    if np.isnan(scaled).any():
        raise InputError(f"{name} has levels that are NaN")
    if scaled.min() < 0 or scaled.max() > 255:
        raise InputError(
            f"{name} has levels from {levels.min():.4g} to {levels.max():.4g}, but floating-point ones must "
            "be from 0 to 1. Divide levels of up to 255 by 255, and do not normalise: fastecb does that."
        )
    return scaled.astype(np.uint8)
