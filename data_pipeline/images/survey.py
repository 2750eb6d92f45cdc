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
from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.inspection import inspect_image
from fastecb.data_pipeline.workers import Track, no_progress, prefetch, usable_cores

FORMAT_VERSION = 2
FAULTS_SHOWN = 20
_COLUMNS = 4
_CHUNK_BYTES = 2**18


class Survey(NamedTuple):
    """A row for each of `Splits.paths`."""

    sizes: np.ndarray  # The upright (width, height).
    plain: np.ndarray  # Whether it is an upright JPEG of the common kind, which all decoders read alike.
    digests: np.ndarray  # 64 bits of the SHA-256 of its bytes.
    keys: list[str]  # For each domain, `<which files>-<their state>`: a name for what is made from them.


def cache_folder(cache_dir: Path | None) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return (cache_dir or user_cache / "fastecb") / f"v{FORMAT_VERSION}"


def check_images(splits: Splits, track: Track = no_progress, cache_dir: Path | None = None) -> Survey:
    """Raise one error that names the images that cannot be read, with their list lines."""
    if splits.survey:
        return splits.survey
    keys = [_key(paths, splits.bit_depth) for paths in splits.domains]
    faults: dict[Path, InputError] = {}
    tables = []
    for name, paths, key in zip((splits.source_name, splits.target_name), splits.domains, keys, strict=True):
        record = cache_folder(cache_dir) / f"{key}.npy"
        with _taking_turns(record):
            table = _recall(record, len(paths))
            if table is None:
                table, own_faults = _survey(paths, splits.bit_depth, f"Checking {name}", track)
                faults |= own_faults
                if not own_faults:
                    _remember(record, table)
        tables.append(table)
    if faults:
        raise InputError(_describe(faults, splits))
    table = np.concatenate(tables)
    return Survey(table[:, :2], table[:, 2].astype(bool), table[:, 3], keys)


def _key(paths: tuple[Path, ...], bit_depth: int | None) -> str:
    files, state = hashlib.sha256(str(bit_depth).encode()), hashlib.sha256()
    for path in paths:
        files.update(os.fsencode(os.path.abspath(path)) + b"\0")  # noqa: PTH100 (resolve() is far slower)
        with suppress(OSError, ValueError):
            status = path.stat()
            # The change time catches a replacement that kept the size and the modification time.
            state.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns};".encode())
    return f"{files.hexdigest()[:16]}-{state.hexdigest()[:16]}"


def _survey(
    paths: tuple[Path, ...], bit_depth: int | None, description: str, track: Track
) -> tuple[np.ndarray, dict[Path, InputError]]:
    table, faults, cores = np.zeros((len(paths), _COLUMNS), np.int64), {}, usable_cores()
    with closing(prefetch(partial(_row, bit_depth=bit_depth), paths, cores, ahead=8 * cores)) as rows:
        for number, row in enumerate(track(rows, description, len(paths))):
            if isinstance(row, InputError):
                faults[paths[number]] = row
            else:
                table[number] = row
    return table, faults


def _row(path: Path, bit_depth: int | None) -> tuple[int, int, bool, int] | InputError:
    seen = inspect_image(path, bit_depth)
    if isinstance(seen, InputError):
        return seen
    digest = hashlib.sha256()
    try:
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    except OSError as error:
        return InputError(f"{path}: {error.strerror}")
    return *seen, int.from_bytes(digest.digest()[:8], signed=True)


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


def _describe(faults: dict[Path, InputError], splits: Splits) -> str:
    origins = {path: entry.origin for path, entry in splits.entries().items() if entry.origin}
    images = len(set(splits.paths))
    lines = [f"{len(faults)} of {images} images cannot be read:"]
    for path, error in list(faults.items())[:FAULTS_SHOWN]:
        lines.append(f"  {error} ({origins[path]})" if path in origins else f"  {error}")
    if len(faults) > FAULTS_SHOWN:
        lines.append(f"  and {len(faults) - FAULTS_SHOWN} more.")
    if origins and any(paths and all(path in faults for path in paths) for paths in splits.domains):
        lines.append("data.root must be the folder that these paths start from.")
    return "\n".join(lines)
