"""The timed parts of benchmarks/adaptation.py, with toy networks."""

import shutil

import pytest

import fastecb
from benchmarks import adaptation
from fastecb.engine.adapting import budget, costs, planning
from tests import toy


@pytest.fixture(autouse=True)
def toy_office(toy_images, tmp_path, monkeypatch):
    for domain, name in (("studio", "webcam"), ("street", "amazon")):
        shutil.copytree(toy_images / domain, tmp_path / "office31" / name)
    tiny = {name: value for name, value in toy.SETTINGS.items() if name.startswith(("model.", "runtime."))}
    monkeypatch.setattr(planning, "RECIPE", planning.RECIPE | tiny)
    monkeypatch.setattr(planning, "BATCH_SIZES", {"cpu": 2})
    monkeypatch.setattr(budget, "rungs", lambda *_: [budget.Rung(tiny["model.vit"], 32)] * 3)
    monkeypatch.setattr(budget, "FEWEST_STEPS", 2)
    monkeypatch.setattr(budget, "OVERHEAD", 1.25)
    steps = {"warmup": 0.04, "distillation": 0.06, "adapt": 0.3}
    monkeypatch.setattr(costs, "of_stage", lambda config, splits, name, *_: budget.Cost(steps[name], 0))
    monkeypatch.setattr(costs, "of_reading", lambda config: 1e-4)
    monkeypatch.setattr(adaptation, "COMPARED_TASKS", [("webcam", "amazon", 1)])
    monkeypatch.setattr(adaptation, "MINUTES", 0.02)


@pytest.mark.slow
def test_the_ways_are_run_once_and_tabulated(tmp_path, monkeypatch, capsys):
    command = ["ways", "--data", str(tmp_path), "--work", str(tmp_path / "work")]
    adaptation.main(command)
    table = capsys.readouterr().out
    steps = [line.split("|")[5].strip() for line in table.splitlines() if "webcam to amazon" in line]
    assert steps == ["2 + 13 + 0", "3 + 0 + 2", "1 + 6 + 1", "2 + 13 + 0"]
    monkeypatch.delattr(adaptation, "lay_out")
    adaptation.main(command)
    assert capsys.readouterr().out == table


@pytest.mark.slow
def test_none_of_these_is_scored_on_a_class_that_the_run_never_had(tmp_path, monkeypatch):
    monkeypatch.setattr(adaptation.teacher, "UNKNOWN_CLASSES", 1)
    [[row]] = adaptation.none_of_these(tmp_path, tmp_path / "work")
    *known, unknown = sorted(path.name for path in (tmp_path / "office31" / "webcam").iterdir())
    model = fastecb.load(tmp_path / "work" / "none-of-these")
    assert list(model.classes) == known
    truth = adaptation.lay_out(tmp_path, tmp_path / "work", "webcam", "amazon", 0, unknown=1).unlabeled
    scores = {True: [], False: []}
    for found, name in zip(model.predict(list(truth), none_of_these=True), truth.values(), strict=True):
        scores[name == unknown].append(found.none_of_these)
    pairs = [(a > b) + (a == b) / 2 for a in scores[True] for b in scores[False]]
    assert row["AUROC on the unlabelled, %"] == pytest.approx(100 * sum(pairs) / len(pairs))
