"""The losses' kernels, compiled for every target with no GPU."""

import re

import pytest
import torch

from benchmarks.loss_cases import EAGER, PAIRS, SEGMENTATION, Case, make_step
from benchmarks.resources import SHARED_MEMORY_LIMIT, TARGETS, compile_in_subprocess
from fastecb import kernels

pytestmark = pytest.mark.slow

HEAD = "head_pseudo_label_loss"
KERNELS = {
    *(
        f"{loss}_{way}"
        for loss in ("cross_entropy", "class_cross_entropy", "distillation", "discrepancy")
        for way in ("forward", "backward")
    ),
    *("head_forward", "head_slopes", "head_gradients"),
}


def run_on_meta(losses, rows, classes, dtype=torch.float32):
    for loss in losses:
        case = Case(loss, rows, classes)
        make_step(case, "fastecb", case.inputs("meta", dtype))()


def run_at_ecbs_largest_size():
    run_on_meta([*EAGER, "smoothed_cross_entropy"], 96, 345)


def run_at_ecbs_other_sizes():
    run_on_meta(EAGER, 32, 31)
    run_on_meta(PAIRS, 32, 126)
    for case in SEGMENTATION:
        make_step(case, "fastecb", case.inputs("meta"))()


def run_with_the_largest_tiles():
    run_on_meta([*EAGER, "smoothed_cross_entropy"], 4096, 50_000)


def run_in_other_dtypes_and_with_every_option():
    run_on_meta([HEAD, "entropy"], 4096, 50_000, torch.float64)
    run_on_meta([HEAD], 4096, 1000, torch.bfloat16)
    a, b = Case("discrepancy", 64, 126).inputs("meta", torch.float16)
    kernels.cross_entropy(a, b, weight=b[:, 0]).backward()
    kernels.pseudo_label_loss(a, b, b[0], strict=True).loss.backward()
    kernels.pseudo_label_loss(a, b, 0.5, temperature=2, soft=True, probabilities=True).loss.backward()
    kernels.functional.cross_entropy(a, b, b[0].detach(), label_smoothing=0.1).backward()
    kernels.discrepancy(a, b, p=2).backward()


def compile_all(function, targets):
    resources = compile_in_subprocess(
        f"tests.kernels.losses.test_loss_resources:{function.__name__}", targets
    )
    assert {(each.kernel, each.target) for each in resources} == {(k, t) for k in KERNELS for t in targets}
    assert max(each.shared_bytes for each in resources) < SHARED_MEMORY_LIMIT
    assert not [
        each.kernel for each in resources if re.search(r"tf32|mma", each.ptx.partition(".section")[0])
    ]
    return resources


@pytest.mark.parametrize(
    ("function", "targets"), [(run_at_ecbs_largest_size, TARGETS), (run_at_ecbs_other_sizes, [90])]
)
def test_no_spills_at_ecbs_sizes(function, targets):
    assert [each[:5] for each in compile_all(function, targets) if each.spill_bytes] == []


@pytest.mark.parametrize(
    ("function", "targets"),
    [(run_with_the_largest_tiles, [120]), (run_in_other_dtypes_and_with_every_option, [86])],
)
def test_any_size_fits_a_consumer_card_and_multiplies_in_ieee(function, targets):
    compile_all(function, targets)
