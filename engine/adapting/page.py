"""The sheet of images to label, and the page that fills it in. The page holds all that it needs."""

import base64
import hashlib
import io
import math
from collections.abc import Sequence
from pathlib import Path

import jinja2

from fastecb.data_pipeline.atomic import replacing
from fastecb.data_pipeline.datasets.columns import AUDIT_COLUMN
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reading import open_image
from fastecb.data_pipeline.workers import prefetch, usable_cores
from fastecb.engine.text_formats import as_csv, printable

# With more images than `FEW` the pictures shrink, so that the page stays some tens of megabytes.
LARGEST_SIDE, SMALLEST_SIDE, FEW = 1024, 128, 200
_MARK = b'<meta name="generator" content="fastecb suggest">'


def write_sheet_and_page(
    sheet: Path,
    page: Path,
    header: Sequence[str],
    paths: Sequence[Path],
    last_column: Sequence[str],
    classes: Sequence[str],
    bit_depth: int | None,
) -> None:
    if page.exists() and not (page.is_file() and _MARK in page.read_bytes()[:1024]):
        raise InputError(f"{page} would be overwritten: move it, or name another sheet.")
    blank = as_csv(header, [(str(path), "", last) for path, last in zip(paths, last_column, strict=True)])
    content = blank.encode("utf-8-sig", "surrogateescape")
    side = max(SMALLEST_SIDE, int(LARGEST_SIDE * min(1, math.sqrt(FEW / len(paths)))))
    pictures = prefetch(lambda path: _picture(path, side, bit_depth), paths, usable_cores(), usable_cores())
    is_audit = AUDIT_COLUMN in header
    task = {
        "key": f"fastecb-{hashlib.sha256(content + repr(classes).encode()).hexdigest()[:24]}",
        "file": printable(sheet.name),
        "header": "\xef\xbb\xbf" + _cells(*header),
        "classes": [{"name": printable(name), "cell": _cells(name)} for name in classes],
        "images": [
            {
                # A file's name or folder may give its class away.
                "name": "" if is_audit else printable(path.name),
                "guess": None if is_audit else classes.index(last),
                "before": _cells(str(path)),
                "after": _cells(last),
                "picture": picture,
            }
            for path, last, picture in zip(paths, last_column, pictures, strict=True)
        ],
    }
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    html = environment.get_template("page.html.jinja").render(task=task, is_audit=is_audit)
    for path, written in ((page, html.encode()), (sheet, content)):
        with replacing(path, advice="Name another place.") as scratch:
            scratch.write_bytes(written)


def _cells(*cells: str) -> str:
    """As the sheet has them, a character for each byte, so that the page needs no rules of its own."""
    return as_csv(cells, ()).removesuffix("\r\n").encode(errors="surrogateescape").decode("latin-1")


def _picture(path: Path, side: int, bit_depth: int | None) -> str:
    """As the model is given it, since browsers cannot show every format."""
    image, jpeg = open_image(path, bit_depth), io.BytesIO()
    image.thumbnail((side, side))
    image.save(jpeg, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
