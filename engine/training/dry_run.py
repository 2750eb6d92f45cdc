"""Trial steps on made-up images before a run starts: its memory, its duration and its method's soundness."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fastecb.data_pipeline.backends import Backend
from fastecb.data_pipeline.batch import Batch, ViewFormat
from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.data_pipeline.views import is_labeled
from fastecb.engine.config.schema import PHASES, Phase
from fastecb.engine.evaluation import scoring
from fastecb.engine.evaluation.selection import criterion_for
from fastecb.engine.evaluation.selector import sample_of
from fastecb.engine.execution.feeding import learners_planner
from fastecb.engine.execution.hidden_state import refusing_hidden_state
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.periodic_hook import is_hook_due, run_hook
from fastecb.engine.execution.stepper import MEMORY, Stepper, release_memory
from fastecb.engine.methods.head_start import BATCHES_PER_STEP
from fastecb.engine.runs.checkpoints import Progress
from fastecb.kernels.launch import accumulator

# For what the trial leaves out: the feed's buffers, and the allocator's luck from one capture to the next.
MEMORY_MARGIN = 1.1
MEMORY_SPARE = 400_000_000
# A first call is slow. In a shorter phase than this, timing a second would cost more than it tells.
STEPS_WORTH_A_SECOND_TRIAL = 20


@dataclass
class Forecast:
    seconds: float = 0.0
    # GPU memory that steps and validation take beyond the weights.
    reserved_bytes: int = 0


def rehearse(learner: Learner, splits: Splits, progress: Progress, warn: Callable[[str], None]) -> Forecast:
    """Of the steps that are left. The learner ends as it began."""
    config, before, forecast = learner.config, learner.state(), Forecast()
    for phase in PHASES[PHASES.index(progress.phase) :]:
        steps = config.steps(phase) - (progress.step if phase == progress.phase else 0)
        if steps <= 0:
            continue
        step_seconds, image_seconds, taken = _fitting_trial(learner, phase, steps, warn)
        scored = len(splits.validation) + len(splits.test) * (phase == "adapt" and config.schedule.oracle)
        images = scored * steps / config.schedule.eval_every + len(splits.test)
        if criterion_for(config.schedule.selection, len(splits.validation)) not in ("validation", "last"):
            sample = len(sample_of(splits.unlabeled, len(splits.classes)))
            images += sample * (1 + steps / config.schedule.eval_every * (phase == "adapt"))
        forecast.seconds += steps * step_seconds + images * image_seconds / learner.world.size
        forecast.reserved_bytes = max(forecast.reserved_bytes, int(taken * MEMORY_MARGIN) + MEMORY_SPARE)
        learner.load(before)
        release_memory()
    return forecast


def rehearse_pause(learner: Learner, backend: Backend) -> None:
    """So that a fault in a method's pause shows before the warm-up, and not after it."""
    if learner.config.schedule.adapt_steps and is_hook_due(learner, 0):
        before = learner.state()
        run_hook(learner, backend, 0)
        learners_planner(learner, backend.splits)  # which checks the samplers' weights
        learner.load(before)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"


def made_up_batch(learner: Learner, phase: Phase) -> Batch:
    config, sizes, device = learner.config, learner.sizes, learner.world.device
    rows = config.schedule.batch_size // learner.world.size
    if is_pooled := phase == "warmup" and learner.lesson is not None:
        rows *= BATCHES_PER_STEP
    has_shots = bool(sizes.labeled_target) and not is_pooled
    chosen = phase == "adapt" and learner.method.draws_chosen
    labeled = rows * (1 + has_shots + chosen)
    view_format = ViewFormat(config.data.image_size, device, learner.dtype)
    views = {
        name: view_format.zeros(labeled if is_labeled(name) else rows).normal_()
        for name in learner.views(phase)
    }
    numbers = torch.arange(rows, device=device)
    indices = [numbers % sizes.source] + [sizes.source + numbers % max(sizes.labeled_target, 1)] * has_shots
    indices += [numbers % sizes.unlabeled] * chosen
    draws = torch.rand((rows, learner.method.random_draws), dtype=accumulator(learner.dtype), device=device)
    return Batch(
        labeled=views.pop("labeled"),
        labels=torch.arange(labeled, device=device) % sizes.classes,
        weak=views.pop("weak", None),
        strong=views.pop("strong", None),
        more=views,
        labeled_indices=torch.cat(indices),
        unlabeled_indices=numbers % sizes.unlabeled,
        draws=draws if learner.method.random_draws else None,
        source_count=rows,
        chosen_count=rows * chosen,
    )


def _fitting_trial(
    learner: Learner, phase: Phase, steps: int, warn: Callable[[str], None]
) -> tuple[float, float, int]:
    """A graph that fits may still leave no room to validate beside it."""
    while True:
        try:
            return _trial(learner, phase, steps, warn)
        except torch.OutOfMemoryError:
            path = learner.paths[phase]
            # One rank alone cannot change its path.
            if not (smaller := path.smaller()) or learner.world.size > 1:
                raise
        learner.paths[phase] = smaller
        warn(f"{MEMORY}. Training goes on, more slowly, without {path.lost_in(smaller)}.")
        release_memory()


def _trial(
    learner: Learner, phase: Phase, steps: int, warn: Callable[[str], None]
) -> tuple[float, float, int]:
    """Seconds per step and per validated image, and the bytes that both take."""
    device, on_gpu = learner.world.device, learner.world.device.type == "cuda"
    release_memory()
    at_rest = torch.cuda.memory_allocated(device) if on_gpu else 0
    batch = made_up_batch(learner, phase)
    repeats = 1 + (steps > STEPS_WORTH_A_SECOND_TRIAL)
    with refusing_hidden_state(learner):
        stepper = Stepper(learner, phase, batch, warn=warn)
        if on_gpu:  # what cuDNN took to try its algorithms is not needed again
            release_memory()
            torch.cuda.reset_peak_memory_stats(device)
        step_seconds = _seconds(lambda: stepper(0), device, repeats)
    # A CPU's time grows in step with the rows, and its memory is not in question.
    rows = min(scoring.BATCH_SIZE, learner.sizes.unlabeled) if on_gpu else len(batch.labeled)
    views = batch.labeled[torch.arange(rows, device=device) % len(batch.labeled)]
    with learner.evaluating():
        branches = scoring.scored_branches(learner, "cnn", phase).values()
        seconds = _seconds(lambda: [branch(views) for branch in branches], device, repeats)
    return step_seconds, seconds / rows, torch.cuda.max_memory_reserved(device) - at_rest if on_gpu else 0


def _seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        _wait_for(device)
        start = time.perf_counter()
        work()
        _wait_for(device)
        times.append(time.perf_counter() - start)
    return min(times)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
