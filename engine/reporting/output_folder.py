"""A report's folder, in which only what an earlier report wrote, and nobody has edited, is replaced."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from fastecb.data_pipeline.atomic import write_text
from fastecb.data_pipeline.errors import InputError

PAGE = "report.html"
TABLES = ("table.md", "table.tex", "table.csv")
RECORD = ".fastecb-report.json"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._ours = self._recorded() if (path / RECORD).exists() else self._unrecorded()
        self._written: dict[str, str] = {}
        self._check([PAGE, *TABLES])

    def write(self, files: Mapping[str, str]) -> None:
        self._check(files)
        self._written |= {name: _digest(text.encode()) for name, text in files.items()}
        (self.path / "figures").mkdir(parents=True, exist_ok=True)
        # Recorded first, with the old, so that a report that is cut short can be made again.
        self._record(self._ours | set(self._written.values()))
        for name, text in files.items():
            write_text(self.path / name, text)

    def drop_earlier_figures(self) -> None:
        """They are numbered by run, so one that stayed would pass for a figure of this report."""
        for pattern in ("run-[0-9]*.svg", "thresholds-[0-9]*.svg", "methods-[0-9]*.svg"):
            for path in (self.path / "figures").glob(pattern):
                if f"figures/{path.name}" not in self._written and self._is_ours(path):
                    path.unlink()
        self._record(set(self._written.values()))

    def _is_ours(self, path: Path) -> bool:
        return path.is_file() and _digest(path.read_bytes()) in self._ours

    def _check(self, names: Iterable[str]) -> None:
        paths = (self.path / name for name in names)
        if taken := [str(path) for path in paths if path.exists() and not self._is_ours(path)]:
            raise InputError(
                f"The report would overwrite what fastecb did not write, or someone has edited: "
                f"{', '.join(taken)}. Move that away, or choose another --out."
            )

    def _record(self, digests: set[str]) -> None:
        write_text(self.path / RECORD, json.dumps(sorted(digests)))
        self._ours = digests

    def _recorded(self) -> set[str]:
        try:
            return set(json.loads((self.path / RECORD).read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{self.path / RECORD} is damaged. Delete it, or choose another --out."
            ) from error

    def _unrecorded(self) -> set[str]:
        """Of a report that has no record. Its page was written last, and holds every figure."""
        page = self.path / PAGE
        if not page.is_file() or b'<p class="note">Made by fastecb ' not in (text := page.read_bytes()):
            return set()
        made = page.stat().st_mtime
        tables = [t for name in TABLES if (t := self.path / name).is_file() and t.stat().st_mtime <= made]
        figures = [f for f in self.path.glob("figures/*.svg") if base64.b64encode(f.read_bytes()) in text]
        return {_digest(path.read_bytes()) for path in (page, *tables, *figures)}
