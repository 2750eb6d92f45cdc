"""`adapt` and `suggest`, as a user runs them."""

import csv
import shutil
from functools import partial

import pytest
import torch
import yaml

import fastecb as api
from fastecb.engine.adapting import costs
from fastecb.engine.adapting.planning import plan_run
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.training.dry_run import Cost
from tests import toy
from tests.engine.commands import fastecb

TINY = {
    name: value for name, value in toy.SETTINGS.items() if name.startswith(("model.", "runtime.", "data.im"))
} | {"schedule.batch_size": 2}
SHORT = {"schedule.warmup_steps": 1, "schedule.head_start_steps": 1, "schedule.adapt_steps": 0}


def typed(settings):
    def text(value):
        return value if isinstance(value, str) else yaml.safe_dump(value, default_flow_style=True)

    return [f"{name}={text(value).removesuffix('...' + chr(10)).strip()}" for name, value in settings.items()]


@pytest.fixture(scope="module")
def folders(toy_images, tmp_path_factory):
    """A target of loose images, whose names tell the test their classes, far from its source."""
    target = tmp_path_factory.mktemp("user") / "my photos"
    target.mkdir()
    for path in (toy_images / "street").glob("*/*"):
        shutil.copy(path, target / f"{path.parent.name}-{path.name}")
    return toy_images / "studio", target


@pytest.fixture(scope="module")
def first(folders):
    return api.adapt(*folders, TINY | SHORT, out=folders[1].parent / "first", progress=False)


def filled_in(sheet, count=None):
    with sheet.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    for row in rows[:count]:
        row["label"] = row["image"].rpartition("/")[2].partition("-")[0].replace("_", " ").title()
    with sheet.open("w", encoding="utf-16") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    return rows


def test_the_plan_is_printed_stored_and_kept(folders, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(costs, "of_stage", lambda *_: Cost(2.4, 0))  # so the fewest steps
    monkeypatch.setattr(costs, "of_reading", lambda _: 0)
    command = ["adapt", *folders, "--minutes", "1", *typed(TINY)]
    done = fastecb(capsys, *command)
    assert done.status == 0 and "3 supervised steps, 17 of distillation and no adaptation" in done.err
    assert "Without labels" in done.out and "runs/studio-to-my photos/model.safetensors" in done.out
    assert RunFolder("runs/studio-to-my photos").result()["selection"] == "coverage"
    monkeypatch.delattr(costs, "of_stage")
    for again in (command, ["train", "--config", "runs/studio-to-my photos/config.yaml"]):
        assert "has finished" in fastecb(capsys, *again).err
    assert "other settings" in fastecb(capsys, *command, "seed=2").err
    assert "was planned for 1.0 minutes" in fastecb(capsys, *command, "--minutes", "2").err
    assert (
        "and not from elsewhere"
        in fastecb(capsys, *command, "--from", "elsewhere", "--out", "runs/studio-to-my photos").err
    )


def test_a_plan_that_no_step_has_followed_is_kept_for_the_same_request_only(folders, tmp_path, monkeypatch):
    def steps(minutes, step_seconds):
        monkeypatch.setattr(costs, "of_stage", lambda *_: Cost(step_seconds, 0))
        config = plan_run(*folders, TINY | {"output": str(tmp_path)}, api.Observer(), minutes=minutes)
        return config.steps("warmup")

    monkeypatch.setattr(costs, "of_reading", lambda _: 0)
    assert [steps(1, 0.99), steps(1, 0.49), steps(2, 0.99)] == [50, 50, 101]


def test_a_hopeless_budget_is_refused_with_one_that_serves(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "of_stage", lambda *_: Cost(60, 1))
    plan = partial(plan_run, *folders, TINY | {"output": str(tmp_path)}, api.Observer())
    with pytest.raises(api.InputError, match="too few") as refusal:
        plan(minutes=5)
    assert plan(minutes=int(str(refusal.value).rstrip(".").split()[-1])).schedule.head_start_steps


def test_a_labelled_run_goes_on_wherever_it_and_its_data_are_moved(toy_images, folders, tmp_path, capsys):
    here, rows = tmp_path / "here", sorted(folders[1].iterdir())[::8]
    shutil.copytree(folders[0], here / "studio"), shutil.copytree(folders[1], here / "photos")
    (here / "sheet.csv").write_text(
        "image,label\n" + "".join(f"photos/{r.name},{r.name[:9]}\n" for r in rows)
    )
    domains = here / "studio", here / "photos"
    api.adapt(*domains, TINY | SHORT, labels=here / "sheet.csv", out=here / "run", progress=False)
    (here / "sheet.csv").unlink()
    run = here.rename(tmp_path / "there") / "run"
    assert (
        "has finished"
        in fastecb(capsys, "train", "--config", run / "config.yaml", f"data.root={run.parent}").err
    )
    assert "Every label of its target trained or chose" in fastecb(capsys, "eval", run).err
    domains = run.parent / "studio", run.parent / "photos"
    command = partial(api.adapt, *domains, SHORT, from_run=run, out=tmp_path / "next", progress=False)
    assert command().result["data"]["labeled_target"] == len(rows)
    shutil.rmtree(run)
    assert command().result["data"]["labeled_target"] == len(rows)


def test_a_plan_alone_trains_nothing_and_a_large_budget_adds_ecb(folders, tmp_path, capsys):
    assert fastecb(capsys, "adapt", *folders, "--plan-only", "--out", tmp_path, *typed(TINY)).status == 0
    assert RunFolder(tmp_path).config().schedule.adapt_steps and not RunFolder(tmp_path).has_work()


def test_labels_go_round_twice(folders, first, tmp_path, capsys):
    run, labeled = first.path, set()
    for turn in range(2):
        sheet, out = tmp_path / f"{turn}.csv", tmp_path / f"run-{turn}"
        assert fastecb(capsys, "suggest", run, "--count", 4, "--out", sheet).status == 0
        images = [row["image"] for row in filled_in(sheet, 3)]
        assert len(set(images) - labeled) == 4
        labeled |= set(images[:3])
        assert "may hold your labels" in fastecb(capsys, "suggest", run, "--count", 4, "--out", sheet).err

        still = typed(SHORT | {"optimizer.cnn_lr": 0})
        command = ["adapt", *folders, "--labels", sheet, "--from", run, "--out", out, *still]
        assert "The teacher reads 0 images" in fastecb(capsys, *command).err
        assert RunFolder(out).result()["data"]["labeled_target"] == len(labeled)
        assert torch.equal(*(DeployedModel(each).cnn.conv1.weight for each in (run, out)))
        assert "has finished" in fastecb(capsys, *command).err
        filled_in_more = sheet.read_text("utf-16").replace(";;", ";Class 000;")
        sheet.write_text(filled_in_more)
        assert "holds a run with other labels" in fastecb(capsys, *command).err
        sheet.unlink()
        run = out


def test_a_run_with_no_teacher_suggests_by_its_cnn(toy_config, capsys):
    config = toy_config({"schedule.warmup_steps": 1, "schedule.adapt_steps": 0})
    run = api.train(config.to_dict(), progress=False)
    assert fastecb(capsys, "suggest", run.path, "--count", 5).status == 0
    assert len(set((run.path / "to-label.csv").read_text().splitlines())) == 6
    assert (
        "has 18 unlabelled ones" in fastecb(capsys, "suggest", run.path, "--count", 19, "--out", "x.csv").err
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("class_000-00000.jpg,", "has no labels"),
        ("class_000-00000.jpg,clas_000", "the nearest is class_000"),
        ("elsewhere.jpg,class_000", "not among the target's images"),
    ],
)
def test_a_faulty_sheet_is_named(folders, first, tmp_path, row, message):
    sheet = tmp_path / "sheet.csv"
    sheet.write_text(f"image,label\n{folders[1]}/{row}\n")
    with pytest.raises(api.InputError, match=message):
        api.adapt(*folders, labels=sheet, from_run=first, out=tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("minutes", [0, -1, float("nan"), float("inf")])
def test_a_budget_must_be_a_time(folders, tmp_path, minutes):
    with pytest.raises(api.InputError, match="must be above 0"):
        api.adapt(*folders, out=tmp_path, minutes=minutes, progress=False)
