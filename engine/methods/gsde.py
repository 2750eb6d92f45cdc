"""Gradual source domain expansion (Westfechtel et al., WACV 2024): rounds that each start from the warm-up.

Round `r` of `R` adds the best-scored `r / R` of the target to the source, with their guessed labels. A step's
loss is `CE + ADV + SS + rho(t) (NEAR + ST + TT + LX + mixed_weight t LU)`, at the share `t` of its round:

    ADV         a discriminator on the outer product of prediction and embedding, behind a reversal of rho
    NEAR        the mean squared distance between the two domains' moving centres of a class
    SS, ST, TT  the cosines between different classes' centres, within and across the domains
    LX, LU      MixMatch's losses on the source and on two views of the target
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastecb.engine.methods.base import Batch, Copy, Method, Pause, Sizes, Step, setting
from fastecb.engine.methods.parts.balance import class_balanced
from fastecb.engine.methods.parts.chosen import drawing, empty_table, labels_with
from fastecb.engine.methods.parts.classes import class_means, one_hot
from fastecb.engine.methods.parts.mixing import larger_beta_share, mix, permutation
from fastecb.engine.methods.parts.passes import hidden_of, hidden_over, steps_done
from fastecb.engine.methods.parts.propagation import neighbours_vote, propagated
from fastecb.engine.methods.parts.reversal import reverse_gradient
from fastecb.engine.methods.step import DrawnSet
from fastecb.engine.models.heads import HIDDEN_WIDTH
from fastecb.kernels import consistency_loss, cross_entropy

WIDTH, CENTRE_MOMENTUM, MIX_ALPHA = 1024, 0.7, 0.75
# The columns of the draws.
ORDER, BETA, IS_ADDED, DROPOUT = slice(3), slice(3, 5), 5, slice(6, 6 + 4 * WIDTH)


class Discriminator(nn.Module):
    def __init__(self, inputs: int, width: int = WIDTH) -> None:
        super().__init__()
        self.d1, self.d2, self.d3 = nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, 1)

    def forward(self, joint: Tensor, dropout: float, draws: Tensor) -> Tensor:
        """Its masks come from the draws, which unlike torch's are the same on any number of ranks."""
        for layer, own in zip((self.d1, self.d2), draws.chunk(2, 1), strict=True):
            joint = layer(joint).relu() * (own[:, : layer.out_features] >= dropout) / (1 - dropout)
        return self.d3(joint)


def scores(source: Tensor, labels: Tensor, target: Tensor, probabilities: Tensor) -> Tensor:
    spread = propagated(source, one_hot(labels, probabilities.shape[1], source), target)
    return (probabilities + neighbours_vote(target, probabilities) + spread) / 3


def overlap(first: Tensor, second: Tensor) -> Tensor:
    cosines = F.normalize(first) @ F.normalize(second).T
    return (cosines.sum() - cosines.diagonal().sum()) / (len(cosines) - 1) ** 2


class GSDE(Method):
    @dataclass(frozen=True)
    class Settings:
        rounds: int = setting(5, "Rounds, which share the steps equally", 1, 100)
        ramp: float = setting(0.4, "Share of a round over which rho reaches 0.46", 0.001, 1)
        mixed_weight: float = setting(100.0, "Weight of MixMatch's squared error, by a round's end", 0)
        dropout: float = setting(0.5, "In the discriminator", 0, 0.99)

    unlabeled_views = ("weak", "weak2")
    random_draws = DROPOUT.stop
    draws_chosen = True
    uses_vit = False

    def extra_branches(self) -> dict[str, Copy]:
        return {"warmed_up": Copy("cnn")}

    def extra_modules(self, features: int, classes: int) -> dict[str, nn.Module]:
        return {"discriminator": Discriminator(classes * HIDDEN_WIDTH)}

    def state(self, sizes: Sizes) -> dict[str, Tensor]:
        centres = torch.zeros(2, sizes.classes, HIDDEN_WIDTH)
        return {"centres": centres, "labels": empty_table(sizes.unlabeled), "added_share": torch.zeros(())}

    def refresh_every(self, adapt_steps: int) -> int:
        return max(1, -(-adapt_steps // self.config.rounds))

    def rate_restarts(self) -> Iterable[int]:
        return range(0, self.adapt_steps, self.refresh_every(self.adapt_steps))

    def refresh(self, pause: Pause) -> None:
        if not (rounds_done := int(pause.number) // self.refresh_every(self.adapt_steps)):
            return
        head, table = pause.cnn_head, pause.state["labels"]
        source, target = hidden_over(pause, "source"), hidden_over(pause, "unlabeled")
        known, unknown = ((head.scale * head.embed(hidden)).softmax(1) for hidden in (source, target))
        known = torch.cat([known, unknown[table >= 0]])
        labels = torch.cat([pause.labels("source"), table[table >= 0]])
        best, guesses = scores(known, labels, unknown, head.classify(target).softmax(1)).max(1)
        count = round(len(best) * rounds_done / self.config.rounds)
        added = best.argsort(descending=True, stable=True)[:count]
        table.fill_(-1)[added] = guesses[added]
        pause.state["centres"].zero_()
        pause.start_again("warmed_up")

    def sampling(self, pause: Pause) -> dict[DrawnSet, Tensor]:
        weights = class_balanced(torch.cat([pause.labels("source"), pause.state["labels"]]))
        source, added = weights.tensor_split([pause.sizes.source])
        pause.state["added_share"] = added.sum() / weights.sum()
        return drawing(added) | {"source": source}

    def adapt(self, step: Step, batch: Batch) -> None:
        assert batch.draws is not None
        (cnn, head), config, classes = step.branches["cnn"], self.config, step.sizes.classes
        length, (first, second) = self.refresh_every(self.adapt_steps), batch.views("weak", "weak2")
        t, n, known = steps_done(step) % length, len(first), labels_with(step.state["labels"], batch)
        rho, next_rho = (torch.tanh(at / (2 * config.ramp * length)) for at in (t, t + 1))
        # Each row is the source's or an added image's, as one draw from their union would be.
        is_added = batch.draws[:, IS_ADDED] < step.state["added_share"]
        rows = torch.arange(n, device=first.device) + is_added * batch.chosen_rows.start
        images, labels, shots = batch.labeled[rows], known[rows], batch.target_rows

        hidden = torch.cat(hidden_of(step, images, first, batch.labeled[shots]))
        logits, embedded = head.classify(hidden), head.embed(hidden[: 2 * n])
        p, other = logits[: 2 * n].detach().softmax(1), head(cnn.frozen(second)).detach().softmax(1)
        loss = cross_entropy(torch.cat([logits[:n], logits[2 * n :]]), torch.cat([labels, known[shots]]))

        joint = p[:, :, None] * reverse_gradient(head.scale * embedded, next_rho)[:, None]
        draws = torch.cat(batch.draws[:, DROPOUT].chunk(2, 1))
        is_source = step.modules["discriminator"](joint.flatten(1), config.dropout, draws)
        domain = -F.logsigmoid(torch.cat([is_source[:n], -is_source[n:]])).mean()

        def moved(old: Tensor, features: Tensor, labels: Tensor) -> Tensor:
            means, present = class_means(step.gather(features), step.gather(labels), classes)
            return torch.where(present, CENTRE_MOMENTUM * old + (1 - CENTRE_MOMENTUM) * means, old)

        a, b = map(moved, step.state["centres"], embedded.split(n), (labels, p[n:].argmax(1)))
        centres = overlap(a, a) + rho * ((a - b).square().sum() / classes + overlap(a, b) + overlap(b, b))

        guesses = F.normalize((p[n:] + other).square(), 1)
        targets = one_hot(labels, classes, p), guesses, guesses
        of_source, of_target = _mix_match(step, batch.draws, (images, first, second), targets)
        mixed = rho * (of_source + config.mixed_weight * t / length * of_target)

        step.record("kept/added", is_added)
        step.record("loss/domain", domain)
        step.update("total", loss + domain + centres + mixed, cnn, head, step.modules["discriminator"])
        step.state["centres"] = torch.stack([a, b])


def _mix_match(
    step: Step, draws: Tensor, views: tuple[Tensor, ...], targets: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor]:
    """Each row is mixed with any of the whole batch. The losses of the first view's rows, and the others'."""
    n, draws = len(draws), step.gather(draws[:, : BETA.stop])
    share = larger_beta_share(MIX_ALPHA, draws[0, BETA])
    partners = step.share_of(permutation(draws[:, ORDER].T.flatten()).view(len(views), -1).T).T.flatten()
    images, labels = (
        mix(torch.cat(own), torch.cat([step.gather(part) for part in own])[partners], share)
        for own in (views, targets)
    )
    logits = step.branches["cnn"](images)
    return cross_entropy(logits[:n], labels[:n]), consistency_loss(logits[n:], labels[n:], probabilities=True)
