"""From an entry of `schedule.extra_stages` to the user's own stage."""

from dataclasses import fields

from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.views import check_views
from fastecb.engine.config.schema import Config, ExtraStage
from fastecb.engine.methods.registry import find_class
from fastecb.engine.stages.base import Stage

KEY = "schedule.extra_stages"


def outside_stage(config: Config, choice: ExtraStage) -> Stage:
    import pydantic  # which the built-in stages train without

    kind, given = find_class(choice["name"], Stage, KEY), choice.get("settings", {})
    if choice["steps"] < 1 or kind.step is Stage.step or kind.phase != Stage.phase:
        raise InputError(
            f"{KEY}: {kind.__name__} must define `step`, take at least one, and keep its `phase`."
        )
    check_views(kind.drawing.views)
    if "labeled" not in kind.drawing.views:
        raise InputError(
            f'{KEY}: every batch has the view "labeled", so {kind.__name__}.drawing must name it.'
        )
    known = [declared.name for declared in fields(kind.Settings)]
    if unknown := given.keys() - known:
        raise InputError(
            f"{KEY}: {kind.__name__} has no setting {min(unknown)!r}. It has: {', '.join(known) or 'none'}."
        )
    try:
        settings = pydantic.TypeAdapter(kind.Settings).validate_python(given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{KEY}: {kind.__name__}'s {first['loc'][0]}: {first['msg']}") from error
    return kind(config, choice["steps"], settings)
