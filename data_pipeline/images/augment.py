"""The paper's augmentation in Pillow: the definition that the other backends are measured against.

Pillow 13 rounds blends and autocontrast in a new way, which would change runs, so those are spelt out.
"""

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from fastecb.kernels.augment.operations import CUTOUT_COLOUR, Operation

_ENHANCERS = {
    Operation.BRIGHTNESS: ImageEnhance.Brightness,
    Operation.CONTRAST: ImageEnhance.Contrast,
    Operation.COLOUR: ImageEnhance.Color,
    Operation.SHARPNESS: ImageEnhance.Sharpness,
}


def apply_operation(image: Image.Image, operation: Operation, magnitude: float) -> Image.Image:
    match operation:
        case Operation.IDENTITY:
            return image.copy()
        case Operation.AUTOCONTRAST:
            return _autocontrast(image)
        case Operation.EQUALIZE:
            return ImageOps.equalize(image)
        case Operation.POSTERIZE:
            return ImageOps.posterize(image, int(magnitude))
        case Operation.SOLARIZE:
            return ImageOps.solarize(image, int(np.ceil(magnitude)))
        case Operation.ROTATE:
            return image.rotate(magnitude)
        case _ if operation in _ENHANCERS:
            return _blend(_ENHANCERS[operation](image).degenerate, image, magnitude)
    matrices = {
        Operation.SHEAR_X: (1, magnitude, 0, 0, 1, 0),
        Operation.SHEAR_Y: (1, 0, 0, magnitude, 1, 0),
        Operation.TRANSLATE_X: (1, 0, magnitude * image.width, 0, 1, 0),
        Operation.TRANSLATE_Y: (1, 0, 0, 0, 1, magnitude * image.height),
    }
    return image.transform(image.size, Image.Transform.AFFINE, matrices[operation])


def _autocontrast(image: Image.Image) -> Image.Image:
    low, high = np.array(image.getextrema()).reshape(-1, 2, 1).swapaxes(0, 1)
    levels, scale = np.arange(256), 255 / np.maximum(high - low, 1)
    table = np.where(high > low, (levels * scale - low * scale).clip(0, 255).astype(int), levels)
    return image.point(table.ravel().tolist())


def _blend(plain: Image.Image, image: Image.Image, factor: float) -> Image.Image:
    base = np.asarray(plain)
    mixed = np.subtract(np.asarray(image), base, dtype=np.float32)
    mixed *= np.float32(factor)
    mixed += base
    return Image.fromarray(mixed.clip(0, 255, out=mixed).astype(np.uint8))


def distort(
    image: Image.Image, operations: np.ndarray, magnitudes: np.ndarray, cutout: np.ndarray
) -> Image.Image:
    """A strong view's operations and cutout, on a copy of the full-size image."""
    for operation, magnitude in zip(operations.tolist(), magnitudes.tolist(), strict=True):
        image = apply_operation(image, Operation(operation), magnitude)
    side, x, y = (cutout * (image.width, image.width, image.height)).tolist()
    if side > 0:
        left, top = int(max(x - side / 2, 0)), int(max(y - side / 2, 0))
        ImageDraw.Draw(image).rectangle((left, top, left + int(side), top + int(side)), CUTOUT_COLOUR)
    return image


def flip_and_crop(square: np.ndarray, crop: np.ndarray, image_size: int) -> np.ndarray:
    flip, top, left = crop
    return (square[:, ::-1] if flip else square)[top : top + image_size, left : left + image_size].copy()
