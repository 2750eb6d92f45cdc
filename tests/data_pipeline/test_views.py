from dataclasses import asdict

import pytest

from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.views import Augmentation, check_views
from fastecb.engine.config.schema import AugmentationConfig


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("weak", "stong"), "no view 'stong'.*strong2"),
        (("weak1",), "no view 'weak1'"),
        (("strong5",), "no view 'strong5'"),
        (("labeled_weak",), "no view 'labeled_weak'"),
        (("strong", "weak", "strong"), "'strong' is named twice"),
        (("plain", "weak", "strong", "strong2", "strong3"), "at most 4 views, and these are 5"),
        (("labeled_plain", "labeled_strong", "labeled_strong2", "labeled_weak2"), "are 5: labeled, "),
        ("weak", r"\('weak',\)"),
    ],
)
def test_views_that_cannot_be_made_are_refused(names, message):
    with pytest.raises(InputError, match=message):
        check_views(names)


def test_the_configs_defaults_are_the_papers():
    assert Augmentation(**asdict(AugmentationConfig())) == Augmentation()


@pytest.mark.parametrize(
    ("settings", "message"), [({"operations": ["blur"]}, "'blur'"), ({"cutout": 2}, "0 to 1")]
)
def test_an_impossible_augmentation_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Augmentation(**settings)
