"""`fastecb preview`."""

from pathlib import Path
from typing import Annotated

import typer

from fastecb.engine.cli.arguments import ConfigName, Overrides
from fastecb.engine.monitoring.console import console_observer, plain_console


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
