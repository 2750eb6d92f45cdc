"""Mean Teacher (Tarvainen and Valpola, 2017): agree with a moving average of yourself, and deploy that."""

from dataclasses import dataclass

import torch

from fastecb.engine.methods.base import Batch, Copy, Method, Step, setting
from fastecb.kernels import consistency_loss, cross_entropy


class MeanTeacher(Method):
    @dataclass(frozen=True)
    class Settings:
        decay: float = setting(0.99, "Of the teacher's moving average", 0, 1)
        weight: float = setting(10.0, "Of the consistency loss, once it has ramped up", 0)
        ramp_steps: int = setting(200, "Steps over which it ramps up", 1)

    unlabeled_views = ("weak", "weak2")
    deployed = "teacher"

    def extra_branches(self) -> dict[str, Copy]:
        return {"teacher": Copy("cnn", decay=self.config.decay)}

    def adapt(self, step: Step, batch: Batch) -> None:
        student, n = step.branches["cnn"], len(batch.labels)
        logits, target = student(batch.labeled, batch.weak), step.branches["teacher"](batch.weak2)
        consistency = consistency_loss(logits[n:], target)
        ramp = torch.exp(-5 * (1 - step.number / self.config.ramp_steps).clamp_min(0) ** 2)
        step.record("loss/consistency", consistency)
        loss = cross_entropy(logits[:n], batch.labels) + self.config.weight * ramp * consistency
        step.update("total", loss, *student)
