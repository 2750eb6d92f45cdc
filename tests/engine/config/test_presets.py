"""The paper's presets, `fastecb check`, and the page that is made from the schema."""

import re
import shutil
from dataclasses import replace

import pytest

from benchmarks.feeding_images import write_images
from fastecb.data_pipeline.datasets.lists import read_lists
from fastecb.engine.config import reference as config_reference
from fastecb.engine.config.loading import PRESETS, load_config
from fastecb.engine.config.schema import shaping
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.reporting.published import DATA_SETS
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.task import load_task
from fastecb.engine.training import run
from tests import toy
from tests.engine.commands import fastecb

# The CNN, then the classes and the source, labelled target, unlabelled, validation and test images.
PAPER = {
    "domainnet126-ssda-1shot": ("resnet34.tv_in1k", 126, 70358, 126, 18577, 378, 18577),
    "domainnet126-ssda-3shot": ("resnet34.tv_in1k", 126, 70358, 378, 18325, 378, 18325),
    "officehome-ssda-1shot": ("resnet34.tv_in1k", 65, 2427, 65, 4300, 195, 4300),
    "officehome-ssda-3shot": ("resnet34.tv_in1k", 65, 2427, 195, 4170, 195, 4170),
    "office31-ssda-1shot": ("alexnet", 31, 795, 31, 2786, 93, 2786),
    "office31-ssda-3shot": ("alexnet", 31, 795, 93, 2724, 93, 2724),
    "domainnet40-uda": ("resnet50.tv_in1k", 40, 16141, 0, 3707, 0, 1616),
    "officehome-uda": ("resnet50.tv_in1k", 65, 2427, 0, 4365, 0, 4365),
}
ALL = sorted(path.stem for path in PRESETS.glob("*.yaml"))


def engine_settings(name):
    """All that shapes a run but which images it reads."""
    config = load_config(name)
    data = replace(config.data, source="", target="", shots=min(config.data.shots, 1))
    return shaping(replace(config, data=data))


# Presets that differ in their data alone would build and run the same ViT-B again.
DISTINCT = list({str(engine_settings(name)): name for name in ALL}.values())


def two_steps(name, folder):
    """One of each phase, with the preset's architectures, on stand-in images that split lists name."""
    data = load_config(name).data
    write_images(folder / "images", [data.source, data.target], 2, 6, 48)
    small = {
        "data": {"root": folder / "images", "lists": None, "cache_dir": folder / "cache", "image_size": 64},
        "model.pretrained": False,
        "schedule": {"warmup_steps": 1, "adapt_steps": 1, "batch_size": 2},
        "runtime": {"device": "cpu", "precision": "fp32"},
        "output": folder / "run",
    }
    load_task(load_config(name, small)).save_lists(folder / "lists")
    return run.train(load_config(name, small | {"data.lists": folder / "lists"}))


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTINCT)
def test_a_preset_takes_two_steps_with_its_real_architectures(name, tmp_path):
    try:
        result = two_steps(name, tmp_path)
        assert [row["phase"] for row in RunFolder(tmp_path / "run").metrics()] == ["warmup", "adapt"]
        assert result["last"]["step"] == 1
        assert DeployedModel(tmp_path / "run").cnn_head.fc1.in_features == 1000
    finally:
        shutil.rmtree(tmp_path)  # gigabytes of checkpoints


@pytest.mark.parametrize("name", PAPER)
def test_a_preset_has_the_papers_models_and_schedule(name):
    config = load_config(name)
    assert config.model.cnn == PAPER[name][0]
    assert config.model.resnet_variant == ("timm" if config.model.cnn == "alexnet" else "authors")
    assert config.model.vit.startswith("vit_base_patch16_224.")
    assert (config.schedule.warmup_steps, config.schedule.adapt_steps) == (100_000, 50_000)
    assert not config.schedule.oracle and not config.schedule.head_start_steps
    assert config.data.shots or config.schedule.selection == "last"


@pytest.mark.parametrize("name", PAPER)
def test_a_presets_lists_parse_to_the_right_counts(name, shared_data):
    data = load_config(name).data
    listing = read_lists(
        shared_data / data.lists.removeprefix("data/"), data.sources, data.target, data.shots
    )
    assert tuple(map(len, listing[:6])) == PAPER[name][1:]


@pytest.mark.parametrize(
    ("dataset", "lists", "shots"),
    [
        ("office31", "office31_ssda", 1),
        ("office31", "office31_ssda", 3),
        ("officehome", "officehome_ssda", 1),
        ("officehome", "officehome_ssda", 3),
        ("officehome", "officehome_uda", 0),
        ("domainnet40", "domainnet_uda", 0),
    ],
)
def test_every_domains_lists_have_the_sizes_that_reports_know_them_by(dataset, lists, shots, shared_data):
    known = DATA_SETS[dataset]
    names = [name for name in known.domains if "world" not in name.lower()]
    for source, target in zip(names, names[1:] + names[:1], strict=True):
        listing = read_lists(shared_data / "lists" / lists, [source], target, shots)
        assert len(listing.classes) == known.classes
        assert len(listing.source) == known.domains[source].train
        assert len(listing.labeled_target) == shots * known.classes
        assert len(listing.test) == known.domains[target].test - shots * known.classes


def test_check_counts_by_class_and_names_what_is_wrong(toy_config, toy_images, tmp_path, capsys):
    root = shutil.copytree(toy_images, tmp_path / "images")
    shutil.rmtree(root / "street" / "class_002")
    (root / "studio" / "class_002").rename(root / "studio" / "[red]x")
    config = toy.write_config(toy_config({"data.root": root}), tmp_path / "toy.yaml")
    status, out, _ = fastecb(capsys, "check", "--config", config)
    rows = [re.findall(r"[^\s│┃|]+", line) for line in out.splitlines()]
    assert status == 0 and "All 55 images can be read" in out
    assert ["class_000", "11", "2", "3", "6"] in rows and ["[red]x", "11", "0", "0", "0"] in rows
    assert ["3", "classes", "33", "4", "6", "12"] in rows
    assert "no labelled target image: [red]x" in out
    assert not (tmp_path / "run").exists()

    (root / "street" / "class_000" / "00003.jpg").write_bytes(b"")
    status, _, err = fastecb(capsys, "check", "--config", config)
    assert status == 1 and "00003.jpg: the file is empty" in err


def test_the_configuration_page_is_current():
    page = (toy.REPOSITORY / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert page == config_reference.reference(), f"remake it: {config_reference.COMMAND}"
