"""A result's selection and its verdict in words, for the summary and the report."""

from collections.abc import Iterator

from fastecb.engine.runs.records import Comparison, Result, Snapshot
from fastecb.engine.text_formats import printable

CLASSES_SHOWN, IMAGES_SHOWN = 10, 3
# Scores of like models differ by this much through k-means alone.
NO_CHANGE = 0.02


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"


def is_rejected(result: Result) -> bool:
    return "comparison" in result and result["comparison"]["delivered"] == "earlier"


def figures(result: Result) -> dict[str, Snapshot]:
    """By what a table calls them."""
    earlier = {f"After {stage['title']}": stage["scores"] for stage in result["stages"][:-1]}
    return earlier | {"Last": result["last"], "Selected": result["selected"]}


def selection_in_words(result: Result) -> str:
    if is_rejected(result):
        return "The earlier model stays delivered and selected. The new one is retrained.safetensors."
    stages = result["stages"]
    place = [stage["name"] for stage in stages].index(result["selected_stage"])
    title, later = stages[place]["title"], stages[place + 1 :]
    if not later:
        return f"The weights of {title} step {result['selected']['step']} are selected."
    if not any(stage["steps"] for stage in later):
        return f"The {title} weights are selected."
    by = "on the validation images" if result["selection"] == "validation" else f"by `{result['selection']}`"
    return f"No later weights scored as high {by}, so the {title} weights stay selected."


def comparison_in_words(comparison: Comparison) -> str:
    by, is_worse = comparison["by"], comparison["delivered"] == "earlier"
    if by == "nothing":
        return "The earlier model has other classes, so the two are not compared."
    form = "{:.3f}" if comparison["measure"] == "cost" else "{:.1f}%"
    new, old = form.format(comparison["retrained"]), form.format(comparison["earlier"])
    where, measure = f"On {comparison['images']} {by} images", comparison["measure"]
    lead = f"{where} the new model's {measure} is {new}, and the earlier one's {old}."
    if is_worse:
        return f"{lead} The new model is worse, so it is not delivered."
    if by in ("audit", "held-out", "validation"):
        return f"{lead} The new model is no worse there, and is delivered."
    return f"{lead} It is delivered, but only an audit's labels can tell whether it is better."


def score_in_words(result: Result) -> str:
    if "comparison" in result:
        return comparison_in_words(result["comparison"])
    verdict = result["verdict"]
    before, after = verdict["before"], verdict["after"]
    lead = "Without labels: the predicted classes cover the target's clusters at"
    if before is None or after is None:
        return f"{lead} {after:.2f}, where 1 is the most."
    change = after - before
    outlook = (
        "about as good" if abs(change) < NO_CHANGE else f"probably {'better' if change > 0 else 'worse'}"
    )
    start = next(stage["title"] for stage in result["stages"] if stage["name"] in verdict["stages"])
    return f"{lead} {after:.2f} of 1, against {before:.2f} after the {start}, so the model is {outlook}."


def in_sentences(result: Result) -> Iterator[str]:
    """Nothing for a result that was stored without a verdict."""
    if not (verdict := result.get("verdict")):
        return
    yield score_in_words(result)
    counts = sorted(verdict["counts"].items(), key=lambda item: -item[1])
    shown = [f"{name} {count}" for name, count in counts]
    if len(shown) > CLASSES_SHOWN:
        shown[CLASSES_SHOWN // 2 : -CLASSES_SHOWN // 2] = ["..."]
    yield printable(f"Unlabelled images per predicted class: {', '.join(shown)}.")
    doubts = (
        f"{row['image']} ({row['class']}, {row['confidence']:.2f})"
        for row in verdict["least_certain"][:IMAGES_SHOWN]
    )
    yield printable(f"Least certain: {', '.join(doubts)}. result.json has more.")
