"""The files that a table's cells name."""

import os
import re
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from urllib.parse import unquote

from fastecb.data_pipeline.datasets.listing import as_name, composed
from fastecb.data_pipeline.datasets.locating import STORED, WRAPPER, Locator
from fastecb.data_pipeline.datasets.text import unguarded
from fastecb.data_pipeline.datasets.walking import is_image_name, is_junk
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.formats import reading

# Label Studio's two ways to serve a file, and a file's own address.
_SERVED = re.compile(r"(?:.*/data/local-files/?\?d=|.*/data/upload/[0-9]+/|file://)(.+)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class Finder:
    def __init__(self, locator: Locator, table: Path) -> None:
        self._locator, self._table = locator, table
        self._by_stem = cache(_by_stem)
        beside = sorted(p for p in table.parent.glob("[!.]*") if p.is_dir() and not is_junk(p.name))
        words = set(re.findall("[a-z]+|[0-9]+", table.stem.lower()))
        # Where its paths may start, the likeliest first.
        self._ranks = (
            [locator.root, table.parent, table.with_suffix(""), table.parent / WRAPPER],
            [p for p in beside if words.intersection(re.findall("[a-z]+|[0-9]+", p.name.lower()))],
            beside,
        )

    def knows(self, cell: str) -> bool:
        """Whether it names an image in any of those places, as an id does."""
        return any(self.find(base, cell) for base in (*self._ranks[0], *self._ranks[-1]))

    def base(self, sample: list[str]) -> tuple[Path, list[str]]:
        """The folder that the table's paths start from, and a note if only the files there say so."""
        best, rivals, most = self._locator.root, [], 0
        for bases in self._ranks:
            if 2 * most > len(sample):  # One missing image must not send the search elsewhere.
                break
            found = {base: sum(bool(self.find(base, cell)) for cell in sample) for base in bases}
            if max(found.values(), default=0) > most:
                most = max(found.values())
                best, *rivals = (base for base, count in found.items() if count == most)
        for rival, cell in product(rivals, sample):
            files = [self._locator.image(name) for base in (best, rival) if (name := self.find(base, cell))]
            if files[1:] and not files[0].samefile(files[1]):
                raise InputError(
                    f"{self._table} could mean {files[0]} or {files[1]}. "
                    "Give its paths in full, or from data.root."
                )
        is_likely = best in (*self._ranks[0], *self._ranks[1])
        return best, [] if is_likely else [f"The images of {self._table.name} are found in {best}."]

    def find(self, base: Path, cell: str) -> str | None:
        """The name of the image, if it exists. The cell exactly as it is written comes first."""
        spellings = [cell, as_name(unguarded(cell))]
        if served := _SERVED.fullmatch(cell):
            path = unquote(served[1])
            spellings += [path, f"/{path}", _UPLOAD_PREFIX.sub("", path)]
        for spelling in filter(None, dict.fromkeys(spellings)):
            name = self.name(base, spelling)
            file = self._locator.image(name)
            if os.path.isfile(file) and (is_image_name(name) or _opens(file)):  # noqa: PTH113 (never raises)
                return name if name.startswith(STORED) else self.name(Path(), str(file))  # as on disk
            if suffixes := not is_image_name(name) and self._by_stem(file.parent).get(composed(file.name)):
                if len(suffixes) > 1:
                    raise InputError(
                        f"{self._table}: {cell} could be any of {', '.join(suffixes)}. Add its suffix."
                    )
                return self.name(file.parent, suffixes[0])
        return None

    def name(self, base: Path, written: str) -> str:
        """Relative where it can be, so that the data may move."""
        return os.path.normpath(base / written).removeprefix(f"{os.path.normpath(self._locator.root)}/")


def _by_stem(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        for name in sorted(filter(is_image_name, os.listdir(folder))):  # noqa: PTH208
            names.setdefault(composed(name.rpartition(".")[0]), []).append(name)
    return names


def _opens(file: Path) -> bool:
    with suppress(InputError), reading(file):
        return True
    return False
