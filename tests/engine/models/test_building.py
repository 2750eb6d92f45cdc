"""Which modules a config gives, for any pair of encoders and for none but a CNN."""

import copy
from dataclasses import replace

import pytest
import timm
import torch

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import ModelConfig
from fastecb.engine.models.building import build_encoder, build_modules, load_initial_weights
from fastecb.engine.models.heads import Head
from fastecb.engine.training import run
from tests import toy
from tests.runs import final_state

DINO = {"embed_dim": 16, "depth": 2, "num_heads": 2}
TOY = ModelConfig(
    **{
        name.removeprefix("model."): value
        for name, value in toy.SETTINGS.items()
        if name.startswith("model.")
    }
)


def test_a_seed_gives_what_timm_and_then_the_heads_draw_from_it():
    torch.manual_seed(3)
    expected = torch.nn.ModuleDict()
    expected["vit"] = timm.create_model(TOY.vit, img_size=32, **TOY.vit_kwargs)
    expected["cnn"] = timm.create_model(TOY.cnn, **TOY.cnn_kwargs)
    expected.update({"vit_head": Head(12, 3), "cnn_head": Head(12, 3)})
    torch.manual_seed(3)
    modules = build_modules(TOY, 32, 3)
    load_initial_weights(modules, TOY, 32)
    torch.testing.assert_close(modules.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_without_a_vit_only_the_cnns_branch_is_built_and_loaded(tmp_path):
    theirs = build_modules(TOY, 32, 3)
    torch.save(theirs["cnn"].state_dict(), tmp_path / "the_best_G2.pth.tar")
    torch.save(theirs["cnn_head"].state_dict(), tmp_path / "the_best_F2.pth.tar")
    config = replace(TOY, vit=None, authors_checkpoint=str(tmp_path), resnet_variant="authors")
    modules = build_modules(config, 32, 3)
    load_initial_weights(modules, config, 32)
    assert list(modules) == ["cnn", "cnn_head"]
    for name, module in modules.items():
        torch.testing.assert_close(module.state_dict(), theirs[name].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("cnn_width", "narrower"), [(7, "cnn"), (20, "vit")])
def test_the_narrower_encoder_is_padded_and_so_is_a_copy(cnn_width, narrower):
    config = replace(
        TOY,
        vit="vit_small_patch14_dinov2",
        vit_kwargs=DINO,
        cnn_kwargs=TOY.cnn_kwargs | {"num_classes": cnn_width},
    )
    modules, images = build_modules(config, 32, 3).eval(), torch.randn(2, 3, 32, 32)
    plain = build_encoder(narrower, config, 32).eval()
    plain.load_state_dict(modules[narrower].state_dict())
    zeros = torch.zeros(2, abs(cnn_width - 16))
    assert torch.equal(copy.deepcopy(modules[narrower])(images), torch.cat([plain(images), zeros], 1))
    for head in ("vit_head", "cnn_head"):
        assert all(modules[head](modules[role](images)).shape == (2, 3) for role in ("vit", "cnn"))


def test_an_unequal_pair_trains_to_the_same_weights_on_the_lean_step_as_on_the_plain(toy_config):
    pair = {
        "model.vit": "vit_small_patch14_reg4_dinov2",
        "model.vit_kwargs": DINO | {"init_values": 0.5, "num_classes": 0},
        "runtime.precision": "fp64",
        "schedule.warmup_steps": 1,
        "schedule.adapt_steps": 1,
    }
    lean, plain = toy_config(pair, "lean"), toy_config(pair | {"runtime.lean": False}, "plain")
    assert [run.train(config)["fast_paths"]["lean_step"] for config in (lean, plain)] == [True, False]
    torch.testing.assert_close(final_state(lean), final_state(plain), rtol=1e-8, atol=1e-10)


def test_only_alexnet_declares_a_faster_classifier():
    with torch.device("meta"):
        alexnet, mobilenet = (
            build_encoder("cnn", ModelConfig(cnn=name), 224) for name in ("alexnet", "mobilenetv3_small_050")
        )
    assert copy.deepcopy(alexnet).rate_scales == {"classifier.": 10.0}
    assert hasattr(mobilenet, "classifier") and not hasattr(mobilenet, "rate_scales")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cnn": "timm/resnet18.a1_in1k"}, "write hf-hub:timm/resnet18"),
        ({"cnn": "resnet18.no_such_tag"}, "cannot build .*no_such_tag"),
        ({"cnn": "local-dir:/no/such/folder"}, r"cannot read the config\.json"),
        ({"cnn_kwargs": TOY.cnn_kwargs | {"features_only": True}}, "one vector per image"),
        ({"cnn_kwargs": TOY.cnn_kwargs | {"num_classes": 0, "global_pool": ""}}, "one vector per image"),
        ({"cnn_kwargs": TOY.cnn_kwargs | {"act_layer": torch.nn.GELU}}, "not JSON serializable"),
        ({"cnn": "test_efficientnet", "cnn_kwargs": {}, "resnet_variant": "authors"}, "needs a timm ResNet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_encoder_that_could_not_be_trained_or_deployed_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        build_modules(replace(TOY, **settings), 32, 3)
