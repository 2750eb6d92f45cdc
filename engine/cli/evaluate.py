"""`fastecb eval`."""

from fastecb.engine.cli.arguments import Overrides, Run
from fastecb.engine.monitoring.console import console_observer, plain_console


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
