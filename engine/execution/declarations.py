"""What a method declares, checked and built: its branches, its modules and its state."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.execution.active_learning import ASKED
from fastecb.engine.methods.base import Copy, Method, Sizes
from fastecb.engine.models.ensemble import members
from fastecb.engine.runs.checkpoints import MOMENTUM, SAMPLING, SELECTED, STATE

BASE_MODULES = ("vit", "cnn", "vit_head", "cnn_head")
NO_VIT = "{} needs a ViT, but model.vit is null. Name one, or choose a method that trains a CNN alone."


def is_of_base_module(key: str) -> bool:
    """Whether a checkpoint's tensor is one that every method has."""
    return key.removeprefix(MOMENTUM).partition(".")[0] in BASE_MODULES


def declared_state(method: Method, sizes: Sizes) -> dict[str, torch.Tensor]:
    if method.needs_shots and not sizes.labeled_target:
        raise InputError(
            f"{type(method).__name__} needs labelled target images, but the task has none: "
            "raise data.shots, or choose a method for unsupervised adaptation."
        )
    asked = {ASKED: torch.zeros(sizes.unlabeled, dtype=torch.bool)} if method.asks_for_labels else {}
    return method.state(sizes) | asked


def add_modules(method: Method, modules: nn.ModuleDict, sizes: Sizes) -> dict[str, Copy]:
    """Returns the branches that were added."""
    owner, copies = type(method).__name__, method.extra_branches()
    added = list(method.extra_modules(sizes.features, sizes.classes).items())
    for name, declared in copies.items():
        if declared.of not in modules:
            raise InputError(NO_VIT.format(owner))
        if declared.decay is not None and (declared.learns or not 0 <= declared.decay <= 1):
            raise InputError(
                f"{owner}: the average {name!r} needs a decay from 0 to 1, and cannot also learn"
            )
        for part in ("", "_head"):
            module = copy.deepcopy(modules[declared.of + part])
            added.append((name + part, module if declared.learns else module.requires_grad_(False)))
    for name, module in added:
        is_prefix = f"{name}." in (MOMENTUM, SELECTED, STATE, SAMPLING)
        if is_prefix or name in BASE_MODULES or hasattr(modules, name) or not name.isidentifier():
            raise InputError(f"{owner}: the name {name!r} is taken or is no identifier. Choose another.")
        modules[name] = module
    cnns = {"cnn", *(name for name, declared in copies.items() if declared.of == "cnn")}
    if not cnns.issuperset(members(method.deployed)):
        raise InputError(f"{owner}.deployed is {method.deployed!r}, but must be cnn or a copy of it")
    return copies


class State(dict[str, torch.Tensor]):
    """Tensors that keep their addresses, so that a graph and a checkpoint see what the step wrote."""

    def __init__(self, declared: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> None:
        for name, value in declared.items():
            if not isinstance(value, torch.Tensor):
                raise InputError(
                    f"A method's state holds tensors, but {name!r} has the type {type(value).__name__}"
                )
            kind = dtype if value.is_floating_point() else value.dtype
            super().__setitem__(name, value.detach().to(device, kind, copy=True).contiguous())

    def __missing__(self, name: str) -> torch.Tensor:
        raise InputError(f"The state {name!r} would be lost on resume: declare it in the method's `state`.")

    def __setitem__(self, name: str, value: torch.Tensor) -> None:
        if value is not self[name]:
            self[name].detach().copy_(value.detach())

    def cut_from_autograd(self) -> None:
        """Features written into a bank would otherwise tie the next step's graph to this one's."""
        for tensor in self.values():
            tensor.detach_()
