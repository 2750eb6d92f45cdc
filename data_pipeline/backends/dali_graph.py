"""The paper's augmentation from DALI's primitives: encoded files in, resized uint8 squares out."""

# DALI's stubs lack its enums, and give each operator several return types.
# mypy: disable-error-code="attr-defined, return-value"

from collections.abc import Callable
from typing import Any

import numpy as np
from nvidia.dali import fn, math, pipeline_def, types
from nvidia.dali.data_node import DataNode

from fastecb.data_pipeline.backends.geometry import affine_matrices, cutout_boxes, posterize_masks
from fastecb.data_pipeline.plan import Distortions
from fastecb.kernels.augment.operations import CUTOUT_COLOUR, OPERATIONS_PER_VIEW, Operation

_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_PLANE = (0, 1)
_INPUTS_PER_VIEW = 5


def strong_inputs(drawn: Distortions, sizes: np.ndarray) -> list[np.ndarray]:
    """What the graph reads after the files, for each strong view."""
    amounts = np.where(
        drawn.operations == Operation.POSTERIZE.value, posterize_masks(drawn), drawn.magnitudes
    )
    boxes = cutout_boxes(drawn, sizes)
    floats = (amounts, affine_matrices(drawn, sizes), boxes[:, :2], boxes[:, 2:] - boxes[:, :2])
    return [drawn.operations.astype(np.int32), *(array.astype(np.float32, order="C") for array in floats)]


@pipeline_def(enable_conditionals=True)
def squares_graph(
    source: Callable[[], Any], side: int, on_gpu: bool, strong_views: int
) -> tuple[DataNode, ...]:
    """Each file's undistorted square, then one for each strong view, all from one decoding."""
    files, *draws = fn.external_source(source, num_outputs=1 + _INPUTS_PER_VIEW * strong_views)
    image = fn.decoders.image(
        files,
        device="mixed" if on_gpu else "cpu",
        output_type=types.RGB,
        adjust_orientation=False,
        jpeg_fancy_upsampling=True,
        affine=False,  # Ranks would pin their threads to the same cores.
    )
    squares = [_resize(image, side)]
    for start in range(0, len(draws), _INPUTS_PER_VIEW):
        squares.append(_resize(_distort(image, draws[start : start + _INPUTS_PER_VIEW]), side))
    return tuple(squares)


def _distort(image: DataNode, draws: list[DataNode]) -> DataNode:
    operations, amounts, matrices, corner, extent = draws
    for turn in range(OPERATIONS_PER_VIEW):
        image = _apply(image, operations[turn], amounts[turn], matrices[turn])
    return fn.erase(image, anchor=corner, shape=extent, axis_names="WH", fill_value=CUTOUT_COLOUR)


def _resize(image: DataNode, side: int) -> DataNode:
    return fn.resize(image, size=(side, side), interp_type=types.INTERP_CUBIC, antialias=True)


def _apply(image: DataNode, operation: DataNode, amount: DataNode, matrix: DataNode) -> DataNode:
    """DALI splits the batch at each `if`, so an image passes only through the operation drawn for it."""
    if operation >= Operation.ROTATE.value:
        image = fn.warp_affine(
            image, matrix=matrix, interp_type=types.INTERP_NN, fill_value=0, inverse_map=True
        )
    elif operation == Operation.AUTOCONTRAST.value:
        image = _autocontrast(image)
    elif operation == Operation.EQUALIZE.value:
        image = _equalize(image)
    elif operation == Operation.BRIGHTNESS.value:
        image = _truncate(image * amount)
    elif operation == Operation.CONTRAST.value:
        image = _blend(math.floor(fn.reductions.mean(_grey(image)) + 0.5), image, amount)
    elif operation == Operation.POSTERIZE.value:
        image = image & fn.cast(amount, dtype=types.UINT8)
    elif operation == Operation.SOLARIZE.value:
        image = _truncate(image + (image >= amount) * (255.0 - 2.0 * image))
    elif operation == Operation.COLOUR.value:
        image = _blend(_grey(image), image, amount)
    elif operation == Operation.SHARPNESS.value:
        image = _blend(fn.filter(image, _SMOOTH, border="clamp"), image, amount)
    return image


def _truncate(levels: DataNode) -> DataNode:
    """Pillow rounds down, where a cast rounds to the nearest level."""
    return fn.cast(math.floor(levels), dtype=types.UINT8)


def _blend(plain: DataNode, image: DataNode, factor: DataNode) -> DataNode:
    return _truncate(plain + (1.0 * image - plain) * factor)


def _grey(image: DataNode) -> DataNode:
    return fn.color_space_conversion(image, image_type=types.RGB, output_type=types.GRAY)


def _autocontrast(image: DataNode) -> DataNode:
    low = fn.reductions.min(image, axes=_PLANE, keep_dims=True)
    span = 1.0 * fn.reductions.max(image, axes=_PLANE, keep_dims=True) - low
    # The small term keeps the brightest level at 255 on a GPU, whose division may fall just short.
    return _truncate((1.0 * image - low) * 255.0 / math.max(span, 1.0) + (span == 0) * low + 1e-3)


def _equalize(image: DataNode) -> DataNode:
    """DALI's equalisation is Pillow's mirrored, except that Pillow rounds the pixels a level down."""
    white = types.Constant(255, types.UINT8)
    spread = white - fn.equalize(white - image)
    is_darker = fn.cast(image < fn.reductions.max(image, axes=_PLANE, keep_dims=True), dtype=types.UINT8)
    step = fn.reductions.sum(is_darker, axes=_PLANE, keep_dims=True, dtype=types.FLOAT) / 255.0
    scale = (step >= 1) * step / math.max(math.floor(step), 1.0)
    return fn.cast(spread * scale + (step < 1) * image, dtype=types.UINT8)
