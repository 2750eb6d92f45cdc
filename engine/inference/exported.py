"""An ONNX file that `fastecb export` wrote, run by ONNX Runtime."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fastecb.data_pipeline.datasets.splits import Seen
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.inference.sources import centre_crops, find, log_note, raise_error
from fastecb.engine.runs.rule import Rule, answers_of

BATCH_SIZE = 8
EXTRA = "the `onnx` extra: pip install onnx onnxscript onnxruntime"


def open_session(model: bytes) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def run_session(session: Any, crops: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities and the decisions."""
    crops, batches = iter(crops), []
    while batch := list(islice(crops, BATCH_SIZE)):
        batches.append(session.run(None, {"images": np.stack(batch)}))
    probabilities, *decided = map(np.concatenate, zip(*batches, strict=True))
    return probabilities, decided[0] if decided else probabilities.argmax(1)


class Exported:
    def __init__(self, path: Path) -> None:
        self.path, content = path, path.read_bytes()
        try:
            self._session = open_session(content)
            metadata = self._session.get_modelmeta().custom_metadata_map
            self.classes: tuple[str, ...] = tuple(json.loads(metadata["classes"]))
            steps = json.loads(metadata["preprocessing"])
            self.image_size, self.bit_depth = steps["crop"], steps.get("bit_depth")
            self.seen: Seen | None = json.loads(metadata.get("seen", "null"))
            self.rule = Rule(**json.loads(metadata["rule"])) if "rule" in metadata else None
        except ImportError as error:
            raise InputError(f"Reading {path} needs {EXTRA}") from error
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(f"{path} is not as `fastecb export` writes them: {str(error)[:300]}") from error
        self.answers = answers_of(self.classes, self.rule)

    def decisions(self, paths: Iterable[Path]) -> np.ndarray:
        crops = centre_crops(find(paths, self.bit_depth, raise_error, log_note), self.image_size, raise_error)
        return run_session(self._session, (crop for _, crop in crops))[1]
