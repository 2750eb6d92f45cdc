import numpy as np
import pytest

from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.plan import Planner
from fastecb.data_pipeline.samplers import Rationed, Weighted
from tests.data_pipeline.tasks import load_splits


@pytest.mark.parametrize("scale", [1, 1e307, 1e-310])
def test_images_are_drawn_in_proportion_to_their_weights(scale):
    weights = np.array([0, 5, 0, 0, 10, 15, 10, 0])
    counts = np.bincount(Weighted("source", weights * scale, 8).rows((1,), 0, 40_000), minlength=8)
    np.testing.assert_allclose(counts, weights * 1000, rtol=0.05)


@pytest.mark.parametrize("seed", range(8))
def test_each_rationed_pass_draws_every_image_its_share_to_within_one(seed):
    random = np.random.default_rng(seed)
    weights, batch = random.integers(0, 4, 50) * random.random(50), int(random.integers(2, 70))
    sampler, steps = Rationed("source", weights, 50), -(-np.count_nonzero(weights) // batch)
    draws = np.reshape([sampler.rows((seed,), step, batch) for step in range(400 * steps)], (400, -1))
    counts = np.array([np.bincount(one, minlength=50) for one in draws])
    shares = steps * batch * weights / weights.sum()
    assert (abs(counts - shares) < 1).all() and not counts[:, weights == 0].any()
    np.testing.assert_allclose(counts.mean(0), shares, atol=0.12)
    assert (np.diff(draws) < 0).any(1).all()  # shuffled


def test_a_weighted_set_depends_on_the_seed_stage_and_step_and_leaves_the_others_alone(splits):
    def rows(seed=1, stream=1, step=3):
        return (
            Planner(splits, seed, 8, 28, weights={"source": np.ones(27)}, stream=stream)
            .plan(step)
            .labeled.tolist()
        )

    assert rows() == rows()
    assert all(other[:8] != rows()[:8] for other in (rows(seed=2), rows(stream=0), rows(step=4)))
    assert rows()[8:] == Planner(splits, 1, 8, 28).plan(3).labeled[8:].tolist()


def test_a_planner_keeps_the_weights_that_it_was_given(splits):
    weights = {"source": np.eye(27)[4], "labeled_target": np.eye(3)[2], "unlabeled": np.eye(15)[14]}
    planner = Planner(splits, 1, 2, 28, weights=weights)
    weights["source"][:] = 1
    plan = planner.plan(0)
    assert (plan.labeled_indices.tolist(), plan.unlabeled_indices.tolist()) == ([4, 4, 29, 29], [14, 14])


def test_a_set_with_no_images_takes_its_empty_weights(root):
    planner = Planner(
        load_splits(root, None, "a", "b", 0, 1), 1, 4, 28, weights={"labeled_target": np.ones(0)}
    )
    assert len(planner.plan(0).labeled) == 4


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("source", np.ones(26), r"source have shape \(26,\).*\(27,\)"),
        ("source", np.ones((27, 1)), "one per image"),
        ("labeled_target", [1, -1, 1], "image 1 has -1"),
        ("labeled_target", [1, 1, np.nan], "image 2 has nan"),
        ("labeled_target", [np.inf, 1, 1], "image 0 has inf"),
        ("unlabeled", np.zeros(15), "unlabeled are all zero"),
        ("target", np.ones(24), "no set 'target'"),
    ],
)
def test_weights_that_cannot_be_drawn_by_are_refused(splits, name, weights, message):
    with pytest.raises(InputError, match=message):
        Planner(splits, 1, 4, 28, weights={name: weights})
