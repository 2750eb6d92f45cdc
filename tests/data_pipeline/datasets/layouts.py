"""Trees of empty files, which are enough where no image is opened."""

from fastecb.data_pipeline.datasets.walking import walk

CLASSES = ("bike", "mug", "pen")


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def class_folders(root, *folders, classes=CLASSES, count=4):
    touch(root, *(f"{folder}/{name}/{n}.jpg" for folder in folders for name in classes for n in range(count)))


def described(splits):
    sets = ("source", "labeled_target", "unlabeled", "validation", "test", "whole_test")
    images = (getattr(splits, name) for name in sets)
    return splits.classes, [
        (one.paths, None if one.labels is None else one.labels.tolist()) for one in images
    ]


def find_images(folder):
    return [folder / name for name in walk(folder).images]
