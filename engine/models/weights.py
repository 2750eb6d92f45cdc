"""Weights that come from outside a run: downloads, local files and the ECB authors' checkpoints."""

import argparse
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.models import vision_transformer
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import ModelConfig
from fastecb.engine.models.blueprint import Blueprint, fetches_weights
from fastecb.engine.models.heads import Head
from fastecb.engine.models.normalization import CONVERSION, conversion_of
from fastecb.engine.runs.folder import model_file_of
from fastecb.engine.runs.storage import Tensors, metadata_of, read_tensors, within

AUTHORS_NAMES = {"vit": "G1", "cnn": "G2", "vit_head": "F1", "cnn_head": "F2"}
# Where training scripts keep the weights in a checkpoint.
_CONTAINERS = ("model", "state_dict", "model_state_dict", "model_state")
# What DataParallel, torch.compile and Lightning modules put before each name.
_WRAPPERS = ("module", "_orig_mod", "model")


def load_weights(
    module: nn.Module, path: str | Path, setting: str, *, role: str = "cnn", resnet_variant: str | None = None
) -> None:
    """Load a state dict, or the `role` encoder of a run, its model or its checkpoint. None can run code."""
    path = model_file_of(path)
    try:
        is_ours = path.suffix == ".safetensors" and "fastecb" in metadata_of(path)
        state = _own_encoder(path, module, role, resnet_variant) if is_ours else _read(path)
    except InputError as error:
        raise InputError(f"{setting}: {error}") from error
    except pickle.UnpicklingError as error:
        if not zipfile.is_zipfile(path):
            raise InputError(
                f"{setting}: cannot read {path}: it is not a plain state dict in the format of PyTorch 1.6 "
                "and later. If it is an older one that you trust, save it again: "
                "torch.save(torch.load(OLD, weights_only=False), NEW)"
            ) from error
        raise InputError(
            f"{setting}: {path} is not a plain state dict, and loading it could run code"
        ) from error
    except (OSError, EOFError, RuntimeError, KeyError, SafetensorError) as error:
        raise InputError(f"{setting}: cannot read {path}: {error}") from error
    try:
        state = _unwrapped(state, module)
        if isinstance(module, vision_transformer.VisionTransformer):
            state = vision_transformer.checkpoint_filter_fn(state, module)  # resamples the position embedding
        module.load_state_dict(conversion_of(module) | _without_unused_classifier(state, module))
    except (RuntimeError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{setting}: {path} does not fit this model: {str(error)[:500]}") from error


def load_head(head: Head, path: str | Path, classes: Sequence[str]) -> None:
    """A model's own, for the classes that it has too. Of several CNNs' heads none fits a single one."""
    state, description = read_tensors(model_file_of(path))
    if not (stored := within(state, "cnn_head.")).keys() >= head.state_dict().keys():
        return
    # Beyond the CNN's own width both read only the zeros that pad it.
    width = min(head.fc1.in_features, stored["fc1.weight"].shape[1])
    with torch.no_grad():
        head.fc1.weight[:, :width], head.fc1.bias[:] = stored["fc1.weight"][:, :width], stored["fc1.bias"]
        for name, prototype in zip(description.get("classes", ()), stored["fc2.weight"], strict=False):
            if name in classes:
                head.fc2.weight[classes.index(name)] = prototype


def _read(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return load_file(path)
    with torch.serialization.safe_globals([argparse.Namespace]):  # timm's and DINO's scripts save theirs
        return torch.load(path, "cpu", weights_only=True)


def _own_encoder(path: Path, module: nn.Module, role: str, resnet_variant: str | None) -> Tensors:
    state, description = read_tensors(path)
    trained_as = description["model"]["resnet_variant"] if "preprocessing" in description else None
    if trained_as and resnet_variant and trained_as != resnet_variant:
        raise InputError(f"{path} is right only in a model.cnn with model.resnet_variant={trained_as}")
    if not (encoder := within(state, f"{role}.")):
        encoder = within(state, "cnn.")  # one run's CNN may be another's teacher
        if not module.state_dict().keys() - {CONVERSION} <= encoder.keys():
            raise InputError(f"{path} holds only a CNN. A run's ViT is in its checkpoints folder's files.")
    if CONVERSION in encoder and not conversion_of(module):
        raise InputError(
            f"{path} did not learn with ImageNet's mean and std. Give model.{role} the weight tag that its "
            "run had, and model.normalization=declared."
        )
    # A run's weights go on with the pixels that they learnt from.
    return dict.fromkeys(conversion_of(module), torch.tensor([[1.0] * 3, [0.0] * 3])) | encoder


def _unwrapped(state: Any, module: nn.Module) -> Any:
    for name in _CONTAINERS:
        if isinstance(state.get(name), dict):
            return _unwrapped(state[name], module)
    for name in _WRAPPERS:
        if state and not hasattr(module, name) and all(key.startswith(f"{name}.") for key in state):
            return _unwrapped(within(state, f"{name}."), module)
    return state


def _without_unused_classifier(state: Tensors, module: nn.Module) -> Tensors:
    """As timm's download does for `num_classes: 0`."""
    if getattr(module, "num_classes", None) != 0:
        return state
    names = getattr(module, "pretrained_cfg", {}).get("classifier") or ()
    prefixes = tuple(f"{name}." for name in ([names] if isinstance(names, str) else names))
    own = module.state_dict()
    return {key: value for key, value in state.items() if key in own or not key.startswith(prefixes)}


def fetch_weights(encoder: nn.Module, role: str, config: ModelConfig, image_size: int) -> None:
    """Those that `model.pretrained` or the encoder's own arguments ask for, if any."""
    name, kwargs = getattr(config, role), getattr(config, f"{role}_kwargs")
    if not fetches_weights(role, config):
        return
    try:
        if name != "alexnet":
            kwargs = Blueprint.of(role, config, image_size).kwargs | kwargs
            state = timm.create_model(name, config.pretrained, **kwargs).state_dict()
        elif config.pretrained:
            state = torchvision.models.AlexNet_Weights.IMAGENET1K_V1.get_state_dict()
        else:
            state = torchvision.models.alexnet(**kwargs).state_dict()
        encoder.load_state_dict(conversion_of(encoder) | state)
    except Exception as error:  # the hub's clients share no base class
        raise InputError(
            f"model.{role}: cannot get the pretrained weights of {name!r}: {str(error)[:500]}\n"
            f"Without a network, give a local file as model.{role}_weights."
        ) from error


def load_authors_checkpoint(modules: nn.ModuleDict, config: ModelConfig) -> None:
    """Their adapted weights where the folder has them, else those of their warm-up."""
    folder = Path(str(config.authors_checkpoint)).expanduser()
    if config.cnn != "alexnet" and config.resnet_variant != "authors":
        raise InputError(
            "The authors' weights are right only in their own ResNet: set model.resnet_variant=authors"
        )
    for stage in ("", "_pretrained"):
        paths = {
            name: folder / f"the_best_{theirs}{stage}.pth.tar"
            for name, theirs in AUTHORS_NAMES.items()
            if name in modules
        }
        if any(path.exists() for path in paths.values()):
            for name, path in paths.items():
                load_weights(modules[name], path, "model.authors_checkpoint")
            return
    raise InputError(f"model.authors_checkpoint: {folder} holds no the_best_G1[_pretrained].pth.tar")
