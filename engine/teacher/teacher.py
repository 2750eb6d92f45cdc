"""The frozen teacher: a network with its own weights, image size, normalisation and precision."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from fastecb.data_pipeline.backends import Backend, open_backend
from fastecb.data_pipeline.batch import ViewFormat
from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.survey import cache_folder
from fastecb.engine.config.schema import Config, ModelConfig
from fastecb.engine.distributed.passes import Reader, read_all
from fastecb.engine.distributed.world import World
from fastecb.engine.models.blueprint import Blueprint, published
from fastecb.engine.models.building import build_encoder, feature_width
from fastecb.engine.models.forward.selection import choose_forward
from fastecb.engine.models.precision import DTYPES, autocast, resolve_precision
from fastecb.engine.models.weights import fetch_weights, load_authors_checkpoint, load_weights
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.task import as_path
from fastecb.engine.teacher.features import FeatureCache
from fastecb.kernels.launch import accumulator

# Images per rank between writes to the cache, which is the most that a kill loses.
READ_AT_ONCE = 512
# A CPU is quicker on a few at a time, whose activations stay in its caches.
CPU_IMAGES_PER_THREAD = 16


@dataclass
class Teacher:
    """What `teacher.*` names, or else `model.vit` as the run begins with it."""

    config: Config
    # Its architecture and weights, in the place of the ViT's.
    model: ModelConfig
    image_size: int

    @classmethod
    def of(cls, config: Config) -> "Teacher":
        own = config.teacher
        if own.model is None:
            return cls(config, config.model, config.data.image_size)
        if own.kwargs.get("num_classes") or own.model == "alexnet":
            raise InputError("A teacher gives features: name a timm model, and leave out num_classes.")
        kwargs: dict[str, Any] = own.kwargs | {"num_classes": 0}
        if pixels := {name: given for name in ("mean", "std") if (given := getattr(own, name))}:
            kwargs["pretrained_cfg_overlay"] = kwargs.get("pretrained_cfg_overlay", {}) | pixels
        model = ModelConfig(
            own.model, pretrained=config.model.pretrained, vit_weights=own.weights, vit_kwargs=kwargs
        )
        return cls(config, model, own.image_size or _declared(own.model).get("input_size", [224])[-1])

    def network(self, *, with_weights: bool = True) -> nn.Module:
        model = self.model
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(self.config.seed)  # as a run does before it builds its ViT
                network = build_encoder("vit", model, self.image_size)
            feature_width("vit", network, self.image_size)
            if not with_weights:
                return network
            if model.authors_checkpoint:
                load_authors_checkpoint(nn.ModuleDict({"vit": network}), model)
            elif model.vit_weights:
                load_weights(
                    network, model.vit_weights, "model.vit_weights", role="vit", resnet_variant="timm"
                )
            else:
                fetch_weights(network, "vit", model, self.image_size)
        except InputError as error:
            raise InputError(self._in_own_keys(str(error))) from error
        return network

    def _in_own_keys(self, message: str) -> str:
        keys = {
            "model.vit_": "teacher.",
            "model.vit": "teacher.model",
            "data.image_size": "teacher.image_size",
        }
        for theirs, own in keys.items() if self.config.teacher.model else ():
            message = message.replace(theirs, own)
        return message

    def verified(self, network: nn.Module, expected: str) -> str:
        """The checksum of its weights, which must be `expected` unless that is empty."""
        digest = hashlib.sha256()
        for name, weight in sorted(network.state_dict().items()):
            digest.update(name.encode())
            digest.update(weight.float().contiguous().numpy().data)
        if expected not in ("", checksum := digest.hexdigest()[:24]):
            raise InputError(
                self._in_own_keys(
                    "model.vit no longer has the weights that this run's teacher had. "
                    "Restore model.vit_weights, or choose another output."
                )
            )
        return checksum

    def dtype(self, device: torch.device) -> torch.dtype:
        return DTYPES[
            resolve_precision(self.config.teacher.precision or self.config.runtime.precision, device)
        ]

    def reader(self, network: nn.Module, device: torch.device) -> Reader:
        """From views of its size, normalised as a run's are, to features. It takes `network` over."""
        dtype, full = self.dtype(device), accumulator(self.dtype(device))
        network.eval().requires_grad_(False).to(device, full, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for part in network.modules():
            if type(part) in (nn.Linear, nn.Conv2d):  # or autocast would cast them in every pass
                part.weight.data = part.get_parameter("weight").data.to(dtype)
        forward, _ = choose_forward(
            network, "none", lean=self.config.runtime.lean, peers=None, convolve=nn.Conv2d.forward
        )

        def read(views: Tensor) -> Tensor:
            at_once = len(views) if views.is_cuda else CPU_IMAGES_PER_THREAD * torch.get_num_threads()
            with autocast(device, dtype):
                return torch.cat([forward(some) for some in views.split(at_once)]).to(full)

        return read

    def read(
        self, images: ImageSet, backend: Backend, world: World, observer: Observer, expected: str = ""
    ) -> tuple[Tensor, str]:
        """The features, on every rank's CPU, and its checksum. The ranks share out what is not cached."""
        network, dtype = self.network(), self.dtype(world.device)
        checksum, width = self.verified(network, expected), feature_width("vit", network, self.image_size)
        if self.config.teacher.model:
            view_format = ViewFormat(self.image_size, world.device, accumulator(dtype))
            backend = open_backend(
                "pillow",
                backend.splits,
                view_format,
                workers=backend.workers,
                cache_dir=None,
                reserved_bytes=0,
            )
        reading = asdict(Blueprint.of("vit", self.model, self.image_size)) | {
            "weights": checksum,
            "pixels": [self.image_size, self.config.data.bit_depth, backend.reduced_side],
            "precision": str(dtype),
        }
        cache = FeatureCache(cache_folder(as_path(self.config.data.cache_dir)), reading)
        digests, firsts, places = np.unique(backend.splits.digests(images), True, True)
        features, found = world.from_first(lambda: cache.recall(digests, width, accumulator(dtype)))
        missing, size = np.flatnonzero(~found), READ_AT_ONCE * world.size
        parts = [missing[start : start + size] for start in range(0, len(missing), size)]
        observer.note(f"The teacher reads {len(missing)} images, and has {found.sum()} from the cache.")
        read = self.reader(network, world.device)
        for rows in observer.track(parts, "The teacher reads", len(parts)):
            features[rows.tolist()] = new = read_all(read, backend, images.take(firsts[rows]), world).cpu()
            if world.is_first:
                cache.remember(digests[rows], new.contiguous())
        if not features.isfinite().all():
            raise InputError(
                self._in_own_keys("model.vit gives NaN or infinite features: check its weights.")
            )
        return features[places], checksum


def _declared(name: str) -> dict[str, Any]:
    """What is published with the weights. Nothing for a name that is wrong, which building then reports."""
    try:
        return published("vit", name)[0] if ":" in name else vars(timm.get_pretrained_cfg(name))
    except (InputError, RuntimeError, TypeError):
        return {}
