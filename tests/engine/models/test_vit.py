"""The fused ViT pass against timm's own, in float64."""

from functools import partial

import pytest
import timm
import torch

from fastecb.engine.config.schema import ModelConfig
from fastecb.engine.models.building import build_encoder
from fastecb.engine.models.forward.vit import is_plain_vit, vit_forward
from fastecb.kernels.launch import record_launches

SMALL = {"embed_dim": 16, "depth": 3, "num_heads": 2, "num_classes": 5, "img_size": 32}


def build(device, **kwargs):
    torch.manual_seed(0)
    vit = timm.create_model("vit_tiny_patch16_224", **SMALL | kwargs).to(device, torch.float64)
    for parameter in vit.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    assert is_plain_vit(vit)
    return vit, torch.randn((3, 3, 32, 32), dtype=torch.float64, device=device)


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"reg_tokens": 2, "no_embed_class": True, "init_values": 0.1},
        {"pos_embed": "none", "depth": 1},
        {"pre_norm": True, "fc_norm": True},
        {"num_classes": 0, "init_values": 0.1, "depth": 1},
    ],
    ids=str,
)
def test_features_and_gradients_with_a_graph_and_features_without(kwargs, kernel_device, monkeypatch):
    monkeypatch.setattr("fastecb.kernels.network.tiling.PROGRAMS", 2)
    monkeypatch.setattr("fastecb.kernels.network.tiling.TILE_ELEMENTS", 64)
    vit, images = build(kernel_device, **kwargs)
    leaves = images.requires_grad_(), *vit.parameters()
    ours, expected = (
        (features, *torch.autograd.grad(features.sin().sum(), leaves))
        for features in (vit_forward(vit, images, fused=True), vit(images))
    )
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-12)
    with torch.no_grad():
        torch.testing.assert_close(vit_forward(vit, images, fused=True), expected[0], rtol=0, atol=1e-12)


def test_a_pass_with_no_graph_saves_nothing_and_stores_the_stream_once_per_block(kernel_device):
    vit, images = build(kernel_device)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
    with torch.no_grad(), hooks, record_launches() as launches:
        vit_forward(vit, images, fused=True)
    arguments = [dict(zip(each.kernel.arg_names, each.args, strict=False)) for each in launches]
    assert (
        not saved and sum(each.get("summed") is not None for each in arguments) == len(vit.blocks) + 2
    )  # the class token's


def cudnn_is_allowed_by_queries(forward, images, monkeypatch):
    seen, attend = set(), torch.nn.functional.scaled_dot_product_attention

    def watched(query, *others, **options):
        seen.add((query.shape[-2], torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(query, *others, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    forward(images)
    return dict(seen)


@pytest.mark.parametrize("fused", [True, False])
def test_one_query_never_reaches_cudnn_and_the_plain_pass_shares_no_such_call(
    fused, kernel_device, monkeypatch
):
    vit, images = build(kernel_device)
    found = cudnn_is_allowed_by_queries(partial(vit_forward, vit, fused=fused), images, monkeypatch)
    assert found == ({5: True, 1: False} if fused else {5: True})


def test_nor_does_an_attention_pools_query(monkeypatch):
    model = ModelConfig(vit="vit_tiny_patch16_224", vit_kwargs=SMALL | {"global_pool": "map"})
    vit = build_encoder("vit", model, 32)
    assert cudnn_is_allowed_by_queries(vit, torch.randn(2, 3, 32, 32), monkeypatch) == {5: True}
