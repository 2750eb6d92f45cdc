"""`fastecb eval`."""

import typer

from fastecb.engine.cli.arguments import Overrides, Run
from fastecb.engine.monitoring.console import console_observer, plain_console

# The model settles the rest, and no image that it learnt from is ever scored.
_KEYS = ("data.", "runtime.device", "runtime.precision")
_SETTLED = ("data.image_size", "data.labels", "data.active")


def evaluate(run: Run, overrides: Overrides = None) -> None:
    """Score a run's model on its test set, or on another: data.root=... data.target=..."""
    from fastecb.engine.config.loading import flatten, override_stored, parse_overrides
    from fastecb.engine.inference.rescoring import evaluate_run
    from fastecb.engine.runs.folder import RunFolder

    named = parse_overrides(overrides or [])
    settings = override_stored(RunFolder(run).config(), named)
    for key, _ in flatten(named):
        if not key.startswith(_KEYS) or key in _SETTLED:
            raise typer.BadParameter(f"{key} has no effect on scoring a finished model")
    with console_observer() as observer:
        scores = evaluate_run(run, settings, observer, named)
    console = plain_console()
    console.print(f"CNN accuracy: {scores['cnn']:.2f}% of {scores['images']} {settings.data.target} images")
    if whole := scores["whole_test"]:
        console.print(
            f"With the images that chose the model, as the field scores it: "
            f"{whole['cnn']:.2f}% of {whole['images']}"
        )
