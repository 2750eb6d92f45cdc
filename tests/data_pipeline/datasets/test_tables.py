import random
import unicodedata

import pytest

from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.splits import load_splits
from fastecb.data_pipeline.errors import InputError
from tests.data_pipeline.datasets.layouts import class_folders, described, touch

CLASSES = ("café", "mug", "tea pot")


def table(domain, row="{path},{label}", header="image,label", labels=CLASSES):
    rows = [
        row.format(path=f"{domain}/{name}/{n}.jpg", below=f"{name}/{n}.jpg", label=label, n=4 * index + n)
        for index, (name, label) in enumerate(zip(CLASSES, labels, strict=True))
        for n in range(4)
    ]
    random.Random(0).shuffle(rows)
    return "\n".join([header, *rows, ""])


def edited(change):
    return lambda domain: change(table(domain))


HABITS = {
    "clean": table,
    "Excel's": edited(lambda text: text.replace("\n", "\r\n").encode("cp1252")),
    "Excel's, with semicolons": edited(lambda text: "\ufeffsep=;\n" + text.replace(",", ";")),
    "Excel's Unicode text": edited(lambda text: text.replace(",", "\t").encode("utf-16")),
    "macOS accents": edited(lambda text: unicodedata.normalize("NFD", text)),
    "backslashes": edited(lambda text: text.replace("/", "\\")),
    "a title and empty rows": edited(lambda text: "Labels, March\n,\n" + text.replace("\n", "\n,\n")),
    "pasted twice": edited(lambda text: text + text),
    "no header": lambda domain: table(domain, header=""),
    "spaces and quotes": lambda domain: table(domain, '"{path}", "{label} "', " Image , Label"),
    "labels first": lambda domain: table(domain, "{label},{path}", "species,file"),
    "pandas' index": lambda domain: table(domain, "{n},{path},{label}", ",path,y"),
    "empty columns": lambda domain: table(domain, "{path},{label},,", "path,y,,"),
    "a labelling tool's": lambda d: table(
        d, '{n},1,{label},"a, b\nc",{path}', "id,annotator,choice,note,image"
    ),
    "paths from the folder of its name": lambda domain: table(domain, "{below},{label}"),
}


@pytest.fixture
def root(tmp_path):
    class_folders(tmp_path, "a", "b", classes=CLASSES)
    return tmp_path


def load(root, source=None, target=None, shots=1, **columns):
    for name, text in (("a.csv", source or table("a")), ("b.csv", target or table("b"))):
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_splits(root, None, "a.csv", "b.csv", shots, 1, columns=Columns(**columns))


@pytest.mark.parametrize("habit", HABITS)
def test_a_table_as_people_save_it_gives_the_task_that_folders_would(root, habit):
    tabled, in_folders = load(root, *map(HABITS[habit], "ab")), load_splits(root, None, "a", "b", 1, 1)
    assert described(tabled) == described(in_folders)
    assert (tabled.fingerprint(), tabled.notes) == (in_folders.fingerprint(), ())


def test_paths_may_be_absolute_or_start_beside_the_table(root):
    (root / "a/labels.CSV").write_text(table("a", "{below},{label}"))
    (root / "b.tsv").write_text(table(root / "b", "{path}\t{label}", "image\tlabel"))
    splits = load_splits(root, None, "a/labels.CSV", "b.tsv", 1, 1)
    assert splits.fingerprint() == load_splits(root, None, "a", "b", 1, 1).fingerprint()


def test_an_empty_label_means_unlabelled(root):
    splits = load(root, table("a") + "a/x.jpg,\n", table("b") + "b/x.jpg,\nb/y.jpg\nb/z.jpg,unlabeled\n", 0)
    assert (len(splits.source), len(splits.unlabeled), len(splits.test)) == (12, 15, 12)
    assert splits.notes == ("Left out, source images with no label (1): a.csv line 14.",)
    assert not len(load(root, target=table("b", "{path}", "image"), label="label").test)


def test_rows_without_an_image_are_named(root):
    source = table("a", header="file,species\na/mug/9.xcf,mug") + "Total,13\n"
    splits = load(root, source, table("b", header="file,species"), label="species")
    assert splits.classes == CLASSES and "(2): a.csv line 2, a.csv line 15" in splits.notes[0]


def test_whole_numbers_are_one_class_however_pandas_wrote_them(root):
    splits = load(root, table("a", labels="012"), table("b", labels=("0.0", "1.0", "")), 0)
    assert (splits.classes, splits.test.labels.tolist()) == (("0", "1", "2"), [0] * 4 + [1] * 4)


def test_a_split_column_is_kept_to(root):
    target = table("b", "{path},{label},train", "image,y,split") + "b/x.jpg,mug,Test\nb/y.jpg,mug,val\n"
    splits = load(root, target=target)
    assert (splits.test.paths, splits.validation.paths) == ((root / "b/x.jpg",), (root / "b/y.jpg",))


def test_settings_choose_among_columns(root):
    wide = [
        table(d, "{path},thumbs/{n}.png,{label},red", "Photo,Thumbnail,Kind of thing,Colour") for d in "ab"
    ]
    with pytest.raises(InputError, match=r"any of: Photo, Thumbnail. Set data\.image_column"):
        load(root, *wide)
    with pytest.raises(InputError, match=r"any of: Kind of thing, Colour. Set data\.label_column"):
        load(root, *wide, image="photo")
    with pytest.raises(InputError, match=r"no column named kind\. It has: Photo, Thumbnail"):
        load(root, *wide, image="photo", label="kind")
    assert described(load(root, *wide, image="photo", label="kind of thing")) == described(load(root))


@pytest.mark.parametrize(
    ("domain", "more", "message"),
    [
        ("a", "a/x.jpg,Mug", r"a\.csv line 14 has .*Mug.*Spell one class in one way"),
        ("a", "a/x.jpg,N/A", "line 14: the label 'N/A' could be a class or a missing label"),
        ("a", "a/x.jpg,#REF!", "could be a class or a missing label"),
        ("a", "a/mug/0.jpg,café", "line 14: a/mug/0.jpg has label café, but mug on a.csv line"),
        ("a", "a/x.jpg,mug, large", "line 14 has 3 cells, but the header has 2"),
        ("a", 'a/x.jpg,"mug\na/y.jpg,mug', "line 14: .* quote left open"),
        ("b", "b/x.jpg,mugs", r"b\.csv line 14 has the label mugs.*nearest is mug"),
    ],
)
def test_a_doubtful_row_is_named(root, domain, more, message):
    with pytest.raises(InputError, match=message):
        load(root, *(table(one) + (more if one == domain else "") for one in "ab"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label\n", "no column of image paths"),
        (table("a", "{path},"), "has no labels"),
        (b"PK\x03\x04\x00\x00", "not text"),
    ],
)
def test_a_source_that_cannot_serve_is_refused(root, text, message):
    with pytest.raises(InputError, match=message):
        load(root, text)


def test_paths_that_could_start_in_two_places_are_refused(root):
    class_folders(root, ".", classes=CLASSES)
    with pytest.raises(InputError, match="could mean"):
        load(root, table("a", "{below},{label}"))


def test_a_spreadsheet_is_asked_for_as_csv(root):
    touch(root, "a.xlsx")
    with pytest.raises(InputError, match="as CSV"):
        load_splits(root, None, "a.xlsx", "b", 1, 1)
