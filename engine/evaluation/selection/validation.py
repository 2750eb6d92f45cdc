"""The deployed branch's accuracy on the validation images."""

from fastecb.engine.evaluation.selection.criterion import Candidate


def merit(candidate: Candidate) -> float | None:
    return candidate.validation["cnn"]
