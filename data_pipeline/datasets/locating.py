"""Where on disk a domain or an image's name lies."""

import os
import unicodedata
from functools import cache
from pathlib import Path

from fastecb.data_pipeline.datasets.listing import as_name

# Starts the name of a data set that was given in Python, and stored in the cache folder.
STORED = "dataset:"
TABLE_SUFFIXES = (".csv", ".tsv")
# Office-31 keeps its classes one level down, in this.
WRAPPER = "images"
# Office-Home's lists and its downloads spell this domain in four ways.
_REAL_WORLD = ("Real", "Real World", "Real_World", "Real_world")


class Locator:
    def __init__(self, root: Path, stored: Path | None = None) -> None:
        self.root, self.stored = root, stored
        self._folder = cache(self.domain)
        self._images: dict[str, Path] = {}

    def domain(self, name: str) -> Path:
        """Its folder, or its table."""
        if self.stored and name.startswith(STORED):
            return self.stored / name.removeprefix(STORED)
        spellings = (name, *(_REAL_WORLD if name in _REAL_WORLD else _accent_forms(name)))
        return next(
            (self.root / one for one in spellings if os.path.lexists(self.root / one)), self.root / name
        )

    def image(self, name: str) -> Path:
        if name not in self._images:
            self._images[name] = self._find(name)
        return self._images[name]

    def present(self) -> str:
        found = (p.name for p in self.root.glob("[!.]*") if p.is_dir() or p.suffix.lower() in TABLE_SUFFIXES)
        return f"{self.root} has: {', '.join(sorted(found)[:24]) or 'none'}."

    def name_of(self, written: str) -> str:
        """Its usual form, unless only the exact one finds the file."""
        usual, exact = as_name(written), written.removeprefix("./")
        is_own = (
            exact != usual and os.path.lexists(self.root / exact) and self.image(usual) != self.root / exact
        )
        return exact if is_own else usual

    def name_under(self, path: Path) -> str:
        """Relative where it can be, so that the data may move."""
        return os.path.abspath(path).removeprefix(f"{os.path.abspath(self.root)}/")  # noqa: PTH100 (keeps links)

    def _find(self, name: str) -> Path:
        first, _, rest = name.partition("/")
        path = self._folder(first) / rest if first else Path(name)
        if name.isascii() or os.path.lexists(path):
            return path
        return next(
            (self.root / form for form in _accent_forms(name) if os.path.lexists(self.root / form)), path
        )


def _accent_forms(name: str) -> tuple[str, str]:
    """As macOS spells it, and as other systems do."""
    return unicodedata.normalize("NFD", name), unicodedata.normalize("NFC", name)
