"""Selection and the verdict without labels."""

import html
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fastecb
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.evaluation.criteria import CRITERIA, Candidate, Outputs
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.monitoring.console import print_summary
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.monitoring.wording import score_in_words
from fastecb.engine.reporting.inspection import InspectionOptions
from fastecb.engine.reporting.report import write_report
from fastecb.engine.runs.checkpoints import Checkpoint
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.task import load_task
from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from tests.runs import Listener, final_state

UDA = {"data.shots": 0, "method.name": "mme", "schedule.warmup_steps": 2, "schedule.adapt_steps": 2}


@pytest.mark.parametrize("name", ["coverage", "clusters", "information", "agreement"])
def test_a_criterion_puts_a_good_model_above_a_collapsed_one(name):
    groups = F.one_hot(torch.arange(60) % 3).float()

    def merit(probabilities):
        return CRITERIA[name](Candidate(None, lambda role: Outputs(groups, probabilities)))

    assert merit(groups) == pytest.approx(1)
    assert merit(groups[[0] * 60]) == pytest.approx(0)


def test_coverage_sees_classes_merge_where_clusters_does_not():
    def merits(groups):
        outputs = Outputs(*[F.one_hot(torch.arange(64) % groups, 4).float()] * 2)
        return [CRITERIA[name](Candidate(None, lambda role: outputs)) for name in ("clusters", "coverage")]

    assert merits(4) == pytest.approx([1, 1]) and merits(2) == pytest.approx([1, 0.5])


@pytest.mark.parametrize(
    ("merits", "stage"), [((3, 2, 1), "warmup"), ((1, 3, 2), "head_start"), ((1, 2, 2), "adaptation")]
)
def test_the_best_stage_is_delivered_even_across_a_stop(toy_config, monkeypatch, capsys, merits, stage):
    script = iter(merits)
    monkeypatch.setitem(CRITERIA, "information", lambda candidate: next(script))
    config = toy_config(UDA | {"schedule.head_start_steps": 2, "schedule.selection": "information"})
    with pytest.raises(Interrupted):
        train(config, Listener(("adapt", 1)))
    result = train(config)
    warm = Checkpoint.read(RunFolder(config.output).checkpoints.after_warmup)
    weights = {
        "warmup": warm.stage_ends["warmup"],
        "head_start": warm.state,
        "adaptation": final_state(config),
    }
    delivered = DeployedModel(config.output).state_dict()
    same = [
        name for name, state in weights.items() if all(torch.equal(v, state[k]) for k, v in delivered.items())
    ]
    assert same == [stage] == [result["selected_stage"]]
    assert result["selected"] == {each["name"]: each["scores"] for each in result["stages"]}[stage]
    print_summary(result, config.output)
    assert ("weights stay selected" in capsys.readouterr().out) == (stage != "adaptation")


def test_coverage_selects_by_default_and_the_verdict_describes_the_delivered_model(toy_config, capsys):
    config = toy_config(UDA)
    result = train(config)
    verdict, splits = result["verdict"], load_task(config)
    predictions = list(fastecb.load(config.output, "cpu").predict(splits.unlabeled.paths))
    assert +Counter(verdict["counts"]) == Counter(found[1] for found in predictions)
    image, name, confidence = min(predictions, key=lambda found: found[2])
    least = verdict["least_certain"][0]
    assert str(image).endswith(least["image"]) and least["class"] == name
    assert least["confidence"] == pytest.approx(confidence, abs=1e-3)
    last = RunFolder(config.output).metrics()[-1]["target/coverage"]
    assert result["selection"] == "coverage" and verdict["after"] == max(verdict["before"], last)
    print_summary(result, config.output)
    assert least["image"] in capsys.readouterr().out


@pytest.mark.parametrize(("after", "outlook"), [(0.6, "probably better"), (0.51, "as good"), (0.4, "worse")])
def test_the_verdict_in_words(after, outlook):
    assert outlook in score_in_words(
        {
            "verdict": {"before": 0.5, "after": after, "stages": {"warmup": 0.5}},
            "stages": [{"name": "warmup", "title": "warm-up"}],
        }
    )


def test_agreement_needs_a_vit(toy_config):
    with pytest.raises(InputError, match="agreement needs a ViT"):
        train(toy_config(UDA | {"schedule.selection": "agreement", "model.vit": None}))


def test_the_report_gives_the_verdict(toy_config, tmp_path):
    config = toy_config(UDA | {"schedule.head_start_steps": 1, "schedule.adapt_steps": 0})
    result = train(config)
    write_report([Path(config.output)], tmp_path / "out", InspectionOptions(0, "cpu", None, None), Observer())
    page = html.unescape((tmp_path / "out" / "report.html").read_text())
    assert score_in_words(result) in page and "After distillation" in page
    assert all(row["image"] in page for row in result["verdict"]["least_certain"])
