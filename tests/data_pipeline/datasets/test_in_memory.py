import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.in_memory import as_domains
from fastecb.data_pipeline.datasets.locating import Locator
from fastecb.data_pipeline.datasets.stored import read_stored, store_dataset
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reading import open_image

PIXELS = np.random.default_rng(0).integers(256, size=(3, 5, 6, 3), dtype=np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)


def stored(dataset, folder, **columns):
    """The pixels, the class and the part of each item, as training would read them."""
    locator = Locator(folder, folder)
    members = read_stored(locator, store_dataset(dataset, folder, Columns(**columns))).members
    pixels = [np.asarray(open_image(locator.image(member.name))) for member in members]
    return pixels, [member.class_name for member in members], [member.part for member in members]


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(TENSOR, torch.tensor([1, 0, -1])),
        TensorDataset(TENSOR / 255, torch.tensor([[1], [0], [-1]])),
        list(zip(PIXELS, np.array([1, 0, -1]), strict=True)),
        [
            {"img": Image.fromarray(x), "label": y, "id": 7}
            for x, y in zip(PIXELS, ["1", "0", None], strict=True)
        ],
        (PIXELS, np.array([1, 0, -1])),
        (TENSOR, pd.Series([1, 0, None])),
        pd.DataFrame({"pixels": list(PIXELS), "Label": pd.array([1, 0, None], "Int64")}),
        pd.DataFrame({"image": list(PIXELS), "0": [0, 1, 0], "1": [True, False, False]}),
    ],
    ids=["uint8", "floats", "arrays", "dicts", "X, y", "X, y with a gap", "DataFrame", "one-hot DataFrame"],
)
def test_items_of_any_usual_form_keep_their_pixels_and_labels(dataset, tmp_path):
    pixels, classes, _ = stored(dataset, tmp_path)
    assert np.array_equal(pixels, PIXELS) and classes == ["1", "0", ""]


def test_a_subset_has_its_data_sets_class_names(root, tmp_path):
    dataset = Subset(ImageFolder(root / "a", transforms.ToTensor()), [26, 0])
    pixels, classes, _ = stored(dataset, tmp_path)
    assert classes == ["class_002", "class_000"]
    assert np.array_equal(pixels[1], open_image(root / "a/class_000/00000.jpg"))


def test_the_name_follows_the_content_and_nothing_is_written_twice(tmp_path):
    def name(pixels=PIXELS, labels=(0, 1, 1)):
        return store_dataset(list(zip(pixels, labels, strict=True)), tmp_path, Columns())

    first = name()
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.png")}
    assert name(PIXELS.copy()) == first
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.png")} == written
    assert len({first, name(PIXELS ^ 1), name(labels=(0, 1, 0)), name(PIXELS.reshape(3, 6, 5, 3))}) == 4


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (TensorDataset(TENSOR / 128 - 1), "Item 0 .* do not normalise"),
        (TensorDataset(TENSOR, torch.eye(3)), "Item 0 .* its label"),
        (TensorDataset(torch.ones(3, 8)), r"the shape \(8,\)"),
        ([("absent.jpg", 0)], "Item 0 .* No such file"),
        ([{"image": PIXELS[0], "label": 1, "fold": n} for n in (0, 1)], "may mark test rows in: fold"),
        ([(PIXELS[0], "N/A")], "item 0 .* a class or a missing label"),
        ((PIXELS, [0, 1]), "3 images, but 2 labels"),
        (pd.DataFrame({"name": ["x"], "label": [1]}), "none of its columns holds an image: name, label"),
        (iter(PIXELS), "iterator"),
        ([], "empty"),
    ],
)
def test_what_cannot_be_read_is_named(dataset, message, tmp_path):
    with pytest.raises(InputError, match=message):
        stored(dataset, tmp_path)


def test_random_transforms_are_refused_and_leave_nothing(root, tmp_path):
    with pytest.raises(InputError, match="random transforms"):
        stored(ImageFolder(root / "a", transforms.RandomCrop(8)), tmp_path / "stored")
    assert [path.suffix for path in (tmp_path / "stored").iterdir()] in ([], [".lock"])


def test_hugging_faces_splits_and_class_names_are_kept(tmp_path):
    features = datasets.Features(photo=datasets.Image(), breed=datasets.ClassLabel(names=["pug", "collie"]))
    columns = {"photo": list(map(Image.fromarray, PIXELS)), "breed": [1, -1, 0]}
    table = datasets.table.InMemoryTable.from_pydict(features.encode_batch(columns), features.arrow_schema)
    # `from_dict` would pickle the table to name it, which fails with some releases of pyarrow.
    whole = datasets.Dataset(table, datasets.DatasetInfo(features=features), fingerprint="three")
    for dataset in (whole, whole.with_format("torch"), whole.to_iterable_dataset()):
        pixels, classes, _ = stored(dataset, tmp_path)
        assert np.array_equal(pixels, PIXELS) and classes == ["collie", "", "pug"]
    split = datasets.DatasetDict(train=whole.select([0, 1]), test=whole.select([2]))
    assert stored(split, tmp_path)[1:] == (["collie", "", "pug"], ["train", "train", "test"])


def test_hugging_faces_transforms_and_archives_are_read(root, tmp_path):
    files = sorted((root / "a/class_000").iterdir())[:2]
    archive = shutil.make_archive(tmp_path / "photos", "zip", root / "a")
    features = datasets.Features(image=datasets.Image())
    paths = [{"bytes": None, "path": f"zip://class_000/{file.name}::{archive}"} for file in files]
    table = datasets.table.InMemoryTable.from_pydict({"image": paths}, features.arrow_schema)
    zipped = datasets.Dataset(table, datasets.DatasetInfo(features=features), fingerprint="two")
    grey = zipped.with_transform(lambda batch: {"image": [image.convert("L") for image in batch["image"]]})
    for dataset, mode in ((zipped, "RGB"), (grey, "L")):
        expected = [np.asarray(open_image(file).convert(mode).convert("RGB")) for file in files]
        np.testing.assert_equal(stored(dataset, tmp_path)[0], expected)


def test_paths_in_a_list_or_a_data_frame_are_images_and_not_domains(root, tmp_path):
    paths = sorted(root.glob("a/*/00000.jpg"))
    frame = pd.DataFrame({"path": map(str, paths), "class": list("xyz"), "split": ["train", "val", "test"]})
    assert [len(as_domains(one)) for one in (paths, frame, [frame, "b"], ["a", root / "b"])] == [1, 1, 2, 2]
    np.testing.assert_equal(stored(paths, tmp_path)[0], [np.asarray(open_image(path)) for path in paths])
    assert stored(frame, tmp_path)[1:] == (["x", "y", "z"], ["train", "validation", "test"])
    assert stored(frame[["path", "class"]], tmp_path)[2] == ["train"] * 3
    name = store_dataset([{"image": path, "camera": 1} for path in paths], tmp_path, Columns())
    domain = read_stored(Locator(tmp_path, tmp_path), name)
    assert "camera" in domain.notes[0] and not any(member.class_name for member in domain.members)


class OwnOrder(ImageFolder):
    def find_classes(self, directory):
        classes = super().find_classes(directory)[0]
        return classes, {name: number for number, name in enumerate(classes[::-1])}


@pytest.mark.parametrize(
    "make", [ImageFolder, OwnOrder, lambda root: ImageFolder(root, target_transform=lambda n: (n + 1) % 4)]
)
def test_an_image_folder_gives_what_its_folder_does(tmp_path, make):
    for level, name in enumerate(("mug", "NA", "_unlabeled", "@Recycle")):
        (tmp_path / "a" / name).mkdir(parents=True)
        Image.new("RGBA", (5, 5), (level, 0, 0, 255 * (level > 0))).save(tmp_path / "a" / name / "0.png")
    pixels, classes, _ = stored(make(tmp_path / "a"), tmp_path)
    assert dict(zip(classes, (image[0, 0, 0] for image in pixels), strict=True)) == {
        "mug": 255,
        "NA": 1,
        "": 2,
    }


def test_a_transform_that_merges_classes_is_refused(root, tmp_path):
    with pytest.raises(InputError, match=r"target_transform gives class_00. and class_00. one number"):
        stored(ImageFolder(root / "a", target_transform=lambda number: number // 2), tmp_path)


@pytest.mark.parametrize("lost", ["*1.png", "labels.csv", "*.*"])
def test_a_copy_that_was_cleaned_is_asked_for_and_made_again(tmp_path, lost):
    name = store_dataset(PIXELS, tmp_path, Columns())
    for file in list(tmp_path.rglob(lost)):
        file.unlink()
    with pytest.raises(InputError, match="give the data set to fastecb again"):
        read_stored(Locator(tmp_path, tmp_path), name)
    assert np.array_equal(stored(PIXELS, tmp_path)[0], PIXELS)
