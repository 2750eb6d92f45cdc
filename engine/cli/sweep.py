"""`fastecb sweep`."""

import shlex
from typing import Annotated, Literal

import typer

from fastecb.engine.cli.arguments import PARTLY_FAILED, Overrides
from fastecb.engine.monitoring.console import console_observer, plain_console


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
