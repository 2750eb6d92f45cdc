"""`drawn.json`: the images that were drawn for labelling, what for, and the labels that are held out."""

import json
from collections.abc import Iterable
from typing import Literal, NamedTuple

from fastecb.data_pipeline.atomic import write_text
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.migrations import FORMAT
from fastecb.engine.runs.storage import DamagedFile


class Drawn(NamedTuple):
    name: str  # Under `data.root` where it can be, so that the data may move.
    digest: int
    use: Literal["learning", "calibration", "audit"]
    label: str = ""


def read_ledger(folder: RunFolder) -> dict[int, Drawn]:
    """By digest."""
    if not folder.ledger_file.exists():
        return {}
    try:
        rows = [Drawn(**row) for row in json.loads(folder.ledger_file.read_bytes())["images"]]
    except (ValueError, LookupError, TypeError) as error:
        raise DamagedFile(
            f"{folder.ledger_file} is damaged. Delete it, and give any audit's sheet again."
        ) from error
    return {row.digest: row for row in rows}


def merged(ledger: dict[int, Drawn], rows: Iterable[Drawn]) -> dict[int, Drawn]:
    """An image of an audit stays one, and a label is lost only to another."""
    ledger = dict(ledger)
    for row in rows:
        old = ledger.get(row.digest, row)
        use = old.use if old.use == "audit" else row.use
        ledger[row.digest] = row._replace(use=use, label=row.label or old.label)
    return ledger


def add_to_ledger(folder: RunFolder, rows: Iterable[Drawn]) -> None:
    before = read_ledger(folder)
    if (after := merged(before, rows)) != before:
        images = [row._asdict() for row in after.values()]
        write_text(folder.ledger_file, json.dumps({"format": FORMAT, "images": images}))
