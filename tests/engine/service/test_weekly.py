"""`adapt --from` the model in service, and `suggest` on what has changed since."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastecb as api
from fastecb.engine.runs.split_record import SplitRecord
from tests.engine.adapting.test_adapt import typed
from tests.engine.commands import fastecb
from tests.engine.service.plant import CLASSES, PLAN, class_of, fill, rows_of, truth_of

STILL = PLAN | {"schedule.warmup_steps": 1, "schedule.head_start_steps": 1}


def learnt_in(run):
    record = SplitRecord.read(Path(run))
    own = record.sets["labeled_target"]
    return {name: record.classes[label] for name, label in zip(own.names, own.labels, strict=True)}


def logits(model):
    return api.load(model, "cpu").read(sorted(Path("week2").iterdir())).logits.numpy()


def swap_the_sources_classes():
    for old, new in (("crack", "x"), ("sound", "crack"), ("x", "sound")):
        Path("lab", old).rename(Path("lab", new))


def test_a_new_folder_gets_the_labels_and_the_head(plant, capsys):
    frozen = {"optimizer.cnn_lr": 0, "optimizer.head_lr": 0}
    command = ["adapt", "lab", "week2", "--from", "run", *typed(STILL | frozen)]
    assert "On 60 audit images" in fastecb(capsys, *command).out
    new = Path("runs/lab-to-week2")
    assert learnt_in(new) == learnt_in("run") and len(learnt_in(new)) == 40
    file = new / "retrained.safetensors" if (new / "retrained.safetensors").exists() else new
    heads = (api.load(model).classifier.model.cnn_head.state_dict() for model in (file, "run"))
    assert all(map(np.array_equal, *(head.values() for head in heads)))
    shutil.rmtree("run")
    assert "has finished" in fastecb(capsys, *command, "--out", new).err
    assert api.evaluate(new, progress=False)["images"] == 60


def test_a_label_follows_its_image_and_never_its_name(plant, capsys):
    renamed, overwritten, deleted, *_ = map(Path, learnt_in("run"))
    renamed.rename("week1/renamed.png")
    Image.new("RGB", (36, 36), "grey").save(overwritten)
    deleted.unlink()
    done = fastecb(capsys, "adapt", "lab", "week1", "--from", "run", "--out", "new", *typed(STILL))
    assert "are gone, or of no class now (2)" in done.err
    assert len(found := learnt_in("new")) == 38 and found["week1/renamed.png"] == class_of(renamed)
    assert str(overwritten) not in found


def test_an_audit_is_never_trained_on_however_its_labels_come_back(plant):
    audit = {Path(row["image"]).name for row in rows_of("run/audit.csv")}

    def learnt(out, **options):
        api.adapt("lab", "week1", STILL, out=out, progress=False, **options)
        return {Path(name).name for name in learnt_in(out)}

    retyped = Path("run/audit.csv").read_text().replace("audit_sample", "Audit Sample")
    Path("retyped.csv").write_text(retyped)
    assert not learnt("as a sheet", labels="retyped.csv")
    assert len(among := learnt("among others", labels=truth_of("week1"), from_run="run")) == 130
    for path in list(Path("week1").iterdir()):
        (folder := Path("week1", class_of(path))).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    assert len(in_folders := learnt("in folders", from_run="as a sheet")) == 130
    assert not audit & (among | in_folders)


@pytest.mark.parametrize("with_audit", [True, False])
def test_a_harmful_retraining_leaves_the_earlier_model_delivered(plant, capsys, with_audit):
    if with_audit:
        api.calibrate("run", cost={"crack": 10}, progress=False)
    else:
        Path("run/audit.csv").unlink()
    swap_the_sources_classes()
    wrong = fill(truth_of("week2"), lambda image: CLASSES[class_of(image) == "crack"])
    harmful = PLAN | {"schedule.warmup_steps": 40}
    done = fastecb(
        capsys, "adapt", "lab", "week2", "--from", "run", "--labels", wrong, "--out", "new", *typed(harmful)
    )
    assert "The new model is worse" in done.out and "earlier model stays delivered" in done.out
    assert Path("new/model.safetensors").read_bytes() == Path("run/model.safetensors").read_bytes()
    assert not np.allclose(logits("new/retrained.safetensors"), logits("new"))
    assert "has finished" in fastecb(capsys, "train", "--config", "new/config.yaml").err
    if with_audit:
        assert fastecb(capsys, "report", "new", "--out", "report").status == 0
        assert "earlier model stays delivered" in Path("report/report.html").read_text()


def test_a_better_model_is_delivered_with_the_same_costs(plant):
    swap_the_sources_classes()
    bad = api.adapt("lab", "week1", PLAN, out="bad", progress=False)
    swap_the_sources_classes()
    api.calibrate(bad, "run/audit.csv", cost={"crack": 2}, progress=False)
    lone = shutil.copy("bad/model.safetensors", "lone.safetensors")
    with pytest.raises(api.InputError, match="its successor could not be"):
        api.adapt("lab", "week2", STILL, from_run=lone, out="refused", progress=False)
    settings = PLAN | {"schedule.warmup_steps": 60}
    new = api.adapt(
        "lab", "week2", settings, from_run=lone, labels="run/audit.csv", out="new", progress=False
    )
    comparison = new.result["comparison"]
    assert comparison["delivered"] == "retrained" and comparison["retrained"] < comparison["earlier"]
    assert (
        api.load(new).rule.request["cost"] == {"crack": 2} and not Path("new/retrained.safetensors").exists()
    )


@pytest.mark.parametrize(("minutes", "size"), [(1, 32), (500, 224)])
def test_a_larger_budget_raises_the_image_size(plant, monkeypatch, minutes, size):
    from fastecb.engine.adapting import costs, planning
    from fastecb.engine.training.dry_run import Cost

    monkeypatch.setattr(costs, "of_stage", lambda *_: Cost(0.2, 0))
    monkeypatch.setattr(costs, "of_reading", lambda _: 0)
    for path in Path("week2").iterdir():
        Image.open(path).resize((240, 240)).save(path)
    config = planning.plan_run("lab", "week2", {}, api.Observer(), minutes=minutes, earlier=Path("run"))
    assert config.data.image_size == size


def test_last_weeks_class_folders_train_and_compare_on_a_new_folder(plant):
    for path in list(Path("week1").iterdir()):
        (folder := Path("week1", class_of(path))).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    old = api.adapt("lab", "week1", STILL, data={"shots": 4}, out="old", progress=False)
    new = api.adapt("lab", "week2", STILL, from_run=old, out="new", progress=False).result
    assert learnt_in("new") == learnt_in("old") and new["data"]["labeled_target"] == 8
    assert (new["comparison"]["by"], new["comparison"]["images"]) == ("held-out", 6)


def test_suggest_takes_any_folder_and_its_hint_can_be_pasted(plant, capsys, monkeypatch):
    folder = Path("week2").rename(plant.parent / "it's $HOME; ls")
    (folder / "broken.png").write_text("no picture")
    shutil.rmtree("week1")
    done = fastecb(capsys, "suggest", "first", folder, "--count", 5, "--out", "my sheet.csv")
    assert "broken.png" in done.err and all(
        Path(row["image"]).parent == folder for row in rows_of("my sheet.csv")
    )
    fill("my sheet.csv")
    (folder / "broken.png").unlink()
    monkeypatch.chdir(plant.parent)
    assert fastecb(capsys, *shlex.split(done.out.splitlines()[-1])[1:], *typed(STILL)).status == 0
    assert len(learnt_in(plant / "first-labelled")) == 5


def test_two_folders_are_checked_with_no_config(plant, capsys):
    assert "All 230 images can be read" in fastecb(capsys, "check", "lab", "week1").out
    assert fastecb(capsys, "check", "lab").status == 2
