"""A teacher's features, kept by each image's content so that it is read once for all runs."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.runs.storage import Tensors, read_tensors, write_tensors


class FeatureCache:
    """Of one teacher: `reading` holds all on which its features depend.

    It only saves time, so a file that is damaged or cannot be written is passed over.
    """

    def __init__(self, cache: Path, reading: dict[str, Any]) -> None:
        identity = hashlib.sha256(json.dumps(reading, sort_keys=True).encode())
        self.folder = cache / "features" / identity.hexdigest()[:24]

    def recall(self, digests: np.ndarray, width: int, dtype: torch.dtype) -> tuple[Tensor, np.ndarray]:
        """A row for each of these sorted digests, and whether it was found."""
        features, found = torch.zeros((len(digests), width), dtype=dtype), np.zeros(len(digests), bool)
        for part in self._parts_with(digests):
            stored = part["digests"].numpy()
            wanted = np.isin(stored, digests[~found])
            rows = digests.searchsorted(stored[wanted])
            features[torch.from_numpy(rows)] = part["features"][torch.from_numpy(wanted)]
            found[rows] = True
        return features, found

    def _parts_with(self, digests: np.ndarray) -> Iterator[Tensors]:
        for path in sorted(self.folder.glob("*.safetensors")):
            with suppress(OSError, InputError, SafetensorError):
                with safe_open(path, "np") as file:
                    is_wanted = np.isin(file.get_tensor("digests"), digests).any()
                if is_wanted:
                    yield read_tensors(path)[0]

    def remember(self, digests: np.ndarray, features: Tensor) -> None:
        path = self.folder / f"{hashlib.sha256(digests.tobytes()).hexdigest()[:24]}.safetensors"
        with suppress(OSError, InputError):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_tensors(path, {"digests": torch.from_numpy(digests), "features": features}, {})
