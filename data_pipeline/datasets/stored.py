"""A data set from Python, written once into the cache folder under a name made from its content."""

import csv
import hashlib
import io
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from fastecb.data_pipeline.atomic import write_text
from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.derived import keep_whole
from fastecb.data_pipeline.datasets.domain import PARTS, Domain, Member
from fastecb.data_pipeline.datasets.in_memory import Example, Examples
from fastecb.data_pipeline.datasets.labels import with_class_names
from fastecb.data_pipeline.datasets.locating import STORED, Locator
from fastecb.data_pipeline.errors import InputError

_TABLE, _ABOUT = "labels.csv", ".about.json"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def store_dataset(
    dataset: Any, folder: Path, columns: Columns, root: Path = Path(), bit_depth: int | None = None
) -> str:
    """The name under which it serves as a domain. A path that is not found as it is starts at `root`."""
    examples = Examples(dataset, columns, root, bit_depth)
    digest = _digest(iter(examples))
    rows, notes = examples.labels_and_parts()
    name = digest
    if rows != examples.as_read:  # Further columns have had their say.
        name = hashlib.sha256(repr((digest, rows)).encode()).hexdigest()[:16]

    def write(scratch: Path) -> None:
        if _digest(_written(iter(examples), scratch)) != digest:
            raise InputError(
                "The data set gives other images each time it is read. "
                "Remove its random transforms and shuffling: fastecb does both itself."
            )
        with (scratch / _TABLE).open("w", encoding="utf-8", errors="surrogateescape", newline="") as table:
            csv.writer(table).writerows((_file(index), *row) for index, row in enumerate(rows))

    keep_whole(folder / name, write)
    about = {"notes": notes, "header": examples.header, "declared": sorted(examples.declared)}
    write_text(folder / name / _ABOUT, json.dumps(about))
    return STORED + name


def read_stored(locator: Locator, name: str, classes: Collection[str] = ()) -> Domain:
    folder, members = locator.domain(name), []
    about: dict[str, list[str]] = {"notes": [], "header": [], "declared": []}
    with suppress(OSError, ValueError):
        with (folder / _TABLE).open(encoding="utf-8", errors="surrogateescape", newline="") as table:
            members = [
                Member(f"{name}/{file}", label, PARTS[part], f"item {index} of {name}")
                for index, (file, label, part) in enumerate(csv.reader(table))
            ]
        about = json.loads((folder / _ABOUT).read_text())
    if not members or not all(locator.image(member.name).exists() for member in members):
        raise InputError(f"{name} is no longer whole in {folder.parent}: give the data set to fastecb again.")
    domain = Domain(folder, members, about["notes"], tuple(about["header"]))
    return with_class_names(domain, classes, about["declared"])


def _digest(examples: Iterator[Example]) -> str:
    digest, count = hashlib.sha256(), 0
    for image, label, part in examples:
        if isinstance(image, bytes):
            content, form = image, None
        else:
            content = image.tobytes()
            shown = (image.getpalette(), image.info.get("transparency"), image.info.get("exif"))
            form = (image.mode, image.size, *shown)
        digest.update(repr((len(content), form, label, part)).encode())
        digest.update(content)
        count += 1
    if not count:
        raise InputError("The data set is empty.")
    return digest.hexdigest()[:16]


def _file(index: int) -> str:
    """Images are read by their content, whatever their suffix."""
    return f"{index // 1000:06d}/{index:09d}.png"


def _written(examples: Iterator[Example], folder: Path) -> Iterator[Example]:
    for index, example in enumerate(examples):
        file, image = folder / _file(index), example.image
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(image if isinstance(image, bytes) else _encoded(image))
        yield example


def _encoded(image: Image.Image) -> bytes:
    """Without loss, and with what says which way is up."""
    stream = io.BytesIO()
    options = {"exif": image.info["exif"]} if "exif" in image.info else {}
    image.save(stream, "PNG" if image.mode in _PNG_MODES else "TIFF", compress_level=1, **options)
    return stream.getvalue()
