"""The backends against Pillow on real photos: whole, and cropped to 3:1 and to 1:3."""

import pytest
from PIL import Image

from fastecb.data_pipeline.plan import Planner
from fastecb.kernels.augment.operations import Operation
from tests.data_pipeline.datasets.layouts import find_images
from tests.data_pipeline.feeds import (
    OneOperation,
    assert_same,
    backend_for,
    batches,
    evaluation_views,
    grey_levels_apart,
    needs_dali,
)
from tests.data_pipeline.tasks import load_splits

SHAPES = {"whole": (1, 1), "wide": (1, 3), "tall": (3, 1)}
PHOTOS = 6


def crop_photos(office31, root, shape, per_domain):
    """Save photos of each domain under `root`, evenly spread over the classes, as a source and a target."""
    narrower, lower = SHAPES[shape]
    for domain in ("amazon", "dslr", "webcam"):
        photos = find_images(office31 / domain)
        for index, path in enumerate(photos[:: len(photos) // per_domain][:per_domain]):
            image = Image.open(path)
            width, height = image.width // narrower, image.height // lower
            left, top = (image.width - width) // 2, (image.height - height) // 2
            for folder in (root / "target", root / "source" / domain):
                folder.mkdir(parents=True, exist_ok=True)
                image.crop((left, top, left + width, top + height)).save(folder / f"{domain}{index}.jpg")
    return load_splits(root, None, "source", "target", shots=0, seed=1)


@pytest.fixture(scope="module", params=SHAPES)
def photos(request, shared_data, tmp_path_factory):
    return crop_photos(
        shared_data / "office31", tmp_path_factory.mktemp("photos"), request.param, PHOTOS // 3
    )


@needs_dali
def test_dali_is_within_half_a_grey_level_of_pillow(photos):
    both = [backend_for(name, photos, 224) for name in ("dali", "pillow")]
    assert grey_levels_apart(*(evaluation_views(backend, photos.source) for backend in both)) <= 0.5
    for operation in Operation:
        planner = OneOperation(operation, photos, 1, PHOTOS, 224)
        (ours,), (theirs,) = (batches(backend, planner, operation, operation + 1) for backend in both)
        for view in ("labeled", "weak", "strong"):
            assert grey_levels_apart(ours[view], theirs[view]) <= 0.5, (operation.name, view)


def test_the_caches_weak_views_are_exact_and_its_strong_ones_close(photos):
    both = [backend_for(name, photos, 224) for name in ("cache", "pillow")]
    assert_same(*(evaluation_views(backend, photos.source) for backend in both))
    (ours,), (theirs,) = (batches(backend, Planner(photos, 1, 4 * PHOTOS, 224), 0, 1) for backend in both)
    assert grey_levels_apart(ours.pop("strong"), theirs.pop("strong")) <= 4
    assert_same(ours, theirs)
