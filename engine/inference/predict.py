"""A run's model on new images."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from fastecb.data_pipeline.errors import InputError, exhausted_memory
from fastecb.data_pipeline.images.reading import evaluation_view
from fastecb.data_pipeline.workers import prefetch, usable_cores
from fastecb.engine.distributed.world import choose_device
from fastecb.engine.inference.deployed import CropClassifier, DeployedModel
from fastecb.engine.inference.open_set import distance_to_nearest
from fastecb.engine.inference.sources import Found, OneImage, OnError, OnNote, Sources, find, log_note
from fastecb.engine.inference.unfinished import best_so_far, is_unfinished
from fastecb.engine.models.forward.frozen import frozen_forward
from fastecb.engine.models.precision import whole_float32
from fastecb.engine.runs.folder import RunFolder

BATCH_SIZE = 64
# A CPU is fastest on batches whose maps stay in its cache, so long as each thread has work.
CPU_IMAGES_PER_THREAD = 16
MOST_WORKERS = 16


class Choice(NamedTuple):
    label: str
    confidence: float


class _Answer(NamedTuple):
    image: OneImage
    label: str
    confidence: float


class Prediction(_Answer):
    """`(image, label, confidence)`. What was asked for beyond that is an attribute, and otherwise None."""

    top: tuple[Choice, ...] | None = None
    embedding: np.ndarray | None = None
    none_of_these: float | None = None


def _raise(error: InputError) -> None:
    raise error


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (place := exhausted_memory(error)):
            raise
        other_way = ", or predict on the CPU with --device cpu" if place == "The GPU" else ""
        raise InputError(
            f"{place} ran out of memory. Close other programs that use it{other_way}."
        ) from error


class Predictor:
    """`run` is a run folder, finished or not, or its `model.safetensors`. `device` is auto, cpu or cuda.

    `bit_depth` is how many bits deep images use, where that differs from the run's `data.bit_depth`.
    `on_note` is told which weights an unfinished run gave.
    """

    @_explaining_lack_of_memory()
    def __init__(
        self,
        run: str | os.PathLike[str],
        device: str = "auto",
        bit_depth: int | None = None,
        on_note: OnNote = log_note,
    ) -> None:
        if bit_depth is not None and not (isinstance(bit_depth, int) and 8 <= bit_depth <= 16):
            raise InputError(f"The bit depth is {bit_depth!r}, but must be from 8 to 16")
        if device not in ("auto", "cpu", "cuda"):
            raise InputError(f"The device is {device!r}, but must be auto, cpu or cuda")
        self.device = choose_device(device)
        folder = RunFolder(Path(run))
        self._is_unfinished = is_unfinished(folder)
        model = best_so_far(folder, on_note) if self._is_unfinished else DeployedModel(folder.path)
        self.classifier = CropClassifier(model).to(self.device)
        model.to(memory_format=torch.channels_last)
        self.classes = model.classes
        self.bit_depth = bit_depth or model.bit_depth
        self._encode = frozen_forward(model.cnn)

    @_explaining_lack_of_memory()
    def predict(
        self,
        images: Sources,
        on_error: OnError = _raise,
        on_note: OnNote = log_note,
        *,
        top_k: int | None = None,
        embeddings: bool = False,
        none_of_these: bool = False,
    ) -> list[Prediction]:
        """Classify files, the images under folders, Pillow images, arrays, tensors or bytes, in order.

        An unreadable image raises `InputError`, unless `on_error` takes the error; then it is left out.
        `on_note` is told of whatever else a folder holds.
        The last three fill each prediction's `top`, `embedding` and `none_of_these`.
        """
        if top_k is not None and not (isinstance(top_k, int | np.integer) and top_k >= 1):
            raise InputError(f"top_k is {top_k!r}, but must be a whole number of at least 1")
        references = self._references() if none_of_these else None
        head, predictions = self.classifier.model.cnn_head, []
        for found, crops in self.batches(images, on_error, on_note):
            with torch.no_grad(), whole_float32(self.device):
                features = self._encode(self.classifier.normalized(crops))
                hidden = head.fc1(features)
                ranked = self._ranked(head.classify(hidden).softmax(1), int(top_k or 1))
            batch = [Prediction(image, *top[0]) for image, top in zip(found, ranked, strict=True)]
            if top_k:
                _attach(batch, "top", ranked)
            if embeddings:
                _attach(batch, "embedding", F.normalize(hidden).cpu().numpy())
            if references is not None:
                _attach(batch, "none_of_these", distance_to_nearest(features, references).tolist())
            predictions += batch
        return predictions

    def batches(
        self, images: Sources, on_error: OnError = _raise, on_note: OnNote = log_note
    ) -> Iterator[tuple[list[OneImage], torch.Tensor]]:
        """The readable images with their centre crops, as uint8 NHWC on the device."""
        found = find(images, self.bit_depth, on_error, on_note)
        stream = centre_crops(found, self.classifier.model.image_size, on_error)
        most = CPU_IMAGES_PER_THREAD * torch.get_num_threads() if self.device.type == "cpu" else BATCH_SIZE
        while batch := list(itertools.islice(stream, min(most, BATCH_SIZE))):
            given, crops = zip(*batch, strict=True)
            yield list(given), torch.from_numpy(np.stack(crops)).to(self.device)

    def _ranked(self, probabilities: torch.Tensor, count: int) -> list[tuple[Choice, ...]]:
        """A tie goes to the earlier class, which `topk` does not promise."""
        confidences, labels = probabilities.sort(dim=1, descending=True, stable=True)
        return [
            tuple(Choice(self.classes[label], confidence) for label, confidence in zip(*row, strict=True))
            for row in zip(labels[:, :count].tolist(), confidences[:, :count].tolist(), strict=True)
        ]

    def _references(self) -> torch.Tensor:
        model = self.classifier.model
        if model.references is not None:
            return model.references
        need = "The open-set score needs examples of the classes, which"
        if self._is_unfinished:
            raise InputError(f"{need} a run stores when it finishes. Resume {model.path.parent} first.")
        raise InputError(
            f"{need} {model.path} does not hold. If its run still has its checkpoints and data, move the "
            "file away and repeat that run's `fastecb train`, which writes the same weights with examples."
        )


def _attach(predictions: list[Prediction], name: str, values: Iterable[object]) -> None:
    for prediction, value in zip(predictions, values, strict=True):
        setattr(prediction, name, value)


def centre_crops(
    found: Iterable[Found], image_size: int, on_error: OnError
) -> Iterator[tuple[OneImage, np.ndarray]]:
    """Of the readable images, as uint8 HWC."""

    def crop_of(one: Found) -> tuple[OneImage, np.ndarray | InputError]:
        try:
            return one.image, evaluation_view(one.read(), image_size)
        except InputError as error:
            return one.image, error

    for image, crop in prefetch(crop_of, found, min(usable_cores(), MOST_WORKERS), 2 * BATCH_SIZE):
        if isinstance(crop, InputError):
            on_error(crop)
        else:
            yield image, crop
