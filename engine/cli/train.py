"""`fastecb train`."""

from typing import Annotated

import typer

from fastecb.engine.cli.arguments import ConfigName, Overrides


def train(
    config: ConfigName,
    overrides: Overrides = None,
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,  # DeepSpeed's launcher adds it
) -> None:
    """Warm up and adapt. The same command again resumes."""
    from fastecb.engine.config.loading import load_config, parse_overrides
    from fastecb.engine.training.terminal import train_in_terminal

    train_in_terminal(load_config(config, parse_overrides(overrides or [])))
