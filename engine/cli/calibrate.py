"""`fastecb calibrate`."""

from typing import Annotated

import typer

from fastecb.engine.cli.arguments import ImagesAndOverrides, Model, images_and_overrides
from fastecb.engine.cli.evaluate import print_assessment
from fastecb.engine.monitoring.console import console_observer, plain_console


def calibrate(
    model: Model,
    arguments: ImagesAndOverrides = None,
    cost: Annotated[
        list[str] | None,
        typer.Option(metavar="CLASS=N", help="Missing that class costs as much as N other mistakes."),
    ] = None,
    recall: Annotated[
        list[str] | None, typer.Option(metavar="CLASS=P", help="Find that share of the class, such as 0.95.")
    ] = None,
    unknown: Annotated[
        float | None,
        typer.Option(help="The share of known images that may be answered as unknown; by default, 0.01."),
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take the model's rule out again.")] = False,
) -> None:
    """Fit the model's probabilities and decisions to labelled images that it has not learnt."""
    if remove and (arguments or cost or recall or unknown is not None):
        raise typer.BadParameter("it takes nothing but the model", param_hint="--remove")
    images, overrides = images_and_overrides(arguments)
    costs, recalls = _by_class(cost, "--cost"), _by_class(recall, "--recall")
    from fastecb.engine.inference import assessing

    if remove:
        assessing.remove_rule(model)
        plain_console().print(f"{model} gives the likeliest class. An earlier export keeps its rule.")
        return
    with console_observer() as observer:
        found = assessing.calibrate(
            model, images, overrides, observer, cost=costs, recall=recalls, unknown=unknown
        )
    print_assessment(found)
    plain_console().print(f"\nThe rule is stored in {model}. An earlier export lacks it: export again.")


def _by_class(pairs: list[str] | None, option: str) -> dict[str, float]:
    found = {}
    for pair in pairs or ():
        name, _, number = pair.rpartition("=")
        try:
            value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            name = ""
        if not name:
            raise typer.BadParameter(
                f"{pair!r} is not CLASS=NUMBER, with a point for decimals", param_hint=option
            )
        if name in found:
            raise typer.BadParameter(f"{name} is given twice", param_hint=option)
        found[name] = value
    return found
