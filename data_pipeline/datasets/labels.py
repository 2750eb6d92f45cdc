"""From labels as they were written to class names: one set of rules for folders, tables and data sets."""

import difflib
import re
from collections.abc import Collection

from fastecb.data_pipeline.datasets.domain import NO_CLASS, Domain, Member, folded, is_unlabeled
from fastecb.data_pipeline.datasets.listing import composed, some_of
from fastecb.data_pipeline.datasets.text import unguarded
from fastecb.data_pipeline.errors import InputError

# What tools and people write for a missing label, though each could be a class.
_PLACEHOLDER = re.compile(r"n/?a|#n/a|<na>|nan|null|[-\u2013\u2014?]|-1(\.0)?|#[a-z/0]+[!?]", re.IGNORECASE)
# A spreadsheet turns 007 into 7, and pandas 7 into 7.0. But 7.000 may be seven thousand.
_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(\.00?)?")
_THOUSANDS = re.compile(r"[0-9]{1,3}([, ][0-9]{3})+")
_LIST = re.compile(r"[\[{].*,.*[\]}]|\(['\"].*,.*\)")


def with_class_names(
    domain: Domain, classes: Collection[str] = (), declared: Collection[str] = (), *, typed: bool = False
) -> Domain:
    """A label that spells a class is that class. Another may stand for the only class that it resembles.

    `classes` are the source's, where they are known, and `declared` those that a data set itself lists.
    Two spellings never become one class, unless they were `typed` into a sheet.
    """
    firsts = {member.class_name: member for member in reversed(domain.members) if member.class_name}
    alike: dict[str, list[str]] = {}
    for known in classes:
        alike.setdefault(_loose(known), []).append(known)
    others = {*classes, *firsts}
    names = {NO_CLASS: NO_CLASS}
    respelt: list[str] = []
    spelt: dict[str, tuple[Member, str, bool]] = {}
    for label, member in firsts.items():
        text = composed(" ".join(unguarded(label).split()))
        name = next((form for form in (label, unguarded(label), text) if form in classes), None)
        is_sure = name is not None or label in declared or label in composed(member.name).split("/")[:-1]
        if name is None and (not text or is_unlabeled(text)):
            names[label] = NO_CLASS
            continue
        if name is None:
            name, resembled = label if is_sure else text, alike.get(_loose(text), [])
            if len(resembled) == 1:
                name = resembled[0]
                respelt.append(f"{text} as {name}")
            elif not is_sure:
                _check_one_label(text, others, member.origin)
        names[label] = name
        other, its_text, was_sure = spelt.setdefault(
            name if classes else _loose(name), (member, text, is_sure)
        )
        if its_text != text and not typed and (classes or not (is_sure and was_sure)):
            raise InputError(
                f"{member.origin or member.name} has the label {text}, but {other.origin or other.name} has "
                f"{its_text}. Spell one class in one way."
            )
    notes = [f"In {domain.path.name}, labels are read as classes: {some_of(respelt)}."] if respelt else []
    members = [m if names[m[1]] == m[1] else m._replace(class_name=names[m[1]]) for m in domain.members]
    return domain._replace(members=members, notes=domain.notes + notes)


def resembles_any(label: str, classes: Collection[str]) -> bool:
    return _loose(composed(unguarded(label))) in map(_loose, classes)


def check_classes(target: Domain, classes: Collection[str], notes: Collection[str] = ()) -> None:
    known = {NO_CLASS, *classes}
    if stray := next((member for member in target.members if member.class_name not in known), None):
        spellings = {folded(name): name for name in classes}
        nearest = difflib.get_close_matches(folded(stray.class_name), spellings, n=1)
        hint = f" (the nearest is {spellings[nearest[0]]})" if nearest else ""
        unknown = f"{stray.class_name}, which is not one of the source's classes{hint}."
        message = (
            f"{stray.origin} has the label {unknown} Correct it, or leave it empty if it is of no class."
            if stray.origin
            else f"{target.path} has a folder {unknown} Rename or remove it, "
            f"or move it into {target.path / 'unlabeled'} if its images have no labels."
        )
        raise InputError(" ".join([message, *notes]))


def _loose(name: str) -> str:
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(name)) else folded(name.strip())


def _check_one_label(text: str, others: Collection[str], origin: str) -> None:
    if _PLACEHOLDER.fullmatch(text):
        raise InputError(
            f"{origin}: the label {text!r} could be a class or a missing label. "
            "Leave it empty if the image has none, or else rename the class."
        )
    listed, words = re.split(r" ?[,;|] ?", text), re.split(r" ?[+&/] ?| ", text)
    # `hot dog` is one class beside `dog`, and `tench, Tinca tinca` beside no `tench`.
    is_several = (listed[1:] and any(one in others for one in listed)) or (
        words[1:] and all(one in others for one in words)
    )
    if (is_several and not _THOUSANDS.fullmatch(text)) or _LIST.fullmatch(text):
        raise InputError(
            f"{origin}: {text!r} holds several labels, but an image has one class. "
            "Keep one or, if this is one class, join its words with _."
        )
