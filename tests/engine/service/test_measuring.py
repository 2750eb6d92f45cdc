"""`eval`, audits and `calibrate`, as a user runs them."""

import json
import pickle
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import fastecb as api
from tests import toy
from tests.engine.adapting.test_adapt import typed
from tests.engine.commands import fastecb
from tests.engine.inference.documented import documented_classifier
from tests.engine.service.plant import PLAN, class_of, fill, rows_of, truth_of, write_rows


def figures(capsys, *arguments):
    done = fastecb(capsys, "eval", *arguments, "--format", "json")
    assert done.status == 0, done.err
    return json.loads(done.out)


def answers(model, images="week2"):
    return [label for _, label, _ in api.load(model, "cpu").predict(images)]


def add_foreign_images():
    for number, colour in enumerate(("lime", "black", "yellow", "magenta")):
        Image.new("RGB", (36, 36), colour).save(f"week2/sound-foreign{number}.png")


def test_any_form_of_model_and_of_labels_gives_predicts_figures(plant, capsys):
    right = np.array(answers("run")) == [class_of(path) for path in sorted(Path("week2").iterdir())]
    for path in Path("week2").iterdir():
        (folder := Path("sorted=yes") / class_of(path)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    lone, table = shutil.copy("run/model.safetensors", "lone.safetensors"), truth_of("week2")
    found = [figures(capsys, model, images) for model in ("run", lone) for images in (table, "sorted=yes")]
    found.append(api.evaluate("run", ([*Path("week2").iterdir()], [*map(class_of, Path("week2").iterdir())])))
    for one in found:
        assert (one["images"], one["accuracy"]) == (60, pytest.approx(100 * right.mean()))
        assert (
            one["interval"][0] < one["accuracy"] < one["interval"][1]
            and one["confusion"] == found[0]["confusion"]
        )
    assert found[0]["accuracy"] > found[0]["majority"] == pytest.approx(200 / 3)
    text = fastecb(capsys, "eval", "run", table).out
    assert all(
        words in text for words in ("95% interval", "Precision", "True class", "commonest class: 66.7%")
    )
    assert figures(capsys, lone, truth_of("week1"))["images"] == 150
    assert "name the labelled images" in fastecb(capsys, "eval", lone).err


def test_an_audit_is_random_unlearnt_and_known_without_its_mark(plant, capsys):
    audit, learnt = rows_of("run/audit.csv"), {row["image"] for row in rows_of("first/to-label.csv")}
    assert "guess" not in audit[0] and not learnt & {row["image"] for row in audit}
    bare = write_rows("bare.csv", audit, ["image", "label"])
    for images in ([], ["run/audit.csv"], [bare]):
        found = figures(capsys, "run", *images)
        assert (found["sample"], found["images"]) == ("audit", 60) and found["interval"]
    rest = {row["image"] for row in rows_of(api.suggest("run", count=90, audit=True, out="rest.csv"))}
    assert len(rest | learnt | {row["image"] for row in audit}) == 190
    with pytest.raises(api.InputError, match="has 0 unlabelled"):
        api.suggest("run", count=1)
    Image.new("RGB", (36, 36)).save(audit[0]["image"])
    assert figures(capsys, "run", "run/audit.csv")["images"] == figures(capsys, "run")["images"] == 59


def test_labels_that_were_chosen_to_teach_are_not_passed_off_as_a_sample(plant, capsys):
    bare = write_rows("bare.csv", rows_of("first/to-label.csv"), ["image", "label"])
    lone = shutil.copy("first/model.safetensors", "lone.safetensors")
    for model, sheet in ((lone, "first/to-label.csv"), ("first", bare)):
        assert figures(capsys, model, sheet)["interval"] is None
        assert "no random sample" in fastecb(capsys, "eval", model, sheet).out
        assert "no random sample" in fastecb(capsys, "calibrate", model, sheet).err
    assert "no accuracy" in fastecb(capsys, "eval", "first").err


def test_a_rule_changes_the_decisions_and_not_the_weights(plant, capsys):
    add_foreign_images()
    before, weights = answers("run"), load_file("run/model.safetensors")
    done = fastecb(capsys, "calibrate", "run", "--cost", "crack=10")
    assert done.status == 0 and "flatter" in done.out
    torch.testing.assert_close(load_file("run/model.safetensors"), weights, rtol=0, atol=0)
    assert "has finished" in fastecb(capsys, "train", "--config", "run/config.yaml").err

    predictor = pickle.loads(pickle.dumps(api.load("run", "cpu")))
    after, probabilities = answers("run"), predictor.predict_proba("week2")
    assert after.count("crack") > (probabilities.argmax(1) == 0).sum() and "unknown" in after
    assert [top[0].label for top in (one.top for one in predictor.predict("week2", top_k=2))] == after
    cheapest = np.array(predictor.classes)[(probabilities * [10, 1]).argmax(1)]
    assert all(label in (expected, "unknown") for label, expected in zip(after, cheapest, strict=True))
    found = figures(capsys, "run", truth_of("week2"))
    assert np.sum(found["confusion"], 0).tolist() == [after.count(name) for name in found["answers"]]
    assert (
        figures(capsys, "run")["interval"] is None
        and figures(capsys, "run", truth_of("week1"))["images"] == 90
    )

    assert "at least 66" in fastecb(capsys, "calibrate", "run", "--recall", "crack=95%").err
    assert answers("run") == after
    assert fastecb(capsys, "calibrate", "run", "--remove").status == 0 and answers("run") == before


def test_a_damaged_rule_is_noticed(plant):
    api.calibrate("run", cost={"crack": 10}, progress=False)
    file = Path("run/model.safetensors")
    file.write_bytes(file.read_bytes().replace(b'crack\\": 10.0', b'crack\\": 70.0'))
    with pytest.raises(api.InputError, match="decision rule does not match"):
        api.load("run")


@pytest.mark.slow
def test_onnx_runtime_alone_makes_predicts_decisions(plant, capsys):
    add_foreign_images()
    api.calibrate("run", cost={"crack": 10}, unknown=0.1, progress=False)
    paths, expected, table = sorted(Path("week2").iterdir()), answers("run"), truth_of("week2")
    for int8 in (False, True):
        file = api.export("run", f"shipped-{int8}.onnx", int8=int8)
        found = [label for label, _ in map(documented_classifier(file), paths)]
        assert {*found} == {"crack", "sound", "unknown"}
        assert np.mean(np.array(found) == expected) >= (0.9 if int8 else 1)
        scored = figures(capsys, file, table)
        assert np.sum(scored["confusion"], 0).tolist() == [found.count(name) for name in scored["answers"]]
        assert figures(capsys, file, truth_of("week1"))["images"] == 90


@pytest.mark.slow
def test_the_guide(original, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("lab", "week1", "week2"):
        shutil.copytree(original / name, name)
    guide = (toy.REPOSITORY / "docs" / "service.md").read_text(encoding="utf-8")
    said = ""
    for line in re.findall(r"^fastecb (.*)", guide, re.MULTILINE):
        words = shlex.split(line)
        done = fastecb(capsys, *words, *typed(PLAN) * (words[0] == "adapt"))
        assert done.status == 0, done.err
        said += done.out
        if words[0] == "suggest":
            fill(re.match(r"Wrote (.*?\.csv)", done.out)[1])
    assert "On 100 audit images the new model's cost" in said
    assert api.load("runs/week2").rule.request["cost"] == {"crack": 10}
    assert "The delivered model is right on" in Path("runs/report/report.html").read_text()
