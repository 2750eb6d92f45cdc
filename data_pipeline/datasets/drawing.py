"""From domains to a task: classes numbered, and shots and validation images drawn by seed."""

from collections.abc import Iterable, Sequence

import numpy as np

from fastecb.data_pipeline.datasets.domain import Domain, Member, folded, is_unlabeled
from fastecb.data_pipeline.datasets.labels import check_classes
from fastecb.data_pipeline.datasets.listing import NO_LABEL, Entry, Listing, Shots, left_out
from fastecb.data_pipeline.errors import InputError

VALIDATION_SHOTS = 3
# Where every label is used, one in this many of each class validates, unless that makes too few to choose by.
VALIDATION_PART, FEWEST_VALIDATION, MOST_VALIDATION_PER_CLASS = 5, 50, 100


def training_part(source: Domain) -> Domain:
    """A source's labelled images, less those that it keeps for its own validation or test."""
    members, notes = source.members, source.notes
    if any(member.part == "train" for member in members):
        kept_back = [member.name for member in members if member.part != "train"]
        notes = notes + left_out("a source's own validation and test images", kept_back)
        members = [member for member in members if member.part == "train"]
    elif source.is_table:
        raise InputError(
            f"{source.path} keeps every row for validation or test, and a source trains on neither. "
            "To train on them all the same, set data.split_column=none, or pass one split of a data set."
        )
    loose = [member for member in members if not member.class_name]
    for member in loose:
        if not member.origin and not any(map(is_unlabeled, member.name.split("/")[:-1])):
            raise InputError(
                f"{member.name} is in no class folder. Source images go in {source.path}/<class>/, "
                "unless data.source names a table of their labels."
            )
    if len(loose) == len(members):
        raise InputError(" ".join([f"{source.path} has no labels, which a source needs.", *notes]))
    notes = notes + left_out("source images with no label", [one.origin or one.name for one in loose])
    return source._replace(members=[member for member in members if member.class_name], notes=notes)


def classes_of(sources: Sequence[Domain]) -> tuple[str, ...]:
    classes: set[str] = set()
    for source in sources:
        own = {member.class_name for member in source.members}
        earlier = {folded(name): name for name in classes - own}
        for name in sorted(own - classes):
            if other := earlier.get(folded(name)):
                raise InputError(
                    f"{source.path} has the class {name}, but an earlier source has {other}. "
                    "Spell one class in one way."
                )
        classes |= own
    if len(classes) < 2:
        cause = f"{sources[0].path} has one class, {min(classes)}: at least two are needed."
        raise InputError(" ".join([cause, *sources[0].notes]))
    return tuple(sorted(classes))


def draw_task(
    sources: Sequence[Domain], target: Domain, classes: tuple[str, ...], shots: Shots, seed: int
) -> Listing:
    check_classes(target, classes, [note for source in sources for note in source.notes])
    pool, given_validation, given_test = _target_parts(target.members)
    notes = [note for domain in (*sources, target) for note in domain.notes]
    if shots and target.is_table and all(member.part != "train" for member in target.members):
        notes.append(f"{target.path} keeps every row for validation or test, so no label is trained on.")
        shots = 0
    if not shots:
        notes += left_out("validation images, as data.shots is 0", [m.name for m in given_validation])
        given_validation = []

    unlabeled = [Entry(member.name, NO_LABEL, member.origin) for member in pool if not member.class_name]
    labeled: list[Entry] = []
    validation = _flat(given_validation, classes)
    groups = _by_class(pool, classes)
    counts = _counts([len(entries) for entries in groups], shots, validating=not given_validation)
    for label, (entries, (taken, held_out)) in enumerate(zip(groups, counts, strict=True)):
        order = np.random.default_rng([seed, label]).permutation(len(entries))
        shares = np.split(order, [taken, taken + held_out])
        for split, rows in zip((labeled, validation, unlabeled), shares, strict=True):
            split.extend(entries[row] for row in np.sort(rows).tolist())
    if not unlabeled and shots == "all":
        unlabeled = [entry._replace(label=NO_LABEL) for entry in labeled]
    if not unlabeled:
        where = "the table" if target.is_table else target.path / "unlabeled"
        raise InputError(
            f"data.shots={shots} takes every image in {target.path}, and leaves none to adapt on. "
            f"Lower it, or add unlabelled images to {where}."
        )
    source = _flat((member for domain in sources for member in domain.members), classes)
    test = _flat(given_test, classes) or unlabeled
    return Listing(classes, source, labeled, unlabeled, validation, test, tuple(notes))


def _counts(sizes: list[int], shots: Shots, *, validating: bool) -> list[tuple[int, int]]:
    """For classes of these sizes, the images to train on and those to validate on."""
    if shots == "all":
        held = [min(size // VALIDATION_PART, MOST_VALIDATION_PER_CLASS) for size in sizes]
        if not validating or sum(held) < FEWEST_VALIDATION:
            return [(size, 0) for size in sizes]
        return [(size - own, own) for size, own in zip(sizes, held, strict=True)]
    # A small class keeps half of what the shots leave for training and testing.
    most = VALIDATION_SHOTS if shots and validating else 0
    return [(shots, min(most, max(size - shots, 0) // 2)) for size in sizes]


def _target_parts(members: list[Member]) -> tuple[list[Member], list[Member], list[Member]]:
    """The images to draw from, and those that the domain itself sets aside for validation and test."""
    pool = [member for member in members if member.part == "train" or not member.class_name]
    if not pool:
        return members, [], []
    validation, test = (
        [member for member in members if member.part == part and member.class_name]
        for part in ("validation", "test")
    )
    return (pool, validation, test) if test else (pool, [], validation)


def _by_class(members: Iterable[Member], classes: tuple[str, ...]) -> list[list[Entry]]:
    labels = {name: label for label, name in enumerate(classes)}
    groups: list[list[Entry]] = [[] for _ in classes]
    for name, class_name, _, origin in members:
        if class_name:
            groups[labels[class_name]].append(Entry(name, labels[class_name], origin))
    return groups


def _flat(members: Iterable[Member], classes: tuple[str, ...]) -> list[Entry]:
    return [entry for group in _by_class(members, classes) for entry in group]
