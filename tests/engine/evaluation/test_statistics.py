"""Intervals and decision rules, on simulated labels whose truth is known."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn import metrics

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.evaluation.calibration import checked_request, fit_rule
from fastecb.engine.evaluation.comparison import by_labels, without_held_out_labels
from fastecb.engine.evaluation.metrics import assess, interval, mean_cost


@pytest.mark.parametrize("count", [20, 50, 200])
def test_the_interval_holds_the_true_accuracy(count):
    bounds = np.array([interval(right, count) for right in range(count + 1)])
    for accuracy in (0.3, 0.5, 0.72, 0.8, 0.9, 0.97, 0.995):
        low, high = bounds[np.random.default_rng(count).binomial(count, accuracy, 1000)].T
        assert ((low <= 100 * accuracy) & (100 * accuracy <= high)).mean() >= 0.93
        assert (high - low).mean() < 220 / count**0.5


@pytest.mark.parametrize("seed", range(5))
def test_the_figures_are_scikit_learns(seed):
    random, names = np.random.default_rng(seed), ["a", "b", "c", "d"]
    labels, decisions = random.integers(3, size=60), random.integers(5, size=60)
    found = assess(labels, decisions, names, [*names, "unknown"], "", "given", {"a": 7})
    assert found["confusion"] == metrics.confusion_matrix(labels, decisions, labels=range(5))[:4].tolist()
    precision, recall, _, sizes = metrics.precision_recall_fscore_support(
        labels, decisions, labels=range(3), average=None
    )
    for key, expected in (("precision", 100 * precision), ("recall", 100 * recall), ("images", sizes)):
        assert [found["classes"][name][key] for name in "abc"] == pytest.approx(expected)
    assert found["classes"]["d"]["recall"] is None and found["class_mean"] == pytest.approx(
        100 * recall.mean()
    )
    assert found["majority"] == pytest.approx(100 * stats.mode(labels).count / 60)
    costs = np.array([7, 1, 1, 1])
    cheapest = min(mean_cost(labels, np.full(60, answer), costs) for answer in range(4))
    assert found["constant_cost"] == pytest.approx(cheapest)


def draw(random, count, mix):
    """Labels, true probabilities, an overconfident and biased model's logits, and skewed open-set scores."""
    labels = random.choice(len(mix), count, p=mix)
    evidence = 1.5 * (random.normal(size=(count, len(mix))) + 1.5 * np.eye(len(mix))[labels])
    scores = random.gamma(4, 0.02, count) * np.where(labels == 0, 1.5, 1)
    return labels, special.softmax(evidence + np.log(mix), 1), 4 * evidence - 5 * np.eye(len(mix))[0], scores


def fitted(random, count, mix, cost=None, recall=None):
    names = "abcd"[: len(mix)]
    labels, _, logits, scores = draw(random, count, mix)
    return fit_rule(logits, scores, labels, names, checked_request(names, cost or {}, recall or {}, 0.01))


def applied(rule, logits, scores):
    return [each.numpy() for each in rule.apply(torch.tensor(logits), torch.tensor(scores))]


@pytest.mark.parametrize(
    ("mix", "count", "recall"), [((0.3, 0.7), 170, 0.9), ((0.4, 0.1, 0.2, 0.3), 70, 0.8)]
)
def test_a_recall_is_reached_on_new_images(mix, count, recall):
    random, reached = np.random.default_rng(0), []
    for _ in range(100):
        rule = fitted(random, count, mix, recall={"a": recall})
        labels, _, logits, scores = draw(random, 2000, mix)
        decisions = applied(rule, logits, scores)[1]
        reached.append([(decisions[labels == 0] == 0).mean(), (decisions[labels > 0] > 0).mean()])
    recalls, kept = np.array(reached).T
    assert (recalls >= recall).mean() >= 0.9 and kept.mean() > 0.5


@pytest.mark.parametrize("mix", [(0.3, 0.7), (0.1, 0.3, 0.3, 0.3)])
def test_a_cost_rule_is_nearly_the_best_and_its_probabilities_are_true(mix):
    random, costs = np.random.default_rng(0), np.array([10, 1, 1, 1][: len(mix)])
    rule = fitted(random, 400, mix, cost={"a": 10})
    labels, true, logits, scores = draw(random, 20_000, mix)
    probabilities, decisions = applied(rule, logits, scores)
    best, likeliest = (mean_cost(labels, each.argmax(1), costs) for each in (true * costs, logits))
    assert mean_cost(labels, decisions, costs) < 1.2 * best < likeliest
    assert abs(probabilities - true).mean() < 0.03 < abs(special.softmax(logits, 1) - true).mean()
    assert 0 < (decisions == len(mix)).mean() < 0.02 and rule.farthest[0] > rule.farthest[1]
    assert (applied(rule, logits, scores + 1)[1] == len(mix)).all()


@pytest.mark.parametrize(
    ("labels", "asked", "message"),
    [
        (
            [0] * 10 + [1] * 40,
            ({}, {"a": 0.95}),
            "at least 66 labelled images of it, and there are 10.*330 labels",
        ),
        ([0] * 4 + [1] * 40, ({"a": 10}, {}), "at least 5 labelled images of it"),
        ([0, 1] * 9, ({}, {}), "at least 20 labelled images"),
        ([0] * 30 + [1], ({}, {}), "other classes than a"),
        ([], ({"c": 2}, {}), "no class c"),
        ([], ({"a": float("nan")}, {}), "cost of a"),
        ([], ({}, {"a": 95}), "as 0.95 does"),
        ([], ({"a": 2}, {"b": 0.9}), "costs, or the recall of one class"),
    ],
)
def test_what_cannot_be_promised_is_refused(labels, asked, message):
    with pytest.raises(InputError, match=message):
        fit_rule(
            np.zeros((len(labels), 2)), None, np.array(labels), "ab", checked_request("ab", *asked, 0.01)
        )


@pytest.mark.parametrize("count", [30, 300])
def test_about_the_share_that_is_asked_for_is_unknown(count):
    random = np.random.default_rng(0)
    scores = draw(random, 20_000, (0.5, 0.5))[3]
    shares = [(scores > fitted(random, count, (0.5, 0.5)).farthest[0]).mean() for _ in range(30)]
    assert 0.002 < np.mean(shares) < 0.015


def test_a_comparison_goes_by_the_costs_where_there_are_any():
    labels, decisions = np.array([0, 1, 1, 1]), [np.array([0, 0, 0, 1]), np.array([1, 1, 1, 1])]
    assert by_labels("audit", labels, decisions, "ab", None)["delivered"] == "retrained"
    request = checked_request("ab", {"a": 10}, {}, 0)
    assert by_labels("audit", labels, decisions, "ab", request)["delivered"] == "earlier"


@pytest.mark.parametrize(
    ("right", "rare", "delivered"), [(38, 10, "retrained"), (25, 100, "earlier"), (40, 0, "earlier")]
)
def test_with_no_held_out_label_only_a_broken_model_is_kept_back(right, rare, delivered):
    marks = {"source": [np.ones(40, bool), np.arange(40) < right]}
    predicted = [(np.arange(200) < count).astype(int) for count in (100, rare)]
    assert without_held_out_labels(marks, predicted)["delivered"] == delivered
