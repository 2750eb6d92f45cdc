"""The teacher, the image size and the steps that fit a time budget."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from fastecb.engine.stages.distillation import SOURCE_SHARE
from fastecb.engine.training.dry_run import Cost

SMALL, BASE = "vit_small_patch14_dinov2.lvd142m", "vit_base_patch14_dinov2.lvd142m"
# Time per image on a CPU, over the small one's.
TEACHER_COSTS = {SMALL: 1.0, BASE: 3.5}
PATCH, SMALLEST = 14, 56


class Rung(NamedTuple):
    teacher: str
    image_size: int
    # The budget must leave this many steps to distil in, or the rung below is better.
    fewest_steps: int = 0


USUAL = Rung(SMALL, 112, 200)
LADDER = (
    Rung(SMALL, SMALLEST),
    Rung(SMALL, 84, 200),
    USUAL,
    Rung(BASE, 112, 150),
    Rung(BASE, 168, 500),
    Rung(BASE, 224, 800),
)
MOST_FOR_READING = 0.6
# What the dry run leaves out: decoding, checkpoints and starting up.
OVERHEAD = 1.2
# Distillation gains little after this many passes over the target, and needs some steps whatever its size.
PASSES, ENOUGH_STEPS, FEWEST_STEPS = 10, 400, 20
SUPERVISED_SHARE = 0.15
FEWEST_ADAPT_STEPS, MOST_ADAPT_STEPS = 40, 50_000
VALIDATIONS = 4
# With fewer steps than this between them, validations would cost as much as the steps.
FEWEST_BETWEEN_VALIDATIONS = 20


class Work(NamedTuple):
    """Counts of images."""

    to_read: int  # By the teacher.
    target: int
    per_step: int  # Of distillation.
    # Outside the steps: whatever the plan, and for adaptation.
    scored: float
    scored_in_adaptation: float
    cached: int = 0  # Of `to_read`, for the teacher and size that were timed.


class Costs(NamedTuple):
    """The teacher's seconds per image, and distillation's."""

    reading: float
    distilling: Cost

    def time_for_steps(self, work: Work, seconds: float) -> float:
        return seconds - work.to_read * self.reading - work.scored * self.distilling.image


class Plan(NamedTuple):
    rung: Rung
    warmup_steps: int
    head_start_steps: int
    adapt_steps: int
    # The seconds by which even the fewest steps pass the budget.
    overrun: float = 0.0

    def settings(self) -> dict[str, Any]:
        between = max(FEWEST_BETWEEN_VALIDATIONS, -(-self.adapt_steps // VALIDATIONS))
        longest = max(self.warmup_steps + self.head_start_steps, self.adapt_steps)
        return {
            "model.vit": self.rung.teacher,
            "data.image_size": self.rung.image_size,
            "schedule.warmup_steps": self.warmup_steps,
            "schedule.head_start_steps": self.head_start_steps,
            "schedule.adapt_steps": self.adapt_steps,
            "schedule.eval_every": between if self.adapt_steps else max(1, longest // VALIDATIONS),
            "schedule.checkpoint_every": max(25, longest // 10),
            "schedule.log_every": max(10, longest // 40),
        }


def rungs(image_side: float, teacher: str | None, image_size: int | None) -> list[Rung]:
    """Those that leave what the user set, and do not enlarge images of that side by a whole patch.

    On small images a larger teacher knows little more, and would only take ECB's time.
    """
    largest = max(SMALLEST, int(image_side) // PATCH * PATCH)
    return [
        Rung(teacher or rung.teacher, image_size or min(rung.image_size, largest), rung.fewest_steps)
        for rung in (LADDER if largest >= USUAL.image_size else LADDER[: LADDER.index(USUAL) + 1])
    ]


def choose_plan(
    ladder: list[Rung],
    timed: Rung,
    costs: Costs,
    adapting: Callable[[Rung], Cost],
    work: Work,
    seconds: float,
) -> Plan:
    """`costs` are those of `timed`. The lowest rung and the fewest steps are taken even if they overrun.

    Distillation has first call on the time. `adapting` is slow, so it is asked only if there is some left.
    """
    seconds /= OVERHEAD
    one_pass = work.target / (work.per_step * (1 - SOURCE_SHARE) * (1 - SUPERVISED_SHARE))
    fewest = max(FEWEST_STEPS, math.ceil(one_pass))

    def costs_of(rung: Rung) -> Costs:
        area, (step, image, _) = (rung.image_size / timed.image_size) ** 2, costs.distilling
        larger = TEACHER_COSTS.get(rung.teacher, 1) / TEACHER_COSTS.get(timed.teacher, 1)
        unread = 1 - work.cached / work.to_read if rung == timed else 1
        return Costs(costs.reading * area * larger * unread, Cost(step * area, image * area))

    def fits(rung: Rung) -> bool:
        own = costs_of(rung)
        is_read_in_time = work.to_read * own.reading <= MOST_FOR_READING * seconds
        needed = max(fewest, rung.fewest_steps) * own.distilling.step
        return is_read_in_time and own.time_for_steps(work, seconds) >= needed

    rung = next(filter(fits, reversed(ladder)), ladder[0])
    left, step = costs_of(rung).time_for_steps(work, seconds), costs_of(rung).distilling.step
    wanted, adapt_steps = max(ENOUGH_STEPS, PASSES * work.target // work.per_step), 0
    if (spare := left - wanted * step) >= FEWEST_ADAPT_STEPS * step:
        cost = adapting(rung)
        adapt_steps = int((spare - work.scored_in_adaptation * cost.image) / cost.step)
    if adapt_steps < FEWEST_ADAPT_STEPS:
        wanted, adapt_steps = max(fewest, int(left / step)), 0
    supervised = round(SUPERVISED_SHARE * wanted)
    overrun = OVERHEAD * max(0, fewest * step - left)
    return Plan(rung, supervised, wanted - supervised, min(adapt_steps, MOST_ADAPT_STEPS), overrun)
