"""The folders of Office-31 runs that were never trained."""

import json

import torch

from fastecb.engine.config.loading import load_config
from fastecb.engine.reporting.runs import collect_runs
from fastecb.engine.reporting.tables import build_tables
from fastecb.engine.runs.storage import write_tensors

OFFICE31 = {"fingerprint": "f", "classes": 31, "source": 795, "labeled_target": 93, "test": 2724}
DSLR = {"data.source": "dslr", "sizes": {"source": 498}}


def write_run(folder, accuracy, overrides=None, oracle=None, *, whole=None, format_1=False):
    """With that test accuracy, or unfinished. With `whole`, the test list holds the validation images."""
    overrides = dict(overrides or {})
    sizes = OFFICE31 | overrides.pop("sizes", {})
    config = load_config("office31-ssda-3shot", overrides)
    folder.path.mkdir(parents=True)
    folder.write_config(config)
    if accuracy is None:
        return folder
    scores = {"step": config.schedule.adapt_steps, "cnn": accuracy, "vit": 1.0}
    result = {"format": 1, "oracle": scores | {"cnn": oracle}} if oracle else {"format": 1}
    scores["validation"] = {"cnn": accuracy / 2}
    if not format_1:
        result |= {"format": 2, "tested_on": "held_out"}
        scores["whole_test"] = {"cnn": whole or accuracy, "vit": 1.0}
        listed = dict.fromkeys(("whole_test", "listed_test"), sizes["test"])
        sizes = (
            {"digests": {"domains": "d"}} | sizes | listed | {"test": sizes["test"] - (93 if whole else 0)}
        )
    result |= dict.fromkeys(("warmup", "last", "selected"), scores)
    result |= {"data": sizes, "fast_paths": {"precision": "bf16"}, "timings": {"total_seconds": 1}}
    folder.result_file.write_text(json.dumps(result | {"hardware": {"device": "none"}, "warnings": []}))
    write_tensors(folder.model_file, {"weight": torch.ones(4)}, {"preprocessing": {}})
    return folder


def text_tables(tmp_path):
    return [accuracies(table) for table in build_tables(collect_runs([tmp_path / "runs"])[0])]


def accuracies(table):
    """As text, less the warm-ups' rows and the last two columns."""
    return [row[:-2] for row in table.as_text() if not row[0].startswith("warm-up")]
