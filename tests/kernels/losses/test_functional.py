"""`functional.cross_entropy` against PyTorch's own."""

import inspect
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from fastecb.kernels import functional
from fastecb.kernels.launch import record_launches
from tests.kernels.losses.loss_checks import assert_same, drawn_logits, quiet_interpreter, weighed_outputs

pytestmark = quiet_interpreter
# Every mix of target, class weights, smoothing, reduction and the dimensions after the classes.
MIXES = list(
    itertools.product(
        ("labels", "ignored", "soft"), (False, True), (0.0, 0.2), ("none", "sum", "mean"), (0, 2)
    )
)


def check(*inputs, equal_nan=False, **options):
    with record_launches() as launches:
        actual = weighed_outputs(functional.cross_entropy, inputs, **options)
    assert len(launches) == 2
    assert_same(actual, weighed_outputs(F.cross_entropy, inputs, **options), equal_nan)
    return actual


def labels_for(logits, rng):
    rows, classes, *pixels = logits.shape
    labels = [rng.randrange(classes) for _ in range(rows * math.prod(pixels))]
    return torch.tensor(labels, device=logits.device).view(rows, *pixels)


@pytest.mark.parametrize(("target", "weighted", "smoothing", "reduction", "dimensions"), MIXES)
def test_every_mix_of_options(target, weighted, smoothing, reduction, dimensions, kernel_device):
    rng = random.Random(str((target, weighted, smoothing, reduction, dimensions)))
    shape = (
        rng.randint(2, 6),
        rng.randint(2, 7 if dimensions else 70),
        *rng.choices((2, 3, 5), k=dimensions),
    )
    dtype = rng.choice([torch.float32, torch.float64])
    logits = drawn_logits(shape, rng, kernel_device, dtype).requires_grad_()
    options = {"label_smoothing": smoothing, "reduction": reduction}
    if weighted:
        options["weight"] = drawn_logits((2, shape[1]), rng, kernel_device, dtype)[0].abs()
    if target == "soft":
        given = drawn_logits(shape, rng, kernel_device, dtype).sigmoid().requires_grad_(rng.random() < 0.5)
    else:
        given = labels_for(logits, rng)
    if target == "ignored":
        options["ignore_index"] = ignored = rng.choice([-100, 255, 0])
        given.view(-1)[::2], given.view(-1)[1] = ignored, 1
    check(logits, given, **options)


@pytest.mark.parametrize("shape", [(3, 4, 5), (2, 3, 2, 3, 4), (2, 3, 19, 31), (700, 5), (2, 4100)], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_other_ranks_and_several_programs_and_chunks(shape, reduction, kernel_device):
    rng = random.Random(str(shape))
    logits = drawn_logits(shape, rng, kernel_device).requires_grad_()
    check(logits, labels_for(logits, rng), ignore_index=1, label_smoothing=0.1, reduction=reduction)


def test_probabilities_in_several_chunks(kernel_device):
    rng = random.Random(0)
    logits, given = (drawn_logits((2, 4100), rng, kernel_device, torch.float64) for _ in range(2))
    check(logits.requires_grad_(), given.softmax(1))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_every_row_ignored(reduction, smoothing, kernel_device):
    logits = drawn_logits((4, 3), random.Random(0), kernel_device).requires_grad_()
    labels = torch.full((4,), -100, device=kernel_device)
    loss, grad = check(logits, labels, reduction=reduction, label_smoothing=smoothing, equal_nan=True)
    assert loss.isnan().all() == (reduction == "mean") and not grad.any()


def test_banned_classes_and_huge_logits(kernel_device):
    logits = drawn_logits((4, 5), random.Random(0), kernel_device)
    logits[:, 0], logits[1] = -math.inf, logits[1] + 1e4
    assert check(logits.requires_grad_(), torch.arange(1, 5, device=kernel_device))[0].isfinite()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_result_has_pytorchs_dtype(dtype, autocast, kernel_device):
    rng = random.Random(0)
    logits = drawn_logits((6, 5), rng, kernel_device, dtype).requires_grad_()
    labels = labels_for(logits, rng)
    with torch.autocast(kernel_device.type, dtype, enabled=autocast), record_launches() as launches:
        ours, theirs = (module.cross_entropy(logits, labels) for module in (functional, F))
    assert launches and ours.dtype == theirs.dtype
    assert_same([ours], [F.cross_entropy(logits.float(), labels).to(theirs.dtype)])


def test_a_cropped_map_is_read_in_place_and_a_channels_last_one_keeps_its_layout():
    whole = torch.empty((2, 19, 40, 60), device="meta", requires_grad=True)
    labels = torch.empty((2, 30, 50), dtype=torch.int64, device="meta")
    cropped = whole[:, :, 5:35, 5:55]
    last = cropped.contiguous(memory_format=torch.channels_last)
    with record_launches() as launches:
        functional.cross_entropy(cropped, labels)
    (grad,) = torch.autograd.grad(functional.cross_entropy(last, labels), last)
    assert any(isinstance(arg, tuple) and arg[0] is cropped for arg in launches[0].args)
    assert grad.stride() == last.stride()


def test_a_label_outside_the_classes_makes_the_loss_nan(kernel_device):
    logits, labels = torch.zeros(2, 3, device=kernel_device), torch.tensor([0, 3], device=kernel_device)
    assert functional.cross_entropy(logits, labels, reduction="none").isnan().tolist() == [False, True]


def test_what_the_kernels_do_not_serve_is_left_to_pytorch(kernel_device):
    logits = drawn_logits((4, 3), random.Random(0), kernel_device)
    labels, learnt = torch.arange(4, device=kernel_device) % 3, logits[0].abs().requires_grad_()
    for inputs in [(logits[0], labels[1]), (logits[:0], labels[:0]), (logits, logits.softmax(1), learnt)]:
        ours, theirs = (module.cross_entropy(*inputs) for module in (functional, F))
        torch.testing.assert_close(ours, theirs, equal_nan=True)
        assert ours.requires_grad == theirs.requires_grad
    for target, options in [
        (labels[1:], {}),
        (labels, {"reduction": "all"}),
        (labels, {"label_smoothing": 2}),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=r"batch_size|all|label_smoothing"):
            functional.cross_entropy(logits, target, **options)


def test_the_signature_is_pytorchs():
    ours, theirs = (inspect.signature(module.cross_entropy).parameters.values() for module in (functional, F))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.slow
def test_compiles_to_one_graph(kernel_device):
    rng = random.Random(0)
    logits = drawn_logits((2, 4, 3, 5), rng, kernel_device).requires_grad_()
    compiled = torch.compile(functional.cross_entropy, fullgraph=True, backend="aot_eager")
    for options in ({"label_smoothing": 0.1}, {"reduction": "none", "ignore_index": 1}):
        inputs = logits, labels_for(logits, rng)
        assert_same(*(weighed_outputs(f, inputs, **options) for f in (compiled, F.cross_entropy)))
