"""Which weights a run delivers, by the name that `schedule.selection` gives."""

from fastecb.engine.evaluation.selection import agreement, clusters, coverage, information, last, validation
from fastecb.engine.evaluation.selection.criterion import Criterion

CRITERIA: dict[str, Criterion] = {
    "validation": validation.merit,
    "last": last.merit,
    "clusters": clusters.merit,
    "coverage": coverage.merit,
    "information": information.merit,
    "agreement": agreement.merit,
}
# It gives the verdict, and by default selects where there are no validation images.
WITHOUT_LABELS = "coverage"


def criterion_for(setting: str | None, validation_images: int) -> str:
    return setting or ("validation" if validation_images else WITHOUT_LABELS)
