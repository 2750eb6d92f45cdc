"""`fastecb check`."""

from typing import Annotated

import typer

from fastecb.engine.cli.arguments import is_override, source_setting
from fastecb.engine.monitoring.console import console_observer, plain_console


def check(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE TARGET] [KEY=VALUE]...", help="Two domains, as `adapt` takes them."),
    ] = None,
    config: Annotated[
        str | None, typer.Option(help="In their place, a YAML file or a preset's name.")
    ] = None,
) -> None:
    """Count a task's images by class and domain, and read every one, without training."""
    domains = [word for word in arguments or () if not is_override(word)]
    if len(domains) != (0 if config else 2):
        raise typer.BadParameter("give either SOURCE and TARGET or --config, and then any KEY=VALUE")
    from fastecb.engine.adapting.planning import config_of_domains
    from fastecb.engine.config.loading import load_config, parse_overrides
    from fastecb.engine.reporting.check import print_check

    given = parse_overrides(filter(is_override, arguments or ()))
    settings = (
        load_config(config, given)
        if config
        else config_of_domains(source_setting(domains[0]), domains[1], given)
    )
    with console_observer() as observer:
        print_check(settings, plain_console(), observer)
