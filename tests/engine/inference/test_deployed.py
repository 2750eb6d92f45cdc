"""A model file holds all that its CNN needs, and makes us open nothing else."""

import json
import shutil
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import save_file

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.inference.deployed import DeployedModel, write_model
from fastecb.engine.inference.export import export_onnx
from fastecb.engine.models.building import build_modules, load_initial_weights
from fastecb.engine.runs.storage import read_tensors, write_tensors

RESNET = {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 16]}
VIT = {"embed_dim": 8, "depth": 1, "num_heads": 2}
IMAGES = torch.randn((2, 3, 32, 32), generator=torch.Generator().manual_seed(0))


def with_model(config, **settings):
    return replace(config, model=replace(config.model, **settings))


def deploy(config, path):
    """Returns the CNN branch's logits as training starts it, and the CNN."""
    modules = build_modules(config.model, 32, 3)
    load_initial_weights(modules, config.model, 32)
    write_model(path, dict(modules.state_dict()), config, "abc")
    return modules["cnn_head"](modules["cnn"].eval()(IMAGES)), modules["cnn"]


@pytest.fixture
def model_file(toy_config, tmp_path):
    deploy(toy_config(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, change):
    state, description = read_tensors(path)
    change(description["model"])
    write_tensors(path, state, description)


@pytest.mark.parametrize("name", timm.list_models("test_*"))
def test_each_family_loads_as_it_trained_beside_a_wider_vit(name, toy_config, tmp_path):
    config = with_model(toy_config(), cnn=name, cnn_kwargs={"num_classes": 5})
    expected, _ = deploy(config, tmp_path / "model.safetensors")
    torch.testing.assert_close(DeployedModel(tmp_path)(IMAGES), expected)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a model in a folder that stands in for the hub, and returns its name and weights."""
    folder = tmp_path / "hub"
    folder.mkdir()

    def download(repo_id, filename, **_):
        return str((folder / filename).resolve(strict=True))

    def put(source, architecture, arguments, described):
        state = timm.create_model(architecture, num_classes=5, **arguments).state_dict()
        save_file(state, folder / "model.safetensors")
        config = {"architecture": architecture, "num_classes": 5, "model_args": arguments}
        (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": described}))
        return f"{source}:{folder}" if source == "local-dir" else f"{source}:someone/{tmp_path.name}", state

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    return put


@pytest.mark.parametrize(
    ("source", "architecture", "arguments", "described"),
    [
        ("hf-hub", "resnet18", RESNET, {"classifier": "fc"}),
        ("local-dir", "resnet18", RESNET, {"classifier": "fc"}),
        ("hf-hub", "vit_tiny_patch16_224", VIT, {"fixed_input_size": True, "input_size": [3, 224, 224]}),
    ],
)
def test_a_published_model_loads_once_its_source_is_gone(
    source, architecture, arguments, described, publish, toy_config, tmp_path
):
    name, state = publish(source, architecture, arguments, described)
    torch.save(build_modules(toy_config().model, 32, 3)["vit"].state_dict(), tmp_path / "vit.pth")
    config = with_model(
        toy_config(), cnn=name, cnn_kwargs={}, pretrained=True, vit_weights=tmp_path / "vit.pth"
    )
    expected, cnn = deploy(config, tmp_path / "model.safetensors")
    last = list(state)[-2]
    assert torch.equal(cnn.state_dict()[last], state[last])
    shutil.rmtree(tmp_path / "hub")
    assert read_tensors(tmp_path / "model.safetensors")[1]["model"]["cnn"] == architecture
    assert torch.equal(DeployedModel(tmp_path)(IMAGES), expected)


@pytest.mark.slow
def test_a_published_and_padded_model_exports_once_its_source_is_gone(publish, toy_config, tmp_path):
    pytest.importorskip("onnxruntime")
    config = with_model(toy_config(), cnn=publish("hf-hub", "resnet18", RESNET, {})[0], cnn_kwargs={})
    deploy(config, tmp_path / "model.safetensors")
    shutil.rmtree(tmp_path / "hub")
    assert export_onnx(tmp_path, tmp_path / "model.onnx") < 1e-5


def test_a_repository_of_another_library_is_named_as_such(publish, toy_config, tmp_path):
    name, _ = publish("hf-hub", "resnet18", RESNET, {})
    (tmp_path / "hub" / "config.json").write_text('{"model_type": "dinov2"}')
    with pytest.raises(InputError, match=r"model\.vit: .* is not a timm model"):
        build_modules(toy_config({"model.vit": name}).model, 32, 3)


@pytest.mark.parametrize("through", ["checkpoint_path", "pretrained_cfg_overlay"])
def test_weights_named_in_the_arguments_start_training_and_are_not_needed_after(
    through, toy_config, tmp_path
):
    theirs, file = build_modules(toy_config().model, 32, 3), tmp_path / "start.pth"
    torch.save(theirs["cnn"].state_dict(), file)
    torch.save(theirs["vit"].state_dict(), tmp_path / "vit.pth")
    overlay = through == "pretrained_cfg_overlay"
    named = {through: {"file": str(file), "num_classes": 12} if overlay else str(file)}
    config = with_model(
        toy_config(),
        cnn_kwargs=RESNET | {"num_classes": 12} | named,
        pretrained=overlay,
        vit_weights=tmp_path / "vit.pth",
    )
    expected, cnn = deploy(config, tmp_path / "model.safetensors")
    assert torch.equal(cnn.fc.weight, theirs["cnn"].fc.weight)
    file.unlink()
    assert torch.equal(DeployedModel(tmp_path)(IMAGES), expected)


def test_a_format_1_model_that_names_its_starting_weights_loads_without_them(model_file):
    def as_typed(model):
        del model["cnn_defaults"]
        model["cnn_kwargs"]["checkpoint_path"] = "gone.pth"

    expected = DeployedModel(model_file)(IMAGES)
    rewrite(model_file, as_typed)
    assert torch.equal(DeployedModel(model_file)(IMAGES), expected)


@pytest.mark.parametrize(
    "change",
    [
        {"cnn": "local-dir:elsewhere"},
        {"cnn_kwargs": {"checkpoint_path": "elsewhere.pth"}},
        {"cnn_kwargs": {"pretrained": True}},
        {"cnn_defaults": {"file": "elsewhere.pth"}},
        {"cnn": "alexnet", "cnn_kwargs": {"weights": "DEFAULT"}},
    ],
    ids=str,
)
def test_a_model_file_may_not_name_other_files(change, model_file, monkeypatch):
    monkeypatch.setattr("fastecb.engine.models.blueprint.Blueprint.build", lambda _: pytest.fail("built"))
    rewrite(model_file, lambda model: model.update(change))
    with pytest.raises(InputError, match="names other files"):
        DeployedModel(model_file)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:100],
        lambda data: data[:-1],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b"bicubic", b"nearest"),
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    ],
)
def test_a_damaged_model_is_named(damage, model_file):
    model_file.write_bytes(damage(model_file.read_bytes()))
    with pytest.raises(InputError, match=r"model\.safetensors is damaged.*fastecb train"):
        DeployedModel(model_file)


@pytest.mark.parametrize(
    "change", [{"cnn": "resnet_of_the_future"}, {"cnn_kwargs": {}}, {"cnn_kwargs": 1}], ids=str
)
def test_a_model_that_this_timm_cannot_build_is_named(change, model_file):
    rewrite(model_file, lambda model: model.update(change))
    with pytest.raises(InputError, match=r"model\.safetensors does not describe a model that timm"):
        DeployedModel(model_file)
