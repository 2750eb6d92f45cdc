"""A domain as a folder or a table gives it, before its classes are numbered and its shots drawn."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

Part = Literal["train", "validation", "test"]

NO_CLASS = ""
_UNLABELED = re.compile(r"((un|not)(labell?ed|annotated)|nolabels?)(images|data)?")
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
    origin: str = ""  # The row or item that gave it, unless a folder did.


class Domain(NamedTuple):
    path: Path
    members: list[Member]
    notes: list[str]  # What was left out.
    header: tuple[str, ...] = ()  # Its columns, if it has any.

    @property
    def is_table(self) -> bool:
        return all(member.origin for member in self.members)


def is_unlabeled(name: str) -> bool:
    """Whether a folder's name or a label says that there is no label."""
    return bool(_UNLABELED.fullmatch(re.sub(r"[\W_]", "", name.lower())))


def folded(class_name: str) -> str:
    """The same for `Alarm_Clock` and `alarm clock`. A lone letter keeps its case, which may be the class."""
    return class_name if len(class_name) == 1 else re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", class_name.casefold())
