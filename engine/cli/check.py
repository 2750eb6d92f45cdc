"""`fastecb check`."""

from fastecb.engine.cli.arguments import ConfigName, Overrides
from fastecb.engine.monitoring.console import console_observer, plain_console


def check(config: ConfigName, overrides: Overrides = None) -> None:
    """Count a task's images by class and domain, and read every one, without training."""
    from fastecb.engine.config.loading import load_config, parse_overrides
    from fastecb.engine.reporting.check import print_check

    settings = load_config(config, parse_overrides(overrides or []))
    with console_observer() as observer:
        print_check(settings, plain_console(), observer)
