"""The modules of a run on their device, and one step of a stage over them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from fastecb.data_pipeline.batch import Batch
from fastecb.data_pipeline.datasets.splits import SETS
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import PHASES, Config
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.declarations import NO_VIT, State, add_modules, declared_state
from fastecb.engine.execution.fast_path import FastPath
from fastecb.engine.execution.networks import Networks
from fastecb.engine.execution.streams import Streams
from fastecb.engine.methods.step import Branch, Sizes
from fastecb.engine.models.encoder import Encoder
from fastecb.engine.models.ensemble import Heads, as_deployed, members
from fastecb.engine.models.forward.selection import choose_forward
from fastecb.engine.models.heads import Head
from fastecb.engine.models.precision import DTYPES, resolve_precision
from fastecb.engine.optim.layouts import make_updater
from fastecb.engine.runs.checkpoints import MOMENTUM, SAMPLING, STAGE_STATE, STATE
from fastecb.engine.runs.storage import Tensors, prefixed, within
from fastecb.engine.stages import stages_of
from fastecb.engine.stages.adaptation import Adaptation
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
        self.stages = {stage.name: stage for stage in stages_of(config)}
        self.method = cast(Adaptation, self.stages[Adaptation.name]).method
        head = cast(Head, modules["cnn_head"])
        images = images or dict.fromkeys(SETS, config.schedule.batch_size)
        self.sizes = Sizes(head.fc2.out_features, head.fc1.in_features, **images)
        with self._seeded():
            self.copies = add_modules(self.method, modules, self.sizes)
            self._states = {STATE: State(declared_state(self.method, self.sizes), device, full)}
            for name, stage in self.stages.items():
                stage.state = State(stage.declare_state(self.sizes), device, full)
                self._states[f"{STAGE_STATE}{name}."] = stage.state
        self.sampling: Tensors = {}
        if "vit" not in modules and config.schedule.selection == "agreement":
            raise InputError(NO_VIT.format("schedule.selection=agreement"))
        modules.to(device, full)
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True

        # Each branch, and the one whose kind it is.
        self._roles = {role: role for role in ("vit", "cnn") if role in modules}
        self._roles |= {name: declared.of for name, declared in self.copies.items()}
        # Each copy's encoder and head, with the module that it starts from.
        self._copied = [
            (name + part, declared.of + part, declared)
            for name, declared in self.copies.items()
            for part in ("", "_head")
        ]
        self._frozen = [name for name, _, declared in self._copied if not declared.learns]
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
            modules, self.branches, self.sizes, self._states[STATE], self.updaters, self.streams, world, full
        )
        asked = FastPath.asked_for(config, world)
        # What each stage may still try. A failure or a mismatch narrows it.
        self.paths = {
            name: replace(asked, graph=asked.graph and stage.capturable)
            for name, stage in self.stages.items()
        }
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

    def prepare(self, stage: str, step: int) -> None:
        """The host's part of a step: whatever changes from one to the next, written to the device."""
        optimizer, own = self.config.optimizer, self.stages[stage]
        factor = own.learning_rate_factor(step)
        rates = {"vit": optimizer.vit_lr, "cnn": optimizer.cnn_lr}
        for name, updater in self.updaters.items():
            updater.set_learning_rate(rates.get(self._roles.get(name, ""), optimizer.head_lr) * factor)
        self.networks.number.fill_(step)
        self.networks.progress.fill_(step / max(1, own.steps))
        # Dropout then depends on the step alone, and a checkpoint needs no generator state.
        self.reseed(PHASES.index(own.phase), own.first + step, self.world.rank)

    def reseed(self, *place: int) -> None:
        seed, device = hash((self.config.seed, *place)), self.world.device
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)

    def step(self, stage: str, batch: Batch) -> Tensors:
        """The device's part, which reads nothing back. Returns 0-d metrics by name."""
        self.networks.metrics = {}
        try:
            self.stages[stage].step(self.networks, batch)
        except BaseException:
            # Half-filled buckets would give the next step a wrong gradient.
            for updater in self.updaters.values():
                updater.discard()
            raise
        finally:
            self._forget()
            for state in self._states.values():
                state.cut_from_autograd()
        if self.stages[stage].runs_method:
            self._average()
        return self.networks.metrics

    def _forget(self) -> None:
        for branch in self.branches.values():
            branch.encoder.forget()

    def _tensors(self, name: str) -> Tensors:
        """A module's own, at full precision."""
        masters = self.updaters[name].weights() if name in self.updaters else {}
        return self.modules[name].state_dict() | masters

    def _average(self) -> None:
        for name, original, declared in self._copied:
            if declared.decay is not None:
                own, followed, weight = self._tensors(name), self._tensors(original), 1 - declared.decay
                keys = [key for key, tensor in own.items() if tensor.is_floating_point()]
                torch._foreach_lerp_([own[key] for key in keys], [followed[key] for key in keys], weight)

    def begin_adaptation(self) -> None:
        """Clear the momentum, and start each copy from its branch."""
        self.share_statistics()
        self.load(prefixed({f"{name}.": self._tensors(original) for name, original, _ in self._copied}))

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
        # A ViT that cannot learn is still what its settings give, and is not stored.
        stored = (name for name in self.modules if name != "vit" or name in self.updaters)
        parts = {f"{name}.": self._tensors(name) for name in stored}
        if momentum:
            parts |= {f"{MOMENTUM}{name}.": updater.momentum() for name, updater in self.updaters.items()}
            parts |= {**self._states, SAMPLING: self.sampling}
        whole = prefixed(parts)
        return {key: value.detach().contiguous().to("cpu", copy=True) for key, value in whole.items()}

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
        for prefix, declared in self._states.items():
            for name, value in within(state, prefix).items():
                declared[name] = value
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
