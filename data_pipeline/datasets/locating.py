"""Where on disk a domain or an image's name lies."""

import unicodedata
from functools import cache
from pathlib import Path

# Starts the name of a data set that was given in Python, and stored in the cache folder.
STORED = "dataset:"
STORED_TABLE = "labels.csv"
TABLE_SUFFIXES = (".csv", ".tsv")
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
        return next((self.root / one for one in spellings if (self.root / one).exists()), self.root / name)

    def image(self, name: str) -> Path:
        if name not in self._images:
            self._images[name] = self._find(name)
        return self._images[name]

    def _find(self, name: str) -> Path:
        first, _, rest = name.partition("/")
        path = self._folder(first) / rest if first else Path(name)
        if name.isascii() or path.exists():
            return path
        return next((self.root / form for form in _accent_forms(name) if (self.root / form).exists()), path)


def _accent_forms(name: str) -> tuple[str, str]:
    """As macOS spells it, and as other systems do."""
    return unicodedata.normalize("NFD", name), unicodedata.normalize("NFC", name)
