"""A brief timing of the networks on this machine."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from fastecb.engine.config.schema import Config
from fastecb.engine.distributed.world import choose_device
from fastecb.engine.models.building import build_encoder, feature_width
from fastecb.engine.models.precision import DTYPES, autocast, resolve_precision

# About as many as a step's pass has: fewer would overstate the cost of each.
ROWS = {"cpu": 32, "cuda": 64}
# The first are slow while memory is claimed, so the quickest counts.
REPEATS = 5


class Costs(NamedTuple):
    """Seconds per image."""

    vit_reads: float
    cnn_reads: float
    cnn_learns: float

    def scaled(self, vit: float, cnn: float) -> "Costs":
        return Costs(self.vit_reads * vit, self.cnn_reads * cnn, self.cnn_learns * cnn)


def measure(config: Config) -> Costs:
    """With random weights and stock layers, so a GPU's fused step takes less."""
    device, size = choose_device(config.runtime.device), config.data.image_size
    dtype = DTYPES[resolve_precision(config.runtime.precision, device)]
    full = torch.promote_types(dtype, torch.float32)
    images = torch.randn((ROWS[device.type], size, size, 3), device=device, dtype=full).permute(0, 3, 1, 2)

    def ready(role: str) -> torch.nn.Module:
        encoder = build_encoder(role, config.model, size)
        feature_width(role, encoder, size)  # which names a size that it cannot read
        return encoder.to(device, full, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def per_image(encoder: torch.nn.Module, finish: Callable[[torch.Tensor], object]) -> float:
        times = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            with autocast(device, dtype):
                total = encoder(images).sum()
            finish(total)
            float(images[0, 0, 0, 0])  # waits for the device
            times.append(time.perf_counter() - start)
        return min(times) / len(images)

    cnn = ready("cnn")
    learns = per_image(cnn, torch.Tensor.backward)
    with torch.no_grad():
        return Costs(per_image(ready("vit").eval(), float), per_image(cnn.eval(), float), learns)
