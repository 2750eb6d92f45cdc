"""ECB raises accuracy on a shift, and it is the teaching that does it.

A class is the colour of a band, which lies at the top of a source image and at the bottom of a target one.
A tiny ViT hardly minds where its patches are, so it has something to teach a network that does mind.
It takes either branch's place in turn, so both ways of teaching are tested.
"""

import numpy as np
import pytest
from PIL import Image

from fastecb.engine.training.run import train

VIT = {"embed_dim": 24, "depth": 1, "num_heads": 2, "num_classes": 0}
TEACHER = "vit_tiny_patch16_224", VIT | {"patch_size": 8}
STUDENTS = {
    "cnn": ("resnet18", {"layers": [1, 1, 1, 1], "channels": [16, 16, 16, 24], "num_classes": 0}),
    "vit": ("vit_tiny_patch16_224", VIT),  # whose one patch is the whole image
}
SETTINGS = {
    "data.shots": 0,
    "data.image_size": 16,
    "augmentation.crop": False,
    "augmentation.operations": ["sharpness"],
    "augmentation.cutout": 0,
    "method.conquer_steps": 1,
    "optimizer.rule": "adamw",
    "optimizer.schedule": "cosine",
    "optimizer.vit_lr": 1e-3,
    "optimizer.cnn_lr": 1e-3,
    "optimizer.head_lr": 1e-4,
    "schedule.warmup_steps": 30,
    "schedule.adapt_steps": 40,
    "schedule.batch_size": 12,
    "schedule.selection": "last",
    **dict.fromkeys(["schedule.eval_every", "schedule.checkpoint_every", "schedule.log_every"], 100),
}


@pytest.fixture(scope="module")
def bands(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("bands"), np.random.default_rng(0)
    for domain, rows in (("studio", slice(9)), ("street", slice(9, None))):
        for label in range(3):
            (folder := root / domain / f"class_{label}").mkdir(parents=True)
            for number in range(12):
                pixels = random.normal(115, 8, (18, 18, 3))
                pixels[rows] += np.roll([100, -50, -50], label)
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
    return root


def accuracies(toy_config, bands, teacher, student, overrides=None):
    """The student's on the target, before and after adapting."""
    settings = (
        SETTINGS
        | {"data.root": bands, f"method.tau_{teacher}": 0.6, f"method.tau_{student}": 1}
        | (overrides or {})
    )
    for role, (name, options) in ((teacher, TEACHER), (student, STUDENTS[student])):
        settings |= {f"model.{role}": name, f"model.{role}_kwargs": options}
    result = train(toy_config(settings))
    return result["warmup"][student], result["last"][student]


both_ways = pytest.mark.parametrize(("teacher", "student"), [("vit", "cnn"), ("cnn", "vit")])


@both_ways
def test_the_branch_that_knows_the_target_teaches_the_other(toy_config, bands, teacher, student):
    before, after = accuracies(toy_config, bands, teacher, student)
    assert before < 70 < after


@pytest.mark.slow
@both_ways
def test_without_that_teaching_it_stays_behind(toy_config, bands, teacher, student):
    other_way = {"method.teaching": f"{student}_to_{teacher}"}
    assert accuracies(toy_config, bands, teacher, student, other_way)[1] < 70
