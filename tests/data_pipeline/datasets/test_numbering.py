"""Lists that number the classes differently are refused, and a corrected line is just a label."""

import random

import pytest

from fastecb.data_pipeline.datasets.listing import Entry
from fastecb.data_pipeline.datasets.numbering import check_numbering, class_names, usual_labels
from fastecb.data_pipeline.errors import InputError

NAMES = ("alarm_clock", "bike", "mug", "pen", "tea_pot")
SPELLINGS = (str, str.upper, lambda name: name.replace("_", " ").title())


def entries(names, labels, count):
    return [
        Entry(f"d/{name}/{n}.jpg", label)
        for name, label in zip(names, labels, strict=True)
        for n in range(count)
    ]


def corrected(listed, draw):
    row = draw.randrange(len(listed))
    other = draw.choice([label for label in range(len(NAMES)) if label != listed[row].label])
    return [*listed[:row], listed[row]._replace(label=other), *listed[row + 1 :]]


@pytest.mark.parametrize("count", [1, 2, 3, 10])
def test_a_corrected_line_changes_no_name_and_hides_no_renumbering(count):
    draw = random.Random(count)
    for _ in range(200):
        labels = draw.sample(range(len(NAMES)), len(NAMES))
        source = corrected(entries(NAMES, labels, max(count, 2)), draw)
        folders = usual_labels(source)
        assert [class_names(source, folders)[label] for label in labels] == list(NAMES)
        spelt = list(map(draw.choice(SPELLINGS), NAMES))
        check_numbering(corrected(entries(spelt, labels, count), draw), folders)
        with pytest.raises(InputError, match="differently"):
            check_numbering(corrected(entries(spelt, labels[1:] + labels[:1], count), draw), folders)


@pytest.mark.parametrize("labels", [(0, 0, 2, 3, 4), (1, 0, 2, 3, 4)])
def test_one_folder_with_another_number_is_refused(labels):
    with pytest.raises(InputError, match="differently"):
        check_numbering(entries(NAMES, labels, 3), usual_labels(entries(NAMES, range(5), 3)))


def test_letters_of_either_case_may_be_classes():
    source = entries("aAbB", range(4), 3)
    assert class_names(source, usual_labels(source)) == tuple("aAbB")
    check_numbering(source, usual_labels(source))
    with pytest.raises(InputError, match="differently"):
        check_numbering(entries("AaBb", range(4), 3), usual_labels(source))


def test_folders_that_are_not_classes_name_none():
    merged = entries(("cup", "mug", "pen"), (0, 0, 1), 3)
    assert class_names(merged, usual_labels(merged)) == ("0", "pen")
    by_day = [Entry(f"d/day{n % 2}/{n}.jpg", n % 3) for n in range(30)]
    assert class_names(by_day, usual_labels(by_day)) == ("0", "1", "2")
