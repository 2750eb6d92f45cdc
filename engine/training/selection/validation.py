"""The deployed branch's accuracy on the validation images."""

from fastecb.engine.training.selection.criterion import Candidate


def merit(candidate: Candidate) -> float | None:
    return candidate.validation["cnn"]
