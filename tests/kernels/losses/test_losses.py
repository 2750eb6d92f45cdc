"""The fused losses against their references, and the references against the usual PyTorch lines."""

import random

import pytest
import torch
import torch.nn.functional as F

from benchmarks.loss_cases import EAGER, Case, loss_of, trained
from benchmarks.loss_counts import OperatorLog
from fastecb import kernels
from fastecb.kernels import reference
from fastecb.kernels.launch import record_launches
from fastecb.kernels.losses import head
from tests.kernels.losses.loss_checks import (
    HEAD,
    PSEUDO_LABEL_LOSSES,
    assert_same,
    check_against_reference,
    every_loss,
    inputs_for,
    outputs_of,
    quiet_interpreter,
)

pytestmark = quiet_interpreter


@every_loss
def test_cpu_tensors_give_what_the_usual_lines_do(loss):
    inputs = inputs_for(loss, "cpu", dtype=torch.float64)
    with record_launches() as launches:
        actual = outputs_of(lambda *args: loss_of(getattr(kernels, loss)(*args)), inputs)
    assert not launches
    assert_same(actual, outputs_of(EAGER[loss], inputs))


def test_the_reference_weighs_soft_targets_as_torch_does():
    logits, target = inputs_for("discrepancy", "cpu", dtype=torch.float64)
    inputs = [logits, target, torch.linspace(0, 2, 9, dtype=torch.float64, requires_grad=True)]
    assert_same(
        outputs_of(lambda x, t, w: reference.cross_entropy(x, t, weight=w), inputs),
        outputs_of(lambda x, t, w: (F.cross_entropy(x, t, reduction="none") * w).mean(), inputs),
    )


def test_the_reference_tempers_the_teacher_and_takes_the_threshold_of_its_class():
    student, teacher, _ = inputs_for("pseudo_label_loss", "cpu", rows=64)
    thresholds = torch.linspace(0.1, 0.6, 31)
    confidence, labels = (teacher / 2).softmax(1).max(1)
    result = reference.pseudo_label_loss(student, teacher, thresholds, temperature=2)
    assert_same(result[1:], [confidence >= thresholds[labels], labels, confidence])


def random_options(loss, inputs, rng):
    """Vary every argument that `loss` has, changing `inputs` in place."""
    first = inputs[0]
    generator = torch.Generator().manual_seed(rng.getrandbits(32))

    def uniform(*shape):
        return torch.rand(shape, generator=generator).to(first.device, first.dtype)

    if loss in PSEUDO_LABEL_LOSSES:
        classes = inputs[1].shape[0 if loss == HEAD else 1]
        inputs[-1] = rng.choice([rng.random() / 2, uniform() / 2, uniform(classes)])
        scale = {"scale": rng.uniform(5, 30)} if loss == HEAD else {}
        return {"temperature": rng.uniform(0.4, 1.5), "strict": rng.random() < 0.5, **scale}
    if loss == "cross_entropy":
        inputs[1] = rng.choice([inputs[1], inputs[1].int(), uniform(*first.shape).requires_grad_()])
        return {"weight": rng.choice([None, uniform(len(first)) < 0.7, uniform(len(first)).requires_grad_()])}
    return {"p": rng.choice([1, 2])} if loss == "discrepancy" else {}


@every_loss
@pytest.mark.parametrize("seed", range(6))
def test_random_arguments_agree_with_the_reference(loss, seed, kernel_device):
    rng = random.Random(f"{loss} {seed}")
    dtype = torch.float64 if seed % 2 else torch.float32
    rows, classes, width = (
        rng.randint(4, 20),
        rng.randint(2, 40 if loss == HEAD else 300),
        rng.randint(8, 140),
    )
    inputs = inputs_for(loss, kernel_device, rows, classes, dtype, seed, width)
    check_against_reference(loss, inputs, rng.uniform(-3, 3), **random_options(loss, inputs, rng))


@pytest.mark.parametrize(
    ("loss", "options"),
    [*((loss, {}) for loss in EAGER), ("discrepancy", {"p": 2}), (HEAD, {"scale": 3.3, "temperature": 0.7})],
)
def test_gradcheck(loss, options, kernel_device):
    inputs = inputs_for(loss, kernel_device, rows=3, classes=3, dtype=torch.float64, width=3)
    if loss in PSEUDO_LABEL_LOSSES:
        inputs[-1] = 0.4
    function = getattr(kernels, loss)
    assert loss_of(function(*inputs, **options)) > 0
    assert torch.autograd.gradcheck(lambda *args: loss_of(function(*args, **options)), inputs)


def test_gradcheck_of_soft_targets_and_weights(kernel_device):
    logits, target = inputs_for("discrepancy", kernel_device, rows=3, classes=3, dtype=torch.float64)
    weight = logits.new_tensor([0.3, 0, 2]).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, t, w: kernels.cross_entropy(x, t, weight=w), [logits, target, weight]
    )


@pytest.mark.parametrize("loss", ["discrepancy", HEAD])
@pytest.mark.parametrize("frozen", [0, 1])
def test_either_input_may_be_frozen(loss, frozen, kernel_device):
    inputs = inputs_for(loss, kernel_device)
    inputs[frozen].requires_grad_(False)
    check_against_reference(loss, inputs)


@pytest.mark.parametrize("loss", PSEUDO_LABEL_LOSSES)
def test_the_teacher_gets_no_gradient_and_may_change_before_backward(loss, kernel_device):
    inputs = inputs_for(loss, kernel_device)
    teacher = inputs[-2].requires_grad_()
    result = getattr(kernels, loss)(*inputs)
    teacher.detach().zero_()
    result.loss.backward()
    assert teacher.grad is None
    assert not result.confidence.requires_grad


@pytest.mark.slow
def test_the_heads_large_tiles_agree_with_the_reference(kernel_device, monkeypatch):
    monkeypatch.setattr(head, "_FEW_LOGITS", 0)
    check_against_reference(HEAD, inputs_for(HEAD, kernel_device, rows=70, classes=130, width=20))


def test_the_head_merges_rows_in_several_rounds(kernel_device, monkeypatch):
    plan = head._plan(9, 31, 24, torch.float32)
    monkeypatch.setitem(plan.forward, "MERGED_ROWS", 4)
    check_against_reference(HEAD, inputs_for(HEAD, kernel_device))


def test_the_head_floors_the_norm_as_normalize_does(kernel_device):
    inputs = inputs_for(HEAD, kernel_device)
    inputs[0].detach().mul_(1e-13)[0].zero_()
    check_against_reference(HEAD, [*inputs[:-1], 0.0])


def test_the_mean_takes_in_more_programs_than_it_sums_at_once(kernel_device):
    logits = inputs_for("entropy", kernel_device, rows=130, classes=65)[0].detach()
    with record_launches() as launches:
        assert_same([kernels.entropy(logits)], [reference.entropy(logits)])
    assert launches[0].grid[0] > 128


def test_equal_classifiers_have_no_discrepancy_and_no_gradient(kernel_device):
    a, _ = inputs_for("discrepancy", kernel_device)
    assert not any(output.any() for output in outputs_of(kernels.discrepancy, [a, a.detach().clone()]))


@every_loss
@pytest.mark.parametrize(("rows", "classes"), [(32, 31), (96, 345), (4096, 50_000)])
def test_one_launch_forward_and_one_backward_or_two_for_the_head(loss, rows, classes):
    inputs, upstream = Case(loss, rows, classes).inputs("meta"), torch.ones((), device="meta")
    with OperatorLog() as operators:
        with record_launches() as forward:
            value = loss_of(getattr(kernels, loss)(*inputs))
        with record_launches() as backward:
            torch.autograd.grad(value, trained(inputs), upstream)
    assert (len(forward), len(backward)) == (1, 2 if loss == HEAD else 1)
    assert operators.names == []


def test_the_heads_forward_makes_nothing_the_size_of_its_logits():
    with record_launches() as launches:
        kernels.head_pseudo_label_loss(*Case(HEAD, 4096, 50_000, width=8).inputs("meta"))
    assert max(arg.numel() for arg in launches[0].args if isinstance(arg, torch.Tensor)) < 4096 * 500
