"""Reading every image once before training, and remembering what was found until a file changes."""

import hashlib
import os
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from fastecb.data_pipeline.atomic import discard_leftovers, replacing
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.inspection import inspect_image
from fastecb.data_pipeline.images.reduced import ReducedCopies
from fastecb.data_pipeline.workers import Track, prefetch, usable_cores

FORMAT_VERSION = 2
_COLUMNS = 4


class Survey(NamedTuple):
    """A row for each of `Splits.paths`."""

    sizes: np.ndarray  # The upright (width, height).
    plain: np.ndarray  # Whether it is an upright JPEG of the common kind, which all decoders read alike.
    digests: np.ndarray  # 64 bits of the SHA-256 of its bytes.
    keys: list[str]  # For each domain, `<which files>-<their state>`: a name for what is made from them.


def cache_folder(cache_dir: Path | None) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return (cache_dir or user_cache / "fastecb") / f"v{FORMAT_VERSION}"


def survey_files(
    paths: tuple[Path, ...],
    bit_depth: int | None,
    folder: Path,
    copies: ReducedCopies | None,
    name: str,
    track: Track,
) -> tuple[str, np.ndarray, dict[Path, InputError]]:
    """Their key, a row of (width, height, is plain, digest) for each, and the errors of the unreadable."""
    (files, state), faults, cores = _hashes(paths, bit_depth), {}, usable_cores()
    key = f"{files}-{state}"
    record = folder / f"{key}.npy"
    with ExitStack() as stack:
        # Of ranks and runs that start together, one reads the images.
        with suppress(OSError):  # A cache folder that cannot be written only makes each start slower.
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / f"{files}.lock"))
        if (known := _recall(record, len(paths))) is not None:
            return key, known, {}
        table = np.zeros((len(paths), _COLUMNS), np.int64)
        inspect = partial(inspect_image, bit_depth=bit_depth, copies=copies)
        with closing(prefetch(inspect, paths, cores, ahead=8 * cores)) as rows:
            for number, row in enumerate(track(rows, f"Checking {name}", len(paths))):
                if isinstance(row, InputError):
                    faults[paths[number]] = row
                else:
                    table[number] = row
        if not faults:
            _remember(record, files, table)
    return key, table, faults


def _hashes(paths: tuple[Path, ...], bit_depth: int | None) -> tuple[str, str]:
    """Of which files they are, and of their state."""
    files, state = hashlib.sha256(str(bit_depth).encode()), hashlib.sha256()
    for path in paths:
        files.update(os.fsencode(os.path.abspath(path)) + b"\0")  # noqa: PTH100 (resolve() is far slower)
        with suppress(OSError, ValueError):
            status = path.stat()
            # The change time catches a replacement that kept the size and the modification time.
            state.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns};".encode())
    return files.hexdigest()[:16], state.hexdigest()[:16]


def _recall(record: Path, rows: int) -> np.ndarray | None:
    with suppress(OSError, ValueError, EOFError):
        table: np.ndarray = np.load(record)
        if table.shape == (rows, _COLUMNS):
            return table
    return None


def _remember(record: Path, files: str, table: np.ndarray) -> None:
    with suppress(OSError, InputError):
        discard_leftovers(record.parent, files)
        for outdated in record.parent.glob(f"{files}-*.npy"):
            outdated.unlink()
        with replacing(record) as scratch, scratch.open("wb") as file:
            np.save(file, table)
