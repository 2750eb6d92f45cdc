"""GELU's fitted polynomials, value by value, against the function itself in float64."""

import pytest
import torch

from fastecb.kernels.network.gelu import bias_gelu


def evaluate(x):
    """Ours and the true values: GELU, then its slope."""
    x = x.reshape(-1, 256).requires_grad_()
    output = bias_gelu(x, x.new_zeros(256, dtype=torch.promote_types(x.dtype, torch.float32)))
    (slope,) = torch.autograd.grad(output, x, torch.ones_like(x))
    wide = x.detach().cpu().double()
    cdf, density = torch.erfc(-wide / 2**0.5) / 2, torch.exp(-wide * wide / 2) / (2 * torch.pi) ** 0.5
    return wide, output.detach().cpu(), wide * cdf, slope.cpu(), cdf + wide * density


def test_every_bf16_value_gives_a_neighbour_of_the_true_one(kernel_device):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    x, output, true_output, slope, true_slope = evaluate(every.to(kernel_device))
    assert not output[~x.isfinite()].isfinite().any()
    # A GPU rounds to half a unit in the last place, and the interpreter truncates to a whole one.
    share = (2**-8 if kernel_device.type == "cuda" else 2**-7) + 5e-4
    floor = torch.where(x < -6, 1e-9, 1e-37)
    assert ((output - true_output).abs() <= share * true_output.abs() + floor)[x.isfinite()].all()
    # The slope crosses zero at -0.75, as the difference of two terms of 0.23.
    floor += 1e-4 * ((x + 0.75).abs() < 0.5)
    assert ((slope - true_slope).abs() <= share * true_slope.abs() + floor)[x.isfinite()].all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wider_dtypes_are_right_to_their_last_bits(dtype, kernel_device):
    sizes = torch.cat([torch.linspace(0, 8, 3840, dtype=dtype), torch.logspace(-30, 30, 256, dtype=dtype)])
    x, output, true_output, slope, true_slope = evaluate(torch.cat([sizes, -sizes]).to(kernel_device))
    unit = torch.finfo(dtype).eps
    assert ((output - true_output).abs() <= 2 * unit * x.abs()).all()
    assert ((slope - true_slope).abs() <= 2 * unit).all()
