"""What the numbers in split lists stand for, judged by the folders that their images lie in."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from fastecb.data_pipeline.datasets.domain import folded
from fastecb.data_pipeline.datasets.listing import NO_LABEL, Entry
from fastecb.data_pipeline.errors import InputError

# Folders stand for classes where this share of the lines, or all but one, have their folder's usual label.
SORTED_SHARE = 2 / 3
# One class in this many may have no labelled image: DomainNet's painting has no T-shirt.
CLASSES_PER_GAP = 20


class Usual(NamedTuple):
    """The commonest label in a folder."""

    example: Entry
    lines: int

    @property
    def label(self) -> int:
        return self.example.label


def usual_labels(entries: list[Entry], expected: Mapping[str, Usual] | None = None) -> dict[str, Usual]:
    """By parent folder, or nothing where the folders do not sort the images by label."""
    counts: dict[str, Counter[int]] = defaultdict(Counter)
    examples: dict[tuple[str, int], Entry] = {}
    for entry in entries:
        if entry.label != NO_LABEL:
            folder = entry.name.rpartition("/")[0].rpartition("/")[2]
            counts[folder][entry.label] += 1
            examples.setdefault((folder, entry.label), entry)
    usual: dict[str, Usual] = {}
    taken: set[int] = set()
    find = _finder(expected or {})
    # A tie goes to the expected label, or else to one that no surer folder has.
    for folder in sorted(counts, key=lambda folder: len(counts[folder])):
        known, own = find(folder), counts[folder]
        label = max(own, key=lambda one: (own[one], bool(known and known.label == one), one not in taken))
        usual[folder] = Usual(examples[folder, label], own[label])
        taken.add(label)
    lines, agreeing = sum(own.total() for own in counts.values()), sum(one.lines for one in usual.values())
    return usual if agreeing >= min(SORTED_SHARE * lines, lines - 1) else {}


def class_names(trained_on: list[Entry], folders: Mapping[str, Usual]) -> tuple[str, ...]:
    """From the labels that are trained on and the source's folders, so that the test list has no say."""
    labels = {entry.label for entry in trained_on}
    highest = max(trained_on, key=lambda entry: entry.label)
    count = highest.label + 1
    if count - len(labels) > count // CLASSES_PER_GAP or 0 not in labels:
        unused = next(label for label in range(count) if label not in labels)
        raise InputError(
            f"{highest.origin} has label {highest.label}, but no labelled image has label {unused}. "
            "Number the classes from 0, with no gaps."
        )
    if len(labels) < 2:
        raise InputError(f"Every image has label 0, as on {highest.origin}: at least two classes are needed.")
    claims: dict[int, list[str]] = defaultdict(list)
    for folder in sorted(folders, key=lambda folder: -folders[folder].lines):
        claims[folders[folder].label].append(folder)
    names = {}
    for label, (first, *others) in claims.items():
        rival_lines = sum(folders[other].lines for other in others if folded(other) != folded(first))
        # A class of several folders keeps its number, but one more line may be just a corrected one.
        if len(claims) > 1 and rival_lines <= 1:
            names[label] = first
    named = tuple(names.get(label) or str(label) for label in range(count))
    return named if len(set(named)) == count else tuple(map(str, range(count)))


def check_numbering(entries: list[Entry], folders: Mapping[str, Usual]) -> None:
    """Refuse a list that numbers the source's `folders` differently. A corrected line is just a label."""
    if len({usual.label for usual in folders.values()}) < 2:
        return
    find = _finder(folders)
    pairs = [
        (folder, ours, theirs)
        for folder, ours in usual_labels(entries, folders).items()
        if (theirs := find(folder))
    ]
    agreed = {ours.label for _, ours, theirs in pairs if ours.label == theirs.label}
    differing = [(folder, ours, theirs) for folder, ours, theirs in pairs if ours.label != theirs.label]
    # With one line per folder, as at one shot, it takes two classes that have left their numbers.
    moved = [pair for pair in differing if pair[1].label not in agreed]
    if faults := [pair for pair in differing if pair[1].lines > 1] or (moved if len(moved) > 1 else []):
        folder, ours, theirs = faults[0]
        raise InputError(
            f"The lists number the class {folder} differently: "
            f"{theirs.label} on {theirs.example.origin}, but {ours.label} on {ours.example.origin}."
        )


def check_range(entries: list[Entry], classes: int) -> None:
    for entry in entries:
        if entry.label >= classes:
            raise InputError(
                f"{entry.origin}: {entry.name} has label {entry.label}, "
                f"but the labelled images have only 0 to {classes - 1}."
            )


def _finder(folders: Mapping[str, Usual]) -> Callable[[str], Usual | None]:
    """Looks a folder up as it is spelt, or else in any spelling that leaves no doubt of its label."""
    alike: dict[str, list[Usual]] = defaultdict(list)
    for name, usual in folders.items():
        alike[folded(name)].append(usual)
    sure = {key: group[0] for key, group in alike.items() if len({usual.label for usual in group}) == 1}
    return lambda folder: folders.get(folder) or sure.get(folded(folder))
