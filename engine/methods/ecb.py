"""ECB (Ngo et al., "Learning CNN on ViT", CVPR 2024): nine updates a step, in the paper's symbols."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from fastecb.engine.methods.base import Batch, Method, Step, setting
from fastecb.engine.methods.parts.head_losses import head_cross_entropy, head_discrepancy
from fastecb.engine.methods.parts.teaching import teach


class ECB(Method):
    @dataclass(frozen=True)
    class Settings:
        tau_vit: float = setting(0.6, "Confidence from which the ViT teaches the CNN", 0, 1)
        tau_cnn: float = setting(0.9, "Confidence from which the CNN teaches the ViT", 0, 1)
        find_and_conquer: bool = setting(True, "Run updates 3 to 7")
        conquer_steps: int = setting(4, "Updates of the CNN against the discrepancy", 1, 64)
        teaching: Literal["both", "vit_to_cnn", "cnn_to_vit", "none"] = setting("both", "Who teaches whom")

    unlabeled_views = ("weak", "strong")

    def teachers(self) -> dict[str, float]:
        taus, teaching = {"vit": self.config.tau_vit, "cnn": self.config.tau_cnn}, self.config.teaching
        return {role: tau for role, tau in taus.items() if teaching.startswith(("both", role))}

    def adapt(self, step: Step, batch: Batch) -> None:
        E1, E2, F1, F2 = step.vit, step.cnn, step.vit_head, step.cnn_head
        L, y, W, S = batch.labeled, batch.labels, batch.weak, batch.strong
        assert W is not None and S is not None
        n, config, tau = len(y), self.config, self.teachers()
        CE, d = head_cross_entropy, partial(head_discrepancy, F1, F2)

        def supervise_vit() -> None:
            step.update("supervised_vit", CE(F1, E1(L), y), E1, F1)
            # E1 now rests until the last update, so these passes serve all the updates up to it.
            if config.find_and_conquer:
                E1.remember(L, W)
            if "cnn" in tau:
                E1.remember(S, graph=True)

        def supervise_cnn() -> torch.Tensor | None:
            step.update("supervised_cnn", CE(F2, E2(L, W)[:n], y), E2, F2)
            return E2.frozen(L, W)[:n] if config.find_and_conquer else None

        cnn_labeled, _ = step.independently(supervise_cnn, supervise_vit)

        if cnn_labeled is not None:
            supervised = CE(F1, E1.frozen(L), y) + CE(F2, cnn_labeled, y)
            step.update("finding", supervised - d(E1.frozen(W, S)), F1, F2)
            for turn in range(config.conquer_steps):
                step.update(f"conquering_{turn + 1}", d(E2(W, S)), E2)

        if "vit" in tau:
            teach(step, "vit_teaches", step.branches["cnn"], E2(L, S)[n:], F1, E1.frozen(W), tau["vit"])
        if "cnn" in tau:
            teach(step, "cnn_teaches", step.branches["vit"], E1(S), F2, E2.frozen(L, W)[n:], tau["cnn"])
