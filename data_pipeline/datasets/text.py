"""The text of a list or a table, however it was saved."""

import codecs
import re
from pathlib import Path

from fastecb.data_pipeline.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path) -> str:
    """With every kind of line end as a newline."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    # The field's lists are ASCII, and are read without any optional package.
    text = content.decode() if content.isascii() else _decoded(content)
    if "\0" in text or "\ufffd" in text:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoded(text: str) -> bytes:
    """What `read_text` reads back. A file's name may hold bytes that are no UTF-8, so that needs the mark."""
    return text.encode("utf-8-sig" if re.search("[\udc80-\udcff]", text) else "utf-8", "surrogateescape")


def unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running a cell as a formula."""
    return cell[1:].replace("\\|", "|") if re.match(r"'\s*[-@+=|%]", cell) else cell


def _decoded(content: bytes) -> str:
    if content.startswith(codecs.BOM_UTF8):
        return content.decode("utf-8-sig", "surrogateescape")
    from bs4.dammit import UnicodeDammit

    # A byte-order mark decides, and else the first of these that fits. Statistics misjudge short files.
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
