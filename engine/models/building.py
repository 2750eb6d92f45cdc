"""The modules of a run: one or two encoders, whose features are whatever they output, and a head for each."""

import torch
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import ModelConfig
from fastecb.engine.models.blueprint import Blueprint
from fastecb.engine.models.heads import Head
from fastecb.engine.models.padding import pad_features_to
from fastecb.engine.models.weights import fetch_weights, load_authors_checkpoint, load_weights


def build_encoder(role: str, config: ModelConfig, image_size: int) -> nn.Module:
    """The "vit" or the "cnn", with random weights."""
    try:
        return Blueprint.of(role, config, image_size).build()
    except (TypeError, ValueError, LookupError, RuntimeError, AssertionError) as error:
        name, kwargs = getattr(config, role), getattr(config, f"{role}_kwargs")
        raise InputError(
            f"model.{role}: cannot build {name!r} with model.{role}_kwargs={kwargs}: {error}"
        ) from error


def feature_width(role: str, encoder: nn.Module, image_size: int) -> int:
    """Found by running the encoder, which also shows that it takes images of this size."""
    try:
        with torch.no_grad():
            features = encoder.eval()(torch.zeros(1, 3, image_size, image_size))
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"model.{role} cannot read images of data.image_size={image_size}: {error}"
        ) from error
    finally:
        encoder.train()
    if not isinstance(features, torch.Tensor) or features.dim() != 2:
        raise InputError(
            f"model.{role} must give one vector per image, not maps or tokens: "
            f"check `global_pool` and `features_only` in model.{role}_kwargs"
        )
    return features.shape[1]


def _roles(config: ModelConfig) -> tuple[str, ...]:
    return ("cnn",) if config.vit is None else ("vit", "cnn")


def build_modules(config: ModelConfig, image_size: int, classes: int) -> nn.ModuleDict:
    """`vit`, `cnn`, `vit_head` and `cnn_head`, with random weights; without `model.vit`, the CNN's two."""
    encoders = {role: build_encoder(role, config, image_size) for role in _roles(config)}
    widths = {role: feature_width(role, encoder, image_size) for role, encoder in encoders.items()}
    widest = max(widths.values())
    for role, encoder in encoders.items():
        if widths[role] < widest:
            pad_features_to(encoder, widest)
    return nn.ModuleDict(encoders | {f"{role}_head": Head(widest, classes) for role in encoders})


def load_initial_weights(modules: nn.ModuleDict, config: ModelConfig, image_size: int) -> None:
    if config.authors_checkpoint:
        load_authors_checkpoint(modules, config)
        return
    for role in _roles(config):
        if path := getattr(config, f"{role}_weights"):
            variant = config.resnet_variant if role == "cnn" else "timm"
            load_weights(modules[role], path, f"model.{role}_weights", role=role, resnet_variant=variant)
        else:
            fetch_weights(modules[role], role, config, image_size)
