"""A result's selection and its verdict in words, for the summary and the report."""

from collections.abc import Iterator
from typing import Any

from fastecb.engine.reporting.text_formats import printable

CLASSES_SHOWN, IMAGES_SHOWN = 10, 3
# Scores of like models differ by this much through k-means alone.
NO_CHANGE = 0.02


def stage_names(result: dict[str, Any]) -> dict[str, str]:
    """By their keys in `result`."""
    names = {
        "supervised": "After warm-up",
        "warmup": "After the head start" if "head_start" in result else "After warm-up",
        "last": "Last",
        "selected": "Selected",
    }
    return {key: name for key, name in names.items() if key in result}


def selection_in_words(result: dict[str, Any]) -> str:
    step = result["selected"]["step"]
    stage = result.get("selected_stage", "adaptation" if step else "warmup")
    if stage == "adaptation":
        return f"The weights of adaptation step {step} are selected."
    own = "warm-up" if stage == "warmup" else "head start's"
    if not result["last"]["step"] and not (stage == "warmup" and "head_start" in result):
        return f"The {own} weights are selected."
    judge = result.get("selection", "validation")
    by = "on the validation images" if judge == "validation" else f"by `{judge}`"
    return f"All that followed did harm {by}, so the {own} weights stay selected."


def score_in_words(verdict: dict[str, Any]) -> str:
    before, after = verdict["before"], verdict["after"]
    lead = "Without labels: the predicted classes cover the target's clusters at"
    if before is None:
        return f"{lead} {after:.2f}, where 1 is the most."
    change = after - before
    outlook = (
        "about as good" if abs(change) < NO_CHANGE else f"probably {'better' if change > 0 else 'worse'}"
    )
    start = "warm-up" if "warmup" in verdict["stages"] else "head start"
    return f"{lead} {after:.2f} of 1, against {before:.2f} after the {start}, so the model is {outlook}."


def in_sentences(result: dict[str, Any]) -> Iterator[str]:
    """Nothing for a result that was stored without a verdict."""
    if not (verdict := result.get("verdict")):
        return
    yield score_in_words(verdict)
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
