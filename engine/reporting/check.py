"""`fastecb check`: what a task's data holds."""

import numpy as np
from rich.console import Console
from rich.table import Table

from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.engine.config.schema import Config
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.runs.task import load_task


def print_check(config: Config, console: Console, observer: Observer) -> None:
    splits = load_task(config, observer.track)
    console.print(counts_table(splits))
    console.print(
        f"Adaptation sees {len(splits.unlabeled)} {splits.target_name} images without their labels."
    )
    if len(splits.whole_test) > len(splits.test):
        console.print(
            f"The whole test list has {len(splits.whole_test)} images. "
            "Test accuracy leaves out those that choose the model."
        )
    for remark in remarks(splits):
        console.print(remark, style="yellow")
    console.print(f"All {len(set(splits.paths))} images can be read.")


def counts_table(splits: Splits) -> Table:
    source, target = splits.source_name, splits.target_name
    sets = {
        f"{source}\nlabelled": splits.source,
        f"{target}\nlabelled": splits.labeled_target,
        f"{target}\nvalidation": splits.validation,
        f"{target}\ntest": splits.test,
    }
    table = Table(show_footer=True)
    table.add_column("Class", f"{len(splits.classes)} classes", overflow="fold")
    for header, images in sets.items():
        table.add_column(header, str(len(images)), justify="right", overflow="fold")
    counts = [_class_counts(images.labels, splits) for images in sets.values()]
    for row in zip(splits.classes, *counts, strict=True):
        table.add_row(*map(str, row))
    return table


def remarks(splits: Splits) -> list[str]:
    """What is allowed, but may not be what the user meant."""
    found = list(splits.notes)
    sets = {"labelled source": splits.source, "labelled target": splits.labeled_target, "test": splits.test}
    for name, images in sets.items():
        absent = [
            splits.classes[label] for label in np.flatnonzero(_class_counts(images.labels, splits) == 0)
        ]
        if absent and len(images):
            found.append(f"These classes have no {name} image: {', '.join(absent)}.")
    if splits.shots not in (0, "all") and not (len(splits.labeled_target) or splits.withheld):
        found.append(f"data.shots is {splits.shots}, but no target image has a label: the task is UDA.")
    if not len(splits.validation):
        found.append("There are no validation images, so they cannot select the weights.")
    if not len(splits.test):
        cause = "No test image is left" if splits.listing.test else "There are no test labels"
        found.append(f"{cause}, so no accuracy will be reported.")
    return found


def _class_counts(labels: np.ndarray | None, splits: Splits) -> np.ndarray:
    assert labels is not None
    return np.bincount(labels, minlength=len(splits.classes))
