"""The loss benchmark's rehearsal on a CPU."""

import json

import pytest
import torch

from benchmarks.loss_cases import SEGMENTATION
from benchmarks.loss_counts import count_on_meta
from benchmarks.losses import measure


def test_the_toy_run_compares_like_with_like_and_times_nothing():
    report = json.loads(json.dumps(measure(torch.device("cpu"), toy=True)))
    assert not report["timed"]
    assert len({case["loss"] for case in report["cases"]}) == 8
    for case in report["cases"]:
        eager, ours = case["contenders"]["eager"], case["contenders"]["fastecb"]
        assert set(ours) == {"value", "launches", "saved_bytes", "counted_peak_bytes"}
        assert ours["value"] == pytest.approx(eager["value"], rel=1e-5)
        assert ours["launches"] < eager["launches"]


@pytest.mark.parametrize("case", SEGMENTATION, ids=lambda case: case.loss)
def test_segmentation_makes_nothing_the_size_of_its_logits_but_their_gradient(case):
    ours, eager = (count_on_meta(case, who)["counted_peak_bytes"] for who in ("fastecb", "eager"))
    logits = case.inputs("meta")[0].nbytes
    assert logits < ours < 1.2 * logits and eager > 2.9 * logits
