import numpy as np
import pytest
from PIL import Image

from fastecb.data_pipeline.images.augment import apply_operation
from fastecb.kernels.augment.operations import Operation


@pytest.mark.parametrize(("factor", "expected"), [(0.75, [0, 0, 2, 191]), (1.5, [0, 1, 4, 255])])
def test_a_blend_rounds_down_whatever_the_version_of_pillow(factor, expected):
    image = Image.fromarray(np.array([[0, 1, 3, 255]], np.uint8)).convert("RGB")
    assert np.asarray(apply_operation(image, Operation.BRIGHTNESS, factor))[0, :, 0].tolist() == expected


def test_autocontrast_keeps_the_rounding_of_the_papers_pillow():
    image = Image.fromarray(np.array([[(3, 7, 0), (10, 7, 1), (28, 7, 255)]], np.uint8))
    found = np.asarray(apply_operation(image, Operation.AUTOCONTRAST, 0))[0].T.tolist()
    assert found == [[0, 71, 254], [7, 7, 7], [0, 1, 255]]
