import hashlib
from dataclasses import replace

import numpy as np
import pytest

from fastecb.data_pipeline.plan import MAGNITUDES, Planner
from fastecb.data_pipeline.views import ALL_VIEWS, PAPER_VIEWS, Augmentation, is_labeled
from fastecb.kernels.augment.operations import Operation
from tests.data_pipeline.feeds import WARMUP
from tests.data_pipeline.tasks import load_splits


def columns(plan):
    """Every array of a plan, with the source's and the labelled target's rows apart."""
    labeled = [
        half for array in (plan.labeled, plan.labels, plan.crops["labeled"]) for half in np.split(array, 2)
    ]
    strong = [plan.crops["strong"], *plan.distortions["strong"]]
    return [*labeled, plan.unlabeled, plan.crops["weak"], *strong]


def test_a_plan_depends_on_the_seed_stage_and_step_alone(splits):
    planner = Planner(splits, 1, 8, 224)
    in_order = [columns(planner.plan(step)) for step in range(9)]
    for step in (8, 2, 5):
        np.testing.assert_equal(columns(Planner(splits, 1, 8, 224).plan(step)), in_order[step])
    others = (
        Planner(splits, 1, 8, 224, **WARMUP).plan(0),
        planner.plan(1),
        Planner(splits, 2, 8, 224).plan(0),
    )
    for other in map(columns, others):
        assert not np.array_equal(other[0], in_order[0][0])
        assert not np.array_equal(other[4], in_order[0][4])


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("stage", [WARMUP, {}])
def test_ranks_share_out_the_one_plan(splits, ranks, stage):
    for step in (0, 7):
        shares = [
            columns(Planner(splits, 1, 8, 224, rank, ranks, **stage).plan(step)) for rank in range(ranks)
        ]
        joined = [np.concatenate(parts) for parts in zip(*shares, strict=True)]
        np.testing.assert_equal(joined, columns(Planner(splits, 1, 8, 224, **stage).plan(step)))


def test_a_set_is_read_without_replacement_and_then_reshuffled(splits):
    planner = Planner(splits, 1, 8, 224, **WARMUP)
    first, second = np.reshape([planner.plan(step).labeled[:8] for step in range(6)], (2, 24))
    assert len(splits.source) == 27
    assert len(set(first)) == len(set(second)) == 24
    assert set(first) != set(second)


def test_a_set_smaller_than_the_batch_is_repeated_evenly(splits):
    assert sorted(np.bincount(Planner(splits, 1, 8, 224).plan(3).labels[8:])) == [2, 3, 3]


def test_rows_come_from_their_own_sets_with_their_own_labels(splits):
    planner = Planner(splits, 1, 8, 224)
    plan = planner.plan(4)
    paths = [splits.paths[number] for number in (*plan.labeled, *plan.unlabeled)]
    for start, images in ((0, splits.source), (8, splits.labeled_target), (16, splits.unlabeled)):
        assert set(paths[start : start + 8]) <= set(images.paths)
    assert [splits.classes[label] for label in plan.labels] == [path.parent.name for path in paths[:16]]
    assert [len(Planner(splits, 1, 8, 224, **WARMUP).plan(4).images(view)) for view in PAPER_VIEWS] == [
        16,
        0,
        0,
    ]


def test_draws_span_the_papers_ranges(splits):
    plan = Planner(splits, 1, 4096, 224).plan(0)
    strong = plan.distortions["strong"]
    np.testing.assert_allclose(
        np.bincount(strong.operations.ravel()) / strong.operations.size, [1 / 14] * 14, rtol=0.1
    )
    papers = dict.fromkeys(("BRIGHTNESS", "COLOUR", "CONTRAST", "SHARPNESS"), (0.05, 0.95))
    papers |= dict.fromkeys(("SHEAR_X", "SHEAR_Y", "TRANSLATE_X", "TRANSLATE_Y"), (-0.3, 0.3))
    papers |= {"POSTERIZE": (4, 8), "SOLARIZE": (0, 256), "ROTATE": (-30, 30)}
    assert len(papers) == len(MAGNITUDES)
    for name, (low, high) in papers.items():
        drawn = strong.magnitudes[strong.operations == Operation[name]]
        np.testing.assert_allclose([drawn.min(), drawn.max()], [low, high], atol=(high - low) / 100)
    np.testing.assert_allclose(strong.cutouts.max(axis=0), [0.5, 1, 1], rtol=0.01)
    for crops in plan.crops.values():
        assert (crops.min(axis=0).tolist(), crops.max(axis=0).tolist()) == ([0, 0, 0], [1, 32, 32])
    assert not np.array_equal(plan.crops["weak"], plan.crops["strong"])


@pytest.mark.parametrize(
    ("shots", "stage", "rank", "ranks", "expected"),
    [
        (1, {}, 0, 1, "693d1c2d85d483a8"),
        (1, WARMUP, 0, 1, "5d280e5e62cad109"),
        (1, {}, 1, 2, "28900afe68abe82b"),
        (0, {}, 0, 1, "f4a90fb49b32f6bd"),
        (0, WARMUP, 3, 4, "269cbbd5a1d0c163"),
    ],
)
def test_default_plans_are_those_that_format_1_runs_drew(root, shots, stage, rank, ranks, expected):
    planner, digest = (
        Planner(load_splits(root, None, "a", "b", shots, 1), 3, 8, 224, rank, ranks, **stage),
        hashlib.sha256(),
    )
    for step in (0, 1, 7, 49999):
        plan = planner.plan(step)
        for array in (
            plan.labeled,
            plan.labels,
            plan.unlabeled,
            *plan.crops.values(),
            *plan.distortions["strong"],
        ):
            digest.update(array.tobytes())
    assert digest.hexdigest()[:16] == expected


def test_a_pooled_stage_draws_as_if_all_three_sets_were_the_source(splits):
    weights = np.arange(len(splits.pooled)) % 4
    options = {"rationed": True, **WARMUP}
    as_one = replace(splits, source=splits.pooled, labeled_target=splits.source.take(np.arange(0)))
    expected = Planner(as_one, 1, 8, 28, weights={"source": weights}, **options).plan(5)
    plan = Planner(splits, 1, 8, 28, pooled=True, weights={"pooled": weights}, **options).plan(5)
    np.testing.assert_equal(vars(plan), vars(expected))
    assert weights[plan.labeled_indices].all()


def draws_of(plan, view):
    return [plan.crops[view], *plan.distortions.get(view, ())]


def test_each_view_has_draws_of_its_own_whatever_else_is_asked_for(splits):
    planner = Planner(splits, 1, 8, 224)
    together = planner.plan(2, ALL_VIEWS[::-1])
    for view in ALL_VIEWS:
        np.testing.assert_equal(draws_of(planner.plan(2, [view]), view), draws_of(together, view))
        assert len(together.crops[view]) == (16 if is_labeled(view) else 8)
    random_crops = [crops for view, crops in together.crops.items() if "plain" not in view]
    sets = [rows.tobytes() for crops in random_crops for rows in crops.reshape(-1, 8, 3)]
    assert len(set(sets)) == len(sets) == 24
    assert len({drawn.operations[:8].tobytes() for drawn in together.distortions.values()}) == 8


@pytest.mark.parametrize("ranks", [2, 8])
def test_further_views_weighted_rows_and_draws_are_the_same_on_any_number_of_ranks(splits, ranks):
    def by_set(rank, ranks):
        weights = {"source": np.arange(27), "unlabeled": np.arange(15) % 3}
        plan = Planner(splits, 1, 8, 224, rank, ranks, weights=weights, draws=3).plan(5, ALL_VIEWS)
        arrays = [plan.labeled_indices, plan.unlabeled_indices, plan.draws]
        arrays += [array for view in ALL_VIEWS for array in draws_of(plan, view)]
        return [rows for array in arrays for rows in np.split(array, len(array) * ranks // 8)]

    shares = [by_set(rank, ranks) for rank in range(ranks)]
    np.testing.assert_equal([np.concatenate(parts) for parts in zip(*shares, strict=True)], by_set(0, 1))


def test_indices_number_each_set_with_the_labelled_target_after_the_source(splits):
    plan = Planner(splits, 1, 8, 224).plan(4)
    labeled = splits.source.paths + splits.labeled_target.paths
    assert [labeled[index] for index in plan.labeled_indices] == [splits.paths[n] for n in plan.labeled]
    unlabeled = [splits.unlabeled.paths[index] for index in plan.unlabeled_indices]
    assert unlabeled == [splits.paths[number] for number in plan.unlabeled]


def test_draws_are_uniform_and_stay_inside_the_unit_interval_in_float32(splits):
    planner = Planner(splits, 1, 4096, 224, draws=25)
    draws = planner.plan(0).draws
    assert np.array_equal(draws.astype(np.float32), draws)
    assert 0 < draws.min() < draws.max() < 1
    np.testing.assert_allclose(np.histogram(draws, 10, (0, 1))[0], draws.size / 10, rtol=0.05)
    assert not np.array_equal(planner.plan(1).draws, draws)
    assert not np.array_equal(Planner(splits, 1, 4096, 224, draws=25, **WARMUP).plan(0).draws, draws)


def test_each_setting_changes_its_own_draws_alone(splits):
    def drawn(view, **settings):
        planner = Planner(splits, 1, 256, 224, augmentation=Augmentation(**settings))
        return draws_of(planner.plan(0, [view]), view)

    for view in ("strong", "labeled_strong2"):
        crops, operations, magnitudes, cutouts = drawn(view)
        np.testing.assert_equal(drawn(view, flip=False), [crops * (0, 1, 1), operations, magnitudes, cutouts])
        centred = crops * (1, 0, 0) + (0, 16, 16)
        np.testing.assert_equal(drawn(view, crop=False), [centred, operations, magnitudes, cutouts])
        np.testing.assert_equal(
            drawn(view, cutout=0.25), [crops, operations, magnitudes, cutouts * (0.5, 1, 1)]
        )
        chosen = drawn(view, operations=["rotate", "colour"])[1]
        assert set(chosen.ravel()) == {Operation.ROTATE, Operation.COLOUR}
