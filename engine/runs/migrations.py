"""The format of what a run stores, and how each earlier one becomes the present one as it is read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from fastecb.data_pipeline.errors import InputError

# Of everything in a run folder. Raise it, with a migration, when a stored form changes.
FORMAT = 2

Kind = Literal["config", "result", "checkpoint", "model", "split"]
Stored = dict[str, Any]

# Format 1 stored every method's keys with each run.
_METHOD_KEYS = {
    "ecb": ("tau_vit", "tau_cnn", "find_and_conquer", "conquer_steps", "teaching"),
    "source_only": (),
    "ent": ("entropy_weight",),
    "mme": ("entropy_weight",),
    "mcd": ("conquer_steps",),
    "dann": (),
}


def _config_from_1(config: Stored) -> Stored:
    method, model = config["method"], config["model"]
    kept = ("name", *_METHOD_KEYS.get(method["name"], tuple(method)))
    config["method"] = {name: value for name, value in method.items() if name in kept}
    # Every module's `classifier` learnt ten times faster. These have none, or still declare that.
    is_known = all(model[role].startswith(("vit_", "resnet", "alexnet")) for role in ("vit", "cnn"))
    if not is_known or method["name"] not in _METHOD_KEYS:
        config["optimizer"]["classifier_lr_scale"] = 10.0
    config["data"]["bit_depth"] = 16  # whatever bits the images used
    config["schedule"]["selection"] = "validation" if config["data"]["shots"] else "last"
    return config


def _checkpoint_from_1(progress: Stored) -> Stored:
    if progress["selected"]:
        progress["selected"]["score"] = progress["selected"].pop("cnn")
    return progress | {"began_in_format_1": True}


def _result_from_1(result: Stored) -> Stored:
    """Its one figure was over the whole list, with any image that chose or trained the model."""
    for stage in ("warmup", "last", "selected"):
        result[stage]["whole_test"] = {branch: result[stage][branch] for branch in ("cnn", "vit")}
    result["data"] |= dict.fromkeys(("whole_test", "listed_test"), result["data"]["test"])
    result["data"]["began_in_format_1"] = True
    return result | {"tested_on": "whole_list"}


# By kind and by the format that each starts from. A form that did not change has none.
_MIGRATIONS: dict[tuple[Kind, int], Callable[[Stored], Stored]] = {
    ("config", 1): _config_from_1,
    ("result", 1): _result_from_1,
    ("checkpoint", 1): _checkpoint_from_1,
}


def upgraded(kind: Kind, stored: Stored, path: Path) -> Stored:
    """`stored` in the present format, without its `format`."""
    found = stored.pop("format")
    if found not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {found!r}, but this fastecb reads formats up to {FORMAT}: upgrade fastecb."
        )
    for old in range(int(found), FORMAT):
        if migrate := _MIGRATIONS.get((kind, old)):
            stored = migrate(stored)
    return stored
