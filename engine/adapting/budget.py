"""The teacher, the image size and the steps that fit a time budget."""

from typing import Any, NamedTuple

from fastecb.engine.adapting.timing import Costs
from fastecb.engine.evaluation.selector import SAMPLE
from fastecb.engine.stages.distillation import Distillation

BATCHES_PER_STEP = Distillation.drawing.batches
SMALL, BASE = "vit_small_patch14_dinov2.lvd142m", "vit_base_patch14_dinov2.lvd142m"
# Time per image on a CPU, over the small one's.
TEACHER_COSTS = {SMALL: 1.0, BASE: 3.5}
PATCH, SMALLEST = 14, 56


class Rung(NamedTuple):
    teacher: str
    image_size: int
    # The budget must leave this many steps to teach in, or the rung below is better.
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
# What the timing leaves out: decoding, updates, checkpoints and starting up.
OVERHEAD = 1.2
# A head start gains little after this many passes over the target, and needs some steps whatever its size.
PASSES, ENOUGH_STEPS, FEWEST_STEPS = 10, 400, 20
SUPERVISED_SHARE = 0.15
FEWEST_ADAPT_STEPS, MOST_ADAPT_STEPS = 40, 50_000
VALIDATIONS = 4
# With fewer steps than this between them, validations would cost as much as the steps.
FEWEST_BETWEEN_VALIDATIONS = 20


class Work(NamedTuple):
    """Counts of images."""

    to_read: int  # By the teacher.
    shots: int
    unlabeled: int
    scored: int  # Validation and test.
    batch_size: int


class Plan(NamedTuple):
    rung: Rung
    warmup_steps: int
    head_start_steps: int
    adapt_steps: int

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


def choose_plan(ladder: list[Rung], timed: Rung, costs: Costs, work: Work, seconds: float) -> Plan:
    """`costs` are those of `timed`. The lowest rung and the fewest steps are taken even if they overrun."""
    seconds /= OVERHEAD

    def costs_of(rung: Rung) -> Costs:
        area = (rung.image_size / timed.image_size) ** 2
        return costs.scaled(
            area * TEACHER_COSTS.get(rung.teacher, 1) / TEACHER_COSTS.get(timed.teacher, 1), area
        )

    def fits(rung: Rung) -> bool:
        own = costs_of(rung)
        is_read_in_time = work.to_read * own.vit_reads <= MOST_FOR_READING * seconds
        return is_read_in_time and time_for_steps(own, work, seconds) >= rung.fewest_steps * taught_step(
            own, work
        )

    rung = next(filter(fits, reversed(ladder)), ladder[0])
    return _divided(rung, costs_of(rung), work, seconds)


def _judging(costs: Costs, work: Work) -> float:
    return (min(SAMPLE, work.unlabeled) + work.scored) * costs.cnn_reads


def time_for_steps(costs: Costs, work: Work, seconds: float) -> float:
    """What is left after the teacher's reading, the scoring of the warm-up's stages and the verdict."""
    return (
        seconds
        - work.to_read * costs.vit_reads
        - 2 * _judging(costs, work)
        - work.unlabeled * costs.cnn_reads
    )


def taught_step(costs: Costs, work: Work) -> float:
    return BATCHES_PER_STEP * work.batch_size * costs.cnn_learns


def ecb_step(costs: Costs, work: Work) -> float:
    """From the passes in `methods/ecb.py`, where learning costs a ViT three readings."""
    labeled = 2 if work.shots else 1
    vit, cnn_learns, cnn_reads = 4 * labeled + 4, 2 * labeled + 10, 2 * labeled + 2
    return work.batch_size * (
        vit * costs.vit_reads + cnn_learns * costs.cnn_learns + cnn_reads * costs.cnn_reads
    )


def _divided(rung: Rung, costs: Costs, work: Work, seconds: float) -> Plan:
    """The head start has first call on the time, and ECB gets the rest if that is worth having."""
    left, step = time_for_steps(costs, work, seconds), taught_step(costs, work)
    wanted = max(ENOUGH_STEPS, PASSES * (work.shots + work.unlabeled) // (BATCHES_PER_STEP * work.batch_size))
    judging = (VALIDATIONS + 1) * _judging(costs, work) + work.scored * costs.vit_reads
    adapt_steps = int((left - wanted * step - judging) / ecb_step(costs, work))
    if adapt_steps < FEWEST_ADAPT_STEPS:
        wanted, adapt_steps = max(FEWEST_STEPS, int(left / step)), 0
    supervised = round(SUPERVISED_SHARE * wanted)
    return Plan(rung, supervised, wanted - supervised, min(adapt_steps, MOST_ADAPT_STEPS))
