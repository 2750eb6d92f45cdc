"""Weights from outside a run: local files, and the ECB authors' checkpoints with their ResNet."""

import argparse
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import save_file
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import ModelConfig
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.models.building import build_encoder, build_modules, load_initial_weights
from fastecb.engine.models.normalization import CONVERSION
from fastecb.engine.models.weights import load_weights
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.storage import within
from fastecb.engine.training import run
from tests import toy

NO_STEPS = {"schedule.warmup_steps": 0, "schedule.adapt_steps": 0}
FILES = {"G1": "vit", "G2": "cnn", "F1": "vit_head", "F2": "cnn_head"}


def authors_resnet(state, images):
    """Their network as a function of a state dict with torchvision's keys, which are also theirs."""

    def layer(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        parts = (state[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *parts)

    x = F.max_pool2d(layer(images, "conv1", "bn1", 2).relu(), 3, 2, padding=0, ceil_mode=True)
    for block in (key.removesuffix(".conv1.weight") for key in state if key.endswith(".conv1.weight")):
        stride = 2 if block in ("layer2.0", "layer3.0", "layer4.0") else 1
        y = layer(x, f"{block}.conv1", f"{block}.bn1", stride)
        for number in (2, 3):
            if f"{block}.conv{number}.weight" in state:
                y = layer(y.relu(), f"{block}.conv{number}", f"{block}.bn{number}")
        if f"{block}.downsample.0.weight" in state:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


@pytest.mark.parametrize("name", ["resnet34", "resnet50"])
@torch.no_grad()
def test_the_variant_computes_the_authors_resnet_and_timms_does_not(name, tmp_path):
    torch.manual_seed(0)
    state, images = getattr(torchvision.models, name)().state_dict(), torch.randn(1, 3, 64, 64)
    torch.save(state, tmp_path / "the_best_G2.pth.tar")
    expected = authors_resnet(state, images)
    for variant in ("authors", "timm"):
        encoder = build_encoder("cnn", ModelConfig(cnn=f"{name}.tv_in1k", resnet_variant=variant), 64).eval()
        load_weights(encoder, tmp_path / "the_best_G2.pth.tar", "test")
        error = (encoder(images) - expected).norm() / expected.norm()
        assert error < 1e-5 if variant == "authors" else error > 1e-2


def save_as_the_authors_do(config, folder, stage, seed):
    torch.manual_seed(seed)
    modules = build_modules(config.model, config.data.image_size, toy.CLASSES)
    for parameter in modules["cnn"].parameters():
        nn.init.normal_(parameter, std=0.3)  # timm's zeroed last norms would hide the blocks
    for theirs, ours in FILES.items():
        torch.save(modules[ours].state_dict(), folder / f"the_best_{theirs}{stage}.pth.tar")
    return dict(modules.state_dict())


def start_of_adaptation(config):
    state = Checkpoint.read(RunFolder(config.output).checkpoints.after_warmup).state
    return {key: value for key, value in state.items() if not key.startswith("momentum.")}


def test_the_authors_files_are_imported_evaluated_and_continued_from(toy_config, tmp_path):
    theirs = NO_STEPS | {"model.authors_checkpoint": tmp_path, "model.resnet_variant": "authors"}
    warm = save_as_the_authors_do(toy_config(theirs), tmp_path, "_pretrained", 1)
    run.train(config := toy_config(theirs, "warm"))
    torch.testing.assert_close(start_of_adaptation(config), warm, rtol=0, atol=0)

    adapted = save_as_the_authors_do(config, tmp_path, "", 2)
    result = run.train(config := toy_config(theirs))
    torch.testing.assert_close(start_of_adaptation(config), adapted, rtol=0, atol=0)
    assert result["selected"]["cnn"] is not None
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(
        DeployedModel(config.output).cnn(images), authors_resnet(within(adapted, "cnn."), images)
    )

    continued = run.train(toy_config(theirs | {"schedule.adapt_steps": 2}))
    assert continued["last"]["step"] == 2 and continued["warmup"] == result["warmup"]


def test_the_authors_files_need_their_variant_and_all_four(toy_config, tmp_path):
    theirs = {"model.authors_checkpoint": tmp_path, "model.resnet_variant": "authors"}
    with pytest.raises(InputError, match="holds no the_best_G1"):
        run.train(toy_config(theirs))
    save_as_the_authors_do(toy_config(theirs), tmp_path, "", 1)
    with pytest.raises(InputError, match=r"set model\.resnet_variant=authors"):
        run.train(toy_config(theirs | {"model.resnet_variant": "timm"}))
    (tmp_path / "the_best_F2.pth.tar").unlink()
    with pytest.raises(InputError, match=r"cannot read .*the_best_F2"):
        run.train(toy_config(theirs))


def test_local_files_take_the_place_of_downloads(toy_config, tmp_path):
    modules = build_modules(toy_config().model, 32, toy.CLASSES)
    torch.save(modules["cnn"].state_dict(), tmp_path / "cnn.pth")
    save_file(modules["vit"].state_dict(), tmp_path / "vit.safetensors")
    files = {"model.cnn_weights": tmp_path / "cnn.pth", "model.vit_weights": tmp_path / "vit.safetensors"}
    run.train(config := toy_config(NO_STEPS | files | {"model.pretrained": True}))
    for role in ("cnn", "vit"):
        loaded = within(start_of_adaptation(config), f"{role}.")
        assert (loaded.pop(CONVERSION, None) is None) == (role == "cnn")  # the ViT's tag declares 0.5
        torch.testing.assert_close(loaded, dict(modules[role].state_dict()), rtol=0, atol=0)


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize("role", ["vit", "cnn"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: prefixed(state, "module."),
        lambda state: prefixed(state, "_orig_mod.module."),
        lambda state: {
            "state_dict": prefixed(state, "module."),
            "epoch": 3,
            "args": argparse.Namespace(lr=1),
        },
        lambda state: {"state_dict": prefixed(state, "model."), "optimizer_states": [{}]},
        lambda state: {"model": state, "optimizer": {"state": {}}},
        lambda state: {"model": "resnet18", "model_state_dict": state},
    ],
    ids=["DataParallel", "compiled", "timm", "Lightning", "torchvision", "tutorial"],
)
def test_weights_load_as_training_scripts_save_them(wrap, role, toy_config, tmp_path):
    theirs, ours = (build_encoder(role, toy_config().model, 32) for _ in range(2))
    torch.save(wrap(theirs.state_dict()), tmp_path / "last.ckpt")
    load_weights(ours, tmp_path / "last.ckpt", "test")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_an_encoder_without_a_classifier_passes_over_the_files(toy_config, tmp_path):
    model = toy_config().model
    theirs = build_encoder("cnn", model, 32)
    ours = build_encoder("cnn", replace(model, cnn_kwargs=model.cnn_kwargs | {"num_classes": 0}), 32)
    save_file(prefixed(theirs.state_dict(), "module."), tmp_path / "cnn.safetensors")
    load_weights(ours, tmp_path / "cnn.safetensors", "test")
    assert torch.equal(ours.conv1.weight, theirs.conv1.weight)


def test_a_runs_own_files_start_another(toy_config):
    run.train(config := toy_config({"schedule.warmup_steps": 1, "schedule.adapt_steps": 1}))
    folder = RunFolder(config.output)
    checkpoint = folder.checkpoints.paths()[-1]

    def started_from(**settings):
        model = replace(config.model, **settings)
        modules = build_modules(model, 32, toy.CLASSES)
        load_initial_weights(modules, model, 32)
        return modules

    modules = started_from(vit_weights=checkpoint, cnn_weights=checkpoint)
    for role in ("vit", "cnn"):
        expected = within(Checkpoint.read(checkpoint).state, f"{role}.")
        if role == "vit":  # which learnt with ImageNet's mean and std, and keeps them
            expected[CONVERSION] = torch.tensor([[1.0] * 3, [0.0] * 3], dtype=torch.float64)
        torch.testing.assert_close(dict(modules[role].state_dict()), expected, rtol=0, atol=0)
    deployed = DeployedModel(folder.path).cnn.state_dict()
    twins = {"vit": config.model.cnn, "vit_kwargs": config.model.cnn_kwargs}
    modules = started_from(**twins, vit_weights=folder.model_file, cnn_weights=folder.path)
    for role in ("vit", "cnn"):
        torch.testing.assert_close(modules[role].state_dict(), deployed, rtol=0, atol=0)

    with pytest.raises(InputError, match=r"model\.vit_weights: .*holds only a CNN"):
        started_from(vit_weights=folder.model_file)
    with pytest.raises(InputError, match=r"model\.resnet_variant=timm"):
        started_from(cnn_weights=folder.model_file, resnet_variant="authors")
    folder.model_file.write_bytes(folder.model_file.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    with pytest.raises(InputError, match=r"model\.cnn_weights: .*is damaged"):
        started_from(cnn_weights=folder.model_file)


def test_alexnet_reads_torchvisions_file(tmp_path):
    theirs = torchvision.models.alexnet()
    torch.save(theirs.state_dict(), tmp_path / "alexnet.pth")
    ours = build_encoder("cnn", ModelConfig(cnn="alexnet"), 224)
    load_weights(ours, tmp_path / "alexnet.pth", "model.cnn_weights")
    (tmp_path / "alexnet.pth").unlink()
    assert torch.equal(ours.classifier[6].weight, theirs.classifier[6].weight)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save({"weight": Touches(path.with_name("ran"))}, path), "could run code"),
        (lambda path: torch.save(nn.Linear(2, 3).state_dict(), path), "does not fit"),
        (lambda path: torch.save([1, 2], path), "does not fit"),
        (lambda path: path.write_bytes(b""), "cannot read"),
        (lambda path: path.write_text("<html>Quota exceeded</html>"), "not a plain state dict"),
        (lambda path: None, "cannot read"),
        (
            lambda path: torch.save(
                {"weight": Touches(path.with_name("ran"))}, path, _use_new_zipfile_serialization=False
            ),
            "save it again",
        ),
    ],
)
def test_a_bad_file_is_named_and_runs_nothing(write, message, tmp_path):
    write(tmp_path / "weights.pth")
    with pytest.raises(InputError, match=rf"model\.cnn_weights: .*{message}"):
        load_weights(nn.Linear(2, 2), tmp_path / "weights.pth", "model.cnn_weights")
    assert not (tmp_path / "ran").exists()
