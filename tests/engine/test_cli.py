import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from fastecb.engine.inference import predict
from tests import toy
from tests.engine.commands import fastecb

STORED = Path(__file__).parent / "runs/format_1/project"
PREDICT = ["predict", STORED / "runs/finished", STORED / "images/street/mug/0.png"]


def raising(error, cause=None):
    def fail():
        raise error from cause

    return fail


@pytest.mark.parametrize(
    ("allocate", "place"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "This machine"),
        (lambda: np.empty(2**60, np.uint8), "This machine"),
        (raising(RuntimeError("a worker failed"), MemoryError()), "This machine"),
        (raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")), "The GPU"),
        (
            raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")),
            "The GPU",
        ),
    ],
)
def test_running_out_of_memory_ends_in_one_message(allocate, place, monkeypatch, capsys):
    monkeypatch.setattr(predict.Predictor, "stream", lambda *_, **__: allocate())
    status, _, err = fastecb(capsys, *PREDICT)
    assert status == 1 and err.startswith(f"Error: {place} ran out of memory") and err.count("\n") == 1


def test_a_fault_of_ours_keeps_its_traceback(monkeypatch, capsys):
    monkeypatch.setattr(predict.Predictor, "stream", lambda *_, **__: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError):
        fastecb(capsys, *PREDICT)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_output_to_a_full_disk_ends_in_one_message():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*toy.FASTECB, *PREDICT],
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
            env=toy.environment(PYTHONUNBUFFERED=""),
        )
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "No space left" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        *(
            (["eval", STORED / "runs/finished", f"{key}=64"], key)
            for key in ("seed", "data.image_size", "method.conquer_steps", "schedule.batch_size")
        ),
        (["adapt", "a", "b", "--out", "one", "output=another"], "--out"),
        (["report", STORED / "runs/finished", "--inspect", 0, "--data-root", "images"], "--inspect"),
        (["check", "--config", "demo", "optimizer.ramp=0.1"], "optimizer.schedule=cosine"),
        (["check", "--config", "demo", "optimizer.beta2=0.9"], "optimizer.rule=adamw"),
    ],
)
def test_an_argument_that_would_have_no_effect_is_refused(arguments, named, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    status, out, err = fastecb(capsys, *arguments)
    assert status and not out and named in err and not list(tmp_path.iterdir())
