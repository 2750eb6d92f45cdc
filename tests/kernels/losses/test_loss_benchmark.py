"""The loss benchmark's rehearsal on a CPU."""

import json

import pytest
import torch

from benchmarks.losses import measure


def test_the_toy_run_compares_like_with_like_and_times_nothing():
    report = json.loads(json.dumps(measure(torch.device("cpu"), toy=True)))
    assert not report["timed"]
    assert len({case["loss"] for case in report["cases"]}) == 5
    for case in report["cases"]:
        eager, ours = case["contenders"]["eager"], case["contenders"]["fastecb"]
        assert set(ours) == {"value", "launches", "saved_bytes"}
        assert ours["value"] == pytest.approx(eager["value"], rel=1e-5)
        assert ours["launches"] < eager["launches"]
