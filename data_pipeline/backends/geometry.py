"""A plan's draws as matrices, boxes and amounts, for the backends that do not call Pillow."""

import numpy as np

from fastecb.data_pipeline.plan import Distortions
from fastecb.kernels.augment.operations import EDIT_FIELDS, FACTOR_BITS, MATRIX_BITS, Operation


def affine_matrices(drawn: Distortions, sizes: np.ndarray) -> np.ndarray:
    """For each operation, the 2x3 matrix from a point of its result to the point of the image that it shows.

    `sizes` has each strong view's (width, height). Operations that move nothing get the identity.
    """
    width, height = sizes[:, :1], sizes[:, 1:]

    def amount(operation: Operation) -> np.ndarray:
        return np.where(drawn.operations == operation.value, drawn.magnitudes, 0.0)

    angle = np.radians(amount(Operation.ROTATE))
    cos, sin = np.cos(angle), np.sin(angle)
    entries = (
        cos,
        amount(Operation.SHEAR_X) - sin,
        amount(Operation.TRANSLATE_X) * width + ((1 - cos) * width + sin * height) / 2,
        amount(Operation.SHEAR_Y) + sin,
        cos,
        amount(Operation.TRANSLATE_Y) * height + ((1 - cos) * height - sin * width) / 2,
    )
    return np.stack(entries, axis=-1).reshape(*angle.shape, 2, 3)


def cutout_boxes(drawn: Distortions, sizes: np.ndarray) -> np.ndarray:
    """Each cutout's (left, top, right, bottom) in full-size pixels; right and bottom are outside it."""
    side = drawn.cutouts[:, :1] * sizes[:, :1]
    corner = np.floor(np.maximum(drawn.cutouts[:, 1:] * sizes - side / 2, 0))
    extent = np.where(side > 0, np.floor(side) + 1, 0)
    return np.hstack([corner, np.minimum(corner + extent, sizes)])


def posterize_masks(drawn: Distortions) -> np.ndarray:
    return 256 - (256 >> drawn.magnitudes.astype(np.int64).clip(0, 8))


def square_cutouts(drawn: Distortions, sizes: np.ndarray, side: int) -> np.ndarray:
    """The cutouts as they look once each image is resized to a square."""
    return np.rint(cutout_boxes(drawn, sizes) * side / np.tile(sizes, 2))


def square_edits(drawn: Distortions, sizes: np.ndarray, side: int) -> np.ndarray:
    """The kernels' edits that do to a resized square what the draws do to the full-size image."""
    scale = side / sizes
    matrices = affine_matrices(drawn, sizes) * scale[:, None, :, None]
    matrices[..., :2] /= scale[:, None, None, :]
    # A pixel is sampled at its centre.
    matrices[..., 2] += (matrices[..., 0] + matrices[..., 1]) / 2

    # Shrinking an image shrinks the variance of a blur that was applied to it by the scale squared.
    blur_left = np.minimum((scale**2).mean(axis=1, keepdims=True), 1)
    is_sharpness = drawn.operations == Operation.SHARPNESS.value
    amounts = (
        np.where(is_sharpness, 1 - (1 - drawn.magnitudes) * blur_left, drawn.magnitudes) * 2**FACTOR_BITS
    )
    amounts = np.where(drawn.operations == Operation.POSTERIZE.value, posterize_masks(drawn), amounts)
    amounts = np.where(drawn.operations == Operation.SOLARIZE.value, np.ceil(drawn.magnitudes), amounts)

    edits = np.empty((*drawn.operations.shape, EDIT_FIELDS), np.int64)
    edits[..., 0], edits[..., 1] = drawn.operations, np.rint(amounts)
    edits[..., 2:] = np.rint(matrices * 2**MATRIX_BITS).reshape(*drawn.operations.shape, 6)
    return edits
