"""The networks and batches that the step's benchmarks run on, made up so that nothing is downloaded."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fastecb.data_pipeline.batch import Batch
from fastecb.engine.config.schema import Config, DataConfig, ModelConfig, Phase, RuntimeConfig, ScheduleConfig
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.stepper import Stepper
from fastecb.engine.models.building import build_modules

TOY_VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 12}
TOY_CNN = {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 16], "num_classes": 12}


def refuse_fallback(message: str) -> None:
    raise RuntimeError(f"the path under test fell back: {message}")


@dataclass(frozen=True)
class Workload:
    """The defaults are the paper's SSDA on DomainNet-126. In `uda` only the source is labelled."""

    cnn: str = "resnet34"
    batch_size: int = 32
    toy: bool = False
    uda: bool = False

    @property
    def classes(self) -> int:
        return 3 if self.toy else 126

    def config(self, **runtime: Any) -> Config:
        # timm zeroes each block's last gain, and a GPU multiplies zeros faster than real values.
        model = ModelConfig(cnn=self.cnn, pretrained=False, cnn_kwargs={"zero_init_last": False})
        if self.toy:
            model = replace(model, vit_kwargs=TOY_VIT, cnn_kwargs=model.cnn_kwargs | TOY_CNN)
        return Config(
            data=DataConfig(image_size=32 if self.toy else 224),
            model=model,
            schedule=ScheduleConfig(batch_size=4 if self.toy else self.batch_size),
            runtime=RuntimeConfig(**runtime),
        )

    def sizes(self) -> dict[str, Any]:
        config = self.config()
        nets = {"vit": "toy" if self.toy else config.model.vit, "cnn": self.cnn, "classes": self.classes}
        return nets | {"batch_size": config.schedule.batch_size, "image_size": config.data.image_size}

    @cached_property
    def _initial(self) -> nn.ModuleDict:
        torch.manual_seed(0)
        config = self.config()
        return build_modules(config.model, config.data.image_size, self.classes)

    def modules(self) -> nn.ModuleDict:
        """The same weights each time."""
        return copy.deepcopy(self._initial)

    def batch(self, world: World, dtype: torch.dtype, *, channels_last: bool = True, seed: int = 0) -> Batch:
        """Noise over a colour that depends on the class, so that there is something to learn."""
        config, generator = self.config(), torch.Generator().manual_seed(seed + world.rank)
        rows, side = config.schedule.batch_size // world.size, config.data.image_size
        colours = torch.randn((self.classes, 3, 1, 1), generator=torch.Generator().manual_seed(0))
        known = rows if self.uda else 2 * rows
        labels = torch.randint(self.classes, (known + rows,), generator=generator)
        images = torch.randn((known + 2 * rows, 3, side, side), generator=generator)
        images += colours[torch.cat([labels, labels[-rows:]])]
        layout = torch.channels_last if channels_last else torch.contiguous_format
        labeled, weak, strong = (
            part.to(world.device, dtype, memory_format=layout, copy=True)
            for part in images.split([known, rows, rows])
        )
        return Batch(labeled, labels[:known].to(world.device), weak, strong, source_count=rows)

    def stepper(self, world: World, phase: Phase, **runtime: Any) -> tuple[Stepper, Learner, Batch]:
        learner = Learner(self.config(**runtime), self.modules(), world)
        batch = self.batch(world, learner.dtype)
        return Stepper(learner, phase, batch, warn=refuse_fallback), learner, batch
