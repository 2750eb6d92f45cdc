"""The paper's kind of table: tasks across, with the mean and spread over seeds."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from fastecb.engine.reporting.published import (
    CAVEAT,
    DATA_SETS,
    MEAN,
    Benchmark,
    departures,
    matching_benchmark,
)
from fastecb.engine.reporting.runs import FinishedRun, describe, grouped
from fastecb.engine.text_formats import printable

MEAN_COLUMN, CLASS_MEAN_COLUMN, MINUTES_COLUMN = "Mean", "Class mean", "Minutes"
LEGEND = (
    "Test accuracy of the CNN in per cent: the mean ± the sample standard deviation (the number of seeds), "
    "or a single run's figure. Weights are selected on validation images or without labels."
)
COLUMNS = (
    "Class mean weighs every class alike, and Minutes is a run's time with its warm-up. "
    "Both are means over the tasks."
)
ASKED = "Runs with active=True asked for their own target labels, and are tested without those images."
HELD_OUT = "The test images here leave out those that selected the weights."
WHOLE_LIST = (
    "These figures are over the whole test list, as the field's are, with any validation images in it."
)
WHOLE_LIST_ONLY = (
    "Runs with tested_on=whole_list scored every image on the test list, even one that "
    "selected or trained the model. They are never averaged with other runs."
)
_SUFFIXES = {"warmup": "", "selected": "", "oracle": " (oracle: best on test)", "published": ", published"}

Kind = Literal["warmup", "selected", "oracle", "published"]


class Cell(NamedTuple):
    mean: float
    spread: float | None = None
    seeds: int | None = None

    @classmethod
    def over(cls, values: Sequence[float]) -> "Cell":
        return cls(
            statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, len(values)
        )

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.spread is None else f" ± {self.spread:.1f} ({self.seeds})")


class Row(NamedTuple):
    method: str
    kind: Kind
    cells: dict[str, Cell]


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[Row]
    notes: list[str]

    def as_text(self, bold: Callable[[str], str] = str) -> list[list[str]]:
        """The header, then each row. `bold` marks the best cells."""

        def text(row: Row, column: str) -> str:
            return (bold if self.is_best(row, column) else str)(str(row.cells.get(column, "n/a")))

        return [["Method", *self.columns]] + [
            [row.method + _SUFFIXES[row.kind], *(text(row, column) for column in self.columns)]
            for row in self.rows
        ]

    def is_best(self, row: Row, column: str) -> bool:
        """As it is printed, among two or more accuracies of selected weights."""
        if row.kind != "selected" or column not in row.cells or column == MINUTES_COLUMN:
            return False
        rivals = self._selected[column]
        return len(rivals) > 1 and round(row.cells[column].mean, 1) == max(rivals)

    @cached_property
    def _selected(self) -> dict[str, list[float]]:
        rows = (row for row in self.rows if row.kind == "selected")
        return grouped((column, round(cell.mean, 1)) for row in rows for column, cell in row.cells.items())


def task_label(run: FinishedRun) -> str:
    return printable(" → ".join(run.task))


def build_tables(runs: Sequence[FinishedRun]) -> list[Table]:
    """One for each data set and number of shots, or two where the test list holds validation images."""
    scored = (run for run in runs if run.accuracy("selected", whole_list=True) is not None)
    groups = grouped(
        ((matching_benchmark(run), run.config.data.root, run.config.data.lists, run.config.data.shots), run)
        for run in scored
    )
    folders = {(root, lists) for _, root, lists, _ in groups}
    is_ambiguous = len({Path(root).name for root, _ in folders}) < len(folders)
    tables = []
    for (benchmark, root, lists, shots), members in groups.items():
        name = f"{DATA_SETS[benchmark.dataset].title}, {benchmark.cnn}" if benchmark else Path(root).name
        place = f" ({', '.join(filter(None, (root, lists)))})" if is_ambiguous else ""
        setting = {0: "UDA", "all": "all labels"}.get(shots, f"{shots}-shot")
        title = printable(f"{name}{place}, {setting}")
        notes = [WHOLE_LIST_ONLY] if any(run.has_whole_list_only for run in members) else []
        if any(run.holds_out for run in members):
            if held := [run for run in members if run.accuracy("selected", whole_list=False) is not None]:
                tables.append(_table(title, held, [HELD_OUT], None, whole_list=False))
            title, notes = f"{title}, whole test list", [WHOLE_LIST, *notes]
        tables.append(_table(title, members, notes, benchmark, whole_list=True))
    return tables


def _table(
    title: str, runs: list[FinishedRun], notes: list[str], benchmark: Benchmark | None, *, whole_list: bool
) -> Table:
    tasks = {task_label(run): run.task for run in runs}
    rows, notes = [], [LEGEND, COLUMNS, *notes, *[ASKED] * any(run.config.data.active for run in runs)]

    def add_row(label: str, kind: Kind, members: list[FinishedRun], key: str) -> None:
        figures = {r: a for r in members if (a := r.accuracy(key, whole_list=whole_list)) is not None}
        if len(figures) < len(members):
            return
        cells = _cells(figures, len(tasks))
        means = {r: a for r in members if (a := r.class_mean(key, whole_list=whole_list)) is not None}
        minutes = {run: run.minutes for run in members if kind == "selected"}
        for column, values in ((CLASS_MEAN_COLUMN, means), (MINUTES_COLUMN, minutes)):
            if len(values) == len(members) and (mean := _cells(values, len(tasks)).get(MEAN_COLUMN)):
                cells[column] = mean
        rows.append(Row(printable(label), kind, cells))

    by_stage = grouped(
        ((run.settings_of(s), s["name"]), run) for run in runs for s in run.result["stages"][:-1]
    )
    for (settings, name), members in by_stage.items():
        once_each = list({(run.task, run.config.seed): run for run in members}.values())
        add_row(describe(settings, (other for other, _ in by_stage)), "warmup", once_each, name)
    by_settings = grouped((run.settings, run) for run in runs)
    for settings, members in by_settings.items():
        for kind in ("selected", "oracle"):
            add_row(describe(settings, by_settings), kind, members, kind)
    if earlier := sum(run.result["selected"]["step"] == 0 < run.result["last"]["step"] for run in runs):
        notes.append(f"In {earlier} of {len(runs)} runs the selected weights are from before adaptation.")
    if benchmark:
        names = {label: benchmark.task_name(task) for label, task in tasks.items()}
        for method, results in benchmark.results().items():
            # The published mean is over all of the paper's tasks.
            whole = {MEAN_COLUMN: MEAN} if set(results) == {*names.values(), MEAN} else {}
            rows.append(
                Row(method, "published", {c: Cell(results[name]) for c, name in (names | whole).items()})
            )
        notes.append(CAVEAT)
        if changed := dict.fromkeys(change for run in runs for change in departures(run)):
            notes.append(printable(f"Unlike the paper's, runs here have {', '.join(changed)}."))
    columns = [*tasks, *[MEAN_COLUMN] * (len(tasks) > 1), CLASS_MEAN_COLUMN, MINUTES_COLUMN]
    return Table(title, columns, rows, notes)


def _cells(figures: dict[FinishedRun, float], task_count: int) -> dict[str, Cell]:
    by_task = grouped((task_label(run), figure) for run, figure in figures.items())
    cells = {task: Cell.over(values) for task, values in by_task.items()}
    if len(cells) == task_count:
        by_seed = grouped((run.config.seed, figure) for run, figure in figures.items()).values()
        if all(len(values) == task_count for values in by_seed):
            cells[MEAN_COLUMN] = Cell.over([statistics.fmean(values) for values in by_seed])
        else:
            cells[MEAN_COLUMN] = Cell(statistics.fmean(cell.mean for cell in cells.values()))
    return cells
