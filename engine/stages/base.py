"""What a stage is: some steps of a run, with their own settings, images, step and state."""

from typing import Any, NamedTuple

from torch import Tensor

from fastecb.data_pipeline.backends import Backend
from fastecb.engine.config.schema import PHASES, Config, Phase
from fastecb.engine.distributed.world import World
from fastecb.engine.methods.base import Batch, NoSettings, Pause, Sizes, Step
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.optim.schedules import rate_factor
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.records import Progress

__all__ = ["Batch", "Drawing", "Pause", "Run", "Sizes", "Stage", "Step"]


class Drawing(NamedTuple):
    """Which images a stage's steps draw, and which views of them."""

    views: tuple[str, ...] = ("labeled",)
    # How many times `schedule.batch_size` a step takes from each set.
    batches: int = 1
    # Whether `labeled` comes from the source, the shots and the unlabelled images as one set, "pooled".
    pooled: bool = False
    # As a method's `random_draws` and `draws_chosen`.
    draws: int = 0
    chosen: bool = False


class Run(NamedTuple):
    """What a stage may use as it sets itself up."""

    backend: Backend
    folder: RunFolder
    world: World
    observer: Observer
    progress: Progress
    sizes: Sizes


class Stage:
    """Subclass it, define `step`, and name the class in `schedule.extra_stages`.

    Example:
        class Revise(Stage):
            def step(self, step, batch):
                cnn = step.branches["cnn"]
                step.update("revised", cross_entropy(cnn(batch.labeled), batch.labels), *cnn)
    """

    # A dataclass. Its fields are the stage's keys, which it reads from `self.settings`.
    Settings: type[Any] = NoSettings
    # Its key in the engine, its name in `result.json`, and what a user reads. By default, the class's name.
    name = recorded_as = title = ""
    # The stages of a phase number their steps on from one another, in logs and checkpoints.
    phase: Phase = "warmup"
    drawing = Drawing()
    # Whether the ViT learns in it, and so is scored.
    trains_vit = False
    # Whether the method's copies of the branches are in use.
    runs_method = False
    # False for a step that must read values back, or whose shapes vary.
    capturable = True

    def __init__(self, config: Config, steps: int, settings: Any = None) -> None:
        self.config, self.steps, self.settings = config, steps, settings
        self.name = self.name or type(self).__name__
        self.recorded_as, self.title = self.recorded_as or self.name, self.title or self.name
        # The steps of its phase that come before it.
        self.first = 0
        # What `declare_state` gave, on the device. Assigning to an entry writes into it.
        self.state: dict[str, Tensor] = {}
        # Plain values for its entry in `result.json`. They outlast a stop.
        self.details: dict[str, Any] = {}

    @property
    def step_name(self) -> str:
        return f"{type(self).__name__}.step"

    def steps_left(self, progress: Progress) -> int:
        if progress.phase != self.phase:
            return self.steps * (PHASES.index(progress.phase) < PHASES.index(self.phase))
        return min(self.steps, max(0, self.first + self.steps - progress.step))

    def declare_state(self, sizes: Sizes) -> dict[str, Tensor]:
        """Whatever lasts from step to step. Checkpoints hold it."""
        return {}

    def set_up(self, run: Run) -> None:
        """Before the first step of a run that has yet to finish this stage, whether new or resumed."""

    def step(self, step: Step, batch: Batch) -> None:
        """As a method's `adapt`. It is first tried on made-up images, before `set_up`."""
        raise NotImplementedError

    def learning_rate_factor(self, step: int) -> float:
        """The schedule begins anew with each stage."""
        return rate_factor(self.config.optimizer, step, self.steps)

    def sampling(self) -> dict[str, Tensor]:
        """A weight per image, for the sets that are not to be shuffled evenly."""
        return {}

    def hook_is_due(self, step: int) -> bool:
        """Whether `hook` runs before this step of the stage."""
        return False

    def hook(self, pause: Pause) -> dict[str, Tensor]:
        """Work between steps, as a method's `refresh`. What it returns overrides `sampling`."""
        return {}

    def tear_down(self) -> None:
        """After its last step."""
