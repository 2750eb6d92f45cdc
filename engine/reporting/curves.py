"""Figures from what the runs logged: learning curves, pseudo-labels and the threshold heat map."""

import itertools
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastecb.engine.reporting.drawing import BLUE, GREY, ORANGE, OTHER_COLOURS, Picture, picture
from fastecb.engine.reporting.runs import FinishedRun, describe, grouped
from fastecb.engine.reporting.tables import task_label
from fastecb.engine.text_formats import printable

BRANCHES = {"cnn": ("CNN", BLUE), "vit": ("ViT", ORANGE)}
THRESHOLDS = ("method.tau_vit", "method.tau_cnn")
# Each panel's title, the factor to its unit, and the metrics in it. The first that matches takes a metric.
PANELS = (
    ("Supervised loss", 1, r"loss/supervised_(?P<name>cnn|vit)"),
    ("Other losses", 1, r"loss/(?P<name>.+)"),
    ("Accuracy, %", 1, r"(?P<set>validation|oracle_test)/(?P<name>.+)(?<!_pseudo_labels)"),
    ("Pseudo-labels kept, %", 100, r"kept/(?P<name>.+)"),
    ("Pseudo-label accuracy, %", 1, r"(?P<set>validation|oracle_test)/(?P<name>.+)_pseudo_labels"),
    ("Other metrics", 1, r"(?!time/|(phase|step)$)(?P<name>.+)"),
)
SETS = {None: ("", "-"), "validation": (", validation", "-"), "oracle_test": (", test", "--")}
COLUMNS = 3
MOST_LINES = len(OTHER_COLOURS)

Line = tuple[list[int], list[float]]


def series(run: FinishedRun) -> dict[str, Line]:
    """Each metric's steps, counted on from the warm-up's, and values."""
    offsets = {"warmup": 0, "adapt": run.config.steps("warmup")}
    lines: dict[str, Line] = {}
    for row in run.folder.metrics():
        for name, value in row.items():
            steps, values = lines.setdefault(name, ([], []))
            steps.append(offsets[row["phase"]] + row["step"])
            values.append(value)
    return lines


def learning_curves(run: FinishedRun) -> Picture | None:
    lines, panels = series(run), {}
    unplaced = list(lines)
    for title, factor, pattern in PANELS:
        if matches := [match for name in unplaced if (match := re.fullmatch(pattern, name))]:
            panels[title] = factor, matches
            unplaced = [name for name in unplaced if not re.fullmatch(pattern, name)]
    if not panels:
        return None
    *earlier, _, _ = stages = run.result["stages"]
    starts = [*itertools.accumulate(stage["steps"] or 0 for stage in earlier), run.config.steps("warmup")]
    columns, rows = min(len(panels), COLUMNS), math.ceil(len(panels) / COLUMNS)
    figure = Figure((max(3.6 * columns, 7), 2.9 * rows))
    for place, (title, (factor, matches)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.set_prop_cycle(color=OTHER_COLOURS)
        for match in matches[:MOST_LINES]:
            steps, values = lines[match.string]
            marker = "." if len(steps) < 20 else ""
            axes.plot(steps, factor * np.array(values, float), marker=marker, lw=1.2, **_look(match))
        for start in starts:
            axes.axvline(start, color=GREY, lw=0.8, ls=":")
        part = f" ({MOST_LINES} of {len(matches)})" if len(matches) > MOST_LINES else ""
        axes.set(title=title + part, xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.legend(fontsize=8)
    caption = printable(
        f"Learning curves. Dotted lines part the stages: {', '.join(s['title'] for s in stages)}."
    )
    if any(title.startswith("Pseudo") for title in panels):
        caption += " A branch's pseudo-labels are its predictions that reach its threshold."
    return picture(figure, "curves", caption)


def _look(match: re.Match[str]) -> dict[str, Any]:
    """A branch has one name and colour in every panel."""
    suffix, style = SETS[match.groupdict().get("set")]
    branch = match["name"].removesuffix("_teaches")
    if branch not in BRANCHES:
        return {"label": printable(match["name"]) + suffix, "ls": style}
    name, colour = BRANCHES[branch]
    return {"label": name + (suffix if branch == match["name"] else " teaching"), "ls": style, "c": colour}


def threshold_maps(runs: Sequence[FinishedRun]) -> Iterator[Picture]:
    """One for each set of ECB runs that differ in their thresholds and seeds alone."""
    scored = (r for r in runs if r.config.method.name == "ecb" and r.result["selected"]["cnn"] is not None)
    groups = grouped(((task_label(run), run.without(*THRESHOLDS)), run) for run in scored)
    for number, ((task, settings), members) in enumerate(groups.items(), 1):
        cells = grouped(
            ((r.config.method.settings["tau_vit"], r.config.method.settings["tau_cnn"]), r.scores("selected"))
            for r in members
        )
        if len(cells) < 2:
            continue
        panels = {"Test accuracy, %": {pair: [s["cnn"] for s in scores] for pair, scores in cells.items()}}
        if members[0].result["selected"]["validation"]["cnn"] is not None:
            validation = {pair: [s["validation"]["cnn"] for s in scores] for pair, scores in cells.items()}
            panels = {"Validation accuracy, %": validation} | panels
        figure = Figure((4.6 * len(panels), 3.8))
        for axes, (title, values) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            _heat_map(axes, title, {pair: statistics.fmean(seeds) for pair, seeds in values.items()})
        label = printable(describe(settings, (other for _, other in groups)))
        caption = (
            f"{task}: {label}. The selected CNN by pair of thresholds, as the mean over seeds. "
            "A pair chosen by its test accuracy is no longer fairly measured by it."
        )
        yield picture(figure, f"thresholds-{number}", caption)


def _heat_map(axes: Axes, title: str, cells: dict[tuple[float, float], float]) -> None:
    vit, cnn = (sorted(set(taus)) for taus in zip(*cells, strict=True))
    values = np.array([[cells.get((row, column), np.nan) for column in cnn] for row in vit])
    axes.imshow(values, cmap="viridis", origin="lower", aspect="auto")
    light_from = 0.4 * min(cells.values()) + 0.6 * max(cells.values())
    for (row, column), value in cells.items():
        colour = "black" if value > light_from else "white"
        axes.text(cnn.index(column), vit.index(row), f"{value:.1f}", ha="center", va="center", color=colour)
    axes.set_xticks(range(len(cnn)), map(str, cnn))
    axes.set_yticks(range(len(vit)), map(str, vit))
    axes.set(title=title, xlabel="tau_cnn", ylabel="tau_vit")
