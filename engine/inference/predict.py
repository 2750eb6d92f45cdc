"""A run's model on new images."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from fastecb.data_pipeline.errors import InputError, exhausted_memory
from fastecb.engine.distributed.world import choose_device
from fastecb.engine.inference.deployed import CropClassifier, DeployedModel
from fastecb.engine.inference.sources import (
    OneImage,
    OnError,
    OnNote,
    Sources,
    centre_crops,
    find,
    log_note,
    raise_error,
)
from fastecb.engine.inference.unfinished import best_so_far, is_unfinished
from fastecb.engine.models.forward.frozen import frozen_forward
from fastecb.engine.models.precision import whole_float32
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.rule import Rule, answers_of, decide

BATCH_SIZE = 64
# A CPU is fastest on batches whose maps stay in its cache, so long as each thread has work.
CPU_IMAGES_PER_THREAD = 16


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


class Reading(NamedTuple):
    """A row for each image. The logits are the weights' own, before any rule."""

    features: torch.Tensor
    logits: torch.Tensor
    distances: torch.Tensor | None  # The open-set scores, if the model holds examples.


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
    """A run's CNN, ready to classify. It can be pickled, and then needs no file.

    Args:
        run: A run folder, finished or not, or its `model.safetensors`.
        device: "auto", "cpu" or "cuda".
        bit_depth: How many bits deep images use, where that differs from the run's `data.bit_depth`.
        on_note: Told which weights an unfinished run gave.

    Attributes:
        classes: The class names, in the order of `predict_proba`'s columns.
        answers: All that `predict` may answer: the classes and, after `calibrate`, "unknown".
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
        folder = RunFolder(Path(run))
        self._is_unfinished = is_unfinished(folder)
        model = best_so_far(folder, on_note) if self._is_unfinished else DeployedModel(folder.path)
        self._take(model, device, bit_depth, on_note)

    def _take(self, model: DeployedModel, device: str, bit_depth: int | None, on_note: OnNote) -> None:
        self._device_name, self.device = device, choose_device(device)
        self.classifier = CropClassifier(model).to(self.device)
        model.to(memory_format=torch.channels_last)
        self.path, self.classes = model.path, model.classes
        self.bit_depth = bit_depth or model.bit_depth
        self._encode = frozen_forward(model.cnn, on_note)

    def __getstate__(self) -> tuple[Any, ...]:
        contents = self.classifier.model.contents()
        return self.path, contents, self._device_name, self.bit_depth, self._is_unfinished

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        path, contents, device, bit_depth, self._is_unfinished = state
        self._take(DeployedModel(path, contents), device, bit_depth, log_note)

    @property
    def rule(self) -> Rule | None:
        return self.classifier.model.rule

    @property
    def answers(self) -> tuple[str, ...]:
        return answers_of(self.classes, self.rule)

    def predict(
        self,
        images: Sources,
        on_error: OnError = raise_error,
        on_note: OnNote = log_note,
        *,
        top_k: int | None = None,
        embeddings: bool = False,
        none_of_these: bool = False,
    ) -> list[Prediction]:
        """Classify images, in order, by the rule that `calibrate` stored or else as the likeliest class.

        Args:
            images: Files, folders, Pillow images, arrays, tensors or bytes.
            on_error: Takes the error of an unreadable image, which is then left out. By default it is raised.
            on_note: Told of whatever else a folder holds.
            top_k: Fills each prediction's `top` with that many classes.
            embeddings: Fills its `embedding`.
            none_of_these: Fills its `none_of_these`, the open-set score.

        Example:
            >>> ((image, label, confidence),) = predictor.predict("new.jpg")
        """
        asked = {"embeddings": embeddings, "none_of_these": none_of_these}
        return list(self.stream(images, on_error, on_note, top_k=top_k, **asked))

    def stream(
        self,
        images: Sources,
        on_error: OnError = raise_error,
        on_note: OnNote = log_note,
        *,
        top_k: int | None = None,
        embeddings: bool = False,
        none_of_these: bool = False,
    ) -> Iterator[Prediction]:
        """`predict`, one prediction at a time, in memory that does not grow with the images."""
        if top_k is not None and not (isinstance(top_k, int | np.integer) and top_k >= 1):
            raise InputError(f"top_k is {top_k!r}, but must be a whole number of at least 1")
        if none_of_these:
            self._check_references()

        def predictions() -> Iterator[Prediction]:
            with_distances = none_of_these or self.answers != self.classes
            for found, hidden, (_, logits, distances) in self._passes(
                images, on_error, on_note, with_distances
            ):
                ranked = self._ranked(*decide(self.rule, logits, distances), int(top_k or 1))
                batch = [Prediction(image, *top[0]) for image, top in zip(found, ranked, strict=True)]
                if top_k:
                    _attach(batch, "top", ranked)
                if embeddings:
                    _attach(batch, "embedding", F.normalize(hidden).cpu().numpy())
                if none_of_these and distances is not None:
                    _attach(batch, "none_of_these", distances.tolist())
                yield from batch

        return predictions()

    def predict_proba(self, images: Sources) -> np.ndarray:
        """Each class's probability, as float32 `[images, classes]` in the order of `classes`.

        Args:
            images: As for `predict`. An unreadable one raises `InputError`.

        Example:
            >>> predictor.predict_proba(["a.jpg", "b.jpg"])[:, predictor.classes.index("mug")]
        """
        passes = self._passes(images, raise_error, log_note, with_distances=False)
        rows = [decide(self.rule, reading.logits, None)[0].cpu() for *_, reading in passes]
        return torch.cat([torch.empty(0, len(self.classes)), *rows]).numpy()

    def read(self, paths: Iterable[Path]) -> Reading:
        """Of at least one image, on the CPU."""
        readings = [
            reading for *_, reading in self._passes(paths, raise_error, log_note, with_distances=True)
        ]
        columns = zip(*readings, strict=True)
        return Reading(*(None if each[0] is None else torch.cat(each).cpu() for each in columns))  # type: ignore[arg-type]

    def decisions(self, paths: Iterable[Path]) -> np.ndarray:
        """The numbers of the `answers`."""
        passes = self._passes(paths, raise_error, log_note, self.answers != self.classes)
        return torch.cat([decide(self.rule, *reading[1:])[1].cpu() for *_, reading in passes]).numpy()

    def _passes(
        self, images: Sources, on_error: OnError, on_note: OnNote, with_distances: bool
    ) -> Iterator[tuple[list[OneImage], torch.Tensor, Reading]]:
        """With the head's hidden layer."""
        model = self.classifier.model
        with _explaining_lack_of_memory():
            for found, crops in self.batches(images, on_error, on_note):
                with torch.no_grad(), whole_float32(self.device):
                    features = self._encode(self.classifier.normalized(crops))
                    hidden = model.cnn_head.fc1(features)
                    distances = model.distances(features) if with_distances else None
                    reading = Reading(features, model.cnn_head.classify(hidden), distances)
                yield found, hidden, reading

    def batches(
        self, images: Sources, on_error: OnError = raise_error, on_note: OnNote = log_note
    ) -> Iterator[tuple[list[OneImage], torch.Tensor]]:
        """The readable images with their centre crops, as uint8 NHWC on the device."""
        found = find(images, self.bit_depth, on_error, on_note)
        stream = centre_crops(found, self.classifier.model.image_size, on_error)
        most = CPU_IMAGES_PER_THREAD * torch.get_num_threads() if self.device.type == "cpu" else BATCH_SIZE
        while batch := list(itertools.islice(stream, min(most, BATCH_SIZE))):
            given, crops = zip(*batch, strict=True)
            yield list(given), torch.from_numpy(np.stack(crops)).to(self.device)

    def _ranked(
        self, probabilities: torch.Tensor, decisions: torch.Tensor, count: int
    ) -> list[tuple[Choice, ...]]:
        """The decision, and then the likeliest others. Unknown has no probability, and gets 0."""
        answers, probabilities = self.answers, F.pad(probabilities, (0, 1))
        keys = probabilities.clone()
        keys[:, -1] = -1
        order = keys.scatter_(1, decisions[:, None], 2).sort(descending=True, stable=True).indices
        order = order[:, : min(count, len(self.classes))]
        return [
            tuple(Choice(answers[number], value) for number, value in zip(*row, strict=True))
            for row in zip(order.tolist(), probabilities.gather(1, order).tolist(), strict=True)
        ]

    def _check_references(self) -> None:
        model = self.classifier.model
        if model.references is not None:
            return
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
