import os

import pytest

from fastecb.engine.reporting.output_folder import RECORD
from tests.engine.commands import fastecb
from tests.runs import files


@pytest.fixture
def report(made_up, tmp_path, capsys):
    """Reports on two runs, which make a heat map."""
    made_up(70), made_up(80, {"method.tau_vit": 0.7})
    return lambda runs="runs": fastecb(
        capsys, "report", tmp_path / runs, "--out", tmp_path / "out", "--inspect", 0
    )


@pytest.mark.parametrize(
    "name", ["table.md", "table.tex", "table.csv", "report.html", "figures/thresholds-1.svg"]
)
def test_a_users_file_is_never_replaced(report, tmp_path, name):
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_text("my own work")
    status, _, err = report()
    assert status == 1 and str(mine) in err and mine.read_text() == "my own work"


def test_an_earlier_report_is_replaced_whole_and_other_files_stay(report, tmp_path):
    assert report().status == 0
    (mine := tmp_path / "out/figures/run-9-mine.svg").write_text("my own work")
    assert report("runs/00").status == 0
    assert "80.0" not in (tmp_path / "out/table.md").read_text()
    assert list((tmp_path / "out/figures").iterdir()) == [mine]


@pytest.mark.parametrize("recorded", [True, False], ids=["this format", "format 1"])
def test_a_table_that_was_edited_is_the_users(report, tmp_path, recorded):
    out = tmp_path / "out"
    for _ in range(2):
        assert report().status == 0
        if not recorded:
            (out / RECORD).unlink()
    with (out / "table.tex").open("a") as table:
        table.write("% tuned for the paper\n")
    os.utime(out / "table.tex", (0, (out / "report.html").stat().st_mtime + 60))
    before = files(out)
    status, _, err = report()
    assert status == 1 and "table.tex" in err and "table.md" not in err and files(out) == before
