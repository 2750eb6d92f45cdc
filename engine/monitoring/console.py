"""Progress bars, messages and the closing summary."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.monitoring.wording import figures, in_sentences, is_rejected, selection_in_words
from fastecb.engine.runs.records import Result

LINE_WIDTH = 100


def plain_console(*, stderr: bool = False) -> Console:
    """Paths and class names are users' text, and must not be read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def describe(row: dict[str, Any], room: int = LINE_WIDTH) -> str:
    """As many of a row's figures as fit: validation first, then the shares kept, then the losses."""
    line = ""
    for group, form in {
        "validation": "{:.1f}%",
        "target": "{:.2f}",
        "kept": "{:.0%}",
        "loss": "{:.3g}",
    }.items():
        lead = f"{' | ' * bool(line)}{group}: "
        for key, value in row.items():
            kind, _, name = key.partition("/")
            if kind == group and not name.endswith("_pseudo_labels"):
                # A share's name is long, and its place tells it apart.
                longer = f"{line}{lead}{f'{name} ' * (group != 'kept')}{form.format(value)}"
                if len(longer) <= room:
                    line, lead = longer, ", "
    return line


class _Bars(Progress):
    status = ""

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        yield Text(self.status, style="dim")


class ConsoleObserver(Observer):
    def __init__(self, bars: _Bars) -> None:
        self._bars, self._console = bars, bars.console
        self._task, self._title = TaskID(0), ""
        self._latest: dict[str, Any] = {}
        self._runs: dict[str, str] = {}

    def note(self, message: str) -> None:
        self._console.print(message)

    def warn(self, message: str) -> None:
        self._console.print(f"Warning: {message}", style="yellow")

    def track[Item](self, items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
        task = self._bars.add_task(description, total=total)
        yield from self._bars.track(items, total, task_id=task)
        self._bars.remove_task(task)

    def phase_started(self, phase: str, step: int, steps: int) -> None:
        self._task = self._bars.add_task("", total=steps, completed=step)

    def stage_started(self, title: str) -> None:
        self._title, self._latest = title[:1].upper() + title[1:], {}
        self._bars.update(self._task, description=self._title)

    def stepped(self, step: int) -> None:
        self._bars.update(self._task, completed=step)

    def logged(self, row: dict[str, Any]) -> None:
        self._latest |= row
        self._bars.status = describe(self._latest)
        if self._title and not self._console.is_terminal:  # a log file shows no bar
            left = next(task for task in self._bars.tasks if task.id == self._task).time_remaining
            remaining = f", {left / 60:.1f} min left" if left else ""
            place = f"{self._title} step {row['step']}{remaining}. "
            self.note(place + describe(row, LINE_WIDTH - len(place)))

    def running(self, runs: dict[str, str]) -> None:
        lines = {name: f"{name}: {line}" for name, line in runs.items()}
        self._bars.status = "\n".join(lines.values())
        for name, line in lines.items():
            if not self._console.is_terminal and self._runs.get(name) != line:
                self.note(line)
        self._runs = lines


@contextmanager
def console_observer() -> Iterator[Observer]:
    console = plain_console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    with _Bars(
        *columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False
    ) as bars:
        yield ConsoleObserver(bars)


def print_summary(result: Result, output: str) -> None:
    console = plain_console()
    if result["selected"]["cnn"] is not None:
        console.print(_accuracy_table(result))
    for line in (*_verdict(result), *in_sentences(result)):
        console.print(line)
    for warning in result["warnings"]:
        console.print(f"Warning: {warning}", style="yellow")
    console.print(f"The model is {output}/model.safetensors")


def _accuracy_table(result: Result) -> Table:
    selected, counts = result["selected"], result["data"]
    roles = {"cnn": "CNN"} | ({} if selected["vit"] is None else {"vit": "ViT"})
    table = Table("Test accuracy, %", "Adaptation step", *roles.values())
    rows: dict[str, Any] = dict(figures(result))
    if counts["whole_test"] != counts["test"]:
        rows["Selected, on the whole list"] = {**selected, **selected["whole_test"]}
    rows |= {"Oracle (best on the whole list)": result["oracle"]} if "oracle" in result else {}
    for name, scores in rows.items():
        cells = ("-" if scores[role] is None else f"{scores[role]:.1f}" for role in roles)
        table.add_row(name, str(scores["step"]), *cells)
    return table


def _verdict(result: Result) -> Iterator[str]:
    selected = result["selected"]
    if selected["cnn"] is None:
        cause = (
            "Every labelled target image was trained on or chose the model"
            if any(result["data"][name] for name in ("listed_test", "validation", "labeled_target"))
            else "The target has no labels"
        )
        yield f"{cause}, so there is no accuracy."
    elif result["tested_on"] == "whole_list":
        yield "These figures are an earlier fastecb's: they include any validation images in the test list."
    yield selection_in_words(result)
    first = result["stages"][0]
    before, after = first["scores"]["cnn"], selected["cnn"]
    if (
        first["name"] != result["selected_stage"]
        and not is_rejected(result)
        and before is not None
        and after is not None
    ):
        yield f"The selected CNN is {after - before:+.1f} points from its {first['title']}."
