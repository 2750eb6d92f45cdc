"""An assessment as sentences and tables, for the terminal and the report."""

from collections.abc import Iterator

from fastecb.engine.evaluation.metrics import Assessment
from fastecb.engine.text_formats import printable

# With more classes a matrix would not fit a line, so each class lists what it was taken for.
MOST_IN_MATRIX = 10

_SAMPLES = {
    "test": "",
    "audit": "They are an audit: a random sample that the model has not learnt.",
    "given": "The interval holds if these images are a random sample of those to come.",
    "suggested": (
        "`suggest` chose these images to learn from. They are no random sample, so this is no estimate of "
        "the model's accuracy. `fastecb suggest --audit` draws one."
    ),
    "calibration": (
        "The model's rule was fitted to these images, so the figures flatter it and have no interval. "
        "`fastecb suggest --audit` draws others."
    ),
}


def sentences(found: Assessment) -> Iterator[str]:
    """All that follows the accuracy itself."""
    if bounds := found["interval"]:
        yield f"95% interval: {bounds[0]:.1f}% to {bounds[1]:.1f}%."
    if note := _SAMPLES[found["sample"]]:
        yield note
    yield f"Class mean: {found['class_mean']:.1f}%."
    yield f"Always naming the commonest class: {found['majority']:.1f}%."
    if "cost" in found:
        yield f"Cost per image: {found['cost']:.3f}."
        yield f"Always giving the cheapest answer: {found['constant_cost']:.3f}."
    if whole := found.get("whole_test"):
        figure = f"{whole['accuracy']:.2f}% of {whole['images']}"
        yield f"With the images that chose the model, as the field scores it: {figure}"


def class_rows(found: Assessment) -> list[list[str]]:
    """With a header."""
    has_matrix, answers = len(found["answers"]) <= MOST_IN_MATRIX, list(map(printable, found["answers"]))
    rows = [
        ["Class", "Images", "Recall, %", "95% interval", "Precision, %", *["Taken for"] * (not has_matrix)]
    ]
    for label, (figures, counts) in enumerate(
        zip(found["classes"].values(), found["confusion"], strict=True)
    ):
        bounds = figures["recall_interval"]
        others = sorted((-count, other) for other, count in enumerate(counts) if count and other != label)
        mistakes = ", ".join(f"{answers[other]} {-count}" for count, other in others)
        rows.append(
            [
                answers[label],
                str(figures["images"]),
                _percent(figures["recall"]),
                f"{bounds[0]:.0f} to {bounds[1]:.0f}" if bounds else "-",
                _percent(figures["precision"]),
                *[mistakes] * (not has_matrix),
            ]
        )
    return rows


def confusion_rows(found: Assessment) -> list[list[str]]:
    """With a header. Empty where `class_rows` has them."""
    answers = list(map(printable, found["answers"]))
    rows = [[name, *map(str, counts)] for name, counts in zip(answers, found["confusion"], strict=False)]
    return [["True class / answer", *answers], *rows] if len(answers) <= MOST_IN_MATRIX else []


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"
