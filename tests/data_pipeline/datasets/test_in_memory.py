import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.in_memory import read_stored, store_dataset
from fastecb.data_pipeline.datasets.locating import Locator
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
    ],
    ids=["uint8", "floats", "arrays", "dicts"],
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
        ([{"image": PIXELS[0], "breed": 1}], "data.label_column .* image, breed"),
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
    datasets = pytest.importorskip("datasets")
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
