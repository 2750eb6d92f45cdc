"""Self-tuning: on first use of a GPU and shapes, time a few forms of the step and keep the fastest."""

from collections.abc import Callable

from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.tuning import records, timing
from fastecb.engine.execution.tuning.choice import DEFAULT, ONE_STREAM, VARIANTS, choose, with_winners
from fastecb.engine.execution.tuning.records import Record
from fastecb.engine.models.forward.resnet import FusedResNet


def tune(learner: Learner, stored: Record, note: Callable[[str], None]) -> Record:
    """Put the winners in the learner's paths, and return their record. `stored` is the checkpoint's.

    Every rank must call it, before the step is checked: what is tuned is then what is checked.
    """
    config, world = learner.config, learner.world
    # The method's stage has the costliest step. Without one, the longest stage gains most.
    stage = max(learner.stages.values(), key=lambda s: (s.runs_method and s.steps > 0, s.steps)).name
    if not config.runtime.tune or not (candidates := _candidates(learner, stage)):
        return {}
    wanted = world.from_first(lambda: records.subject(learner))
    file = records.cache_file(learner, stage, wanted)
    record = (
        stored
        if records.serves(stored, wanted)
        else world.from_first(lambda: records.read_cached(file, wanted))
    )
    if record is None:
        note("Timing a few forms of the step, once for this GPU and these shapes.")
        path = learner.paths[stage]
        winners, times = choose(
            candidates,
            lambda names: timing.step_ms(learner, stage, with_winners(path, names)),
            lambda: timing.clock(learner),
        )
        record = wanted | {"winners": winners, "step_ms": times}
        if world.is_first and times[DEFAULT] is not None:
            records.write_cached(file, record)
    learner.paths = {each: with_winners(path, record["winners"]) for each, path in learner.paths.items()}
    learner.take(learner.paths[stage])
    return record


def _candidates(learner: Learner, stage: str) -> list[str]:
    path = learner.paths[stage]
    learner.take(path)
    has_variants = any(isinstance(encoder.forward, FusedResNet) for encoder, _ in learner.branches.values())
    on_gpu = learner.world.device.type == "cuda"
    return [*([ONE_STREAM] if path.streams else []), *(VARIANTS if has_variants else [])] if on_gpu else []
