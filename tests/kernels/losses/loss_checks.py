"""Runs a fused loss beside its reference."""

import pytest
import torch

from benchmarks.loss_cases import EAGER, Case, loss_of, trained
from fastecb import kernels
from fastecb.kernels import reference
from fastecb.kernels.launch import accumulator, record_launches

HEAD = "head_pseudo_label_loss"
PSEUDO_LABEL_LOSSES = ["pseudo_label_loss", HEAD]
every_loss = pytest.mark.parametrize("loss", list(EAGER))
# The interpreter computes with NumPy, which warns of the infinities that pad a tile.
quiet_interpreter = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Relative to a tensor's largest value. Halves are an ulp: the interpreter truncates where a GPU rounds.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def inputs_for(loss, device, rows=9, classes=31, dtype=torch.float32, seed=0, width=24):
    """The same values on every device."""
    inputs = Case(loss, rows, classes, width).inputs("cpu", dtype, seed)
    return [remake(value, lambda tensor: tensor.to(device)) for value in inputs]


def remake(value, change):
    if not isinstance(value, torch.Tensor):
        return value
    return change(value.detach()).requires_grad_(value.requires_grad)


def outputs_of(function, inputs, upstream=1.0, **options):
    """Everything that `function` returns, then its gradients."""
    result = function(*inputs, **options)
    leaves = trained([*inputs, *options.values()])
    grads = torch.autograd.grad(loss_of(result) * upstream, leaves)
    returned = [result] if isinstance(result, torch.Tensor) else result
    return [tensor.detach() for tensor in (*returned, *grads)]


def assert_same(actual, expected, equal_nan=False):
    for ours, theirs in zip(actual, expected, strict=True):
        finite = theirs[theirs.isfinite()]
        largest = finite.double().abs().max().item() if finite.numel() else 0
        tolerance = TOLERANCE.get(theirs.dtype, 0) * largest
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, equal_nan=equal_nan)


def check_against_reference(loss, inputs, upstream=1.0, equal_nan=False, **options):
    with record_launches() as launches:
        actual = outputs_of(getattr(kernels, loss), inputs, upstream, **options)
    assert launches
    assert actual[0].dtype == accumulator(inputs[0].dtype)
    assert_same(actual, outputs_of(getattr(reference, loss), inputs, upstream, **options), equal_nan)
    return actual


def drawn_logits(shape, rng, device, dtype=torch.float32):
    """In a layout that `rng` chooses: contiguous, with the classes last in memory, or cropped."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    values = (3 * torch.randn([size + 1 for size in shape], generator=generator)).to(device, dtype)
    cropped = values[tuple(slice(1, None) for _ in shape)]
    return rng.choice([cropped, cropped.contiguous(), cropped.movedim(1, -1).contiguous().movedim(-1, 1)])


def weighed_outputs(function, inputs, **options):
    """As `outputs_of`, with another upstream gradient for each row of an unreduced loss."""
    result = function(*inputs, **options)
    loss = loss_of(result)
    upstream = torch.linspace(-1.5, 2.5, loss.numel(), dtype=loss.dtype, device=loss.device).view_as(loss)
    grads = torch.autograd.grad(loss, trained(inputs), upstream)
    return [tensor.detach() for tensor in (*([result] if torch.is_tensor(result) else result), *grads)]
