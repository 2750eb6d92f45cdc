"""Replays a trace of the ECB authors' trainer, and judges the outcome against it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from fastecb.data_pipeline.batch import Batch
from fastecb.engine.bench.workload import refuse_fallback
from fastecb.engine.config.schema import Config, RuntimeConfig
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.stepper import Stepper
from fastecb.engine.methods.registry import choose
from fastecb.engine.models.heads import Head
from fastecb.engine.runs.storage import within

FOLDER = Path(os.environ.get("FASTECB_TRACES", Path(__file__).parent / "trace_files"))
TRACES = sorted(FOLDER.glob("*.safetensors"))
TOLERANCE = 1e-8
MODULES = ("vit", "cnn", "vit_head", "cnn_head")
UPDATES = (
    "supervised_vit", "supervised_cnn", "finding", "conquering_1", "conquering_2", "conquering_3",
    "conquering_4", "vit_teaches", "cnn_teaches",
)  # fmt: skip


@dataclass
class Trace:
    setup: dict
    tensors: dict

    @classmethod
    def open(cls, path):
        with safe_open(path, "pt") as file:
            return cls(json.loads(file.metadata()["setup"]), load_file(path))

    def config(self, **runtime):
        method = choose("ecb", self.setup)
        return Config(method=method, runtime=RuntimeConfig(**{"precision": "fp64"} | runtime))

    def modules(self):
        features = self.tensors["initial.vit_head.fc1.weight"].shape[1]
        modules = nn.ModuleDict()
        for role in ("vit", "cnn"):
            modules[role] = timm.create_model(self.setup[role]["name"], **self.setup[role]["kwargs"])
            modules[f"{role}_head"] = Head(features, self.setup["num_classes"])
        modules.double().load_state_dict(within(self.tensors, "initial."))
        return modules

    def batch(self, step, world):
        """This rank's rows of a step's views."""
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], dtype=torch.float64)[
            ..., None, None
        ]
        parts = {}
        for name, tensor in within(self.tensors, f"batch.{step}.").items():
            if name != "labels":
                tensor = ((tensor.double() / 255 - mean) / std).contiguous(memory_format=torch.channels_last)
            parts[name] = tensor.chunk(world.size)[world.rank].to(world.device)
        return Batch(**parts)

    def replay(self, world, **runtime):
        """Through the learner and the stepper that training uses. Raises AssertionError on a mismatch."""
        learner = Learner(self.config(**runtime), self.modules(), world)
        fixed = self.batch(0, world)
        stepper = Stepper(learner, self.setup["phase"], fixed, warn=refuse_fallback)
        losses, kept = [], []
        for step in range(self.setup["iterations"]):
            for name, tensor in self.batch(step, world).tensors().items():
                getattr(fixed, name).copy_(tensor)
            values = stepper(step) / world.size
            world.sum_(values)
            metrics = dict(zip(stepper.names, values.tolist(), strict=True))
            losses.append([metrics[f"loss/{name}"] for name in UPDATES if f"loss/{name}" in metrics])
            if fixed.weak is not None:
                kept.append(
                    [round(metrics[f"kept/{name}"] * len(fixed.weak) * world.size) for name in UPDATES[-2:]]
                )
        self.judge(learner.state(), losses, kept)
        return learner, stepper

    def judge(self, state, losses, kept):
        final, initial = within(self.tensors, "final."), within(self.tensors, "initial.")
        counters = [key for key in final if key.endswith("num_batches_tracked")]
        statistics = [key for key in final if key.endswith(("running_mean", "running_var"))]
        parameters = [key for key in final if key not in counters + statistics]
        for module in MODULES:
            for kind, keys in (("parameters", parameters), ("statistics", statistics)):
                if own := [key for key in keys if key.startswith(f"{module}.")]:
                    error = distance(state, final, own) / distance(initial, final, own)
                    assert error < TOLERANCE, f"{module}'s {kind} are off by {error:.1e}"
        assert all(state[key] == final[key] for key in counters), "batch counters differ"
        if "kept" in self.tensors:
            assert kept == self.tensors["kept"].tolist()
        ours = torch.tensor(losses, dtype=torch.float64)
        torch.testing.assert_close(ours, self.tensors["losses"], rtol=TOLERANCE, atol=1e-12)


def distance(a, b, keys):
    return torch.cat([(a[key].cpu().double() - b[key].double()).flatten() for key in keys]).norm().item()
