"""`model.safetensors`: the chosen CNN branch, with all that is needed to use it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from fastecb.data_pipeline.datasets.splits import Seen
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reading import MEAN, STD, resize_side
from fastecb.engine.config.schema import Config, ModelConfig
from fastecb.engine.inference.open_set import as_references, distance_to_nearest
from fastecb.engine.models.blueprint import Blueprint
from fastecb.engine.models.ensemble import Encoders, Heads
from fastecb.engine.models.heads import Head
from fastecb.engine.models.padding import pad_features_to
from fastecb.engine.runs.folder import model_file_of
from fastecb.engine.runs.rule import Rule, read_rule
from fastecb.engine.runs.storage import DamagedFile, ForeignFile, Tensors, read_tensors, write_tensors

_REFERENCES = "references"
_FIRST_LAYER = r"cnn_head\.(\d\.)?fc1\.weight"


def write_model(
    path: Path,
    state: Tensors,
    config: Config,
    classes: Sequence[str],
    references: torch.Tensor | None = None,
    seen: Seen | None = None,
) -> None:
    """`references` are the CNN encoder's features of images of the classes, for the open-set score.

    What it has `seen` is never scored, with this model or with any that starts from it.
    """
    tensors = {key: value for key, value in state.items() if key.startswith(("cnn.", "cnn_head."))}
    if references is not None and len(references):
        tensors[_REFERENCES] = as_references(references)
    write_tensors(path, tensors, describe_model(config, classes) | {"seen": seen})


def describe_model(config: Config, classes: Sequence[str]) -> dict[str, Any]:
    size = config.data.image_size
    cnn = Blueprint.of("cnn", config.model, size)
    return {
        "classes": list(classes),
        "model": {
            "cnn": cnn.name,
            "cnn_kwargs": cnn.kwargs,
            "cnn_defaults": cnn.defaults,
            "resnet_variant": cnn.resnet_variant,
        },
        "preprocessing": {
            "resize": resize_side(size),
            "filter": "bicubic",
            "crop": size,
            "mean": MEAN,
            "std": STD,
            "bit_depth": config.data.bit_depth,
        },
    }


def _stored_blueprint(model: dict[str, Any], image_size: int, path: Path) -> Blueprint:
    # Settings that are stored as they were typed may name the weights that training began with.
    if "cnn_defaults" not in model and ":" not in model["cnn"]:
        return Blueprint.of("cnn", ModelConfig(**model, normalization="imagenet"), image_size)
    blueprint = Blueprint(
        model["cnn"], model["cnn_kwargs"], model.get("cnn_defaults", {}), model["resnet_variant"]
    )
    if blueprint.names_other_files:
        raise InputError(f"{path} names other files to load, which a model file may not do")
    return blueprint


def _read_model(path: Path) -> tuple[Tensors, dict[str, Any]]:
    if not path.is_file():
        raise InputError(f"{path} does not exist. A run writes it when it finishes.")
    try:
        state, description = read_tensors(path)
        description["rule"] = read_rule(path)
    except ForeignFile as error:
        raise InputError(f"{error}. To train a model from its weights, set model.cnn_weights.") from error
    except DamagedFile as error:
        raise DamagedFile(
            f"{error}. Copy the model again, or repeat its run's `fastecb train` to write it anew."
        ) from error
    if "preprocessing" not in description:
        raise InputError(f"{path} is a checkpoint, not a model: give the run folder")
    return state, description


class DeployedModel(nn.Module):
    """Normalised centre crops in, logits out.

    `path` is a run folder or its model file. `contents` stand in for a file that is not yet written.
    """

    references: torch.Tensor | None

    def __init__(self, path: str | Path, contents: tuple[Tensors, dict[str, Any]] | None = None) -> None:
        super().__init__()
        self.path = path = model_file_of(path)
        state, description = contents or _read_model(path)
        try:
            self._restore(state, description, path)
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, AssertionError) as error:
            raise InputError(
                f"{path} does not describe a model that timm {timm.__version__} builds: {str(error)[:500]}"
            ) from error
        self.eval().requires_grad_(False)

    def _restore(self, state: Tensors, description: dict[str, Any], path: Path) -> None:
        self.classes: tuple[str, ...] = tuple(description["classes"])
        self._description, self.preprocessing = description, description["preprocessing"]
        self.rule = Rule(**description["rule"]) if description.get("rule") else None
        self.image_size: int = self.preprocessing["crop"]
        self.bit_depth: int | None = self.preprocessing.get("bit_depth")
        first_layers = [value for key, value in state.items() if re.fullmatch(_FIRST_LAYER, key)]
        first_layer, self.members = first_layers[0], len(first_layers)
        blueprint, width = (
            _stored_blueprint(description["model"], self.image_size, path),
            first_layer.shape[1],
        )
        self.blueprint = blueprint
        encoders = [blueprint.build() for _ in first_layers]
        heads = [Head(width, len(self.classes)) for _ in first_layers]
        for encoder in encoders:
            pad_features_to(encoder, width)
        self.cnn: nn.Module = Encoders(encoders) if self.members > 1 else encoders[0]
        self.cnn_head: Head | Heads = Heads(heads) if self.members > 1 else heads[0]
        references = state.pop(_REFERENCES, None)
        self.to(first_layer.dtype).load_state_dict(state)
        if references is not None and references.shape[1:] != (self.members * width,):
            raise ValueError(f"its references have the shape {tuple(references.shape)}")
        self.register_buffer(_REFERENCES, references, persistent=False)

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        return self.cnn_head(self.cnn(views))

    def distances(self, features: torch.Tensor) -> torch.Tensor | None:
        """The open-set scores, if it holds examples."""
        return None if self.references is None else distance_to_nearest(features, self.references)

    def contents(self) -> tuple[Tensors, dict[str, Any]]:
        state = self.state_dict() | ({} if self.references is None else {_REFERENCES: self.references})
        return {key: value.cpu() for key, value in state.items()}, self._description


class CropClassifier(nn.Module):
    """What `export` writes: uint8 NHWC centre crops in, probabilities and any rule's decisions out."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: DeployedModel) -> None:
        super().__init__()
        self.model = model.float()
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(model.preprocessing[name]))
        self.eval()

    def normalized(self, images: torch.Tensor) -> torch.Tensor:
        return ((images.float() - self.mean) / self.std).permute(0, 3, 1, 2)

    def forward(self, images: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        model = self.model
        features = model.cnn(self.normalized(images))
        logits = model.cnn_head(features)
        return model.rule.apply(logits, model.distances(features)) if model.rule else logits.softmax(1)
