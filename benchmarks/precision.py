"""Is our bf16 step as close to float32 as PyTorch's own autocast is?

Every step starts from the same weights, since training amplifies rounding until it hides real faults.
The limits come from autocast's errors on the same GPU and batches.
"""

import statistics
from typing import Any, NamedTuple

import torch

from fastecb.engine.bench import rungs
from fastecb.engine.bench.workload import Workload
from fastecb.engine.config.schema import Phase
from fastecb.engine.distributed.world import World

TIMES_AUTOCAST = 2
ONE_ROUNDING = 2**-8  # of bf16: autocast's error can be near zero by luck

Tensors = dict[str, torch.Tensor]


class _Outcome(NamedTuple):
    losses: torch.Tensor
    changes: Tensors

    @classmethod
    def of(cls, losses: torch.Tensor, before: Tensors, after: Tensors) -> "_Outcome":
        return cls(losses.cpu(), {name: after[name].cpu() - weight for name, weight in before.items()})


def _errors(outcome: _Outcome, exact: _Outcome) -> dict[str, float]:
    """Relative: of the losses, of each module's change, and of the sizes of the CNN's changes."""

    def norms(changes: Tensors, module: str) -> torch.Tensor:
        return torch.stack(
            [change.norm() for name, change in changes.items() if name.startswith(f"{module}.")]
        )

    gaps = {name: outcome.changes[name] - change for name, change in exact.changes.items()}
    errors = {"losses": (outcome.losses - exact.losses).norm() / exact.losses.norm()}
    for module in dict.fromkeys(name.partition(".")[0] for name in gaps):
        errors[module] = norms(gaps, module).norm() / norms(exact.changes, module).norm()
    # Rounding turns a random CNN's gradients a long way, but hardly changes their lengths.
    errors["cnn_sizes"] = (norms(outcome.changes, "cnn") / norms(exact.changes, "cnn") - 1).abs().median()
    return {name: error.nan_to_num(torch.inf).item() for name, error in errors.items()}


def compare(workload: Workload, world: World, phase: Phase, batches: int) -> dict[str, Any]:
    """The median errors over `batches`, ours beside autocast's. Raises if one of ours is past its limit."""
    before = {name: weight.detach() for name, weight in workload.modules().named_parameters()}
    stepper, learner, batch = workload.stepper(world, phase, precision="bf16")
    start = learner.state()

    def ours(seed: int) -> _Outcome:
        learner.load(start)
        for name, tensor in workload.batch(world, learner.dtype, seed=seed).tensors().items():
            getattr(batch, name).copy_(tensor)
        values = stepper(0)
        metrics = dict(zip(stepper.names, values, strict=True))
        losses = [metrics.pop("loss/supervised_vit")]  # the baselines take it first
        losses += [value for name, value in metrics.items() if name.startswith("loss/")]
        return _Outcome.of(torch.stack(losses), before, learner.state(momentum=False))

    def stock(name: str, seed: int) -> _Outcome:
        trainer, _ = rungs.baseline(name, workload, world)
        with torch.compiler.set_stance("force_eager"):
            losses = trainer.step(phase, workload.batch(world, torch.float32, seed=seed), 0)
        return _Outcome.of(torch.tensor(losses), before, trainer.modules.state_dict())

    trials = []
    for seed in range(batches):
        exact = stock("authors", seed)
        trials.append((_errors(ours(seed), exact), _errors(stock("autocast_compile", seed), exact)))
    result = {}
    for name in trials[0][0]:
        error, autocast = (
            statistics.median(each[name] for each in side) for side in zip(*trials, strict=True)
        )
        result[name] = {
            "error": error,
            "autocast": autocast,
            "limit": TIMES_AUTOCAST * autocast + ONE_ROUNDING,
        }
    beyond = {
        name: found for name, found in result.items() if not found["error"] <= found["limit"] < torch.inf
    }
    assert not beyond, f"in {phase}, bf16 is further from float32 than rounding explains: {beyond}"
    return result
