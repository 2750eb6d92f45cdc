"""The modules of a run on their device, and one step of a method over them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from fastecb.data_pipeline.batch import Batch
from fastecb.data_pipeline.datasets.splits import SETS
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config, Phase
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.declarations import (
    NO_VIT,
    State,
    add_modules,
    declared_state,
    declared_views,
)
from fastecb.engine.execution.fast_path import FastPath
from fastecb.engine.execution.networks import Networks
from fastecb.engine.execution.streams import Streams
from fastecb.engine.methods.head_start import Lesson
from fastecb.engine.methods.registry import create_method
from fastecb.engine.methods.step import Branch, Sizes
from fastecb.engine.methods.warmup import warm_up
from fastecb.engine.models.encoder import Encoder
from fastecb.engine.models.ensemble import Heads, as_deployed, members
from fastecb.engine.models.forward.selection import choose_forward
from fastecb.engine.models.heads import Head
from fastecb.engine.models.precision import DTYPES, resolve_precision
from fastecb.engine.optim.layouts import make_updater
from fastecb.engine.optim.schedules import rate_factor
from fastecb.engine.runs.checkpoints import MOMENTUM, SAMPLING, STATE
from fastecb.engine.runs.storage import Tensors, within
from fastecb.kernels.launch import accumulator, uses_kernels


class Learner:
    """Takes over `modules`, as `build_modules` gives them. `images` counts each of `SETS`."""

    def __init__(
        self, config: Config, modules: nn.ModuleDict, world: World, images: Mapping[str, int] | None = None
    ) -> None:
        self.config, self.world, self.modules = config, world, modules
        runtime, device = config.runtime, world.device
        self.precision = resolve_precision(runtime.precision, device)
        self.dtype = DTYPES[self.precision]
        full = accumulator(self.dtype)
        self.method = create_method(config.method, config.schedule.adapt_steps)
        self._adapt_views = declared_views(self.method)
        head = cast(Head, modules["cnn_head"])
        images = images or dict.fromkeys(SETS, config.schedule.batch_size)
        self.sizes = Sizes(head.fc2.out_features, head.fc1.in_features, **images)
        with self._seeded():
            self.copies = add_modules(self.method, modules, self.sizes)
            self._method_state = State(declared_state(self.method, self.sizes), device, full)
        self.sampling: Tensors = {}
        if "vit" not in modules and config.schedule.head_start_steps:
            raise InputError("A head start needs a ViT as its teacher, but model.vit is null.")
        if "vit" not in modules and config.schedule.selection == "agreement":
            raise InputError(NO_VIT.format("schedule.selection=agreement"))
        # Only until the warm-up is over. `HeadStart` fills it.
        self.lesson = Lesson.blank(self.sizes, device, full) if config.schedule.head_start_steps else None
        modules.to(device, full)
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True

        # Each branch, and the one whose kind it is.
        self._roles = {role: role for role in ("vit", "cnn") if role in modules}
        self._roles |= {name: declared.of for name, declared in self.copies.items()}
        self._frozen = [
            name + part
            for name, declared in self.copies.items()
            if not declared.learns
            for part in ("", "_head")
        ]
        for name in self._frozen:
            modules[name].to(memory_format=torch.channels_last)
        self._train()
        self.branches = {
            name: Branch(
                Encoder(modules[name], self.dtype, lean=runtime.lean), cast(Head, modules[f"{name}_head"])
            )
            for name in self._roles
        }
        self.zero_stage = runtime.zero_stage if world.distributed else None
        self.updaters = {
            name: make_updater(
                module, config.optimizer, self.dtype if name in self._roles else full, world,
                self.zero_stage if name == "vit" else None,
            )
            for name, module in modules.items()
            if any(parameter.requires_grad for parameter in module.parameters())
        }  # fmt: skip
        self.streams = Streams(device)
        self.networks = Networks(
            modules, self.branches, self.sizes, self._method_state, self.updaters, self.streams, world, full
        )
        asked = FastPath.asked_for(config, world)
        # What each phase may still try. A failure or a mismatch narrows it.
        self.paths = {"warmup": asked, "adapt": replace(asked, graph=asked.graph and self.method.capturable)}
        self._fused_as: tuple[str, bool] | None = None
        self.take(asked)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config.seed)
            yield

    def take(self, path: FastPath) -> None:
        """Give the encoders and the streams that path. Its graph is the stepper's business."""
        if self._fused_as == (path.fusion, path.streams):
            return
        runtime, world = self.config.runtime, self.world
        self._fused_as, self.streams.enabled = (path.fusion, path.streams), path.streams
        peers = world.peers if world.distributed and runtime.batch_norm == "global" else None
        # On several ranks the gradients are shared as backward makes them, so they stay on its stream.
        convolve = self.streams.convolve if path.streams and not world.distributed else nn.Conv2d.forward
        self.fusion: dict[str, str] = {}
        for name, (encoder, _) in self.branches.items():
            encoder.forward, self.fusion[name] = choose_forward(
                encoder.module, path.fusion, lean=runtime.lean, peers=peers, convolve=convolve,
                setting=f"model.{self._roles[name]}",
            )  # fmt: skip
            encoder.spans_ranks = peers is not None

    def delivered(self, deployed: str) -> Branch:
        """The branch of that name, or several as one."""
        branches = [self.branches[name] for name in members(deployed)]

        def encode(views: torch.Tensor) -> torch.Tensor:
            return torch.cat([encoder(views) for encoder, _ in branches], 1)

        heads = Heads(head for _, head in branches)
        return Branch(cast(Encoder, encode), cast(Head, heads)) if len(branches) > 1 else branches[0]

    def views(self, phase: Phase) -> tuple[str, ...]:
        return self._adapt_views if phase == "adapt" else ("labeled",)

    def _train(self) -> None:
        for name, module in self.modules.items():
            module.train(name not in self._frozen)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.share_statistics()
        self.modules.eval()
        # Compiling for each odd last batch would cost more than it saves.
        compiled = "compile" in self.fusion.values()
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager") if compiled else nullcontext():
                yield
        finally:
            self._forget()
            self._train()

    def prepare(self, phase: Phase, step: int) -> None:
        """The host's part of a step: whatever changes from one to the next, written to the device."""
        optimizer, factor = self.config.optimizer, self._rate_factor(phase, step)
        rates = {"vit": optimizer.vit_lr, "cnn": optimizer.cnn_lr}
        for name, updater in self.updaters.items():
            updater.set_rate(rates.get(self._roles.get(name, ""), optimizer.head_lr) * factor)
        self.networks.number.fill_(step)
        self.networks.progress.fill_(step / max(1, self.config.steps(phase)))
        # Dropout then depends on the step alone, and a checkpoint needs no generator state.
        self.reseed(phase == "adapt", step, self.world.rank)

    def _rate_factor(self, phase: Phase, step: int) -> float:
        """After a restart, or for a head start, the schedule begins anew as if that were the whole phase."""
        config, schedule = self.config, self.config.schedule
        if phase == "warmup" and schedule.head_start_steps:
            is_taught = step >= schedule.warmup_steps
            stage = replace(schedule, warmup_steps=0) if is_taught else replace(schedule, head_start_steps=0)
            config, step = replace(config, schedule=stage), step - is_taught * schedule.warmup_steps
        if phase == "adapt" and (restarts := list(self.method.rate_restarts())):
            start = max((at for at in restarts if at <= step), default=0)
            stop = min((at for at in restarts if at > step), default=schedule.adapt_steps)
            config, step = replace(config, schedule=replace(schedule, adapt_steps=stop - start)), step - start
        return rate_factor(config, phase, step)

    def reseed(self, *place: int) -> None:
        seed, device = hash((self.config.seed, *place)), self.world.device
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)

    def step(self, phase: Phase, batch: Batch) -> Tensors:
        """The device's part, which reads nothing back. Returns 0-d metrics by name."""
        self.networks.metrics = {}
        warming = self.lesson.teach if self.lesson else warm_up
        try:
            (self.method.adapt if phase == "adapt" else warming)(self.networks, batch)
        except BaseException:
            # Half-filled buckets would give the next step a wrong gradient.
            for updater in self.updaters.values():
                updater.discard()
            raise
        finally:
            self._forget()
            self._method_state.cut_from_autograd()
        if phase == "adapt":
            self._average()
        return self.networks.metrics

    def _forget(self) -> None:
        for branch in self.branches.values():
            branch.encoder.forget()

    def _tensors(self, name: str) -> Tensors:
        """A module's own, at full precision."""
        return self.modules[name].state_dict() | (
            self.updaters[name].weights() if name in self.updaters else {}
        )

    def _average(self) -> None:
        for name, declared in self.copies.items():
            for part in ("", "_head") if declared.decay is not None else ():
                own, followed = self._tensors(name + part), self._tensors(declared.of + part)
                keys = [key for key, tensor in own.items() if tensor.is_floating_point()]
                weight = 1 - cast(float, declared.decay)
                torch._foreach_lerp_([own[key] for key in keys], [followed[key] for key in keys], weight)

    def begin_adaptation(self) -> None:
        """Clear the momentum, and start each copy from its branch."""
        self.share_statistics()
        self.load(
            {
                f"{name}{part}.{key}": value
                for name, declared in self.copies.items()
                for part in ("", "_head")
                for key, value in self._tensors(declared.of + part).items()
            }
        )

    def start_again(self, origin: str) -> None:
        with self._seeded():
            fresh = nn.ModuleDict(self.method.extra_modules(self.sizes.features, self.sizes.classes))
        self.load(dict(fresh.state_dict()) | as_deployed(self.state(momentum=False), [origin]))

    def share_statistics(self) -> None:
        """Average the running statistics, which differ between ranks under `batch_norm: per_rank`."""
        if self.world.distributed and self.config.runtime.batch_norm == "per_rank":
            for name, buffer in self.modules.named_buffers():
                if name.endswith(("running_mean", "running_var")):
                    self.world.start_mean(buffer)()

    def state(self, *, momentum: bool = True) -> Tensors:
        """A copy on the CPU, by name, that says nothing of ranks or layout. Every rank must call it.

        Without `momentum` it is the weights alone: nothing that only further steps would need.
        """
        parts = {f"{name}.": self._tensors(name) for name in self.modules}
        if momentum:
            parts |= {f"{MOMENTUM}{name}.": updater.momentum() for name, updater in self.updaters.items()}
            parts |= {STATE: self._method_state, SAMPLING: self.sampling}
        return {
            prefix + key: value.detach().contiguous().to("cpu", copy=True)
            for prefix, tensors in parts.items()
            for key, value in tensors.items()
        }

    def deployed_state(self) -> Tensors:
        """The branch that is delivered, under the CNN's names."""
        return as_deployed(self.state(momentum=False), members(self.method.deployed))

    @torch.no_grad()
    def load(self, state: Tensors) -> None:
        """In place, so a captured graph stays valid. Weights and state that `state` lacks are kept."""
        for name, module in self.modules.items():
            own = within(state, f"{name}.")
            if updater := self.updaters.get(name):
                weights = {key: own.pop(key) for key in updater.weights() if key in own}
                updater.load(weights, within(state, f"{MOMENTUM}{name}."))
            for key, tensor in module.state_dict().items():
                if key in own:
                    tensor.copy_(own[key])
        for name, value in within(state, STATE).items():
            self._method_state[name] = value
        self.sampling = within(state, SAMPLING)

    def fast_paths(self) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "triton_kernels": uses_kernels(self.networks.progress),
            "lean_step": "vit" in self.branches and self.networks.vit.reuses_features,
            "fusion": self.fusion,
            "streams": self.streams.enabled,
            "optimizer": self.config.optimizer.backend,
            "zero_stage": self.zero_stage,
        }
