"""The views that a method can ask for, and the settings of their augmentation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fastecb.data_pipeline.errors import InputError
from fastecb.kernels.augment.operations import Operation

MOST_VIEWS = 4
_FURTHER = tuple(f"{kind}{number}" for kind in ("weak", "strong") for number in range(2, MOST_VIEWS + 1))
_UNLABELED = ("weak", "strong", "plain", *_FURTHER)
_LABELED = ("labeled", *(f"labeled_{view}" for view in _UNLABELED[1:]))
# A view's place here picks its random stream, so new names go at the end.
ALL_VIEWS = (*_LABELED, *_UNLABELED)
PAPER_VIEWS = ("labeled", "weak", "strong")

OPERATION_NAMES = tuple(operation.name.lower() for operation in Operation)


@dataclass(frozen=True)
class Augmentation:
    """Defaults are the paper's. `cutout` is the largest side of one, over the image's width."""

    flip: bool = True
    crop: bool = True
    operations: Sequence[str] = OPERATION_NAMES
    cutout: float = 0.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "operations", tuple(self.operations))
        for name in self.operations:
            if name not in OPERATION_NAMES:
                raise InputError(f"There is no operation {name!r}: choose from {', '.join(OPERATION_NAMES)}.")
        if not 0 <= self.cutout <= 1:
            raise InputError(f"The cutout is {self.cutout}, but must be from 0 to 1.")


def is_labeled(name: str) -> bool:
    return name in _LABELED


def is_strong(name: str) -> bool:
    return name.removeprefix("labeled_").startswith("strong")


def is_plain(name: str) -> bool:
    return name.removeprefix("labeled_") == "plain"


def by_image(names: Iterable[str]) -> list[list[str]]:
    """The labelled images' views, then the unlabelled images' if any. Each list shares one decoding."""
    names = list(names)
    groups = ([name for name in names if is_labeled(name) == labeled] for labeled in (True, False))
    return [group for group in groups if group]


def check_views(names: Sequence[str]) -> None:
    """`labeled` is always made, so it counts towards the limit whether it is named or not."""
    if isinstance(names, str):
        raise InputError(f"Views are a tuple of names: write ({names!r},) with the comma.")
    for place, name in enumerate(names):
        if name not in ALL_VIEWS:
            raise InputError(
                f"There is no view {name!r}. An unlabelled image has {', '.join(_UNLABELED)}; "
                f"a labelled one has {', '.join(_LABELED)}."
            )
        if name in names[:place]:
            raise InputError(
                f"The view {name!r} is named twice. Further views are numbered, such as strong2."
            )
    for group in by_image(dict.fromkeys(("labeled", *names))):
        if len(group) > MOST_VIEWS:
            raise InputError(
                f"An image has at most {MOST_VIEWS} views, and these are {len(group)}: {', '.join(group)}."
            )
