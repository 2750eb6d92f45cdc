"""One figure for each task that overlays its methods."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress

import matplotlib
from matplotlib.figure import Figure

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.reporting.drawing import GREY, Picture, picture
from fastecb.engine.reporting.runs import FinishedRun, describe, grouped
from fastecb.engine.reporting.tables import task_label
from fastecb.engine.text_formats import printable

# The first that the runs logged is drawn.
CURVES = {
    "validation/cnn": "Validation accuracy, %",
    "oracle_test/cnn": "Test accuracy, whole list, %",
    "loss/supervised_cnn": "Supervised loss",
}
MOST_METHODS, LONGEST_LABEL = 20, 48
_PAIRED = matplotlib.colormaps["tab20"]
COLOURS = [_PAIRED(index) for index in (*range(0, 20, 2), *range(1, 20, 2))]


def method_comparisons(runs: Sequence[FinishedRun]) -> Iterator[Picture]:
    scored = (run for run in runs if run.result["selected"]["cnn"] is not None)
    groups = grouped(
        ((task_label(r), r.config.data.root, r.config.data.lists, r.config.data.shots), r) for r in scored
    )
    compared = {key: own for key, own in groups.items() if len({run.config.method.name for run in own}) > 1}
    for number, ((task, _, _, shots), members) in enumerate(compared.items(), 1):
        by_settings = grouped((run.settings, run) for run in members)
        methods = [
            (printable(describe(key, by_settings))[:LONGEST_LABEL], own) for key, own in by_settings.items()
        ]
        methods.sort(key=lambda method: -_mean(method[1], "selected"))
        shown = f" The best {MOST_METHODS} of {len(methods)} are shown." * (len(methods) > MOST_METHODS)
        caption = (
            f"{task}, shots: {shots}. Each CNN during adaptation, and from its warm-up (grey) to its "
            f"selected weights, as means over seeds.{shown}"
        )
        yield picture(_figure(methods[:MOST_METHODS]), f"methods-{number}", caption)


def _mean(runs: list[FinishedRun], stage: str) -> float:
    figures = [figure for run in runs if (figure := run.scores(stage)["cnn"]) is not None]
    return statistics.fmean(figures) if figures else float("nan")


def _curve(runs: list[FinishedRun], metric: str) -> dict[float, float]:
    """By the share of the adaptation, since methods may take different numbers of steps."""
    points = []
    for run in runs:
        start = run.result["stages"][-2]["scores"]["validation"]["cnn"]
        if metric == "validation/cnn" and start is not None:
            points.append((0.0, start))
        with suppress(InputError):  # the run's own section says that its log is damaged
            rows = (row for row in run.folder.metrics() if row["phase"] == "adapt" and metric in row)
            points += [(100 * row["step"] / run.config.schedule.adapt_steps, row[metric]) for row in rows]
    return {share: statistics.fmean(values) for share, values in sorted(grouped(points).items())}


def _figure(methods: list[tuple[str, list[FinishedRun]]]) -> Figure:
    figure = Figure((10.5, max(3.4, 0.9 + 0.25 * len(methods))))
    during, ends = figure.subplots(1, 2, width_ratios=(3, 2))
    curves = {title: [_curve(runs, metric) for _, runs in methods] for metric, title in CURVES.items()}
    title = next((title for title, found in curves.items() if any(found)), "Nothing was logged")
    for place, ((_, runs), colour) in enumerate(zip(methods, COLOURS, strict=False)):
        if title in curves:
            during.plot(*zip(*curves[title][place].items(), strict=True), marker=".", lw=1.2, c=colour)
        before, after = _mean(runs, "warmup"), _mean(runs, "selected")
        ends.plot([before, after], [place, place], c=colour, lw=1.2, marker="o", markevery=[1])
        ends.plot(before, place, c=GREY, marker="|")
    during.set(title=title, xlabel="Share of the adaptation, %")
    ends.set_yticks(range(len(methods)), [label for label, _ in methods])
    ends.set(title="Test accuracy, %", ylim=(len(methods) - 0.5, -0.5))
    return figure
