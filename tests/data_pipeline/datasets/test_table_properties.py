"""Seeded tables of awkward names: what is written reads back, no classes merge, no test row is trained on."""

import csv
import random
import shutil
import unicodedata

import pytest

from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.locating import Locator
from fastecb.data_pipeline.datasets.sheet import read_sheet
from fastecb.data_pipeline.datasets.text import encoded
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.text_formats import as_csv
from tests.data_pipeline.datasets.layouts import class_folders, described, touch
from tests.data_pipeline.tasks import load_splits

LABELS = (
    *("5", "5,000", "5.000", "5.0", "005", "1", "1.0", "-1", "1e3", "NA", "nan", "null", "-", "?", "#REF!"),
    *("mug", "Mug", "tea pot", "tea_pot", "tea  pot", "tea", "pot", "tea;pot", "tea, pot", "a", "A", "café"),
    *("=1+1", "@home", "+", "%|", 'say "hi"', "it's", "test", "train", "True", "label", "猫"),
)
STEMS = (
    *(
        "plain",
        "a b",
        "a,b",
        "a;b",
        "a\tb",
        'a"b',
        "a\\b",
        "=cmd",
        "-x",
        "# 1",
        " lead",
        "50%20",
        "é",
        "猫 1",
    ),
    *(unicodedata.normalize("NFD", "é"), unicodedata.normalize("NFD", "ü") + "é", "\udce9t\udce9", "1.0"),
)
seeds = pytest.mark.parametrize("seed", range(25))


def write(path, header, rows, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])


@seeds
def test_sheets_and_lists_that_we_write_read_back_wherever_the_data_moves(tmp_path, seed):
    draw, root = random.Random(seed), tmp_path / "here"
    classes = sorted(draw.sample(LABELS, 12))
    given = {f"b/{stem}.jpg": draw.choice(classes) for stem in draw.sample(STEMS, 12)}
    class_folders(root, "a", classes=classes, count=1)
    touch(root, *given, "b/spare.jpg")
    place = draw.choice(["./", f"{root}/"])
    rows = [(place + name, label, draw.choice(classes)) for name, label in given.items()]
    (tmp_path / "sheet.csv").write_bytes(encoded(as_csv(("image", "label", "guess"), rows)))
    root = root.rename(tmp_path / "there")

    splits = load_splits(root, None, "a", "b", 0, 1)
    entries = read_sheet(tmp_path / "sheet.csv", splits.listing, Locator(root)).learn
    assert {entry.name: splits.classes[entry.label] for entry in entries} == given
    splits.save_lists(tmp_path / "lists")
    assert described(load_splits(root, tmp_path / "lists", "a", "b", 0, 1))[1] == described(splits)[1]


def test_a_sheet_for_other_images_of_the_same_names_is_refused(tmp_path):
    class_folders(tmp_path / "one", "a", "b")
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    splits = load_splits(tmp_path / "one", None, "a", "b", 0, 1)
    write(tmp_path / "sheet.csv", ("image", "label"), [(tmp_path / "two/b/mug/0.jpg", "pen")])
    assert read_sheet(tmp_path / "sheet.csv", splits.listing, splits.locator).learn[0].name == "b/mug/0.jpg"
    (tmp_path / "two/b/mug/0.jpg").write_text("another picture")
    with pytest.raises(InputError, match="not among the target's images"):
        read_sheet(tmp_path / "sheet.csv", splits.listing, splits.locator)


def test_no_two_labels_become_one_class(tmp_path):
    touch(tmp_path, *(f"{domain}/{n}.jpg" for domain in "ab" for n in range(5)))
    accepted = 0
    for seed in range(300):
        draw = random.Random(seed)
        labels = draw.sample(LABELS[: draw.choice([7, len(LABELS)])], 3)
        tested = draw.choice([labels, draw.sample([*labels, draw.choice(LABELS)], 3)])
        for name, own in (("a", labels), ("b", tested)):
            rows = [(f"{name}/{n}.jpg", label) for n, label in enumerate(own)]
            write(tmp_path / f"{name}.csv", ("image", "label"), rows, draw.choice(",;\t"))
        try:
            splits = load_splits(tmp_path, None, "a.csv", "b.csv", 0, 1)
        except InputError as error:
            assert ".csv line " in str(error)
            continue
        accepted += 1
        assert set(splits.classes) == {" ".join(label.split()) for label in labels}
        assert len(set(splits.test.labels)) == len(set(tested))
    assert accepted > 60


# A header, and its values for training, validation and test.
MARKS = [
    (header, values)
    for header in ("split", "Data Set", "data_split", "Usage", "subset", "group", "")
    for values in (
        ("train", "val", "test"),
        ("TRAIN", "UNASSIGNED", "TEST"),
        ("", "", "Test set"),
        ("train", "", ""),
    )
] + [
    ("split", "012"),
    ("kfold", "012"),
    ("is_test", "001"),
    ("isTrain", ("yes", "no", "no")),
    ("is_valid", ("False", "True", "True")),
    ("holdout", "001"),
    ("Usage", ("Training", "PublicTest", "PrivateTest")),
]


@pytest.mark.parametrize(("header", "values"), MARKS)
def test_no_test_row_is_trained_on(tmp_path, header, values):
    draw = random.Random(repr((header, values)))
    class_folders(tmp_path, "a", "b", count=6)
    names = [f"b/{path.parent.name}/{path.name}" for path in sorted(tmp_path.glob("b/*/*"))]
    rows = [[name, name.split("/")[1], values[int(name[-5]) // 2]] for name in names]
    draw.shuffle(rows)
    order = draw.sample(range(3), 3)
    table = [[row[column] for column in order] for row in (["image", "label", header], *rows)]
    write(tmp_path / "b.csv", table[0], table[1:], draw.choice(",;\t"))
    for source, target in (("a", "b.csv"), ("b.csv", "a")):
        try:
            splits = load_splits(tmp_path, None, source, target, "all", 1)
        except InputError as error:
            assert (header or "column") in str(error) and "data.split_column" in str(error)
            splits = load_splits(tmp_path, None, source, target, "all", 1, Columns(split="none"))
            assert len(splits.source) == len(splits.labeled_target) == 18
        else:
            trained = [
                path for path in splits.source.paths + splits.labeled_target.paths if path.parts[-3] == "b"
            ]
            assert trained and all(int(path.stem) < 4 for path in trained)
