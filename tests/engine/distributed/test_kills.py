import sys
from pathlib import Path

import pytest

from fastecb.engine.training.run import train
from tests.engine.distributed import jobs
from tests.runs import assert_same_weights, logged_steps

KILLS = 20


@pytest.mark.slow
def test_twenty_kills_change_nothing(toy_config):
    # Long enough that no attempt reaches the end before it is killed.
    schedule = {"schedule.warmup_steps": 8, "schedule.adapt_steps": 80, "schedule.eval_every": 10}
    whole, killed = toy_config(schedule), toy_config(schedule, "killed")
    script = Path(__file__).with_name("killed_runs.py")
    jobs.finish(jobs.start([sys.executable, script, jobs.arguments(killed)[1], str(KILLS)]))
    train(whole)
    assert_same_weights(whole, killed)
    assert logged_steps(whole) == logged_steps(killed)
    assert not list(Path(killed.output).rglob("*.partial"))
