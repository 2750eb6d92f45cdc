"""Files and folders that are whole or absent, whoever else is writing them."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fastecb.data_pipeline.errors import InputError

_TOKEN_BYTES = 4
# Leaves room for the scratch name's additions within a file system's 255 bytes.
_NAME_KEPT = 56


@contextmanager
def replacing(
    path: Path, *write_errors: type[Exception], advice: str = "What was saved before is intact."
) -> Iterator[Path]:
    """A scratch file that takes the place of `path` once it is complete and on the disk.

    `write_errors` are what the writer raises in place of `OSError`.
    """
    with _drafting(path, write_errors, advice) as scratch:
        scratch.touch(exist_ok=False)
        under_umask = stat.S_IMODE(scratch.stat().st_mode)
        yield scratch
        # safetensors, for one, puts a private file of its own in the scratch file's place.
        if stat.S_IMODE(scratch.stat().st_mode) != under_umask:
            scratch.chmod(under_umask)


@contextmanager
def creating_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that becomes `path` once it is complete. Racing callers need a lock."""
    with _drafting(path, (), "Make room there, or name another folder in data.cache_dir.") as scratch:
        scratch.mkdir()
        yield scratch


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def discard_leftovers(folder: Path, prefix: str = "") -> None:
    """Remove what killed writers left of names that start with `prefix`. The caller holds their lock."""
    for leftover in folder.glob(f".{prefix}*.{'[0-9a-f]' * 2 * _TOKEN_BYTES}.partial"):
        _remove(leftover)


@contextmanager
def _drafting(path: Path, write_errors: tuple[type[Exception], ...], advice: str) -> Iterator[Path]:
    scratch = path.parent / f".{path.name[:_NAME_KEPT]}.{secrets.token_hex(_TOKEN_BYTES)}.partial"
    failures: tuple[type[Exception], ...] = (OSError, *write_errors)
    try:
        yield scratch
        _flush(scratch)
        scratch.replace(path)
        _flush(path.parent)
    except failures as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot write {path}: {cause}. {advice}") from error
    finally:
        _remove(scratch)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
