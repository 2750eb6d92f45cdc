"""From format 2, which listed no stages and whose `warmup` was the end of any distillation, to format 3."""

from fastecb.engine.runs.migrations.format_1 import Stored

_TITLES = {"warmup": "warm-up", "head_start": "distillation", "adaptation": "adaptation"}
_NONE = {"cnn": None, "vit": None}
# Before a head start, a warm-up of no steps was never scored.
_UNSCORED = {"step": 0, **_NONE, "whole_test": _NONE, "validation": _NONE}


def tensor_name(name: str) -> str:
    return name.replace("before-head-start.", "end-of-warmup.", 1)


def _steps(stored: Stored) -> tuple[int | None, int]:
    """Format 1 stored no settings, and had no head start."""
    settings = stored.get("settings", {})
    return settings.get("schedule.warmup_steps"), settings.get("schedule.head_start_steps", 0)


def _ends(stored: Stored) -> Stored:
    end, supervised = stored["warmup"], stored.pop("supervised", None) or _UNSCORED
    return {"warmup": supervised, "head_start": end} if _steps(stored)[1] else {"warmup": end}


def _began(stored: Stored) -> Stored:
    return {"began_in_format": 1 if stored.pop("began_in_format_1", False) else 2}


def migrate_config(config: Stored) -> Stored:
    config["model"]["normalization"] = "imagenet"  # whatever the weights declared
    return config


def migrate_checkpoint(progress: Stored) -> Stored:
    (supervised_steps, distilled_steps), ended = _steps(progress), _ends(progress)
    end, details, selected = progress.pop("warmup"), progress.pop("head_start", None), progress["selected"]
    if selected:
        earlier = "warmup" if selected.pop("supervised", False) else list(ended)[-1]
        selected["stage"] = "adaptation" if selected["step"] else earlier
    if progress["phase"] == "warmup":
        is_distilling = distilled_steps and progress["step"] >= (supervised_steps or 0)
        ended = {"warmup": None if supervised_steps else _UNSCORED} if is_distilling else {}
    elif "whole_test" not in end:  # format 1's figures, which are over the whole list
        end["whole_test"], progress["figures_are_stale"] = {branch: end[branch] for branch in _NONE}, True
    began = _began(progress)
    return (
        progress
        | began
        | {
            "ended": ended,
            "details": {"head_start": details} if details else {},
            "selected": selected or None,
            "oracle": progress["oracle"] or None,
        }
    )


def migrate_result(result: Stored) -> Stored:
    ends = _ends(result) | {"adaptation": result["last"]}
    steps = dict(zip(_TITLES, (*_steps(result), result["last"]["step"]), strict=True))
    stages = [
        {"name": name, "title": _TITLES[name], "steps": steps[name], "scores": scores, "details": {}}
        for name, scores in ends.items()
    ]
    if "head_start" in result:
        stages[1]["details"] = result["head_start"]
    result["data"].update(_began(result["data"]))
    unrecorded = {
        "selected_stage": "adaptation" if result["selected"]["step"] else "warmup",
        "selection": "validation",
    }
    return unrecorded | result | {"stages": stages, "warmup": ends["warmup"]}
