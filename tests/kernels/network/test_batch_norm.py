"""Batch norm's kernels with many programs, in eval mode, and with no graph."""

import pytest
import torch
from torch import nn

from fastecb.kernels.launch import record_launches
from fastecb.kernels.network.batch_norm import batch_norm, batch_norm_add_relu
from fastecb.kernels.network.channel_tiling import channel_tiling, new_gates
from fastecb.kernels.network.stem_pool import batch_norm_relu_pool
from fastecb.kernels.network.variants import Variant, using_variant
from tests.kernels.network.test_network import assert_same, both_dtypes

POOL = nn.MaxPool2d(3, 2, 1)
# Each has the fused form and the plain one.
LAYERS = {
    "relu": (lambda norm, x, _: batch_norm(x, norm, relu=True), lambda norm, x, _: norm(x).relu()),
    "shortcut": (
        lambda norm, x, shortcut: batch_norm_add_relu(x, norm, shortcut),
        lambda norm, x, shortcut: ((norm(x) + shortcut).relu(),) * 2,
    ),
    "pool": (
        lambda norm, x, _: batch_norm_relu_pool(x, norm, POOL),
        lambda norm, x, _: (POOL(norm(x).relu()),) * 2,
    ),
}
every_layer = pytest.mark.parametrize("layer", LAYERS)


@every_layer
@pytest.mark.parametrize("columns", [32, 64])
def test_programs_that_each_walk_several_tiles(layer, columns, kernel_device, monkeypatch):
    monkeypatch.setattr("fastecb.kernels.network.channel_tiling.MOST_STRIPS", 3)
    with using_variant(Variant(norm_columns=columns)):
        assert_same(*LAYERS[layer], nn.BatchNorm2d(40), [(3, 40, 7, 9)] * 2, torch.float64, kernel_device)


@every_layer
def test_eval_mode_follows_the_running_statistics_and_leaves_them(layer, kernel_device):
    def with_positive_variance(function):
        return lambda norm, *inputs: (norm.running_var.abs_(), function(norm, *inputs))[1]

    functions = map(with_positive_variance, LAYERS[layer])
    assert_same(*functions, nn.BatchNorm2d(5).eval(), [(3, 5, 7, 6)] * 2, torch.float64, kernel_device)


@both_dtypes
def test_a_shortcut_with_a_norm_of_its_own(dtype, kernel_device):
    assert_same(
        lambda norms, x, shortcut: batch_norm_add_relu(x, norms[0], shortcut, None, norms[1]),
        lambda norms, x, shortcut: ((norms[0](x) + norms[1](shortcut)).relu(),) * 2,
        nn.Sequential(nn.BatchNorm2d(40), nn.BatchNorm2d(40)), [(3, 40, 5, 4)] * 2, dtype, kernel_device,
    )  # fmt: skip


def launches_on_meta(layer, *, training, graph):
    with torch.device("meta"), record_launches() as launches, torch.set_grad_enabled(graph):
        x = torch.empty((64, 64, 56, 56), dtype=torch.bfloat16, requires_grad=True)
        output = LAYERS[layer][0](nn.BatchNorm2d(64).train(training), x, x)[0]
        if graph:
            output.sum().backward()
    return launches


@every_layer
def test_a_layer_takes_two_launches_each_way_and_one_when_frozen(layer):
    assert len(launches_on_meta(layer, training=True, graph=True)) == 4
    assert len(launches_on_meta(layer, training=False, graph=False)) == 1


@every_layer
def test_a_pass_with_no_graph_writes_nothing_for_backward(layer):
    def kept(graph):
        launch = launches_on_meta(layer, training=True, graph=graph)[1]
        given = zip(launch.kernel.arg_names, launch.args, strict=False)
        return {name for name, value in given if value is not None} & {
            "gates",
            "winners",
            "taps",
            "statistics",
        }

    assert kept(graph=True) and not kept(graph=False)


def test_the_gates_take_one_bit_for_each_element():
    x = torch.empty((64, 64, 56, 56), dtype=torch.bfloat16, device="meta")
    assert new_gates(x, channel_tiling(x)).nbytes == x.numel() // 8
