"""COAL has no vector from its authors, so it is held to its objective written out plainly."""

import pytest
import torch
import torch.nn.functional as F

from tests.scripted_step import ADAPT_STEPS, Head, Scripted, cosine_head


def drawn(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("progress", "counts"), [(0, [10, 2, 1]), (0.1, [30, 6, 1]), (0.25, [60, 12, 1]), (0.9, [60, 12, 1])]
)
def test_each_class_gives_its_most_confident_share_however_unsure_or_rare_it_is(progress, counts):
    classes = torch.arange(3).repeat_interleave(torch.tensor([200, 40, 2]))
    classes = classes[drawn(0, len(classes)).argsort()]
    margins = drawn(1, len(classes)).abs() / 10.0**classes
    stale = {"labels": torch.full_like(classes, 3)}
    step = Scripted("coal", Head(), 4, number=progress * ADAPT_STEPS, state=stale)
    step.refresh(F.one_hot(classes, 4) * margins[:, None])

    expected = torch.full_like(classes, -1)
    for label, count in enumerate(counts):
        expected[(margins * (classes == label)).topk(count).indices] = label
    assert torch.equal(step.state["labels"], expected)


def test_the_prototypes_raise_the_entropy_and_the_features_lower_it():
    labeled, target, prototypes = (drawn(seed, 4, 6).div(5).requires_grad_() for seed in range(3))
    labels, table = torch.tensor([0, 1, 2, 3]), torch.tensor([2, -1, -1, 0, 1])
    head = cosine_head(prototypes)
    step = Scripted("coal", head, 4, state={"labels": table}, entropy_weight=0.3)
    ours = step.adapt(labeled, labels, target, unlabeled_indices=torch.tensor([3, 1, 0, 2]))["total"]

    logits = head(target)
    learnt = F.cross_entropy(logits[[0, 2]], torch.tensor([0, 2]), reduction="sum") / 4
    learnt = learnt + F.cross_entropy(head(labeled), labels)
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
    for player, sign in (([labeled, target], 1), ([prototypes], -1)):
        found, expected = (
            torch.autograd.grad(loss, player, retain_graph=True)
            for loss in (ours, learnt + sign * 0.3 * entropy)
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def test_every_source_class_is_drawn_equally_often():
    step = Scripted("coal", Head(), 2)
    step.labels = {"source": torch.tensor([0, 1, 1, 1])}.get
    assert step.method.sampling(step)["source"].tolist() == pytest.approx([1, 1 / 3, 1 / 3, 1 / 3])
