"""`fastecb adapt`."""

from pathlib import Path
from typing import Annotated

import typer

from fastecb.engine.cli.arguments import Overrides, source_setting
from fastecb.engine.monitoring.console import console_observer, print_summary


def adapt(
    source: Annotated[str, typer.Argument(help="The labelled images: a folder of classes, or a table.")],
    target: Annotated[str, typer.Argument(help="The images to adapt to, with some labels or none.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run folder; by default, under runs/.")] = None,
    minutes: Annotated[float | None, typer.Option(help="The time to aim for; by default, 15.")] = None,
    labels: Annotated[
        list[Path] | None, typer.Option(help="A filled sheet from `fastecb suggest`. It may be given again.")
    ] = None,
    earlier: Annotated[
        Path | None, typer.Option("--from", help="The run or model in service, to start from and to beat.")
    ] = None,
    plan_only: Annotated[bool, typer.Option("--plan-only", help="Store the plan, and do not train.")] = False,
) -> None:
    """Make a model for the target within a time budget, with no config. The same command again resumes."""
    from fastecb.engine.adapting.planning import plan_run
    from fastecb.engine.config.loading import parse_overrides
    from fastecb.engine.training import run

    given = parse_overrides(overrides or [])
    if out and Path(given.setdefault("output", str(out)) or "") != out:
        raise typer.BadParameter("output= names another folder", param_hint="--out")
    with console_observer() as observer:
        settings = plan_run(
            source_setting(source),
            target,
            given,
            observer,
            minutes=minutes,
            labels=labels or (),
            earlier=earlier,
        )
        if plan_only:
            return
        result = run.train(settings, observer)
    print_summary(result, settings.output)
