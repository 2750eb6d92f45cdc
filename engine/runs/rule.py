"""The decision rule that `calibrate` stores in a model file, apart from its weights and their checksum."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fastecb.data_pipeline.atomic import replacing
from fastecb.engine.runs.storage import DamagedFile, metadata_of

_KEY, _CHECKSUM = "rule", "rule_crc32"


class Request(TypedDict):
    """What a rule is to achieve."""

    cost: dict[str, float]  # Of missing a class. Any other mistake costs 1.
    recall: dict[str, float]
    unknown: float  # The share of the known classes' images that may be answered as unknown.


@dataclass(frozen=True)
class Rule:
    request: Request
    # The probabilities are softmax(scale * logits + bias), and `lift` is added before a class is chosen.
    scale: float
    bias: list[float]
    lift: list[float]
    # Beyond the chosen class's open-set score the answer is `unknown_name`, numbered after the classes.
    farthest: list[float] | None
    unknown_name: str
    fitted_on: list[int]  # Digests.

    def apply(self, logits: Tensor, distances: Tensor | None) -> tuple[Tensor, Tensor]:
        """The probabilities and the decisions."""
        scaled = self.scale * logits + logits.new_tensor(self.bias)
        decisions = (scaled + logits.new_tensor(self.lift)).argmax(1)
        if self.farthest is not None and distances is not None:
            is_far = distances > distances.new_tensor(self.farthest)[decisions]
            decisions = torch.where(is_far, len(self.bias), decisions)
        return scaled.softmax(1), decisions


def decide(rule: Rule | None, logits: Tensor, distances: Tensor | None) -> tuple[Tensor, Tensor]:
    """With no rule, the likeliest class."""
    return rule.apply(logits, distances) if rule else (logits.softmax(1), logits.argmax(1))


def answers_of(classes: tuple[str, ...], rule: Rule | None) -> tuple[str, ...]:
    """What each decision is called."""
    return (*classes, rule.unknown_name) if rule and rule.farthest is not None else classes


def read_rule(model_file: Path) -> dict[str, Any] | None:
    metadata = metadata_of(model_file)
    if not metadata.keys() & {_KEY, _CHECKSUM}:
        return None
    if metadata.get(_CHECKSUM) != _checksum(metadata.get(_KEY, "")):
        raise DamagedFile(f"{model_file} is damaged: its decision rule does not match its checksum")
    return json.loads(metadata[_KEY])


def write_rule(model_file: Path, rule: Rule | None) -> None:
    """In place of any earlier one. All else in the file stays as it was written, whatever its format."""
    metadata = {key: text for key, text in metadata_of(model_file).items() if key not in (_KEY, _CHECKSUM)}
    if rule:
        text = json.dumps(asdict(rule))
        metadata |= {_KEY: text, _CHECKSUM: _checksum(text)}
    with replacing(model_file, SafetensorError) as scratch:
        save_file(load_file(model_file), scratch, metadata)


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
