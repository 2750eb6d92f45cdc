"""How far a sweep's run has got, in a line, from what it has written to its folder."""

from contextlib import suppress

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.monitoring.wording import in_words
from fastecb.engine.sweep.plan import Job

PHASE_NAMES = {"warmup": "warm-up", "adapt": "adaptation"}


def so_far(job: Job) -> str:
    rows = []
    with suppress(InputError, OSError):  # the run itself says what is wrong with them
        rows = job.folder.metrics()
    if not rows:
        return "starting"
    phase, step = rows[-1]["phase"], rows[-1]["step"]
    latest = {name: value for row in rows if row["phase"] == phase for name, value in row.items()}
    steps = job.config.steps(phase)
    parts = [f"{PHASE_NAMES[phase]} step {step} of {steps}"]
    if "validation/cnn" in latest:
        parts.append(f"validation {latest['validation/cnn']:.1f}%")
    if "time/step_ms" in latest and step < steps:
        parts.append(f"{in_words((steps - step) * latest['time/step_ms'] / 1000)} of it left")
    return ", ".join(parts)


def outcome(job: Job) -> str:
    result = job.folder.result()
    if not result or result["selected"]["cnn"] is None:
        return ""
    return f" Test accuracy {result['selected']['cnn']:.1f}%."
