"""Each encoder gets the pixels that its weights declare, on every path."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import fastecb
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reading import MEAN, STD
from fastecb.engine.config.schema import ModelConfig
from fastecb.engine.models.building import build_encoder
from fastecb.engine.models.encoder import Encoder
from fastecb.engine.models.forward.selection import choose_forward
from fastecb.engine.training import run
from fastecb.kernels.network.variants import Variant, using_variant
from tests import toy

OWN = {"mean": [0.1, 0.5, 0.7], "std": [0.9, 0.5, 0.3]}
HALF, IMAGENET = {"mean": [0.5] * 3, "std": [0.5] * 3}, {"mean": MEAN, "std": STD}
VIT, CNN = toy.SETTINGS["model.vit_kwargs"], toy.SETTINGS["model.cnn_kwargs"]
TINY = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
PIXELS = torch.rand((3, 3, 32, 32), dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def normalized(pixels, mean, std):
    return (pixels - pixels.new_tensor(mean)[:, None, None]) / pixels.new_tensor(std)[:, None, None]


def timms_own(encoder, pixels, declared):
    return encoder.forward(normalized(pixels, **declared))  # which passes by the hooks


@pytest.mark.parametrize(
    ("settings", "declared"),
    [
        ({}, HALF),
        ({"pretrained": False, "vit_weights": "a file"}, HALF),
        ({"vit_kwargs": VIT | {"pretrained_cfg_overlay": OWN}}, OWN),
        ({"normalization": "imagenet"}, IMAGENET),
        ({"pretrained": False}, IMAGENET),
        ({"authors_checkpoint": "a folder"}, IMAGENET),
    ],
)
def test_which_pixels_an_encoder_gets(settings, declared):
    vit = build_encoder("vit", ModelConfig(**{"vit": TINY, "vit_kwargs": VIT} | settings), 32).double()
    expected = timms_own(vit, PIXELS, declared)
    torch.testing.assert_close(vit(normalized(PIXELS, **IMAGENET)), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("role", "fusion", "folded"),
    [("vit", "none", True), ("vit", "triton", True), ("cnn", "triton", True), ("cnn", "triton", False)],
)
def test_the_lean_and_fused_passes_convert_once(role, fusion, folded, kernel_device):
    own = {"pretrained_cfg_overlay": OWN}
    model = ModelConfig(vit=TINY, vit_kwargs=VIT | own, cnn="resnet18", cnn_kwargs=CNN | own)
    module, pixels = build_encoder(role, model, 32).to(kernel_device, torch.float64), PIXELS.to(kernel_device)
    encoder = Encoder(module.eval(), torch.float64, lean=True)
    encoder.forward = choose_forward(module, fusion, lean=True, peers=None, convolve=nn.Conv2d.forward)[0]
    with using_variant(Variant(folded_stem=folded)):
        found = encoder.frozen(*normalized(pixels, **IMAGENET).split(2))
    torch.testing.assert_close(found, timms_own(module, pixels, OWN), rtol=0, atol=1e-6)


def test_a_model_and_the_runs_that_start_from_it_keep_the_pixels_that_it_learnt(toy_config, tmp_path):
    save_file(timm.create_model("resnet18", **CNN).state_dict(), tmp_path / "cnn.safetensors")

    def trained(name, weights, normalization=None):
        settings = {"model.cnn_kwargs.pretrained_cfg_overlay": OWN, "model.cnn_weights": tmp_path / weights}
        settings |= {"schedule.warmup_steps": 0, "schedule.adapt_steps": 0}
        run.train(toy_config(settings | {"model.normalization": normalization}, name))
        return fastecb.load(tmp_path / name, "cpu").classifier

    crops = (255 * PIXELS).round().permute(0, 2, 3, 1).byte()
    for classifier, declared in [
        (trained("own", "cnn.safetensors"), OWN),
        (trained("imagenet", "cnn.safetensors", "imagenet"), IMAGENET),
        (trained("from own", "own"), OWN),
        (trained("from imagenet", "imagenet"), IMAGENET),
    ]:
        features = timms_own(classifier.model.cnn, crops.permute(0, 3, 1, 2) / 255, declared)
        torch.testing.assert_close(classifier(crops), classifier.model.cnn_head(features).softmax(1))
    with pytest.raises(InputError, match="did not learn with ImageNet's mean"):
        trained("refused", "own", "imagenet")
