import itertools

import pytest

from fastecb.engine.adapting import budget
from fastecb.engine.training.dry_run import Cost

COSTS, ADAPTING = budget.Costs(0.02, Cost(1.0, 0.008)), Cost(8.0, 0.028)
WORK = budget.Work(3600, 2793, 36, 4750, 5120)
PHOTOS = budget.rungs(300, None, None)


def plan(minutes, ladder=PHOTOS, work=WORK, adapting=lambda rung: ADAPTING):
    return budget.choose_plan(ladder, ladder[2], COSTS, adapting, work, 60 * minutes)


def test_more_time_never_gives_a_lesser_teacher():
    places = [PHOTOS.index(plan(minutes).rung) for minutes in (0.01, 1, 4, 10, 15, 45, 90, 600)]
    assert places == sorted(places) and (places[0], places[3], places[-1]) == (0, 3, len(PHOTOS) - 1)


@pytest.mark.parametrize(("minutes", "images"), list(itertools.product((8, 15, 90), (100, 2700))))
def test_the_steps_fill_the_budget_and_no_more(minutes, images):
    work = WORK._replace(to_read=images + 800, target=images, scored=3 * images, scored_in_adaptation=images)
    found = plan(minutes, budget.rungs(300, budget.SMALL, 112), work)
    seconds = work.to_read * COSTS.reading + found.adapt_steps * ADAPTING.step
    seconds += (found.warmup_steps + found.head_start_steps) * COSTS.distilling.step
    assert 0.75 < seconds * budget.OVERHEAD / (60 * minutes) <= 1


def test_adaptation_is_timed_only_where_it_may_fit():
    assert plan(10, adapting=pytest.fail).adapt_steps == 0 < plan(600).adapt_steps


def test_small_images_are_not_enlarged_and_the_users_choices_stand():
    assert plan(600, budget.rungs(64, None, None)).rung[:2] == (budget.SMALL, 56)
    assert plan(600, budget.rungs(64, "mine", 96)).rung[:2] == ("mine", 96)


@pytest.mark.parametrize(("minutes", "images"), list(itertools.product((0.1, 2, 8, 90), (100, 2700, 90_000))))
def test_a_plan_draws_every_target_image_or_says_that_it_overruns(minutes, images):
    found = plan(minutes, work=WORK._replace(to_read=images, target=images, scored=images))
    assert found.head_start_steps * WORK.per_step * 0.8 >= 0.98 * images
    assert not plan(
        minutes + found.overrun / 59, work=WORK._replace(to_read=images, target=images, scored=images)
    ).overrun
