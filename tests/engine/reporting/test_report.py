import base64
import csv
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.inference.deployed import CropClassifier, DeployedModel
from fastecb.engine.reporting.curves import learning_curves, series, threshold_maps
from fastecb.engine.reporting.drawing import figure_style
from fastecb.engine.reporting.inspection import AFTER, BEFORE, InspectionOptions, grad_cam, inspect_run
from fastecb.engine.reporting.runs import collect_runs
from fastecb.engine.reporting.tables import build_tables
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.training import run
from tests.engine.commands import fastecb
from tests.engine.reporting.made_up import DSLR, text_tables


def svg_text(svg):
    return [node.text for node in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_tasks_go_across_with_mean_and_spread_beside_the_published_figures(made_up, tmp_path):
    for seed, webcam, dslr in ((1, 70, 60), (2, 72, 66), (3, 77, 63)):
        made_up(webcam, {"seed": seed}, oracle=webcam + 1)
        made_up(dslr, DSLR | {"seed": seed}, oracle=dslr + 1)
    (table,) = text_tables(tmp_path)
    assert table[:3] == [
        ["Method", "webcam → amazon", "dslr → amazon", "Mean"],
        ["ecb", "73.0 ± 3.6 (3)", "63.0 ± 3.0 (3)", "68.0 ± 2.6 (3)"],
        ["ecb (oracle: best on test)", "74.0 ± 3.6 (3)", "64.0 ± 3.0 (3)", "69.0 ± 2.6 (3)"],
    ]
    assert table[-1] == ["ECB (Ngo et al. 2024), published", "85.2", "84.0", "84.6"]


def test_a_table_says_when_its_figure_is_the_warmups(made_up, tmp_path):
    made_up(70)
    folder = made_up(60, {"seed": 2})
    folder.write_result(folder.result() | {"selected": folder.result()["selected"] | {"step": 0}})
    (table,) = build_tables(collect_runs([tmp_path / "runs"])[0])
    assert "In 1 of 2 runs the selected weights are from before adaptation" in " ".join(table.notes)


def test_a_mean_needs_every_task(made_up, tmp_path):
    made_up(70)
    made_up(80, {"seed": 2})
    made_up(60, DSLR)
    made_up(50, {"method.name": "mme"})
    assert text_tables(tmp_path)[0][1:3] == [
        ["ecb", "75.0 ± 7.1 (2)", "60.0", "67.5"],
        ["mme", "50.0", "n/a", "n/a"],
    ]


@pytest.mark.parametrize(
    "other",
    [
        {"method.tau_vit": 0.7},
        {"schedule.adapt_steps": 10},
        {"optimizer.cnn_lr": 0.01},
        {"data.root": "elsewhere/office31"},
        {"data.shots": 1},
        {"sizes": {"fingerprint": "other lists"}},
        {"sizes": {"digests": {"images": "other pixels"}}},
        {"augmentation.flip": False},
        {"schedule.selection": "last"},
    ],
    ids=str,
)
def test_runs_with_other_settings_are_never_averaged(made_up, tmp_path, other):
    made_up(70)
    made_up(80, other | {"seed": 2})
    tables = build_tables(collect_runs([tmp_path / "runs"])[0])
    rows = {(t.title, row.method): row.cells for t in tables for row in t.rows if row.kind == "selected"}
    assert [str(cells["webcam → amazon"]) for cells in rows.values()] == ["70.0", "80.0"]


@pytest.mark.parametrize(
    "other",
    [
        {"model.cnn": "resnet34.tv_in1k"},
        {"model.vit": "vit_tiny_patch16_224"},
        {"model.vit": None, "method.name": "mme"},
        {"data.source": ["webcam", "dslr"]},
        {"model.pretrained": False},
        {"data.image_size": 128},
        {"data.shots": 5, "sizes": {"labeled_target": 155, "test": 2662}},
        {"data.lists": None, "sizes": {"test": 2631}},
        {"data.target": "dslr", "sizes": {"test": 405}},
    ],
    ids=str,
)
def test_published_figures_stand_only_beside_their_own_setting(made_up, tmp_path, other):
    made_up(70, other)
    assert [row[0] for row in text_tables(tmp_path)[0]] == ["Method", other.get("method.name", "ecb")]


def test_the_report_says_what_is_left_out_and_how_the_paper_chose(made_up, tmp_path, capsys):
    short = {"schedule.adapt_steps": 10}
    made_up(70, short)
    repeat, unfinished, damaged = made_up(90, short), made_up(None), made_up(90, {"seed": 2})
    damaged.result_file.write_text("{")
    status, out, _ = fastecb(capsys, "report", tmp_path / "runs", "--out", tmp_path / "out", "--inspect", 0)
    assert status == 0 and "70.0" in out and "90.0" not in out
    for text in (out, *((tmp_path / "out" / name).read_text() for name in ("report.html", "table.tex"))):
        assert (
            "/01 repeats" in text and "/02 has not finished" in text and "/03/result.json is damaged" in text
        )
        assert "chosen on the test set" in text and "schedule.adapt_steps=10 (the paper has 50000)" in text
    assert repeat.result() is not None

    status, _, err = fastecb(capsys, "report", unfinished.path, "--out", tmp_path / "none")
    assert status == 1 and "/02 has not finished" in err and not (tmp_path / "none").exists()


def test_the_heat_map_puts_each_pair_in_its_place(made_up, tmp_path):
    for accuracy, vit, cnn, seed in (
        (10, 0.6, 0.8, 1),
        (20, 0.6, 0.8, 2),
        (40, 0.6, 0.9, 1),
        (50, 0.7, 0.8, 1),
    ):
        made_up(accuracy, {"method.tau_vit": vit, "method.tau_cnn": cnn, "seed": seed})
    made_up(99, {"method.tau_vit": 0.7, "optimizer.cnn_lr": 0.5})
    with figure_style():
        (picture,) = threshold_maps(collect_runs([tmp_path / "runs"])[0])
    nodes = ElementTree.fromstring(picture.svg).iter("{http://www.w3.org/2000/svg}text")
    at = {node.text: (float(node.get("x", 0)), float(node.get("y", 0))) for node in nodes}
    assert at["40.0"][0] > at["15.0"][0] and at["40.0"][1] == at["15.0"][1]
    assert at["50.0"][0] == at["15.0"][0] and at["50.0"][1] < at["15.0"][1]
    assert "7.5" in at and "99.0" not in at


@pytest.mark.slow
def test_a_real_runs_page_is_whole_and_names_stay_text(toy_config, toy_images, tmp_path, capsys):
    source, name = "=<b>a|*b*&x_$", "<script>$\\frac$日本"
    root = shutil.copytree(toy_images, tmp_path / "images")
    for domain in ("studio", "street"):
        (root / domain / "class_000").rename(root / domain / name)
    (root / "studio").rename(root / source)
    config = toy_config({"data.root": root, "data.source": source, "schedule.oracle": True}, "<i>run")
    result = run.train(config)
    out = tmp_path / "out"
    assert fastecb(capsys, "report", config.output, "--out", out).status == 0

    page = (out / "report.html").read_text()
    assert not re.search(r"<(b|i|script)>", page) and "&lt;i&gt;run" in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    figures = [svg_text(base64.b64decode(svg)) for svg in re.findall(r"base64,([^\"]+)", page)]
    curves, by_class, confusion, mistakes, tsne, cam = figures
    assert any(text.startswith("taken for") for text in mistakes) and "95% interval" in page
    assert {"CNN, validation", "ViT, test", "ViT teaching", "Pseudo-label accuracy, %"} <= set(curves)
    assert name in by_class and f"Selected: {result['selected']['cnn']:.1f}%" in by_class
    assert f"After warm-up: {result['warmup']['cnn']:.1f}%" in by_class
    assert confusion.count(name) == 2
    assert {BEFORE, AFTER} <= set(tsne) & set(cam)

    rendered = MarkdownIt("commonmark").enable("table").render((out / "table.md").read_text())
    assert "=&lt;b&gt;a|*b*&amp;x_$ → street</th>" in rendered
    assert r"=\ensuremath{<}b\ensuremath{>}a|*b*\&x\_\$" in (out / "table.tex").read_text()
    header, *rows = csv.reader((out / "table.csv").read_text().splitlines())
    assert header[3].startswith("'=")
    assert [(row[2], float(row[3])) for row in rows] == [
        (kind, round(result[kind]["cnn"], 3)) for kind in ("warmup", "selected", "oracle")
    ]
    (found,) = collect_runs([RunFolder(config.output).path])[0]
    steps, tested = series(found)["oracle_test/cnn"]
    assert steps == [6, 8] and result["oracle"]["cnn"] == max(*tested, result["warmup"]["cnn"])

    moved = root.rename(tmp_path / "moved")
    status, _, err = fastecb(capsys, "report", config.output, "--out", out)
    assert status == 0 and "give --data-root" in err
    found.folder.checkpoints.after_warmup.unlink()
    assert list(inspect_run(found, InspectionOptions(1, root=moved)).stages) == [AFTER]


@pytest.mark.slow
def test_a_target_without_labels_gets_figures_and_no_accuracy(toy_config, toy_images, tmp_path, capsys):
    shutil.copytree(toy_images / "studio", tmp_path / "images" / "studio")
    shutil.copytree(toy_images / "street" / "class_000", tmp_path / "images" / "street")
    config = toy_config({"data.root": tmp_path / "images", "data.shots": 0, "method.name": "source_only"})
    run.train(config)
    status, out, _ = fastecb(capsys, "report", config.output, "--out", tmp_path / "out")
    assert status == 0 and "has no test labels" in out and "|" not in out
    figures = {path.stem for path in (tmp_path / "out" / "figures").iterdir()}
    assert figures == {"run-1-curves", "run-1-tsne", "run-1-grad-cam"}


def test_grad_cam_follows_its_definition(toy_config):
    run.train(config := toy_config())
    classifier = CropClassifier(DeployedModel(config.output))
    crops = torch.randint(256, (3, 96, 96, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    cnn, classes = classifier.model.cnn, np.arange(3)
    maps = cnn.forward_features(classifier.normalized(crops)).requires_grad_()
    classifier.model.cnn_head(cnn.forward_head(maps))[classes, classes].sum().backward()
    expected = (maps.grad.mean((2, 3), keepdim=True) * maps.detach()).sum(1, keepdim=True).relu()
    expected = torch.nn.functional.interpolate(expected, 96, mode="bilinear")[:, 0].numpy()
    assert expected.any()
    found = grad_cam(classifier, crops, classes) * expected.max((1, 2), keepdims=True)
    np.testing.assert_allclose(found, expected, atol=1e-5 * expected.max())


def test_curves_are_drawn_of_whatever_a_method_logs(made_up, tmp_path):
    row = {
        "loss/total": 1,
        "kept/flex": 0.5,
        "validation/teacher": 50,
        "threshold/mean": 0.9,
        "time/step_ms": 3,
    }
    made_up(70).write_metrics([{"phase": "adapt", "step": step} | row for step in (1, 2)])
    with figure_style():
        texts = set(svg_text(learning_curves(collect_runs([tmp_path / "runs"])[0][0]).svg))
    assert {"total", "flex", "teacher, validation", "threshold/mean"} <= texts
    assert not {"time/step_ms", "Supervised loss", "Pseudo-label accuracy, %"} & texts


def test_other_pixels_under_the_same_names_are_not_drawn_as_the_runs(toy_config, toy_images, tmp_path):
    root = shutil.copytree(toy_images, tmp_path / "images")
    run.train(toy_config({"data.root": root, "schedule.warmup_steps": 1, "schedule.adapt_steps": 0}))
    changed = min((root / "street" / "class_000").iterdir())
    Image.new("RGB", (48, 48), "teal").save(changed, "JPEG")
    with pytest.raises(InputError, match=f"class_000/{changed.name}"):
        inspect_run(collect_runs([tmp_path / "run"])[0][0], InspectionOptions(1))
