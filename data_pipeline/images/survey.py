"""Reading every image once before training, and remembering what was found until a file changes."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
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
    description: str,
    track: Track,
) -> tuple[str, np.ndarray, dict[Path, InputError]]:
    """Their key, a row of (width, height, is plain, digest) for each, and the errors of the unreadable."""
    key, faults, cores = _key(paths, bit_depth), {}, usable_cores()
    record = folder / f"{key}.npy"
    with _taking_turns(record):
        if (known := _recall(record, len(paths))) is not None:
            return key, known, {}
        table = np.zeros((len(paths), _COLUMNS), np.int64)
        inspect = partial(inspect_image, bit_depth=bit_depth, copies=copies)
        with closing(prefetch(inspect, paths, cores, ahead=8 * cores)) as rows:
            for number, row in enumerate(track(rows, description, len(paths))):
                if isinstance(row, InputError):
                    faults[paths[number]] = row
                else:
                    table[number] = row
        if not faults:
            _remember(record, table)
    return key, table, faults


def _key(paths: tuple[Path, ...], bit_depth: int | None) -> str:
    files, state = hashlib.sha256(str(bit_depth).encode()), hashlib.sha256()
    for path in paths:
        files.update(os.fsencode(os.path.abspath(path)) + b"\0")  # noqa: PTH100 (resolve() is far slower)
        with suppress(OSError, ValueError):
            status = path.stat()
            # The change time catches a replacement that kept the size and the modification time.
            state.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns};".encode())
    return f"{files.hexdigest()[:16]}-{state.hexdigest()[:16]}"


def _same_files(record: Path) -> str:
    return record.stem.partition("-")[0]


@contextmanager
def _taking_turns(record: Path) -> Iterator[None]:
    """So that of ranks and runs that start together, one reads the images."""
    with ExitStack() as stack:
        with suppress(OSError):  # A cache folder that cannot be written only makes each start slower.
            record.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(record.with_name(f"{_same_files(record)}.lock")))
        yield


def _recall(record: Path, rows: int) -> np.ndarray | None:
    with suppress(OSError, ValueError, EOFError):
        table: np.ndarray = np.load(record)
        if table.shape == (rows, _COLUMNS):
            return table
    return None


def _remember(record: Path, table: np.ndarray) -> None:
    with suppress(OSError, InputError):
        discard_leftovers(record.parent, _same_files(record))
        for outdated in record.parent.glob(f"{_same_files(record)}-*.npy"):
            outdated.unlink()
        with replacing(record) as scratch, scratch.open("wb") as file:
            np.save(file, table)
