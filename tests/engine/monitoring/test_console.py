import io

import pytest
from rich.console import Console

from fastecb.engine.monitoring.console import ConsoleObserver, _Bars, describe
from fastecb.engine.monitoring.wording import in_words
from fastecb.engine.training.dry_run import Cost
from fastecb.engine.training.run import train
from tests.runs import Listener
from tests.traces import UPDATES

ROW = {"phase": "adapt", "step": 50_000, "validation/cnn": 66.4, "validation/vit": 67.5}
ROW |= {"kept/vit_teaches": 0.45, "kept/cnn_teaches": 0.8} | {f"loss/{name}": 0.0123 for name in UPDATES}


def test_the_progress_line_fits_100_columns_and_leads_with_validation():
    log = io.StringIO()
    observer = ConsoleObserver(_Bars(console=Console(file=log, soft_wrap=True)))
    observer.phase_started("adapt", 0, 50_000)
    observer.stage_started("adaptation")
    observer.logged(ROW)
    (line,) = log.getvalue().splitlines()
    assert line.startswith("Adaptation step 50000. validation: cnn 66.4%, vit 67.5% | kept: 45%, 80%")
    assert len(line) <= 100 and len(describe(ROW)) <= 100 and "loss: supervised_vit 0.0123" in describe(ROW)


@pytest.mark.parametrize(
    ("seconds", "words"), [(0.1, "1 s"), (80, "80 s"), (600, "10 min"), (9000, "2.5 hours")]
)
def test_a_duration_in_words(seconds, words):
    assert in_words(seconds) == words


def test_a_run_says_how_long_it_expects_to_take_from_the_steps_that_are_left(toy_config, monkeypatch):
    monkeypatch.setattr("fastecb.engine.training.dry_run._trial", lambda *_: Cost(60.0, 0.0))
    first, second = Listener(), Listener()
    train(toy_config({"schedule.adapt_steps": 1}), first)
    train(toy_config({"schedule.adapt_steps": 3}), second)
    assert any("about 5 min" in message for message in first.messages)
    assert any("about 2 min" in message for message in second.messages)
