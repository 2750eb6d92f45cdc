"""A domain as a folder or a table gives it, before its classes are numbered and its shots drawn."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

Part = Literal["train", "validation", "test"]

NO_CLASS = ""
UNLABELED_NAMES = ("unlabeled", "unlabelled")
PARTS: dict[str, Part] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "eval": "validation",
    "test": "test",
    "testing": "test",
}


class Member(NamedTuple):
    name: str  # As an `Entry`'s.
    class_name: str
    part: Part = "train"
    origin: str = ""


class Domain(NamedTuple):
    path: Path
    members: list[Member]
    notes: list[str]  # What was left out.
    is_table: bool = False


def folded(class_name: str) -> str:
    """The same for `Alarm_Clock` and `alarm clock`. A lone letter keeps its case, which may be the class."""
    return class_name if len(class_name) == 1 else re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", class_name.casefold())
