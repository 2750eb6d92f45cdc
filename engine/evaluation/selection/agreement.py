"""How often the branches give the same class, beyond chance: two that have collapsed onto one score 0."""

from fastecb.engine.evaluation.selection.criterion import Candidate


def merit(candidate: Candidate) -> float:
    cnn, vit = (outputs.probabilities.argmax(1) for outputs in (candidate.cnn, candidate.vit))
    classes = candidate.cnn.probabilities.shape[1]
    chance = int(cnn.bincount(minlength=classes) @ vit.bincount(minlength=classes)) / len(cnn) ** 2
    return (int((cnn == vit).sum()) / len(cnn) - chance) / (1 - chance) if chance < 1 else 0.0
