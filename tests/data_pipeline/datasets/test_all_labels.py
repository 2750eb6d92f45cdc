"""`data.shots=all`."""

import pytest

from tests.data_pipeline.tasks import load_splits


@pytest.mark.parametrize(
    ("per_class", "loose", "expected"), [(4, 5, (8, 0, 5)), (150, 5, (240, 60, 5)), (150, 0, (240, 60, 240))]
)
def test_every_label_trains_or_validates(tmp_path, per_class, loose, expected):
    counts = {"old/a": 2, "old/b": 2, "new/a": per_class, "new/b": per_class, "new/unlabeled": loose}
    for folder, count in counts.items():
        (tmp_path / folder).mkdir(parents=True)
        for number in range(count):
            (tmp_path / folder / f"{number}.jpg").write_bytes(b"never opened")
    splits = load_splits(tmp_path, None, "old", "new", "all", 1)
    assert (len(splits.labeled_target), len(splits.validation), len(splits.unlabeled)) == expected
    assert not len(splits.test) and not set(splits.validation.paths) & set(splits.unlabeled.paths)
    splits.save_lists(tmp_path / "lists")
    assert (
        load_splits(tmp_path, tmp_path / "lists", "old", "new", "all", 2).fingerprint()
        == splits.fingerprint()
    )
