"""Which images a task trains, selects and tests on."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict

import numpy as np

from fastecb.data_pipeline.datasets.listing import NO_LABEL, Entry, Listing, Shots, left_out
from fastecb.data_pipeline.datasets.lists import write_lists
from fastecb.data_pipeline.datasets.locating import Locator
from fastecb.data_pipeline.images.survey import Survey

SETS = ("source", "labeled_target", "unlabeled")


class Seen(TypedDict):
    """The digests of the images whose labels trained some weights, and of those that selected them."""

    learnt: list[int]
    chose: list[int]


def all_seen(*parts: Seen) -> Seen:
    learnt = {digest for part in parts for digest in part["learnt"]}
    return Seen(learnt=sorted(learnt), chose=sorted({digest for part in parts for digest in part["chose"]}))


@dataclass(frozen=True, eq=False)
class ImageSet:
    paths: tuple[Path, ...] = field(repr=False)
    labels: np.ndarray | None

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: np.ndarray) -> "ImageSet":
        labels = None if self.labels is None else self.labels[rows]
        return ImageSet(tuple(self.paths[row] for row in rows.tolist()), labels)

    def without(self, other: "ImageSet") -> "ImageSet":
        dropped = set(other.paths)
        return self.take(np.flatnonzero([path not in dropped for path in self.paths]))

    def holds_same(self, other: "ImageSet") -> bool:
        """The same images with the same labels, in any order."""
        assert self.labels is not None and other.labels is not None
        ours = set(zip(self.paths, self.labels.tolist(), strict=True))
        return len(self) == len(other) and ours == set(zip(other.paths, other.labels.tolist(), strict=True))


@dataclass(frozen=True, eq=False)
class Splits:
    """`unlabeled` carries no labels, so that test labels cannot reach training."""

    classes: tuple[str, ...]
    source: ImageSet
    labeled_target: ImageSet
    unlabeled: ImageSet
    validation: ImageSet
    test: ImageSet  # Neither trained on with its label nor used to choose the model.
    whole_test: ImageSet  # With the validation images that the test list holds, as the field scores it.
    source_name: str
    target_name: str
    shots: Shots
    # The source's and the target's images, each once, in an order that no seed or shot count changes.
    domains: tuple[tuple[Path, ...], tuple[Path, ...]] = field(repr=False)
    listing: Listing = field(repr=False)
    locator: Locator = field(repr=False)
    notes: tuple[str, ...] = ()  # What was left out.
    withheld: int = 0  # The last of `unlabeled` are this many shots, without their labels.
    bit_depth: int | None = None
    survey: Survey | None = field(default=None, repr=False)

    @cached_property
    def paths(self) -> tuple[Path, ...]:
        """Both domains in a row. Plans and backends refer to an image by its number here."""
        return self.domains[0] + self.domains[1]

    @cached_property
    def pooled(self) -> ImageSet:
        """All that is trained on, in the order of `SETS`. The labels are zeros: a stage brings its own."""
        paths = tuple(path for name in SETS for path in getattr(self, name).paths)
        return ImageSet(paths, np.zeros(len(paths), np.int64))

    @cached_property
    def _number_of(self) -> dict[Path, int]:
        return {path: number for number, path in enumerate(self.paths)}

    def numbers(self, paths: Iterable[Path]) -> np.ndarray:
        return np.array([self._number_of[path] for path in paths], dtype=np.int64)

    def digests(self, images: ImageSet) -> np.ndarray:
        """Of each file's content."""
        assert self.survey is not None
        return self.survey.digests[self.numbers(images.paths)]

    def entries(self) -> dict[Path, Entry]:
        """The first entry of each image, with its name, and the line that gave it if there is one."""
        listing = self.listing
        lists = (listing.test, listing.validation, listing.unlabeled, listing.labeled_target, listing.source)
        return {self.locator.image(entry.name): entry for entries in lists for entry in entries}

    def fingerprint(self) -> str:
        """Of the names and labels that shape training and selection, wherever the root lies."""
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        labeled = (self.listing.source, self.listing.labeled_target, self.listing.validation)
        described: list[object] = [[(entry.name, entry.label) for entry in entries] for entries in labeled]
        described.append([entry.name for entry in self.listing.unlabeled])
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]

    def save_lists(self, folder: Path) -> None:
        """Write the task in the field's format, for `data.lists` to read back."""
        listing, cut = self.listing, len(self.unlabeled) - self.withheld
        if self.withheld:
            listing = listing._replace(
                unlabeled=listing.unlabeled[:cut], labeled_target=listing.unlabeled[cut:]
            )
        write_lists(folder, listing, self.source_name, self.target_name, self.shots)

    def without_shots(self) -> "Splits":
        """For a method that asks for its labels. The test set is not given the shots."""
        listing = self.listing
        return replace(
            self,
            labeled_target=self.labeled_target.take(np.arange(0)),
            unlabeled=ImageSet(self.unlabeled.paths + self.labeled_target.paths, None),
            listing=listing._replace(
                labeled_target=[], unlabeled=[*listing.unlabeled, *listing.labeled_target]
            ),
            withheld=len(self.labeled_target),
        )

    def seen(self) -> Seen:
        """By a model that is trained on these splits."""
        learnt = self.digests(self.source).tolist() + self.digests(self.labeled_target).tolist()
        return Seen(learnt=learnt, chose=self.digests(self.validation).tolist())

    def without_seen(self, seen: Seen, what: str = "") -> "Splits":
        """With none of those images left to score, under any name. `what` they are goes into the notes."""
        notes = list(self.notes)

        def less(images: ImageSet, digests: list[int], which: str = "") -> ImageSet:
            is_seen = np.isin(self.digests(images), digests)
            if what and which:
                paths = images.take(np.flatnonzero(is_seen)).paths
                notes.extend(left_out(which.format(what), list(map(str, paths))))
            return images.take(np.flatnonzero(~is_seen)) if is_seen.any() else images

        validation, learnt = self.validation, seen["learnt"]
        if not self.listing.validates_on_copies:
            validation = less(validation, learnt, "validation images that are {} labelled ones")
        whole_test = less(self.whole_test, learnt, "test images that are {} labelled ones")
        test = less(less(self.test, learnt), seen["chose"], "test images that are {} validation images")
        return replace(self, validation=validation, test=test, whole_test=whole_test, notes=tuple(notes))

    def without_copies(self) -> "Splits":
        return self.without_seen(self.seen(), "copies of")


def splits_of(listing: Listing, locator: Locator, source: str, target: str, shots: Shots) -> Splits:
    trained_on = {entry.name for entry in (*listing.source, *listing.labeled_target)}
    listing = listing._replace(
        validation=[entry for entry in listing.validation if entry.name not in trained_on],
        test=[entry for entry in listing.test if entry.label != NO_LABEL],
    )
    leaked = [entry.origin or entry.name for entry in listing.test if entry.name in trained_on]
    whole_test = list({e.name: e for e in listing.test if e.name not in trained_on}.values())
    chose = {entry.name for entry in listing.validation}

    def image_set(entries: list[Entry], labeled: bool = True) -> ImageSet:
        labels = np.array([entry.label for entry in entries], dtype=np.int64) if labeled else None
        return ImageSet(tuple(locator.image(entry.name) for entry in entries), labels)

    def domain(*lists: list[Entry]) -> tuple[Path, ...]:
        return tuple(sorted({locator.image(entry.name) for entries in lists for entry in entries}, key=str))

    return Splits(
        classes=listing.classes,
        source=image_set(listing.source),
        labeled_target=image_set(listing.labeled_target),
        unlabeled=image_set(listing.unlabeled, labeled=False),
        validation=image_set(listing.validation),
        test=image_set([entry for entry in whole_test if entry.name not in chose]),
        whole_test=image_set(whole_test),
        source_name=source,
        target_name=target,
        shots=shots,
        domains=(
            domain(listing.source),
            domain(listing.labeled_target, listing.unlabeled, listing.validation, listing.test),
        ),
        listing=listing,
        locator=locator,
        notes=(*listing.notes, *left_out("test images that are trained on with their labels", leaked)),
    )
