"""The paper's table of updates taken literally in plain PyTorch: the baseline and the reference.

Every forward keeps its graph, every backward goes through all that it reaches, and each loss is
read back. With `tuned`, it is what an afternoon's work makes of that: bf16 autocast, TF32,
channels-last, `torch.compile` and torch's fused SGD.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn

from fastecb.data_pipeline.batch import Batch
from fastecb.engine.config.schema import Config, Phase
from fastecb.engine.methods.ecb import ECB


@contextmanager
def _tensor_float32(matmul: bool) -> Iterator[None]:
    """PyTorch's defaults, which the authors keep, are TF32 for convolutions and not for products."""
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


class LiteralTrainer:
    def __init__(self, config: Config, modules: nn.ModuleDict, *, tuned: bool = False) -> None:
        self.config, self.modules, self.tuned = config, modules.train(), tuned
        settings = config.optimizer
        if tuned:
            modules.to(memory_format=torch.channels_last)
            modules["vit"].compile(dynamic=False)
            modules["cnn"].compile(dynamic=False)
        rates = {"vit": settings.vit_lr, "cnn": settings.cnn_lr}
        self.rates = {name: rates.get(name, settings.head_lr) for name in modules}
        self.optimizers = {
            name: torch.optim.SGD(
                module.parameters(), self.rates[name], settings.momentum, weight_decay=settings.weight_decay,
                nesterov=True, fused=tuned or None,
            )
            for name, module in modules.items()
        }  # fmt: skip
        self.losses: list[torch.Tensor] = []
        self.kept: list[torch.Tensor] = []

    def _encode(self, name: str, *views: torch.Tensor) -> torch.Tensor:
        images = torch.cat(views) if len(views) > 1 else views[0]
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.tuned):
            features = self.modules[name](images)
        return features.float() if self.tuned else features

    def compile_ahead(self, name: str, images: torch.Tensor) -> None:
        """Put one encoder's code for this batch shape in the compiler's cache on disk."""
        with _tensor_float32(self.tuned):
            self._encode(name, images).sum().backward()

    def _update(self, loss: torch.Tensor, *names: str) -> None:
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()
        loss.backward()
        for name in names:
            self.optimizers[name].step()
        self.losses.append(loss.detach())

    def _pseudo_label(self, student: torch.Tensor, teacher: torch.Tensor, tau: float) -> torch.Tensor:
        confidence, labels = teacher.detach().softmax(1).max(1)
        mask = confidence >= tau
        self.kept.append(mask.sum())
        return (F.cross_entropy(student, labels, reduction="none") * mask).mean()

    def step(self, phase: Phase, batch: Batch, step: int) -> list[float]:
        settings = self.config.optimizer
        for name, optimizer in self.optimizers.items():
            optimizer.param_groups[0]["lr"] = (
                self.rates[name] * (1 + settings.lr_gamma * step) ** -settings.lr_power
            )
        self.losses, self.kept = [], []
        with _tensor_float32(self.tuned):
            self._updates(phase, batch)
        return torch.stack(self.losses).tolist()

    def _updates(self, phase: Phase, batch: Batch) -> None:
        E, update, CE = self._encode, self._update, F.cross_entropy
        F1, F2 = self.modules["vit_head"], self.modules["cnn_head"]
        L, y, W, S, n = batch.labeled, batch.labels, batch.weak, batch.strong, len(batch.labels)
        method = ECB.Settings(**self.config.method.settings)

        def d(features: torch.Tensor) -> torch.Tensor:
            return (F1(features).softmax(1) - F2(features).softmax(1)).abs().mean()

        update(CE(F1(E("vit", L)), y), "vit", "vit_head")
        if phase == "warmup":
            update(CE(F2(E("cnn", L)), y), "cnn", "cnn_head")
            return
        assert W is not None and S is not None
        update(CE(F2(E("cnn", L, W))[:n], y), "cnn", "cnn_head")
        if method.find_and_conquer:
            supervised = CE(F1(E("vit", L)), y) + CE(F2(E("cnn", L, W))[:n], y)
            update(supervised - d(E("vit", W, S)), "vit_head", "cnn_head")
            for _ in range(method.conquer_steps):
                update(d(E("cnn", W, S)), "cnn")
        if method.teaching in ("both", "vit_to_cnn"):
            update(
                self._pseudo_label(F2(E("cnn", L, S))[n:], F1(E("vit", W)), method.tau_vit), "cnn", "cnn_head"
            )
        if method.teaching in ("both", "cnn_to_vit"):
            update(
                self._pseudo_label(F1(E("vit", S)), F2(E("cnn", L, W))[n:], method.tau_cnn), "vit", "vit_head"
            )
