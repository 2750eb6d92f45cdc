"""Deep co-training with task decomposition (Yang et al., ICCV 2021): two CNNs, which are deployed together.

One learns the shots and the other the source. Each also learns the unlabelled images `u` that the other is
sure of, with its labels `v`, mixed into its own images `x`:

    CE(x, y) + s CE(s x + (1 - s) u, y) + (1 - s) CE(s x + (1 - s) u, v)

`s` is uniform, and drawn once per step. The source's network has `1 - s` in its place.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastecb.engine.methods.base import Batch, Copy, Method, Step, setting
from fastecb.engine.methods.parts.mixing import mix, permutation
from fastecb.kernels import cross_entropy


class DECOTA(Method):
    @dataclass(frozen=True)
    class Settings:
        threshold: float = setting(0.5, "Confidence from which a prediction is a pseudo-label", 0, 1)

    random_draws = 3
    uses_vit = False
    needs_shots = True
    deployed = "cnn+source_cnn"
    capturable = False  # Batch norm sees only the kept rows, whose number varies.

    def extra_branches(self) -> dict[str, Copy]:
        return {"source_cnn": Copy("cnn", learns=True)}

    def adapt(self, step: Step, batch: Batch) -> None:
        assert batch.weak is not None and batch.draws is not None
        draws, unlabeled = step.gather(batch.draws), step.gather(batch.weak)
        with torch.no_grad():
            of_shots, of_source = (
                step.branches[name](batch.weak).softmax(1) for name in ("cnn", "source_cnn")
            )

        def co_train(name: str, rows: slice, taught: Tensor, share: Tensor, order: Tensor) -> None:
            branch, images, labels = step.branches[name], batch.labeled[rows], batch.labels[rows]
            loss = cross_entropy(branch(images), labels)
            confidence, guesses = step.gather(taught).max(1)
            is_kept = confidence >= self.config.threshold
            if count := int(is_kept.sum()):
                partners = order[:count]
                mixed = mix(step.gather(images)[partners], unlabeled[is_kept], share)
                # Batch norm refuses a lone value, and a row twice has the same statistics.
                features = branch.encoder.gathered(torch.cat([mixed, mixed]) if count == 1 else mixed)
                logits = branch.head(features[:count])
                loss = loss + share * cross_entropy(logits, step.gather(labels)[partners])
                loss = loss + (1 - share) * cross_entropy(logits, guesses[is_kept])
            step.record(f"kept/for_{name}", is_kept)
            step.update(name, loss, *branch)

        co_train("cnn", batch.target_rows, of_source, draws[0, 0], permutation(draws[:, 1]))
        co_train("source_cnn", batch.source_rows, of_shots, 1 - draws[0, 0], permutation(draws[:, 2]))
