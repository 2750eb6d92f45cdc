"""The last step, whatever happened on the way."""

from fastecb.engine.evaluation.selection.criterion import Candidate


def merit(candidate: Candidate) -> None:
    return None
