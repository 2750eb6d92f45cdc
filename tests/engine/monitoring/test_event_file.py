from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.monitoring.event_file import EventFile


def test_tensorboard_reads_a_resumed_run_as_one_curve(tmp_path):
    for first, value in ((1, 0.5), (3, 0.25)):
        events = EventFile(tmp_path, first)
        for step in range(first, first + 3):
            events.add_scalars({"loss/a": value, "loss/b": 1}, step)
    curve = EventAccumulator(str(tmp_path)).Reload().Scalars("loss/a")
    assert [(point.step, point.value) for point in curve] == [
        (1, 0.5),
        (2, 0.5),
        (3, 0.25),
        (4, 0.25),
        (5, 0.25),
    ]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_names_the_file(tmp_path):
    events = EventFile(tmp_path, 1)
    (path,) = tmp_path.iterdir()
    path.unlink()
    path.symlink_to("/dev/full")
    with pytest.raises(InputError, match=f"Cannot write {path}: No space left"):
        events.add_scalars({"loss/a": 1}, 1)
