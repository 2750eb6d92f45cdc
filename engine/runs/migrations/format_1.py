"""From format 1 to format 2."""

from typing import Any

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


def migrate_config(config: Stored) -> Stored:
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


def migrate_checkpoint(progress: Stored) -> Stored:
    if progress["selected"]:
        progress["selected"]["score"] = progress["selected"].pop("cnn")
    return progress | {"began_in_format_1": True}


def migrate_result(result: Stored) -> Stored:
    """Its one figure was over the whole list, with any image that chose or trained the model."""
    for stage in ("warmup", "last", "selected"):
        result[stage]["whole_test"] = {branch: result[stage][branch] for branch in ("cnn", "vit")}
    result["data"] |= dict.fromkeys(("whole_test", "listed_test"), result["data"]["test"])
    result["data"]["began_in_format_1"] = True
    return result | {"tested_on": "whole_list"}
