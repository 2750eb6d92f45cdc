"""A task's images by their numbers: large ones from their reduced copies, if a backend is to use those."""

from dataclasses import dataclass

from PIL import Image

from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.data_pipeline.images.reading import open_image
from fastecb.data_pipeline.images.reduced import ReducedCopies


@dataclass(frozen=True)
class Decoder:
    """`copies` need a surveyed task."""

    splits: Splits
    copies: ReducedCopies | None = None

    def open(self, number: int) -> Image.Image:
        path, survey = self.splits.paths[number], self.splits.survey
        if self.copies and survey and self.copies.covers(survey.sizes[number]):
            return self.copies.open(path, int(survey.digests[number]), survey.sizes[number])
        return open_image(path, self.splits.bit_depth)
