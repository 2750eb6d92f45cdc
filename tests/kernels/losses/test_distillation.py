"""The options of the pseudo-label and consistency losses, on every path, against lines written out here."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastecb import kernels
from fastecb.kernels import reference
from fastecb.kernels.launch import plain_references, record_launches
from tests.kernels.losses.loss_checks import (
    assert_same,
    drawn_logits,
    inputs_for,
    quiet_interpreter,
    weighed_outputs,
)

pytestmark = quiet_interpreter
REDUCED = {"none": lambda losses: losses, "sum": torch.sum, "mean": torch.mean}


def tempered(teacher, temperature, probabilities):
    powers = (teacher if probabilities else teacher.softmax(1)) ** (1 / temperature)
    return powers / powers.sum(1, keepdim=True)


def written_pseudo_labels(student, teacher, threshold, *, temperature, per_row, weight, soft, **options):
    confidence, labels = tempered(teacher, temperature, options["probabilities"]).max(1)
    if torch.is_tensor(threshold) and not per_row:
        threshold = threshold[labels]
    sharpened = tempered(teacher, temperature * options["label_temperature"], options["probabilities"])
    mask = confidence >= threshold
    losses = F.cross_entropy(student, sharpened if soft else labels, reduction="none") * mask
    loss = REDUCED[options["reduction"]](losses if weight is None else losses * weight)
    return kernels.PseudoLabels(loss, mask, labels, confidence)


def written_consistency(student, teacher, mask, *, kind, temperature, probabilities, reduction):
    p, q = student.softmax(1), tempered(teacher, temperature, probabilities)
    losses = (p - q).square().mean(1) if kind == "mse" else (q * (q / p).log()).sum(1)
    return REDUCED[reduction](losses if mask is None else losses * mask)


def on_every_path(name, inputs, **options):
    """The kernels', the CPU's usual lines' and the reference's outputs."""
    with record_launches() as launches:
        fused = weighed_outputs(getattr(kernels, name), inputs, **options)
    assert len(launches) == 2
    with plain_references():
        usual = weighed_outputs(getattr(kernels, name), inputs, **options)
    return fused, usual, weighed_outputs(getattr(reference, name), inputs, **options)


def drawn_arguments(rng, device):
    """A student and a teacher, their shared options, and what draws a number for each row."""
    pixels = rng.choices((2, 3, 4), k=rng.choice([0, 0, 1, 2, 2, 3]))
    shape = (rng.randint(3, 6), rng.randint(2, 6 if pixels else 70), *pixels)
    student, teacher = (drawn_logits(shape, rng, device, torch.float64) for _ in range(2))
    options = {
        "temperature": rng.choice([1, 0.7]),
        "probabilities": rng.random() < 0.5,
        "reduction": rng.choice(list(REDUCED)),
    }
    inputs = [student.requires_grad_(), teacher.softmax(1) if options["probabilities"] else teacher]
    return inputs, options, lambda: drawn_logits(shape, rng, device, torch.float64)[:, 0].sigmoid()


@pytest.mark.parametrize("seed", range(20))
def test_random_pseudo_label_options(seed, kernel_device):
    rng = random.Random(seed)
    inputs, options, per_row = drawn_arguments(rng, kernel_device)
    by_class = torch.linspace(0.1, 0.9, inputs[0].shape[1], dtype=torch.float64, device=kernel_device)
    inputs.append([np.float32(0.5), by_class, per_row()][seed % 3])
    options |= {
        "per_row": seed % 3 == 2,
        "weight": rng.choice([None, per_row(), per_row() > 0.2]),
        "soft": seed % 2 == 1,
        "label_temperature": rng.choice([1, 0.5]),
    }
    expected = weighed_outputs(written_pseudo_labels, inputs, **options)
    for actual in on_every_path("pseudo_label_loss", inputs, **options):
        assert_same(actual, expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_consistency_options(seed, kernel_device):
    inputs, options, per_row = drawn_arguments(random.Random(100 + seed), kernel_device)
    inputs.append([None, per_row(), per_row() > 0.2][seed % 3])
    options["kind"] = ["mse", "kl"][seed % 2]
    expected = weighed_outputs(written_consistency, inputs, **options)
    for actual in on_every_path("consistency_loss", inputs, **options):
        assert_same(actual, expected)


@pytest.mark.parametrize("kind", ["hard", "soft", "mse", "kl"])
@pytest.mark.parametrize("probabilities", [False, True])
def test_dropped_rows_may_hold_anything_and_a_class_may_be_banned(kind, probabilities, kernel_device):
    student, teacher = inputs_for("consistency_loss", kernel_device, rows=6, classes=5)
    student.detach()[:, 0] = teacher[:, 0] = -math.inf
    student.detach()[0], teacher[1] = math.nan, math.nan
    teacher, kept = (
        teacher.softmax(1) if probabilities else teacher,
        torch.arange(6, device=kernel_device) > 1,
    )
    if kind in ("mse", "kl"):
        paths = on_every_path(
            "consistency_loss", [student, teacher, kept], kind=kind, probabilities=probabilities
        )
    else:
        options = {"weight": kept, "soft": kind == "soft", "probabilities": probabilities}
        paths = on_every_path("pseudo_label_loss", [student, teacher, 0.0], **options)
    for actual in paths:
        assert_same(actual, paths[-1], equal_nan=True)
        assert actual[0] > 0 and actual[-1].isfinite().all() and not actual[-1][:2].any()


def test_probabilities_are_taken_as_given(kernel_device):
    """Distribution alignment can leave rows whose sum is not 1."""
    student = torch.zeros(2, 2, device=kernel_device, requires_grad=True)
    teacher = torch.tensor([[0.1, 0.95], [0.9, 0.0]], device=kernel_device)
    for loss, mask, _, confidence, _ in on_every_path(
        "pseudo_label_loss", [student, teacher, 0.95], soft=True, probabilities=True
    ):
        assert mask.tolist() == [True, False] and torch.equal(confidence, teacher.amax(1))
        assert loss.item() == pytest.approx(1.05 * math.log(2) / 2)


def test_a_map_of_several_programs(kernel_device):
    rng = random.Random(0)
    student, teacher = (drawn_logits((2, 3, 19, 31), rng, kernel_device).contiguous() for _ in range(2))
    fused, _, plain = on_every_path("pseudo_label_loss", [student.requires_grad_(), teacher, 0.8])
    assert_same(fused, plain)


@pytest.mark.parametrize("kind", ["soft", "mse", "kl"])
@pytest.mark.parametrize("probabilities", [False, True])
def test_rows_of_several_chunks(kind, probabilities, kernel_device):
    rng = random.Random(0)
    student, teacher = (drawn_logits((2, 4100), rng, kernel_device, torch.float64) for _ in range(2))
    inputs = [student.requires_grad_(), teacher.softmax(1) if probabilities else teacher]
    if kind == "soft":
        paths = on_every_path("pseudo_label_loss", [*inputs, 0.0], soft=True, probabilities=probabilities)
    else:
        paths = on_every_path("consistency_loss", inputs, kind=kind, probabilities=probabilities)
    assert_same(paths[0], paths[-1])


@pytest.mark.parametrize("loss", ["cross_entropy", "pseudo_label_loss", "head_pseudo_label_loss", "entropy"])
@pytest.mark.parametrize("fault", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("rows", [0, 9])
def test_the_cpus_unguarded_losses_give_the_reference_whatever_a_row_holds(loss, fault, rows):
    for place in range(rows or 1):
        inputs = inputs_for(loss, "cpu", rows)
        inputs[0].detach()[place : place + 1, 3] = fault
        options = {"weight": torch.arange(rows) % 2 == 0} if loss == "cross_entropy" else {}
        ours, theirs = (weighed_outputs(getattr(m, loss), inputs, **options) for m in (kernels, reference))
        assert_same(ours, theirs, equal_nan=True)


@pytest.mark.parametrize(
    ("module", "loss", "options"),
    [
        (kernels.RowWeightedCrossEntropyLoss(), "cross_entropy", {}),
        (kernels.PseudoLabelLoss(0.6, soft=True), "pseudo_label_loss", {"soft": True}),
        (kernels.HeadPseudoLabelLoss(0.6, scale=9.0), "head_pseudo_label_loss", {"scale": 9.0}),
        (kernels.ConsistencyLoss("kl"), "consistency_loss", {"kind": "kl"}),
        (kernels.DiscrepancyLoss(2), "discrepancy", {"p": 2}),
        (kernels.EntropyLoss(), "entropy", {}),
    ],
)
def test_a_module_gives_what_its_function_does(module, loss, options):
    inputs = inputs_for(loss, "cpu")
    tensors = [value for value in inputs if torch.is_tensor(value)]
    assert_same(weighed_outputs(module, tensors), weighed_outputs(getattr(kernels, loss), inputs, **options))


def test_a_modules_tensors_move_with_it_and_a_call_may_override_its_options(kernel_device):
    student, teacher, _ = inputs_for("pseudo_label_loss", kernel_device, dtype=torch.float64)
    module = kernels.PseudoLabelLoss(torch.ones(31)).to(kernel_device, torch.float64)
    assert list(module.state_dict()) == ["threshold"]
    assert not module(student, teacher).mask.any() and module(student, teacher, threshold=0.0).mask.all()
    inputs, weight = (student, teacher.argmax(1)), teacher[0].abs()
    ours, theirs = (
        m.CrossEntropyLoss(weight, ignore_index=3, label_smoothing=0.1) for m in (kernels, torch.nn)
    )
    assert_same(weighed_outputs(ours, inputs), weighed_outputs(theirs, inputs))


@pytest.mark.slow
def test_a_module_with_every_option_compiles_to_one_graph(kernel_device):
    inputs, options, per_row = drawn_arguments(random.Random(1), kernel_device)
    module = kernels.PseudoLabelLoss(per_row(), per_row=True, soft=True, weight=per_row(), **options)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_same(weighed_outputs(compiled, inputs), weighed_outputs(module, inputs))
