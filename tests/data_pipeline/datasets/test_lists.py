import unicodedata

import numpy as np
import pytest

from fastecb.data_pipeline.datasets import listing
from fastecb.data_pipeline.errors import InputError
from tests.data_pipeline.tasks import load_splits

SOURCE = "labeled_source_images_a.txt"
LABELED = "labeled_target_images_b_1.txt"
UNLABELED = "unlabeled_target_images_b_1.txt"
VALIDATION = "validation_target_images_b_3.txt"
CLEAN = {
    SOURCE: "a/tea pot/1.jpg 1\na/café/photo 2.jpg 0\na/tea pot/3.jpg 1\n",
    LABELED: "b/café/1.jpg 0\nb/tea pot/2.jpg 1\n",
    UNLABELED: "b/café/3.jpg 0\nb/café/4.jpg 0\nb/tea pot/5.jpg 1\nb/tea pot/6.jpg 1\n",
    VALIDATION: "b/café/1.jpg 0\nb/café/3.jpg 0\nb/tea pot/5.jpg 1\n",
}
HABITS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace(".jpg ", ".jpg\t"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "stray spaces": lambda text: text.replace("\n", "  \n ").replace(".jpg ", ".jpg   "),
    "backslashes": lambda text: text.replace("/", "\\"),
    "no last newline": str.rstrip,
    "macOS accents": lambda text: unicodedata.normalize("NFD", text),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "a header": lambda text: f"# by hand\npath label\n{text}",
    "commas": lambda text: text.replace(".jpg ", ".jpg,"),
    "semicolons and spaces": lambda text: text.replace(".jpg ", ".jpg; "),
    "from find": lambda text: "".join(f"./{line}" for line in text.splitlines(keepends=True)),
    "quoted": lambda text: "".join('"' + line.replace(".jpg", '.jpg"') for line in text.splitlines(True)),
}


def load(folder, changes=None, shots=1):
    folder.mkdir(exist_ok=True)
    for name, text in (CLEAN | (changes or {})).items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_splits(folder, folder, "a", "b", shots, seed=1)


def test_lists_give_their_images_labels_and_classes(tmp_path):
    splits = load(tmp_path)
    assert splits.classes == ("café", "tea pot")
    assert splits.source.paths[1] == tmp_path / "a/café/photo 2.jpg"
    assert splits.source.labels.tolist() == [1, 0, 1]
    assert splits.unlabeled.labels is None
    assert splits.whole_test.paths == splits.unlabeled.paths
    assert [path.name for path in splits.validation.paths] == ["3.jpg", "5.jpg"]


@pytest.mark.parametrize("habit", HABITS)
def test_a_list_as_people_save_it_reads_like_the_clean_one(tmp_path, habit):
    clean = load(tmp_path)
    saved = load(tmp_path, {name: HABITS[habit](text) for name, text in CLEAN.items()})
    assert (saved.listing.classes, saved.paths) == (clean.classes, clean.paths)
    assert saved.fingerprint() == clean.fingerprint()
    assert saved.test.labels.tolist() == clean.test.labels.tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {LABELED: "b/café/1.jpg 1\nb/tea pot/2.jpg 0"},
            f"class café differently: 0 on {SOURCE} line 2, but 1",
        ),
        ({UNLABELED: "b/café/3.jpg 1\nb/tea pot/5.jpg 0"}, "class café differently"),
        ({UNLABELED: "b/café/3.jpg 0\nb/cup/5.jpg 2"}, f"{UNLABELED} line 2.*only 0 to 1"),
        (
            {SOURCE: "a/café/1.jpg 0\n\na/cup/2.jpg 7"},
            "line 3 has label 7, but no labelled image has label 2",
        ),
        ({SOURCE: "a/café/1.jpg 0\npath label"}, "line 2: expected an image's path"),
        ({SOURCE: "a/café/1.jpg café"}, "line 1: expected an image's path"),
        ({SOURCE: "a/café/1.jpg\na/cup/2.jpg"}, "line 1: a/café/1.jpg needs a label"),
        ({UNLABELED: "b/café/3.jpg 0\nb/café/4.jpg"}, "line 2: b/café/4.jpg has no label"),
        ({SOURCE: "a/café/1.jpg 0\na/café/1.jpg 1"}, "line 2: a/café/1.jpg has label 1, but 0 on"),
        ({SOURCE: " \n"}, "is empty"),
        ({SOURCE: CLEAN[SOURCE].encode("utf-16-le")}, "Save it as UTF-8"),
    ],
)
def test_a_faulty_list_is_named_with_its_line(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, changes)


def test_a_missing_list_is_named_beside_those_that_exist(tmp_path):
    with pytest.raises(InputError, match=f"no labeled_target_images_b_5.txt.*{LABELED}"):
        load(tmp_path, shots=5)


def test_a_list_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("fastecb.data_pipeline.datasets.text.MAX_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="larger than the limit"):
        load(tmp_path)


def test_a_target_list_without_labels_has_no_test_set(tmp_path):
    splits = load(tmp_path, {"b.txt": "b/x 1.jpg\nb/y.png\n"}, shots=0)
    assert [path.name for path in splits.unlabeled.paths] == ["x 1.jpg", "y.png"]
    assert len(splits.test) == len(splits.validation) == len(splits.labeled_target) == 0


def test_classes_are_numbered_where_folders_do_not_name_them(tmp_path):
    assert load(tmp_path, {SOURCE: "a/all/1.jpg 0\na/all/2.jpg 1"}).classes == ("0", "1")


def test_the_fingerprint_follows_training_and_selection_only(tmp_path):
    clean = load(tmp_path / "here").fingerprint()
    scrambled = "b/café/3.jpg 1\nb/café/4.jpg 0\nb/tea pot/5.jpg 0\nb/tea pot/6.jpg 1\n"
    assert load(tmp_path / "moved", {UNLABELED: scrambled}).fingerprint() == clean
    for name, text in CLEAN.items():
        assert load(tmp_path, {name: text.replace(".jpg 1", ".png 1")}).fingerprint() != clean
    assert (
        load(tmp_path, {VALIDATION: CLEAN[VALIDATION].replace("3.jpg 0", "3.jpg 1")}).fingerprint() != clean
    )


@pytest.mark.parametrize("on_disk", ["Real World", "Real_World", "Real_world"])
def test_office_homes_real_is_found_under_any_spelling(tmp_path, on_disk):
    (tmp_path / on_disk).mkdir()
    splits = load(tmp_path, {SOURCE: CLEAN[SOURCE].replace("a/", "Real/")})
    assert splits.source.paths[0] == tmp_path / on_disk / "tea pot/1.jpg"


def test_accents_are_found_as_macos_spells_them(tmp_path):
    on_disk = tmp_path / unicodedata.normalize("NFD", "a/café/photo 2.jpg")
    on_disk.parent.mkdir(parents=True)
    on_disk.touch()
    assert load(tmp_path).source.paths[1].exists()


@pytest.mark.parametrize(
    ("lists", "source", "target", "shots", "classes", "counts"),
    [
        ("office31_ssda", "webcam", "amazon", 3, 31, (795, 93, 2724, 2724)),
        ("office31_ssda", "amazon", "dslr", 1, 31, (2817, 31, 467, 467)),
        ("office31_ssda", "dslr", "webcam", 0, 31, (498, 0, 795, 795)),
        ("officehome_ssda", "Real", "Clipart", 3, 65, (4357, 195, 4170, 4170)),
        ("officehome_ssda", "Art", "Real", 1, 65, (2427, 65, 4292, 4292)),
        ("officehome_uda", "Product", "Real", 0, 65, (4439, 0, 4357, 4357)),
        ("domainnet_ssda", "real", "clipart", 20, 126, (70358, 2511, 16066, 16066)),
        ("domainnet_uda", "sketch", "painting", 0, 40, (5537, 0, 6727, 2909)),
    ],
)
def test_the_fields_tasks_have_their_counts(
    shared_data, tmp_path, lists, source, target, shots, classes, counts
):
    splits = load_splits(tmp_path, shared_data / "lists" / lists, source, target, shots, seed=1)
    assert (
        tuple(map(len, (splits.source, splits.labeled_target, splits.unlabeled, splits.whole_test))) == counts
    )
    assert len(splits.classes) == classes
    assert np.array(splits.classes)[splits.test.labels].tolist() == [
        path.parent.name for path in splits.test.paths
    ]
    assert bool(splits.validation) == bool(shots)
    assert not set(splits.validation.paths) & set(splits.labeled_target.paths)


def test_every_list_of_the_field_is_read_whole(shared_data):
    files = sorted((shared_data / "lists").glob("*/*.txt"))
    assert files
    for file in files:
        assert [entry.label for entry in listing.read_list(file)] == list(
            map(int, file.read_text().split()[1::2])
        )


def test_nothing_that_trains_or_chooses_is_tested(tmp_path):
    leaks = "b/café/1.jpg 0\na/tea pot/1.jpg 1\nb/café/4.jpg 0\n"
    splits = load(tmp_path, {UNLABELED: CLEAN[UNLABELED] + leaks})
    assert [path.name for path in splits.whole_test.paths] == ["3.jpg", "4.jpg", "5.jpg", "6.jpg"]
    assert [path.name for path in splits.test.paths] == ["4.jpg", "6.jpg"]
    assert splits.test.labels.tolist() == [0, 1]
    assert f"(2): {UNLABELED} line 5, {UNLABELED} line 6" in splits.notes[0]


def lines(prefix, numbers, classes=("bus", "train")):
    return "".join(f"{prefix}{name}/{n}.jpg {label}\n" for label, name in enumerate(classes) for n in numbers)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_domainnets_official_lists_are_read(tmp_path):
    for domain in "ab":
        train, test = lines(f"{domain}/", (1, 2, 3)), lines(f"{domain}/", (4,))
        write(tmp_path, {f"{domain}_train.txt": train, f"{domain}_test.txt": test})
    splits = load_splits(tmp_path, tmp_path, "a", "b", 0, 1)
    assert (len(splits.source), len(splits.unlabeled)) == (6, 6)
    assert splits.test.paths == (tmp_path / "b/bus/4.jpg", tmp_path / "b/train/4.jpg")
    with pytest.raises(InputError, match=r"set data\.shots=0"):
        load_splits(tmp_path, tmp_path, "a", "b", 3, 1)


def test_a_source_may_lack_one_class_of_many(tmp_path):
    classes = [f"class{n}" for n in range(30)]
    source = lines("a/", (1, 2), classes).replace("a/class7/1.jpg 7\na/class7/2.jpg 7\n", "")
    write(tmp_path, {"a_train.txt": source, "b_train.txt": lines("b/", (1, 2), classes)})
    splits = load_splits(tmp_path, tmp_path, "a", "b", 0, 1)
    assert splits.classes == (*classes[:7], "7", *classes[8:])


def test_visdas_lists_start_in_their_domains_folders(tmp_path):
    write(tmp_path, {f"{domain}/image_list.txt": lines("", (1,)) for domain in ("train", "validation")})
    splits = load_splits(tmp_path, tmp_path, "train", "validation", 0, 1)
    assert splits.classes == ("bus", "train")
    assert splits.source.paths == (tmp_path / "train/bus/1.jpg", tmp_path / "train/train/1.jpg")
    assert splits.test.paths == (tmp_path / "validation/bus/1.jpg", tmp_path / "validation/train/1.jpg")


def test_several_sources_lists_are_pooled_if_they_agree(tmp_path):
    write(tmp_path, {f"{domain}.txt": lines(f"{domain}/", (1, 2)) for domain in "abc"})
    assert len(load_splits(tmp_path, tmp_path, ["a", "c"], "b", 0, 1).source) == 8
    write(tmp_path, {"c.txt": lines("c/", (1, 2), ("train", "bus"))})
    with pytest.raises(InputError, match=r"1 on a\.txt line 3, but 0 on c\.txt line 1"):
        load_splits(tmp_path, tmp_path, ["a", "c"], "b", 0, 1)
