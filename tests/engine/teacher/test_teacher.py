"""The teacher's parts, on made-up features, against plain references."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_mutual_info_score, roc_auc_score

from fastecb.engine.teacher import neighbours, probe
from fastecb.engine.teacher.clusters import adjusted_mutual_information, k_means
from fastecb.engine.teacher.features import FeatureCache
from fastecb.engine.teacher.labeling import label_target
from fastecb.engine.teacher.probe import Labeled, Probe
from fastecb.engine.teacher.suggestions import worth_labeling
from fastecb.engine.teacher.variants import Task

CLASSES, WIDTH = 8, 32
AXES = torch.eye(WIDTH, dtype=torch.float64)


def blobs(counts, seed, shift=0.0, noise=0.12):
    """A class lies along its own axis."""
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    scatter = torch.randn(len(labels), WIDTH, generator=torch.Generator().manual_seed(seed), dtype=AXES.dtype)
    return Labeled(AXES[labels] + noise * scatter + shift, labels)


def task_for(target, shots=slice(0)):
    given = Labeled(target.features[shots], target.labels[shots])
    return Task.of(blobs([12] * CLASSES, 0), given, target.features, CLASSES)


def accuracy(task, labels, variant):
    return float((label_target(task, variant).probabilities.argmax(1) == labels).double().mean())


@pytest.mark.parametrize("block", [1, 200, 10**6])
def test_the_graph_spreads_as_a_dense_one_does(monkeypatch, block):
    monkeypatch.setattr(neighbours, "BLOCK_ENTRIES", block)
    features, labels = blobs([15] * 4, 1, noise=0.3)
    features, values = F.normalize(features), F.one_hot(labels).double()
    cosines, nearest = (features @ features.T).fill_diagonal_(-2).topk(10)
    dense = torch.zeros(60, 60, dtype=torch.float64).scatter(1, nearest, cosines.clamp(min=0) ** 3)
    dense, expected = F.normalize(dense + dense.T, 1), values
    for _ in range(10):
        expected = torch.cat([values[:5], (0.8 * dense @ expected + 0.2 * values)[5:]])
    torch.testing.assert_close(neighbours.Graph(features).spread(values, held=5), expected, rtol=0, atol=1e-9)


def test_no_block_of_similarities_grows_with_the_square(monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK_ENTRIES", 1000)
    features = torch.ones(300, 2)
    sizes = [block.numel() for _, block in neighbours.similarities(features, features)]
    assert max(sizes) <= 1000 and sum(sizes) == 300**2


def test_the_probe_is_logistic_regression_with_groups_that_weigh_alike():
    many, few = (
        Labeled(F.normalize(x), y) for x, y in (blobs([20] * 3, 0, noise=0.4), blobs([2] * 3, 1, 0.3))
    )
    features = probe.LOGIT_SCALE * torch.cat([many.features, few.features])
    weights = [0.5 / 60] * 60 + [0.5 / 6] * 6
    reference = LogisticRegression(C=0.5 / probe.PENALTY, fit_intercept=False, tol=1e-9, max_iter=1000)
    reference.fit(features, torch.cat([many.labels, few.labels]), weights)
    expected = reference.predict_proba(features[:60])
    np.testing.assert_allclose(Probe([many, few], 3)(many.features), expected, atol=2e-3)


@pytest.mark.parametrize("kept", [0.0, 0.5, 1.0])
def test_adjusted_mutual_information_is_scikit_learns(kept):
    random = np.random.default_rng(0)
    first = random.integers(20, size=500)
    second = np.where(random.random(500) < kept, (first + 3) % 20, random.integers(20, size=500))
    found = adjusted_mutual_information(torch.tensor(first), torch.tensor(second))
    assert found == pytest.approx(adjusted_mutual_info_score(first, second), abs=0.01)


def test_k_means_ends_with_each_centre_at_its_members_mean():
    features = F.normalize(blobs([20] * 5, 0).features)
    centres, members = k_means(features, 5)
    means = torch.stack([features[members == cluster].mean(0) for cluster in range(5)])
    torch.testing.assert_close(centres, F.normalize(means))
    assert torch.equal(members, (features @ centres.T).argmax(1))


@pytest.mark.parametrize(
    ("counts", "shift", "wrong"), [([20] * CLASSES, 1.2 * AXES[0], "plain"), ([150, 12, 12], 0.0, "centred")]
)
def test_the_variant_is_chosen_to_suit_the_target(counts, shift, wrong):
    target = blobs(counts, 1, shift)
    task = task_for(target)
    assert accuracy(task, target.labels, "auto") > 0.95 > 0.9 > accuracy(task, target.labels, wrong)


@pytest.mark.gpu
def test_a_gpu_labels_as_a_cpu_does():
    task = task_for(blobs([4] * CLASSES, 1), slice(2))
    on_gpu = Task(*(Labeled(x.cuda(), y.cuda()) for x, y in task[:2]), task.unlabeled.cuda(), CLASSES)
    expected, found = label_target(task, "shifted"), label_target(on_gpu, "shifted")
    torch.testing.assert_close(found[:3], expected[:3], check_device=False, rtol=0, atol=1e-6)


def test_hard_images_of_known_classes_are_taught():
    assert label_target(task_for(blobs([40] * CLASSES, 1, noise=0.45))).is_far.double().mean() < 0.02


@pytest.mark.parametrize("seed", [1, 2])
def test_images_of_no_class_are_left_out(seed):
    target = blobs([20] * (CLASSES + 3), seed)
    found, is_unknown = label_target(task_for(target)), target.labels >= CLASSES
    assert roc_auc_score(is_unknown, found.open_set_scores) > 0.99
    assert found.is_far[is_unknown].double().mean() > 0.8 and not found.is_far[~is_unknown].any()


@pytest.mark.parametrize("features", [AXES[:1], AXES[:2], AXES[:1].expand(30, -1)])
def test_a_tiny_or_uniform_target_gets_probabilities(features):
    found = label_target(task_for(Labeled(features, torch.zeros(len(features), dtype=torch.int64))))
    torch.testing.assert_close(found.probabilities.sum(1), torch.ones(len(features), dtype=torch.float64))
    assert not found.is_far.all()


def test_suggestions_go_to_the_large_groups_that_have_no_label():
    features, labels = blobs([40, 10, 30, 20], 0, noise=0.01)
    assert labels[1:][worth_labeling(features[:1], features[1:], 3)].tolist() == [2, 3, 1]
    assert len(set(worth_labeling(features[:0], AXES[[0, 0, 0, 0, 1]], 4).tolist())) == 4


def test_the_cache_knows_images_by_content_and_teachers_by_weight(tmp_path):
    def cache(weight=1.0, size=32):
        return FeatureCache(tmp_path, {"weights": weight, "image_size": size})

    cache().remember(np.array([3, 7]), torch.tensor([[1.0, 2], [3, 4]]))
    features, found = cache().recall(np.array([5, 7]), 2, torch.float32)
    assert found.tolist() == [False, True] and features[1].tolist() == [3, 4]
    for other in (cache(weight=2.0), cache(size=64)):
        assert not other.recall(np.array([7]), 2, torch.float32)[1].any()
    (part,) = cache().folder.iterdir()
    part.write_bytes(part.read_bytes()[:-1] + b"\x01")
    assert not cache().recall(np.array([7]), 2, torch.float32)[1].any()
