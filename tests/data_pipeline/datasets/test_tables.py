import random
import shutil
import unicodedata

import pytest
from PIL import Image

from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.errors import InputError
from tests.data_pipeline.datasets.layouts import class_folders, described, touch
from tests.data_pipeline.tasks import load_splits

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
    "spaces and quotes": lambda domain: table(domain, '"{path}", "{label} "', " Image , Label"),
    "labels first": lambda domain: table(domain, "{label},{path}", "Class,file"),
    "pandas' index": lambda domain: table(domain, "{n},{path},{label}", ",path,className"),
    "empty columns": lambda domain: table(domain, "{path},{label},,", "path,target,,"),
    "Label Studio's local files": lambda d: table(d, "/data/local-files/?d={path},{label}").replace(
        " pot/", "%20pot/"
    ),
    "paths with no suffix": edited(lambda text: text.replace(".jpg", "")),
    "a column for each class": lambda d: table(
        d, header="file, " + ", ".join(CLASSES), labels=("1,0,0", "0, 1, 0", ",,1")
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


def test_whole_numbers_find_their_class_however_pandas_wrote_them(root):
    splits = load(root, table("a", labels="012"), table("b", labels=("0.0", "1.0", "")), 0)
    assert (splits.classes, splits.test.labels.tolist()) == (("0", "1", "2"), [0] * 4 + [1] * 4)


def test_a_split_column_is_kept_to(root):
    target = table("b", "{path},{label},train", "image,label,split") + "b/x.jpg,mug,Test\nb/y.jpg,mug,val\n"
    splits = load(root, target=target)
    assert (splits.test.paths, splits.validation.paths) == ((root / "b/x.jpg",), (root / "b/y.jpg",))


def test_settings_choose_among_columns(root):
    wide = [
        table(d, "{path},thumbs/{n}.png,{label},red", "Front,Thumbnail,Kind of thing,Colour") for d in "ab"
    ]
    with pytest.raises(InputError, match=r"any of: Front, Thumbnail. Set data\.image_column"):
        load(root, *wide)
    with pytest.raises(InputError, match=r"no labels.*Kind of thing, Colour.*set data\.label_column"):
        load(root, *wide, image="front")
    with pytest.raises(InputError, match=r"no column named kind\. It has: image, label"):
        load(root, label="kind")
    assert described(load(root, wide[0], image="front", label="kind of thing")) == described(load(root))
    assert described(load(root, *wide, image="front", label="kind of thing")) == described(load(root))


@pytest.mark.parametrize(
    ("domain", "more", "message"),
    [
        ("a", "a/x.jpg,Mug", r"a\.csv line 14 has .*Mug.*Spell one class in one way"),
        ("a", "a/x.jpg,N/A", "line 14: the label 'N/A' could be a class or a missing label"),
        ("a", "a/x.jpg,#REF!", "could be a class or a missing label"),
        ("a", "a/mug/0.jpg,café", "line 14: a/mug/0.jpg has label café, but mug on a.csv line"),
        ("a", "a/x.jpg,mug, large", "line 14 has 3 cells, but the header has 2"),
        ("a", 'a/x.jpg,"mug\na/y.jpg,mug', "line 14: .* quote left open"),
        ("a", "a/x.jpg,mug;fork", "line 14: 'mug;fork' holds several labels"),
        ("a", "a/x.jpg,mug café", "line 14: 'mug café' holds several labels"),
        ("b", "b/x.jpg,\"['mug', 'café']\"", "line 14: .* holds several labels"),
        ("b", "b/x.jpg,Mug", "Spell one class in one way"),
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


@pytest.mark.parametrize(
    ("row", "header", "note"),
    [
        ("{path},{label}", "", "has no header, so its labels are taken from column 2"),
        ('{n},1,{label},"a, b\nc",{path}', "id,annotator,choice,note,image", "a.csv: id, annotator, note."),
    ],
)
def test_columns_that_are_assumed_or_not_used_are_named(root, row, header, note):
    splits = load(root, table("a", row, header))
    assert described(splits) == described(load(root)) and note in splits.notes[0]


@pytest.mark.parametrize("header", ["camera", "guess"])
def test_a_column_that_is_not_headed_as_labels_gives_none(root, header):
    splits = load(root, target=table("b", header=f"image,{header}"), shots="all")
    assert not len(splits.labeled_target) and not len(splits.test) and header in splits.notes[0]


def test_thousands_stay_classes_of_their_own(root):
    text = table("a", labels=("5", '"5,000"', "5.000"))
    assert load(root, text, text.replace("a/", "b/")).classes == ("5", "5,000", "5.000")


def test_a_one_hot_row_with_two_ones_or_another_value_is_refused(root):
    with pytest.raises(InputError, match="line 14 has 'n/a' for the class y"):
        load(root, table("a", header="file,x,y", labels=("1,0", "0,1", "1.0,0e0")) + "a/x.jpg,1,n/a")
    with pytest.raises(InputError, match=r"a\.csv line \d+ holds several labels \(x, y\)"):
        load(root, table("a", header="file,x,y", labels=("1,0", "0,1", "1,1")))


@pytest.mark.parametrize(
    ("name", "folder", "header", "cell"),
    [
        ("c/train.csv", "c/train", "id", "{}"),
        ("c/train.csv", "c/train_images", "image_id", "{}"),
        ("c/train_labels.csv", "c/train", "file", "{}.jpg"),
        ("c/export.csv", "c/shots", "image", "/data/upload/7/0a1b2c3d-{}.jpg"),
    ],
)
def test_images_are_found_beside_their_table(root, name, folder, header, cell):
    touch(
        root,
        *(f"{folder}/{n}.jpg" for n in range(9)),
        *(f"c/test/{n}.jpg" for n in range(9) if "train" in name),
    )
    rows = [f"{n},{cell.format(n)},{n % 3}" for n in range(9)]
    (root / name).write_text("\n".join([f",{header},label", *rows]))
    (root / "b.csv").write_text(table("b", "{path}", "image"))
    source = load_splits(root, None, name, "b.csv", 0, 1).source
    assert dict(zip(source.paths, source.labels, strict=True)) == {
        root / f"{folder}/{n}.jpg": n % 3 for n in range(9)
    }


def test_an_image_of_any_name_is_found(root):
    Image.new("RGB", (4, 4)).save(root / "a/scan.001", "PNG")
    assert root / "a/scan.001" in load(root, table("a") + "a/scan.001,mug\n").source.paths


def test_a_folders_own_tables_give_its_labels(root):
    for part, numbers in (("train", range(6)), ("test", range(6, 9))):
        touch(root, *(f"c/{part}/{n}.jpg" for n in numbers))
        rows = "".join(f"{n}.jpg,{CLASSES[n % 3]}\n" for n in numbers)
        (root / f"c/{part}/metadata.csv").write_text("file_name,label\n" + rows)
    splits = load_splits(root, None, "a", "c", "all", 1)
    for images, numbers in ((splits.labeled_target, range(6)), (splits.test, range(6, 9))):
        assert {int(p.stem): k for p, k in zip(images.paths, images.labels, strict=True)} == {
            n: n % 3 for n in numbers
        }
    assert len(load_splits(root, None, "c", "a", 0, 1).source) == 6


@pytest.mark.parametrize("text", [table("a", "{below},{label}", labels="012"), "name,count\nmug,4\n"])
def test_class_folders_keep_their_names_beside_a_table_that_only_numbers_them(root, text):
    expected = described(load_splits(root, None, "a", "b", 1, 1))
    (root / "a/metadata.csv").write_text(text)
    assert described(load_splits(root, None, "a", "b", 1, 1)) == expected


def test_a_folders_table_that_contradicts_its_class_folders_is_refused(root):
    (root / "a/metadata.csv").write_text(table("a", "{below},{label}", labels="001"))
    with pytest.raises(InputError, match="otherwise than their folders"):
        load_splits(root, None, "a", "b", 1, 1)


def test_a_missing_image_does_not_move_a_table_to_another_folder(root):
    (root / "a/mug/0.jpg").unlink()
    assert all(
        path.is_relative_to(root / "a") for path in load(root, table("a", "{below},{label}")).source.paths
    )


def test_a_table_keeps_to_the_split_folders_of_its_images(root):
    for part in ("train", "test"):
        shutil.copytree(root / "b", root / "c" / part)
    splits = load(root, target=table("c/train") + table("c/test"), shots="all")
    assert described(splits) == described(load_splits(root, None, "a", "c", "all", 1))


def test_a_table_of_test_rows_alone_is_never_trained_on(root):
    only_test = table("b", "{path},{label},test", "image,label,split")
    splits = load(root, target=only_test, shots="all")
    assert (len(splits.labeled_target), len(splits.test)) == (0, 12)
    with pytest.raises(InputError, match="keeps every row"):
        load(root, only_test, table("a"))
