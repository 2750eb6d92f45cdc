import itertools

import pytest

from fastecb.engine.adapting import budget
from fastecb.engine.adapting.timing import Costs

COSTS, WORK = Costs(0.02, 0.008, 0.028), budget.Work(3600, 93, 2700, 0, 12)
PHOTOS = budget.rungs(300, None, None)


def plan(minutes, ladder=PHOTOS, work=WORK):
    return budget.choose_plan(ladder, ladder[2], COSTS, work, 60 * minutes)


def test_more_time_never_gives_a_lesser_teacher():
    places = [PHOTOS.index(plan(minutes).rung) for minutes in (0.01, 1, 4, 10, 15, 45, 90, 600)]
    assert places == sorted(places) and (places[0], places[3], places[-1]) == (0, 3, len(PHOTOS) - 1)


@pytest.mark.parametrize(("minutes", "images"), list(itertools.product((8, 15, 90), (100, 2700))))
def test_the_steps_fill_the_budget_and_no_more(minutes, images):
    work = WORK._replace(to_read=images + 800, unlabeled=images)
    found = plan(minutes, budget.rungs(300, budget.SMALL, 112), work)
    seconds = work.to_read * COSTS.vit_reads + found.adapt_steps * budget.ecb_step(COSTS, work)
    seconds += (found.warmup_steps + found.head_start_steps) * 36 * COSTS.cnn_learns
    assert 0.75 < seconds * budget.OVERHEAD / (60 * minutes) <= 1


def test_small_images_are_not_enlarged_and_the_users_choices_stand():
    assert plan(600, budget.rungs(64, None, None)).rung[:2] == (budget.SMALL, 56)
    assert plan(600, budget.rungs(64, "mine", 96)).rung[:2] == ("mine", 96)
