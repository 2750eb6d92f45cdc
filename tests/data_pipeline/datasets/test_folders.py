import re
import shutil
import unicodedata
from collections import Counter

import pytest

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config, DataConfig
from fastecb.engine.runs.migrations.listings import reader_for
from fastecb.engine.runs.split_record import SplitRecord
from fastecb.engine.runs.task import list_task, load_task
from tests.data_pipeline.datasets.layouts import CLASSES, class_folders, described, touch
from tests.data_pipeline.tasks import load_splits


def load(root, shots=2, seed=1, lists=None):
    return load_splits(root, lists, "a", "b", shots, seed)


def test_shots_and_validation_are_drawn_by_seed_for_each_class(root):
    splits = load(root)
    assert Counter(splits.labeled_target.labels.tolist()) == {0: 2, 1: 2, 2: 2}
    assert Counter(splits.validation.labels.tolist()) == {0: 3, 1: 3, 2: 3}
    drawn = splits.labeled_target.paths + splits.validation.paths + splits.test.paths
    assert sorted(drawn) == sorted(root.glob("b/*/*"))
    assert splits.unlabeled.paths == splits.test.paths
    assert load(root).fingerprint() == splits.fingerprint() != load(root, seed=2).fingerprint()
    assert load(root, seed=2).paths == load(root, shots=0).paths == splits.paths


@pytest.mark.parametrize("shots", [0, 2])
@pytest.mark.parametrize("loose", [False, True])
def test_saved_lists_give_the_same_task(root, tmp_path, shots, loose):
    if loose:
        shutil.copy(root / "a/class_000/00000.jpg", root / "b/new 1.jpg")
    drawn = load(root, shots)
    drawn.save_lists(tmp_path / "lists")
    listed = load(root, shots, seed=9, lists=tmp_path / "lists")
    assert (listed.classes, listed.fingerprint()) == (drawn.classes, drawn.fingerprint())
    assert (listed.test.paths, listed.test.labels.tolist()) == (drawn.test.paths, drawn.test.labels.tolist())
    assert len(drawn.unlabeled) == len(drawn.test) + loose


def test_junk_and_a_looping_link_are_ignored(root):
    clean = load(root)
    junk = (".DS_Store", "Thumbs.db", "._x.jpg", ".ipynb_checkpoints/x.jpg", "__MACOSX/x.jpg", "notes.txt")
    for path in (folder / name for folder in (root / "a", root / "b/class_001") for name in junk):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (root / "b/class_001/loop").symlink_to(root / "b")
    assert (load(root).classes, load(root).paths) == (clean.classes, clean.paths)


def test_a_class_missing_from_the_target_leaves_the_others_their_numbers(root):
    shutil.rmtree(root / "b/class_000")
    splits = load(root)
    assert [splits.classes[label] for label in splits.test.labels] == [
        p.parent.name for p in splits.test.paths
    ]
    assert set(splits.labeled_target.labels.tolist()) == {1, 2}


@pytest.mark.parametrize("folder", ["b", "b/unlabeled/2024"])
def test_a_target_without_class_folders_is_unlabelled(root, folder):
    shutil.move(root / "b/class_000", root / "photos")
    shutil.rmtree(root / "b")
    shutil.copytree(root / "photos", root / folder)
    splits = load(root)
    assert len(splits.unlabeled) == 9
    assert len(splits.test) == len(splits.validation) == len(splits.labeled_target) == 0


def test_classes_may_be_one_level_down_in_images(root):
    shutil.move(root / "a", root / "images")
    (root / "a").mkdir()
    shutil.move(root / "images", root / "a")
    assert load(root).classes == ("class_000", "class_001", "class_002")


@pytest.mark.parametrize(
    ("moved", "to", "message"),
    [
        ("b/class_001", "b/clas_001", r"clas_001.*nearest is class_001"),
        ("a/class_001/00000.jpg", "a/stray.jpg", r"stray\.jpg is in no class folder"),
        ("b", "target", "no folder .*b.*has: a, target"),
    ],
)
def test_a_misplaced_folder_is_named(root, moved, to, message):
    shutil.move(root / moved, root / to)
    with pytest.raises(InputError, match=message):
        load(root)


def test_shots_that_leave_nothing_to_adapt_on_are_refused(root):
    with pytest.raises(InputError, match="takes every image"):
        load(root, shots=9)


def parts(images):
    return Counter(path.parents[1].name for path in images.paths)


@pytest.mark.parametrize(
    ("folders", "shots", "validation", "unlabeled", "test"),
    [
        (("train", "val", "test"), 1, {"val": 12}, {"train": 9}, {"test": 12}),
        (("train", "val", "test"), 0, {}, {"train": 12}, {"test": 12}),
        (("train", "val"), 1, {"train": 3}, {"train": 6}, {"val": 12}),
        (("Training", "Testing"), 0, {}, {"Training": 12}, {"Testing": 12}),
        (("train2017", "seg_test"), 0, {}, {"train2017": 12}, {"seg_test": 12}),
        (("train",), 1, {"train": 3}, {"train": 6}, {"train": 6}),
        (("test",), 0, {}, {"test": 12}, {"test": 12}),
    ],
)
def test_split_folders_keep_their_roles(tmp_path, folders, shots, validation, unlabeled, test):
    class_folders(tmp_path, "a/train", "a/valid", *(f"b/{folder}" for folder in folders))
    splits = load(tmp_path, shots)
    assert splits.classes == CLASSES
    assert parts(splits.source) == {"train": 12}
    assert [parts(one) for one in (splits.validation, splits.unlabeled, splits.test)] == [
        validation,
        unlabeled,
        test,
    ]
    assert [CLASSES[label] for label in splits.test.labels] == [p.parent.name for p in splits.test.paths]
    assert "validation and test images (12): a/valid/bike/0.jpg" in splits.notes[0]
    assert ("b/val/bike/0.jpg" in splits.notes[-1]) == ("val" in folders and not shots)
    splits.save_lists(tmp_path / "lists")
    assert described(load(tmp_path, shots, lists=tmp_path / "lists")) == described(splits)


@pytest.mark.parametrize("layout", ["images/{}", "{}/images"])
def test_split_folders_may_have_an_images_folder_above_or_below(tmp_path, layout):
    class_folders(tmp_path, *(f"{d}/{layout.format(part)}" for d in "ab" for part in ("train", "val")))
    splits = load(tmp_path, 0)
    assert (splits.classes, len(splits.source), len(splits.test)) == (CLASSES, 12, 12)


def test_a_test_folder_without_classes_is_unlabelled(tmp_path):
    class_folders(tmp_path, "a", "b/train")
    touch(tmp_path, "b/test/1.jpg", "b/unlabeled/2.jpg")
    splits = load(tmp_path, 0)
    assert (len(splits.unlabeled), len(splits.test)) == (14, 12)


def test_a_class_may_be_called_train(tmp_path):
    class_folders(tmp_path, "a", classes=("bus", "train"))
    touch(tmp_path, "a/train/steam/1.jpg", "b/train/1.jpg", "b/train/diesel/2.jpg")
    splits = load(tmp_path, 0)
    assert (splits.classes, splits.test.labels.tolist()) == (("bus", "train"), [1, 1])


def test_split_folders_beside_others_are_refused(tmp_path):
    class_folders(tmp_path, "a/train", "a/val", "a/extra", "b")
    with pytest.raises(InputError, match=r"split folders \(train, val\) beside others \(extra\)"):
        load(tmp_path)


def test_a_source_of_split_folders_without_classes_is_refused(tmp_path):
    touch(tmp_path, "a/train/1.jpg", "a/val/2.jpg", "b/3.jpg")
    with pytest.raises(InputError, match="is in no class folder"):
        load(tmp_path)


def test_whatever_is_left_out_is_counted_and_named(tmp_path):
    class_folders(tmp_path, "a", "b")
    touch(tmp_path, *(f"a/fork/{n}.xcf" for n in range(7)), "b/mug/.DS_Store", "b/mug/Thumbs.db")
    (tmp_path / "a/cup").symlink_to("nowhere")
    (tmp_path / "a/itself").symlink_to("itself")
    (tmp_path / "b/pen/up").symlink_to("..")
    assert load(tmp_path).notes == (
        "Left out, dead links (2): a/cup, a/itself.",
        "Left out, files with no known image suffix (7): "
        "a/fork/0.xcf, a/fork/1.xcf, a/fork/2.xcf, a/fork/3.xcf, a/fork/4.xcf and 2 more.",
        "Left out, folders with no images (1): a/fork.",
        "Left out, links back to a folder above (1): b/pen/up.",
    )
    touch(tmp_path, "b/cup/1.jpg")
    with pytest.raises(InputError, match=r"has a folder cup.*dead links \(2\): a/cup"):
        load(tmp_path)


def test_a_linked_class_is_read(tmp_path):
    class_folders(tmp_path, "a", "b")
    touch(tmp_path, "drive/cups/1.jpg")
    (tmp_path / "a/cup").symlink_to(tmp_path / "drive/cups")
    assert load(tmp_path).classes == ("bike", "cup", "mug", "pen")


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("a", "./a/", "two names for"),
        ("a", "link", "two names for"),
        ("a", "b/../a", "two names for"),
        ("Real", "Real World", "two names for"),
        ("a", "a/mug", "a/mug lies inside the domain a"),
        (["a", "link"], "b", "two names for"),
        (["a", "b"], "b", "are both b"),
        (["a", "a"], "b", "name each domain once"),
    ],
)
def test_two_names_for_one_folder_are_refused(tmp_path, source, target, message):
    class_folders(tmp_path, "a", "b", "Real_World")
    (tmp_path / "link").symlink_to("a")
    with pytest.raises(InputError, match=message):
        load_splits(tmp_path, None, source, target, 0, 1)


@pytest.mark.parametrize("shots", [0, 1])
@pytest.mark.parametrize(
    "source", ["2023/photos", ["2022/photos", "2023/photos"], "/".join(["long" * 30] * 3)]
)
def test_nested_domains_save_lists_of_their_own(tmp_path, source, shots):
    class_folders(tmp_path, *([source] if isinstance(source, str) else source), "2024/photos")
    drawn = load_splits(tmp_path, None, source, "2024/photos", shots, 1)
    drawn.save_lists(tmp_path / "lists")
    assert described(load_splits(tmp_path, tmp_path / "lists", source, "2024/photos", shots, 2)) == described(
        drawn
    )


def test_several_sources_pool_their_images_and_classes(tmp_path):
    class_folders(tmp_path, "a", classes=("mug", "pen"))
    class_folders(tmp_path, "c", classes=("bike", "mug"))
    class_folders(tmp_path, "b")
    splits = load_splits(tmp_path, None, ["a", "c"], "b", 1, 1)
    assert (splits.classes, splits.source_name, len(splits.source)) == (CLASSES, "a+c", 16)
    assert [CLASSES[label] for label in splits.source.labels] == [p.parent.name for p in splits.source.paths]
    (tmp_path / "c/mug").rename(tmp_path / "c/Mug")
    with pytest.raises(InputError, match="class Mug, but an earlier source has mug"):
        load_splits(tmp_path, None, ["a", "c"], "b", 1, 1)


@pytest.mark.parametrize(("typed", "on_disk"), [("NFC", "NFD"), ("NFD", "NFC")])
@pytest.mark.parametrize("name", ["café", "photos/café"])
def test_a_domain_is_found_however_its_accents_are_spelt(tmp_path, name, typed, on_disk):
    class_folders(tmp_path, unicodedata.normalize(on_disk, name), "b")
    source = load_splits(tmp_path, None, unicodedata.normalize(typed, name), "b", 0, 1).source
    assert sum(path.exists() for path in source.paths) == 12


def test_a_run_of_format_1_reads_its_folders_as_it_did(tmp_path):
    class_folders(tmp_path, "a/train", "a/val", "b/train", "b/val")
    touch(tmp_path, "a/train/mug/new.hif")
    config = Config(seed=1, data=DataConfig(root=str(tmp_path), source="a", target="b", shots=1))
    splits = list_task(config, reader_for(tmp_path, 1))
    assert (splits.classes, len(splits.source)) == (("train", "val"), 24)
    assert splits.fingerprint() == "35776859638e1b38"  # as commit f331a90 gives it


@pytest.mark.parametrize(
    "name", ["_unlabeled", "no_label", "Not Labelled", "@Recycle", "#recycle", "$RECYCLE.BIN"]
)
def test_a_folder_that_is_no_class_is_unlabelled_or_passed_over(tmp_path, name):
    class_folders(tmp_path, "a", "b", classes=(*CLASSES, name))
    splits, is_junk = load_splits(tmp_path, None, "a", "b", 0, 1), name[0] in "@#$"
    assert (splits.classes, len(splits.source), len(splits.test)) == (CLASSES, 12, 12)
    assert (len(splits.unlabeled), name in str(splits.notes)) == ((12, False) if is_junk else (16, True))


@pytest.mark.parametrize("shots", [0, 1, "all"])
def test_a_run_of_format_2_keeps_the_images_and_labels_that_it_began_with(tmp_path, monkeypatch, root, shots):
    config = Config(seed=1, data=DataConfig(root=str(root), source="a", target="b", shots=shots))
    for domain in "ab":
        (root / domain / "class_002").rename(root / domain / "no_label")
    with monkeypatch.context() as patch:
        patch.setattr("fastecb.data_pipeline.datasets.domain._UNLABELED", re.compile("unlabeled"))
        began = load_task(config)
        began.save_lists(tmp_path / "lists")
        SplitRecord.of(began).write(tmp_path)
        assert not load_task(config, read=reader_for(tmp_path, 2)).notes
    assert load_task(config).fingerprint() != began.fingerprint()
    resumed = load_task(config, read=reader_for(tmp_path, 2))
    assert (described(resumed), resumed.fingerprint()) == (described(began), began.fingerprint())
    assert "began with" in resumed.notes[0]


def test_a_targets_folder_may_be_spelt_otherwise_than_its_class(tmp_path):
    class_folders(tmp_path, "a", classes=("alarm_clock", "mug"))
    class_folders(tmp_path, "b", classes=("Alarm Clock", "mug"))
    splits = load_splits(tmp_path, None, "a", "b", 0, 1)
    assert (
        splits.test.labels.tolist() == [0] * 4 + [1] * 4 and "Alarm Clock as alarm_clock" in splits.notes[0]
    )
