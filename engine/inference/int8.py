"""An ONNX model with 8-bit weights and activations, fitted to real images and judged on others."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.inference.sources import OnNote, centre_crops, find
from fastecb.engine.inference.unfinished import record_of
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.task import locator_of

MOST_CALIBRATING, MOST_JUDGING, FEWEST_IMAGES = 128, 512, 20
BATCH_SIZE = 8
# Pooling and the residual sums too, or the features would go back to float32 in every block.
_QUANTISED = ["Conv", "Gemm", "MatMul", "Add", "Relu", "Clip", "MaxPool", "GlobalAveragePool"]


class Samples(NamedTuple):
    """Centre crops. No image is in both."""

    calibrating: np.ndarray
    judging: np.ndarray


def draw_samples(run: Path, model: DeployedModel, images: Sequence[Path], on_note: OnNote) -> Samples:
    """From `images`, or else from the run's target. No label is read."""
    errors: list[InputError] = []
    found = list(find(images or _target_images(run), model.bit_depth, errors.append, on_note))
    shuffled = (found[row] for row in np.random.default_rng(0).permutation(len(found)))
    read = islice(centre_crops(shuffled, model.image_size, errors.append), MOST_CALIBRATING + MOST_JUDGING)
    crops = list({crop.tobytes(): crop for _, crop in read}.values())
    unread = f" {len(errors)} could not be read, such as {errors[0]}." if errors else ""
    if len(crops) < FEWEST_IMAGES:
        raise InputError(
            f"int8 needs at least {FEWEST_IMAGES} different images, and found {len(crops)}.{unread} "
            "Name a folder of images like those that the model will see with --images."
        )
    if errors:
        on_note(f"Some images were left out:{unread}")
    calibrating = min(MOST_CALIBRATING, len(crops) // 2)
    return Samples(np.stack(crops[:calibrating]), np.stack(crops[calibrating:]))


def _target_images(run: Path) -> list[Path]:
    folder = RunFolder(run)
    if not folder.config_file.is_file():
        raise InputError(
            f"int8 is fitted to real images, and {run} is not a run folder that lists any. "
            "Name a folder of images like those that the model will see with --images."
        )
    try:
        names = record_of(folder).digest_of("unlabeled", "labeled_target", "validation")
    except InputError as error:
        raise InputError(f"{error}\nName a folder of the target's images with --images.") from error
    locator = locator_of(folder.config().data)
    return [locator.image(name) for name in names]


def in_batches(crops: np.ndarray) -> Iterator[np.ndarray]:
    return (crops[start : start + BATCH_SIZE] for start in range(0, len(crops), BATCH_SIZE))


def quantised(proto: Any, crops: np.ndarray) -> Any:
    """The CNN only: the head costs little, and its logits are scaled up with any error in them."""
    import onnx
    from onnxruntime import quantization

    batches = in_batches(crops)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({"images": batch} for batch in batches), None)

    nodes = list(proto.graph.node)
    head = next(i for i, node in enumerate(nodes) if any("cnn_head." in name for name in node.input))
    logging.disable(logging.WARNING)  # It advises on its own use, through the root logger.
    try:
        with tempfile.TemporaryDirectory(prefix="fastecb-int8-") as scratch:
            file = Path(scratch) / "model.onnx"
            quantization.quantize_static(
                proto, file, Reader(), op_types_to_quantize=_QUANTISED,
                nodes_to_exclude=[node.name for node in nodes[head:]], per_channel=True,
                activation_type=quantization.QuantType.QUInt8, weight_type=quantization.QuantType.QInt8,
                # Whole 8-bit weights overflow on x86 without VNNI, where the agreement would then not hold.
                reduce_range=True,
            )  # fmt: skip
            return onnx.load(file)
    finally:
        logging.disable(logging.NOTSET)
