import os
import threading

import pytest
import torch

from fastecb.data_pipeline.atomic import creating_folder, discard_leftovers, replacing, write_text
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.runs.storage import write_tensors


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_what_is_written_follows_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        write_text(tmp_path / "text", "")
        write_tensors(tmp_path / "tensors", {"a": torch.ones(1)}, {})
    finally:
        os.umask(before)
    assert {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {
        "text": mode,
        "tensors": mode,
    }


def test_racing_writers_each_leave_a_whole_file(tmp_path):
    path, halfway, done = tmp_path / "file", threading.Barrier(3, timeout=30), []

    def write(letter):
        with replacing(path) as scratch, scratch.open("w", buffering=1) as file:
            file.write(f"{letter}\n")
            halfway.wait()
            file.write(letter)
        done.append(letter)

    writers = [threading.Thread(target=write, args=(letter,)) for letter in "abc"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert sorted(done) == ["a", "b", "c"]
    assert path.read_text() in ("a\na", "b\nb", "c\nc")
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_is_whole_or_absent(tmp_path):
    with (
        pytest.raises(InputError, match=r"Cannot write .*made: No such"),
        creating_folder(tmp_path / "made") as new,
    ):
        (new / "one").touch()
        (new / "absent" / "two").touch()
    assert not list(tmp_path.iterdir())


def test_the_longest_name_can_be_written(tmp_path):
    write_text(tmp_path / ("é" * 127), "whole")
    assert (tmp_path / ("é" * 127)).read_text() == "whole"


def test_only_our_own_leftovers_are_discarded(tmp_path):
    (tmp_path / ".notes.partial").touch()
    with replacing(tmp_path / "file") as scratch:
        pass
    scratch.touch()
    discard_leftovers(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".notes.partial", "file"]
