"""Bad arguments raise an error that names them, and importing the losses stays light."""

import math
import subprocess
import sys

import pytest
import torch

from fastecb import kernels

LOGITS, LABELS = torch.zeros(4, 3), torch.zeros(4, dtype=torch.int64)
HIDDEN, WEIGHT = torch.zeros(4, 5), torch.zeros(3, 5)
GOOD = {
    "cross_entropy": {"logits": LOGITS, "target": LABELS, "weight": torch.ones(4)},
    "pseudo_label_loss": {
        "student": LOGITS,
        "teacher": LOGITS,
        "threshold": torch.ones(3),
        "weight": torch.ones(4),
    },
    "discrepancy": {"a": LOGITS, "b": LOGITS},
    "entropy": {"logits": LOGITS},
    "consistency_loss": {"student": LOGITS, "teacher": LOGITS, "mask": torch.ones(4)},
    "head_pseudo_label_loss": {
        "student_hidden": HIDDEN,
        "student_weight": WEIGHT,
        "teacher_hidden": HIDDEN,
        "teacher_weight": WEIGHT,
        "threshold": torch.ones(3),
    },
}
PARTNERS = [(loss, name) for loss, arguments in GOOD.items() for name in list(arguments)[1:]]
SELECTION_FAULTS = [
    *(("threshold", value) for value in (60, -0.1, math.nan, "0.9", torch.tensor(1.5), torch.ones(3).long())),
    *(("temperature", value) for value in (0, -1.0, math.inf, torch.tensor(1.0))),
]


def assert_refused(loss, name, value):
    getattr(kernels, loss)(**GOOD[loss])
    with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
        getattr(kernels, loss)(**{**GOOD[loss], name: value})


@pytest.mark.parametrize("loss", GOOD)
@pytest.mark.parametrize("value", [[[0.0]], LOGITS[0], LOGITS[:, :0], LOGITS.long()])
def test_the_first_argument_must_be_a_float_matrix(loss, value):
    assert_refused(loss, next(iter(GOOD[loss])), value)


@pytest.mark.parametrize("loss", [loss for loss in GOOD if "student" not in GOOD[loss]])
def test_only_some_losses_take_maps(loss):
    assert_refused(loss, next(iter(GOOD[loss])), LOGITS[None])


@pytest.mark.parametrize(("loss", "name"), PARTNERS)
def test_a_mismatched_shape_device_or_type(loss, name):
    good = GOOD[loss][name]
    for value in (good[..., 1:], good.to("meta"), good.to(torch.complex64), good.tolist()):
        assert_refused(loss, name, value)


@pytest.mark.parametrize(("loss", "name"), [partner for partner in PARTNERS if partner[1] != "threshold"])
def test_a_mismatched_dtype(loss, name):
    assert_refused(loss, name, GOOD[loss][name].half())
    with torch.autocast("cpu"):
        assert_refused(loss, name, GOOD[loss][name].double())


@pytest.mark.parametrize(
    ("loss", "name", "value"),
    [
        *(
            (loss, *fault)
            for loss in ("pseudo_label_loss", "head_pseudo_label_loss")
            for fault in SELECTION_FAULTS
        ),
        ("head_pseudo_label_loss", "scale", 0.0),
        ("head_pseudo_label_loss", "student_weight", WEIGHT[:0]),
        ("discrepancy", "p", 3),
        ("pseudo_label_loss", "threshold", torch.ones(4)),
        ("pseudo_label_loss", "label_temperature", 0),
        ("pseudo_label_loss", "reduction", "batchmean"),
        ("consistency_loss", "kind", "l1"),
        ("cross_entropy", "target", LABELS + 3),
        ("cross_entropy", "target", LABELS - 100),
        ("cross_entropy", "target", LOGITS[:, :2]),
    ],
)
def test_a_value_out_of_range(loss, name, value):
    assert_refused(loss, name, value)


def test_importing_the_losses_loads_torch_and_triton_only():
    script = (
        "import sys, torch, triton, triton.language; before = set(sys.modules); import fastecb.kernels;"
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fastecb.kernels.losses.head" in loaded
    allowed = {"torch", "triton", "fastecb", *sys.stdlib_module_names}
    assert [name for name in loaded if name.partition(".")[0] not in allowed] == []
    assert [name for name in loaded if name.startswith(("fastecb.engine", "fastecb.data_pipeline"))] == []
