"""Which figure stands where, and under what name."""

import pytest

from fastecb.engine.config.schema import MethodChoice
from fastecb.engine.reporting.runs import collect_runs, describe
from fastecb.engine.reporting.tables import build_tables
from tests.engine.commands import fastecb
from tests.engine.reporting.made_up import accuracies, text_tables


def test_published_figures_stand_beside_the_whole_lists_and_never_beside_the_held_out(made_up, tmp_path):
    made_up(70, oracle=79, whole=75)
    held, whole = build_tables(collect_runs([tmp_path / "runs"])[0])
    assert accuracies(held)[1:] == [["ecb", "70.0"]]
    assert whole.title == f"{held.title}, whole test list"
    assert accuracies(whole)[1:3] == [["ecb", "75.0"], ["ecb (oracle: best on test)", "79.0"]]
    assert accuracies(whole)[-1] == ["ECB (Ngo et al. 2024), published", "85.2"]


@pytest.mark.parametrize("whole", [None, 75])
def test_format_1s_figure_is_never_averaged_with_a_later_one(made_up, tmp_path, whole):
    made_up(70, whole=whole)
    for seed, accuracy in ((1, 80), (2, 82)):
        made_up(accuracy, {"seed": seed, "data.bit_depth": 16}, format_1=True)
    *held, table = text_tables(tmp_path)
    assert held == ([[["Method", "webcam → amazon"], ["ecb", "70.0"]]] if whole else [])
    assert table[1:3] == [
        ["ecb, tested_on=held_out", f"{whole or 70}.0"],
        ["ecb, tested_on=whole_list", "81.0 ± 1.4 (2)"],
    ]


def test_seeds_that_drew_other_shots_are_averaged_unless_the_images_changed(made_up, tmp_path):
    for seed, domains in ((1, "same"), (2, "same"), (3, "other")):
        sizes = {
            "fingerprint": str(seed),
            "test": 100 - seed,
            "digests": {"domains": domains, "test": str(seed)},
        }
        made_up(70 + seed, {"seed": seed, "data.lists": None, "sizes": sizes})
    assert text_tables(tmp_path)[0][1:] == [
        ["ecb, data_version=1", "71.5 ± 0.7 (2)"],
        ["ecb, data_version=2", "73.0"],
    ]


def test_an_active_runs_other_split_is_no_new_version_of_the_data(made_up, tmp_path):
    for name, active in (("mme", False), ("star", True)):
        sizes = {"fingerprint": name, "digests": {"domains": "same"}}
        made_up(70, {"method.name": name, "data.active": active, "sizes": sizes})
    assert [row[0] for row in text_tables(tmp_path)[0][1:3]] == ["mme", "star, active=True"]


def test_several_sources_and_tables_name_a_task(made_up, tmp_path):
    made_up(70, {"data.source": ["a", "b.csv"], "data.target": "sheets/c.csv"})
    assert text_tables(tmp_path)[0][0] == ["Method", "a+b.csv → sheets/c.csv"]


def test_a_label_shows_a_methods_key_only_where_that_method_has_two_values():
    choices = [
        MethodChoice("ecb", {"tau_vit": 0.6, "tau_cnn": 0.9}),
        MethodChoice("ecb", {"tau_vit": 0.7, "tau_cnn": 0.9}),
        MethodChoice("mme", {"entropy_weight": 0.1}),
        *map(MethodChoice, ("ideas/mine.py:Mine", "old.py:Twin", "new.py:Twin")),
    ]
    among = [
        (("method.name", c.name), *((f"method.{k}", str(v)) for k, v in c.settings.items())) for c in choices
    ]
    labels = [describe(settings, among) for settings in among]
    assert labels == ["ecb, tau_vit=0.6", "ecb, tau_vit=0.7", "mme", "Mine", "old.py:Twin", "new.py:Twin"]


def test_linked_runs_are_found_and_dead_links_named(made_up, tmp_path):
    first, _ = made_up(70), made_up(80, {"seed": 2})
    (chosen := tmp_path / "runs" / "chosen").mkdir()
    for name, target in (("best", first.path), ("loop", chosen), ("up", ".."), ("gone", "nowhere")):
        (chosen / name).symlink_to(target)
    runs, left_out = collect_runs([chosen])
    assert [run.config.seed for run in runs] == [1]
    assert left_out == [f"{chosen}/gone is a link to nothing."]


def test_a_model_that_is_gone_damaged_or_another_is_named(made_up, tmp_path, capsys):
    gone, damaged, swapped, _ = (made_up(70, {"seed": seed}) for seed in (1, 2, 3, 4))
    swapped.write_result(swapped.result() | {"model_checksum": "another"})
    gone.model_file.unlink()
    damaged.model_file.write_bytes(damaged.model_file.read_bytes()[:-4] + bytes(4))
    status, _, err = fastecb(capsys, "report", tmp_path / "runs", "--out", tmp_path / "out", "--inspect", 3)
    assert status == 0 and err.count("Warning") == 3
    for text in (err, (tmp_path / "out" / "report.html").read_text()):
        assert "describe is gone" in text and "describe is damaged" in text and "is not the model" in text


def test_methods_are_compared_with_their_warmup_their_cost_and_the_best_in_bold(made_up, tmp_path, capsys):
    for name, accuracy, seconds in (("ecb", 70, 600), ("mme", 72, 90)):
        for seed in (1, 2):
            folder = made_up(accuracy, {"method.name": name, "seed": seed})
            result = folder.result()
            result["stages"][0]["scores"] = result["warmup"] | {
                "cnn": 50 + seed,
                "whole_test": {"cnn": 50 + seed, "vit": 1},
            }
            result["selected"] = result["selected"] | {"class_mean": {"whole_test": 140 - accuracy}}
            folder.write_result(result | {"timings": {"total_seconds": seconds}})
    (table,) = build_tables(collect_runs([tmp_path / "runs"])[0])
    assert table.as_text(lambda text: f"<{text}>")[:4] == [
        ["Method", "webcam → amazon", "Class mean", "Minutes"],
        ["warm-up", "51.5 ± 0.7 (2)", "n/a", "n/a"],
        ["ecb", "70.0 ± 0.0 (2)", "<70.0 ± 0.0 (2)>", "10.0 ± 0.0 (2)"],
        ["mme", "<72.0 ± 0.0 (2)>", "68.0 ± 0.0 (2)", "1.5 ± 0.0 (2)"],
    ]
    assert (
        fastecb(
            capsys, "report", tmp_path / "runs", "--out", (out := tmp_path / "out"), "--inspect", 0
        ).status
        == 0
    )
    for name, bold in {
        "table.md": "**72.0 ± 0.0 (2)**",
        "table.tex": r"\textbf{72.0",
        "report.html": '"best">72.0',
    }.items():
        assert bold in (out / name).read_text()
    assert all(f">{name}<" in (out / "figures" / "methods-1.svg").read_text() for name in ("ecb", "mme"))
