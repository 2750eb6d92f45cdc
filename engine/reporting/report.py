"""Puts the tables and figures together, and writes them."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from fastecb import __version__
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.evaluation.metrics import Assessment
from fastecb.engine.monitoring import wording
from fastecb.engine.monitoring.observers import Observer
from fastecb.engine.reporting import assessment
from fastecb.engine.reporting.comparison import method_comparisons
from fastecb.engine.reporting.curves import learning_curves, threshold_maps
from fastecb.engine.reporting.drawing import Picture, figure_style
from fastecb.engine.reporting.inspection import BEFORE, InspectionOptions, inspect_run
from fastecb.engine.reporting.model_figures import model_pictures
from fastecb.engine.reporting.output_folder import PAGE, OutputFolder
from fastecb.engine.reporting.runs import FinishedRun, collect_runs, describe
from fastecb.engine.reporting.table_formats import to_csv, to_latex, to_markdown
from fastecb.engine.reporting.tables import build_tables, task_label
from fastecb.engine.runs.storage import read_tensors, stored_checksum
from fastecb.engine.text_formats import printable

MOST_CURVES = 48


@dataclass
class Section:
    run: FinishedRun
    title: str
    pictures: list[Picture] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_inspected: bool = False
    assessment: Assessment | None = None


def write_report(paths: Sequence[Path], out: Path, options: InspectionOptions, observer: Observer) -> str:
    """Returns the tables as Markdown."""
    folder = OutputFolder(out)
    runs, left_out = collect_runs(paths)
    if not runs:
        raise InputError("\n  ".join(["There is no finished run to report on.", *left_out]))
    left_out += [
        f"{run.folder.path} has no test labels, so it is in no table."
        for run in runs
        if run.accuracy("selected", whole_list=True) is None
    ]
    left_out = [printable(line) for line in left_out]
    tables = build_tables(runs)
    markdown = to_markdown(tables, left_out)
    folder.write({"table.md": markdown, "table.tex": to_latex(tables, left_out), "table.csv": to_csv(tables)})

    with figure_style():
        maps, sections = list(threshold_maps(runs)), _sections(runs, options, observer)
        comparisons = list(method_comparisons(runs))
    files = {picture.name: picture for picture in (*maps, *comparisons)}
    for number, section in enumerate(sections, 1):
        files |= {f"run-{number}-{picture.name}": picture for picture in section.pictures}
    page = _template().render(
        tables=tables,
        left_out=left_out,
        comparisons=comparisons,
        maps=maps,
        sections=sections,
        version=__version__,
    )
    folder.write({f"figures/{name}.svg": picture.svg for name, picture in files.items()} | {PAGE: page})
    folder.drop_earlier_figures()
    return markdown


def _sections(runs: list[FinishedRun], options: InspectionOptions, observer: Observer) -> list[Section]:
    settings = {run.settings for run in runs}
    # Figures go to one seed of everything before a second of anything, and to ECB before its baselines.
    sections = [
        Section(
            run, printable(f"{task_label(run)}: {describe(run.settings, settings)}, seed {run.config.seed}")
        )
        for run in sorted(runs, key=lambda run: (run.config.seed, run.config.method.name != "ecb"))
    ]
    for number, section in enumerate(observer.track(sections, "Drawing", len(sections))):
        if fault := _model_fault(section.run):
            section.notes.append(fault)
        try:
            if number < max(MOST_CURVES, options.runs):
                section.pictures += filter(None, [learning_curves(section.run)])
            if number < options.runs and not fault:
                section.is_inspected = True
                _inspect(section, options)
        except InputError as error:
            section.notes.append(printable(f"Some figures are missing: {error}"))
        for note in section.notes:
            observer.warn(f"{section.run.folder.path}: {note}")
    return sections


def _model_fault(run: FinishedRun) -> str | None:
    path = run.folder.model_file
    try:
        read_tensors(path)
    except (OSError, InputError):
        state = "damaged" if path.exists() else "gone"
        return f"The model that its figures describe is {state}. Train again to remake it."
    if run.result.get("model_checksum") not in (None, stored_checksum(path)):
        return f"{path.name} is not the model that its figures describe."
    return None


def _inspect(section: Section, options: InspectionOptions) -> None:
    found = inspect_run(section.run, options)
    section.pictures += model_pictures(found)
    section.assessment = found.assessment
    if BEFORE not in found.stages and not wording.is_rejected(section.run.result):
        section.notes.append(
            "The checkpoint from the end of the warm-up is gone, so only the selected CNN is shown."
        )


def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    environment.filters["printable"] = lambda value: printable(str(value))
    environment.globals.update(wording=wording, assessment=assessment)
    return environment.get_template("report.html.jinja")
