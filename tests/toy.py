"""A run small enough to take a second or two."""

import os
import sys
from pathlib import Path

import yaml

REPOSITORY = Path(__file__).resolve().parents[1]
FASTECB = [sys.executable, "-c", "from fastecb.engine.cli import main; main()"]
CLASSES, PER_CLASS = 3, 11

SETTINGS = {
    "data.source": "studio",
    "data.target": "street",
    "data.shots": 2,
    "data.image_size": 32,
    "data.workers": 0,
    "runtime.tune": False,
    "model.vit": "vit_tiny_patch16_224",
    "model.vit_kwargs": {"embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 12},
    "model.cnn": "resnet18",
    "model.cnn_kwargs": {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 16], "num_classes": 12},
    "model.pretrained": False,
    "method.tau_cnn": 0.6,
    "schedule.warmup_steps": 4,
    "schedule.adapt_steps": 4,
    "schedule.batch_size": 4,
    "schedule.eval_every": 2,
    "schedule.checkpoint_every": 2,
    "schedule.log_every": 1,
    "runtime.device": "cpu",
    "runtime.precision": "fp32",
}
# With settings under which each does something within a few steps.
OUTSIDE_METHODS = {
    "mean_teacher": {
        "method.name": f"{REPOSITORY}/examples/mean_teacher.py:MeanTeacher",
        "method.decay": 0.5,
        "method.ramp_steps": 2,
    },
    "flexmatch": {"method.name": f"{REPOSITORY}/examples/flexmatch.py:FlexMatch", "method.threshold": 0.5},
    "pairs": {"method.name": f"{REPOSITORY}/tests/engine/methods/outside.py:Pairs"},
}
_ANY = {"method.threshold": 0.4}
PAPERS_METHODS = {
    "cdac": _ANY | {"method.top_features": 2},
    "sla": _ANY | {"method.delay": 0.4, "method.refresh_interval": 0.2},
    "sla_over_mme": {"method.name": "sla", "method.host": "mme"},
    "decota": {"method.threshold": 0.55},
    "proml": _ANY,
    # At the paper's weight of 25 the toy run diverges, and blows up any rounding.
    "g_abc": _ANY
    | {"method.table_threshold": 0.4, "method.refresh_interval": 0.4, "method.clustering_weight": 1.0},
    "star": _ANY | {"method.ask_interval": 0.25},
    "sentry": {"method.refresh_interval": 0.5, "method.queue": 6, "data.shots": 0},
    "coal": {"method.refresh_interval": 0.5, "data.shots": 0},
    "jan": {"data.shots": 0},
    "gsde": {"method.rounds": 2, "data.shots": 0},
    "atdoc": {},
    "mdd": {"data.shots": 0},
    "mcc": {"data.shots": 0},
    "bnm": {"data.shots": 0},
}
PAPERS_METHODS = {name: {"method.name": name} | settings for name, settings in PAPERS_METHODS.items()}


def write_config(config, path):
    path.write_text(yaml.safe_dump(config.to_dict()))
    return path


def environment(**extra):
    """For a child process that should run as a user's would."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return inherited | {"GLOO_SOCKET_IFNAME": "lo"} | extra
