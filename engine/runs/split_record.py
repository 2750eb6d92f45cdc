"""`split.json.gz`: the images that a run trained, selected and tested on, with their labels and digests."""

import gzip
import json
import zlib
from pathlib import Path
from typing import NamedTuple

from fastecb.data_pipeline.atomic import replacing
from fastecb.data_pipeline.datasets.listing import NO_LABEL, some_of
from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.engine.runs.migrations import FORMAT, upgraded

FILE_NAME = "split.json.gz"
SETS = {
    "source": "source",
    "labeled_target": "labelled target",
    "validation": "validation",
    "unlabeled": "unlabelled",
    "whole_test": "test",
}


class RecordedSet(NamedTuple):
    names: list[str]
    labels: list[int]
    digests: list[int]


class SplitRecord(NamedTuple):
    classes: list[str]
    sets: dict[str, RecordedSet]

    @classmethod
    def of(cls, splits: Splits) -> "SplitRecord":
        entries, sets = splits.entries(), {}
        for role in SETS:
            images = getattr(splits, role)
            labels = [NO_LABEL] * len(images) if images.labels is None else images.labels.tolist()
            names = [entries[path].name for path in images.paths]
            sets[role] = RecordedSet(names, labels, splits.digests(images).tolist())
        return cls(list(splits.classes), sets)

    @classmethod
    def read(cls, folder: Path) -> "SplitRecord | None":
        """None if it is missing or damaged, since it can be made again from the data."""
        path = folder / FILE_NAME
        try:
            stored = upgraded("split", json.loads(gzip.decompress(path.read_bytes())), path)
            return cls(stored["classes"], {role: RecordedSet(**stored["sets"][role]) for role in SETS})
        except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError, AttributeError):
            return None

    def write(self, folder: Path) -> None:
        sets = {role: images._asdict() for role, images in self.sets.items()}
        with replacing(folder / FILE_NAME) as scratch:
            text = json.dumps({"format": FORMAT, "classes": self.classes, "sets": sets})
            scratch.write_bytes(gzip.compress(text.encode(), compresslevel=1, mtime=0))

    def digest_of(self, *roles: str) -> dict[str, int]:
        sets = [self.sets[role] for role in roles or SETS]
        return {name: digest for one in sets for name, digest in zip(one.names, one.digests, strict=True)}

    def class_of(self) -> dict[str, str]:
        return {
            name: self.classes[label]
            for images in self.sets.values()
            for name, label in zip(images.names, images.labels, strict=True)
            if label != NO_LABEL
        }

    def changes(self, now: "SplitRecord") -> list[str]:
        """The causes, where there are any, and not what follows from them: one new image redraws a split."""
        was, has = self.digest_of(), now.digest_of()
        old_classes, new_classes = self.class_of(), now.class_of()
        causes = {
            "classes that are gone": sorted(set(self.classes) - set(now.classes)),
            "new classes": sorted(set(now.classes) - set(self.classes)),
            "images that are gone": [name for name in was if name not in has],
            "new images": [name for name in has if name not in was],
            "images with other content": [name for name in was if has.get(name, was[name]) != was[name]],
            "images with another label": [
                name for name in was if name in has and old_classes.get(name) != new_classes.get(name)
            ],
        }
        if found := [f"{what} ({len(names)}): {some_of(names)}" for what, names in causes.items() if names]:
            return found
        for role, spoken in SETS.items():
            old, new = self.sets[role], now.sets[role]
            if moved := sorted(set(old.names) ^ set(new.names)):
                counts = f"had {len(old.names)} images and has {len(new.names)}"
                found.append(f"the {spoken} set {counts}, differing in {some_of(moved)}")
            elif old != new:
                found.append(f"the {spoken} images are in another order, or their classes are renumbered")
        return found
