"""An encoder's architecture as plain values, from which it is built with no file and no network.

Training and a model file both build from one, so a model that trains also loads.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import timm
import torchvision
from timm.layers import AttentionPoolLatent
from timm.models import PretrainedCfg, parse_model_name
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path
from timm.models.cait import ClassAttn
from timm.models.resnet import Bottleneck, ResNet
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import ModelConfig
from fastecb.engine.models.normalization import renormalize

# The part of timm's description of a set of weights that shapes the network.
_DEFAULTS: tuple[str, ...] = ("num_classes", "input_size", "fixed_input_size")
_NORMALIZATION = ("mean", "std")


@dataclass(frozen=True)
class Blueprint:
    name: str  # "alexnet", or in timm's own registry
    kwargs: dict[str, Any]
    defaults: dict[str, Any]
    resnet_variant: str

    @classmethod
    def of(cls, role: str, config: ModelConfig, image_size: int) -> "Blueprint":
        """Of the "vit" or the "cnn". Only a name with a source, such as `hf-hub:`, reads anything."""
        name, kwargs = getattr(config, role), getattr(config, f"{role}_kwargs")
        described = kwargs.get("pretrained_cfg")
        if ":" in name:
            described, name, published_kwargs = published(role, name)
            kwargs = published_kwargs | kwargs
        if name != "alexnet" and not timm.is_model(name):
            hint = f". For a repository, write hf-hub:{name}" if "/" in name else ""
            raise InputError(f"model.{role}: timm has no model named {name!r}{hint}")
        if described and isinstance(described, str):
            name, described = f"{name.partition('.')[0]}.{described}", None

        defaults = vars(PretrainedCfg()) | described if described else {}
        defaults |= (overlay := kwargs.get("pretrained_cfg_overlay") or {})
        kept = _DEFAULTS
        if name != "alexnet" and _takes_declared_pixels(role, config, overlay):
            registered = timm.get_pretrained_cfg(name) or PretrainedCfg()
            defaults = {key: getattr(registered, key) for key in _NORMALIZATION} | defaults
            kept += _NORMALIZATION
        defaults = {key: defaults[key] for key in kept if key in defaults}
        kwargs = {key: value for key, value in kwargs.items() if not is_about_weights(key)}
        if name != "alexnet" and defaults.get("fixed_input_size", _has_fixed_input_size(name)):
            kwargs = {"img_size": image_size} | kwargs
        variant = config.resnet_variant if role == "cnn" else "timm"
        return cls(name, _as_stored(kwargs), _as_stored(defaults), variant)

    @property
    def names_other_files(self) -> bool:
        """Never true of one that `of` made, but a model file may be a stranger's."""
        return (
            ":" in self.name
            or any(map(is_about_weights, self.kwargs))
            or bool(self.defaults.keys() - {*_DEFAULTS, *_NORMALIZATION})
        )

    def build(self) -> nn.Module:
        """With random weights."""
        if self.name == "alexnet":
            encoder = torchvision.models.alexnet(**self.kwargs)
            encoder.rate_scales = {"classifier.": 10.0}  # by the start of a parameter's name
        else:
            encoder = timm.create_model(self.name, pretrained_cfg_overlay=dict(self.defaults), **self.kwargs)
        if "mean" in self.defaults:
            renormalize(encoder, self.defaults["mean"], self.defaults["std"])
        for part in encoder.modules():
            if isinstance(part, AttentionPoolLatent | ClassAttn):
                vars(part)["fused_attn"] = False  # one query, for which cuDNN may give NaN gradients
        if self.resnet_variant == "authors":
            _use_authors_variant(encoder)
        return encoder


def fetches_weights(role: str, config: ModelConfig) -> bool:
    kwargs = getattr(config, f"{role}_kwargs")
    return config.pretrained or any(map(kwargs.get, ("pretrained", "checkpoint_path", "weights")))


def _takes_declared_pixels(role: str, config: ModelConfig, overlay: dict[str, Any]) -> bool:
    """Random weights declare nothing, and the authors' learnt with ImageNet's."""
    has_weights = fetches_weights(role, config) or bool(getattr(config, f"{role}_weights"))
    is_declared = has_weights or bool(overlay.keys() & _NORMALIZATION)
    return is_declared and config.normalization != "imagenet" and not config.authors_checkpoint


def is_about_weights(keyword: str) -> bool:
    """Whether this argument of timm's or torchvision's says what to fetch or open."""
    return keyword in ("checkpoint_path", "cache_dir", "weights", "progress") or (
        keyword.startswith("pretrained") and not keyword.startswith("pretrained_window_size")
    )


@cache  # so that the model file, written hours later, describes what was trained
def published(role: str, name: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    try:
        source, place = parse_model_name(name)
        return (load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path)(place)
    except KeyError as error:
        raise InputError(
            f"model.{role}: {name} is not a timm model, as its config.json has no {error}. "
            "Those at https://huggingface.co/timm are."
        ) from error
    except Exception as error:  # the hub's clients share no base class
        raise InputError(
            f"model.{role}: cannot read the config.json of {name}: {str(error)[:500]}"
        ) from error


def _has_fixed_input_size(name: str) -> bool:
    return getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)


def _as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values))


def _use_authors_variant(resnet: nn.Module) -> None:
    if not isinstance(resnet, ResNet):
        raise InputError(
            "model.resnet_variant=authors needs a timm ResNet as model.cnn: set model.resnet_variant=timm"
        )
    resnet.add_module("maxpool", nn.MaxPool2d(3, 2, ceil_mode=True))
    for block in resnet.modules():
        if isinstance(block, Bottleneck):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
