"""A run as a list of stages: the warm-up, any distillation, the user's own, and last of all adaptation."""

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config, TeacherConfig
from fastecb.engine.runs.records import Result
from fastecb.engine.stages.adaptation import Adaptation
from fastecb.engine.stages.base import Stage
from fastecb.engine.stages.distillation import Distillation, WarmUpBesideTeacher
from fastecb.engine.stages.outside import outside_stage
from fastecb.engine.stages.warmup import WarmUp


def stages_of(config: Config) -> list[Stage]:
    """This runs the code that the config names, so only a command to train may call it."""
    if config.teacher.model is None and config.teacher != TeacherConfig():
        raise InputError("teacher.model is not set, so the other keys of `teacher` would have no effect.")
    stages: list[Stage] = [WarmUp(config, config.schedule.warmup_steps)]
    if config.schedule.head_start_steps:
        if config.model.vit is None and config.teacher.model is None:
            raise InputError("Distillation needs a teacher, but teacher.model and model.vit are both null.")
        distillation = Distillation(config)
        stages = [WarmUpBesideTeacher(distillation) if config.vit_teaches else stages[0], distillation]
    stages += [outside_stage(config, choice) for choice in config.schedule.extra_stages]
    stages.append(Adaptation(config))

    taken = set(Result.__annotations__) - {WarmUp.name}
    for number, stage in enumerate(stages):
        if clash := taken & (names := {stage.name, stage.recorded_as}):
            raise InputError(
                f"schedule.extra_stages: the name {min(clash)!r} is taken. Give the class a `name`."
            )
        taken |= names
        stage.first = sum(earlier.steps for earlier in stages[:number] if earlier.phase == stage.phase)
    return stages


def needs_vit(config: Config) -> bool:
    """Whether any stage after the warm-up has a use for the ViT, which is otherwise not warmed up."""
    *_, adaptation = stages = stages_of(config)
    outside = stages[-1 - len(config.schedule.extra_stages) : -1]
    is_read = config.vit_teaches or config.schedule.selection == "agreement"
    return config.model.vit is not None and (is_read or any(s.trains_vit for s in (*outside, adaptation)))


def vit_stays_frozen(config: Config) -> bool:
    """Whether it teaches, and no step ever trains it."""
    return config.vit_teaches and not any(stage.trains_vit and stage.steps for stage in stages_of(config))
