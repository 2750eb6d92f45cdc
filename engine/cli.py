"""The `fastecb` command. Each command imports what it needs, so that `--help` is quick."""

import os
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from fastecb.data_pipeline.errors import InputError, exhausted_memory
from fastecb.engine.monitoring.console import console_observer, plain_console, print_summary
from fastecb.engine.training.interrupts import Interrupted

app = typer.Typer(
    help="Fast ECB domain adaptation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigName = Annotated[str, typer.Option("--config", help="A YAML file, or a preset's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.shots=1.")
]
Run = Annotated[Path, typer.Argument(help="A run folder.")]
Device = Annotated[
    Literal["auto", "cuda", "cpu"], typer.Option(help="`auto` takes a GPU where there is one.")
]

# Some of the work was done and some failed. 1 is for an error that stops it all, and 2 for a misused command.
PARTLY_FAILED = 3

_MEMORY_ADVICE = (
    "Close other programs that use it. A run needs less with a lower schedule.batch_size, "
    "data.image_size or data.workers, or with smaller networks."
)


@app.command()
def adapt(
    source: Annotated[str, typer.Argument(help="The labelled images: a folder of classes, or a table.")],
    target: Annotated[str, typer.Argument(help="The images to adapt to, with some labels or none.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run folder; by default, under runs/.")] = None,
    minutes: Annotated[float | None, typer.Option(help="The time to aim for; by default, 15.")] = None,
    labels: Annotated[Path | None, typer.Option(help="A filled-in sheet from `fastecb suggest`.")] = None,
    earlier: Annotated[
        Path | None, typer.Option("--from", help="A finished run, whose features and weights to start from.")
    ] = None,
    plan_only: Annotated[bool, typer.Option("--plan-only", help="Store the plan, and do not train.")] = False,
) -> None:
    """Make a model for the target within a time budget, with no config. The same command again resumes."""
    from fastecb.engine.adapting.planning import plan_run
    from fastecb.engine.config.loading import parse_overrides
    from fastecb.engine.training import run

    given = parse_overrides(overrides or []) | ({"output": str(out)} if out else {})
    with console_observer() as observer:
        settings = plan_run(source, target, given, observer, minutes=minutes, labels=labels, earlier=earlier)
        if plan_only:
            return
        result = run.train(settings, observer)
    print_summary(result, settings.output)


@app.command()
def suggest(
    run: Run,
    count: Annotated[int, typer.Option(min=1, help="How many images you will label.")],
    out: Annotated[
        Path | None, typer.Option(help="The file to write; by default, the run's to-label.csv.")
    ] = None,
) -> None:
    """Write a sheet of the target images most worth labelling."""
    from fastecb.engine.adapting import sheets

    with console_observer() as observer:
        sheet = sheets.suggest(run, count, out, observer)
    options = shlex.join(["--labels", str(sheet), "--from", str(run)])
    plain_console().print(
        f"Wrote {sheet}. Fill in its `label` column, and run: fastecb adapt SOURCE TARGET {options}"
    )


@app.command()
def train(
    config: ConfigName,
    overrides: Overrides = None,
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,  # DeepSpeed's launcher adds it
) -> None:
    """Warm up and adapt. The same command again resumes."""
    from fastecb.engine.config.loading import load_config, parse_overrides

    settings = load_config(config, parse_overrides(overrides or []))

    from fastecb.engine.training import run

    if os.environ.get("RANK", "0") != "0":
        run.train(settings)
        return
    with console_observer() as observer:
        result = run.train(settings, observer)
    print_summary(result, settings.output)


@app.command("eval")
def evaluate(run: Run, overrides: Overrides = None) -> None:
    """Score a run's model on its test set, or on another: data.root=... data.target=..."""
    from fastecb.engine.config.loading import override_stored, parse_overrides
    from fastecb.engine.inference.rescoring import evaluate_run
    from fastecb.engine.runs.folder import RunFolder

    named = parse_overrides(overrides or [])
    settings = override_stored(RunFolder(run).config(), named)
    with console_observer() as observer:
        scores = evaluate_run(run, settings, observer, named)
    console = plain_console()
    console.print(f"CNN accuracy: {scores['cnn']:.2f}% of {scores['images']} {settings.data.target} images")
    if whole := scores["whole_test"]:
        console.print(
            f"With the images that chose the model, as the field scores it: "
            f"{whole['cnn']:.2f}% of {whole['images']}"
        )


@app.command()
def preview(
    config: ConfigName,
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(help="The image to write.")] = Path("preview.png"),
    step: Annotated[int, typer.Option(min=0, help="Which adaptation step to show.")] = 0,
) -> None:
    """Write a contact sheet of one step's weak and strong views."""
    import torch

    from fastecb.data_pipeline.preview import write_contact_sheet
    from fastecb.engine.config.loading import load_config, parse_overrides
    from fastecb.engine.distributed.world import World, choose_device
    from fastecb.engine.execution.feeding import make_planner, open_task_backend
    from fastecb.engine.runs.task import list_task

    settings = load_config(config, parse_overrides(overrides or []))
    splits, world = list_task(settings), World(choose_device(settings.runtime.device))
    planner = make_planner(settings, splits, world)
    with console_observer() as observer:
        backend = open_task_backend(settings, splits, world, torch.float32, observer)
        write_contact_sheet(backend, planner, splits, out, step)
    plain_console().print(f"Wrote {out}")


@app.command()
def check(config: ConfigName, overrides: Overrides = None) -> None:
    """Count a task's images by class and domain, and read every one, without training."""
    from fastecb.engine.config.loading import load_config, parse_overrides
    from fastecb.engine.reporting.check import print_check

    settings = load_config(config, parse_overrides(overrides or []))
    with console_observer() as observer:
        print_check(settings, plain_console(), observer)


@app.command()
def sweep(
    config: Annotated[str, typer.Option(help="A sweep or a run's config: a YAML file, or a preset's name.")],
    overrides: Overrides = None,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,...", help="Vary a key, such as seed=1,2,3.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs, and write nothing.")] = False,
    cluster: Annotated[
        Literal["slurm", "local"] | None, typer.Option(help="Submit each run through submitit's executor.")
    ] = None,
    submit_with: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For submitit, such as slurm_partition=gpu.")
    ] = None,
    at_once: Annotated[
        int | None, typer.Option(min=1, help="The most submitted jobs; by default 64, or 1 for `local`.")
    ] = None,
) -> None:
    """Train a grid of runs, one to a GPU, sharing warm-ups. The same command again resumes."""
    from fastecb.engine.config.loading import parse_overrides
    from fastecb.engine.sweep.grid import load_grid, parse_axes
    from fastecb.engine.sweep.launchers import Cluster, Launcher, ThisMachine, find_slots
    from fastecb.engine.sweep.plan import plan_sweep
    from fastecb.engine.sweep.runner import run_sweep

    if (submit_with or at_once) and not cluster:
        raise typer.BadParameter("they are only for --cluster", param_hint="--submit-with and --at-once")
    plan = plan_sweep(load_grid(config, parse_overrides(overrides or []), parse_axes(grid or [])))
    console = plain_console()
    console.print(f"Runs: {len(plan.runs)}. Shared warm-ups: {len(plan.jobs()) - len(plan.runs)}.")
    for axis in plan.idle_axes:
        console.print(f"No method in this sweep has {axis}, so it adds no runs.", style="yellow")
    if dry_run:
        with console_observer() as observer:
            remaining = set(plan.remaining(observer))
        lines = (f"{'to do' if job in remaining else 'done ':5}  {job.config.output}" for job in plan.jobs())
        console.print("\n".join(lines))
        return
    launcher: Launcher = ThisMachine(find_slots(plan))
    if cluster:
        options = parse_overrides(submit_with or [])
        launcher = Cluster(plan, cluster, options, at_once or (64 if cluster == "slurm" else 1))
    with console_observer() as observer:
        failed = run_sweep(plan, launcher, observer)
    if failed:
        console.print(
            "\n  ".join(["These did not finish; the same command retries them:", *(j.name for j in failed)])
        )
        raise typer.Exit(PARTLY_FAILED)
    console.print(f"Every run has finished. Next: fastecb report {shlex.quote(str(plan.output))}")


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or folders that hold them.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("runs/report"),
    inspect: Annotated[
        int, typer.Option(min=0, help="How many runs get the figures that need the model and the images.")
    ] = 3,
    data_root: Annotated[Path | None, typer.Option(help="Where the images are, if they have moved.")] = None,
    data_lists: Annotated[Path | None, typer.Option(help="Where the lists are, if they have moved.")] = None,
    device: Device = "auto",
) -> None:
    """Write the runs' table as Markdown, LaTeX and CSV, and one HTML page of figures."""
    from fastecb.engine.reporting.inspection import InspectionOptions
    from fastecb.engine.reporting.report import write_report

    with console_observer() as observer:
        markdown = write_report(
            runs, out, InspectionOptions(inspect, device, data_root, data_lists), observer
        )
    typer.echo(markdown.encode(), nl=False)
    plain_console(stderr=True).print(f"Wrote {out / 'report.html'}, and table.md, .tex and .csv beside it.")


@app.command()
def predict(
    run: Run,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.", readable=False)],
    form: Annotated[Literal["csv", "json"], typer.Option("--format", help="Of the output.")] = "csv",
    device: Device = "auto",
    bit_depth: Annotated[
        int | None,
        typer.Option(help="Bits that 16-bit images really use; by default, the run's data.bit_depth."),
    ] = None,
    top_k: Annotated[int, typer.Option(min=1, help="How many of the likeliest classes to print.")] = 1,
    none_of_these: Annotated[
        bool, typer.Option("--none-of-these", help="Add a score that is higher for images of no known class.")
    ] = False,
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Add each image's unit vector of features.")
    ] = False,
) -> None:
    """Print each image's class and confidence. The status is 3 if any image cannot be read."""
    from fastecb.engine.inference import columns
    from fastecb.engine.inference.predict import Predictor
    from fastecb.engine.reporting.text_formats import as_csv, as_json

    errors: list[InputError] = []
    console = plain_console(stderr=True)
    note, flat = partial(console.print, style="yellow"), form == "csv"
    predictor = Predictor(run, device, bit_depth, note)
    predictions = predictor.predict(
        images, errors.append, note, top_k=top_k, embeddings=embeddings, none_of_these=none_of_these
    )
    ranks = min(top_k, len(predictor.classes))
    header = columns.header(ranks, none_of_these=none_of_these, embeddings=embeddings, flat=flat)
    text = (as_csv if flat else as_json)(header, (columns.row(one, flat=flat) for one in predictions))
    typer.echo(text.encode(errors="surrogateescape"), nl=False)
    for error in errors:
        console.print(f"Skipped {error}", style="red")
    if errors:
        console.print(f"Predicted {len(predictions)} images, and skipped {len(errors)}.")
        raise typer.Exit(PARTLY_FAILED)


@app.command()
def export(
    run: Run,
    out: Annotated[
        Path | None,
        typer.Option(help="The file to write; by default, the run's model.onnx or model.int8.onnx."),
    ] = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise to 8 bits, and measure the agreement on real images.")
    ] = False,
    images: Annotated[
        list[Path] | None, typer.Option(help="A folder of images for --int8; by default, the run's target.")
    ] = None,
) -> None:
    """Write the model as ONNX, with a free batch size, its class names and its preprocessing."""
    from fastecb.engine.inference.export import export_int8, export_onnx

    if images and not int8:
        raise typer.BadParameter("it is only for --int8", param_hint="--images")
    suffix = ".int8.onnx" if int8 else ".onnx"
    out = out or (run / f"model{suffix}" if run.is_dir() else run.with_suffix(suffix))
    if int8:
        note = partial(plain_console(stderr=True).print, style="yellow")
        plain_console().print(f"Wrote {out}. {export_int8(run, out, images or (), note).in_words()}")
        return
    difference = export_onnx(run, out)
    plain_console().print(
        f"Wrote {out}. ONNX Runtime's probabilities are within {difference:.0e} of PyTorch's."
    )


@app.command()
def bench(
    cnn: Annotated[
        Literal["resnet34", "resnet50"], typer.Option(help="The CNN beside the ViT.")
    ] = "resnet34",
    batch_size: Annotated[int | None, typer.Option(help="By default 32 on a GPU and 4 on a CPU.")] = None,
    device: Device = "auto",
    toy: Annotated[bool, typer.Option("--toy", help="Tiny networks, to see that it runs.")] = False,
) -> None:
    """Time a step from the authors' way up to ours, and print a table to paste into a bug report."""
    from fastecb.engine.bench.report import bench

    text, complete = bench(cnn, batch_size, device, toy=toy, tell=lambda line: typer.echo(line, err=True))
    typer.echo(text)
    if not complete:
        raise typer.Exit(PARTLY_FAILED)


def main(arguments: list[str] | None = None) -> None:
    """A mistake that the user can mend ends in one message, with no traceback."""
    console = plain_console(stderr=True)
    try:
        app(arguments, prog_name="fastecb")
    except Interrupted as stop:
        if os.environ.get("RANK", "0") == "0":
            console.print(str(stop))
        sys.exit(stop.exit_status)
    except (InputError, OSError) as error:
        console.print(f"Error: {error}", style="red")
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and say so at length
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        if not (place := exhausted_memory(error)):
            raise
        console.print(f"Error: {place} ran out of memory. {_MEMORY_ADVICE}", style="red")
        sys.exit(1)
