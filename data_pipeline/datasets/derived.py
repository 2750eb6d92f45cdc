"""Folders in the cache that can be written again, and are when files have gone from them."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from fastecb.data_pipeline.atomic import creating_folder, discard_leftovers
from fastecb.data_pipeline.errors import InputError

_SIZES = ".sizes.json"


def keep_whole(folder: Path, write: Callable[[Path], None]) -> None:
    """Call `write` on an empty folder that then becomes `folder`, unless that has all of its files."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{folder.name}.lock")):
            expected, present = {}, _sizes(folder)
            with suppress(OSError, ValueError):
                expected = json.loads((folder / _SIZES).read_text())
            if expected and expected.items() <= present.items():
                return
            discard_leftovers(folder.parent, folder.name)
            with creating_folder(folder) as scratch:
                write(scratch)
                # Runs know images by their bytes, which another release of Pillow may write otherwise.
                for name, size in present.items():
                    if size and expected.get(name, size) == size and name.endswith(".png"):
                        shutil.copyfile(folder / name, scratch / name)
                (scratch / _SIZES).write_text(json.dumps(_sizes(scratch)))
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot write in {folder.parent}: {error.strerror}. Set data.cache_dir.") from error


def _sizes(folder: Path) -> dict[str, int]:
    return {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("[!.]*.*")}
