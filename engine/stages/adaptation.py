"""Adaptation: the steps of the method that `method.name` gives."""

from torch import Tensor

from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.views import check_views, is_labeled
from fastecb.engine.config.schema import Config
from fastecb.engine.methods.base import Method
from fastecb.engine.methods.registry import create_method
from fastecb.engine.optim.schedules import rate_factor
from fastecb.engine.stages.base import Batch, Drawing, Pause, Stage, Step


class Adaptation(Stage):
    name, recorded_as, title = "adapt", "adaptation", "adaptation"
    phase = "adapt"
    runs_method = True

    def __init__(self, config: Config) -> None:
        super().__init__(config, config.schedule.adapt_steps)
        self.method = method = create_method(config.method, self.steps)
        self.trains_vit, self.capturable = method.uses_vit, method.capturable
        self.drawing = Drawing(_declared_views(method), draws=method.random_draws, chosen=method.draws_chosen)

    @property
    def step_name(self) -> str:
        return f"{type(self.method).__name__}.adapt"

    def step(self, step: Step, batch: Batch) -> None:
        self.method.adapt(step, batch)

    def learning_rate_factor(self, step: int) -> float:
        """After a restart, the schedule begins anew as if the steps up to the next were the whole stage."""
        restarts, optimizer = list(self.method.rate_restarts()), self.config.optimizer
        start = max((at for at in restarts if at <= step), default=0)
        stop = min((at for at in restarts if at > step), default=self.steps)
        return rate_factor(optimizer, step - start, stop - start) * optimizer.adapt_lr_scale

    def hook_is_due(self, step: int) -> bool:
        kind = type(self.method)
        has_hook = kind.refresh is not Method.refresh or kind.sampling is not Method.sampling
        return has_hook and self.method.pauses_before(step)

    def hook(self, pause: Pause) -> dict[str, Tensor]:
        self.method.refresh(pause)
        return {str(name): weights for name, weights in self.method.sampling(pause).items()}


def _declared_views(method: Method) -> tuple[str, ...]:
    for kind, labeled in (("labeled_views", True), ("unlabeled_views", False)):
        views = getattr(method, kind)
        if isinstance(views, str):
            raise InputError(f'{type(method).__name__}.{kind} must be a tuple, such as ("{views}",)')
        check_views(views)
        if misplaced := [view for view in views if is_labeled(view) != labeled]:
            raise InputError(f"{type(method).__name__}.{kind} cannot hold the view {misplaced[0]!r}")
    views = (
        "labeled",
        *(view for view in method.labeled_views if view != "labeled"),
        *method.unlabeled_views,
    )
    check_views(views)
    return views
