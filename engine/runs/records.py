"""What a run records: its progress, which a checkpoint holds, and its result."""

from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

from fastecb.data_pipeline.datasets.splits import Seen
from fastecb.engine.config.schema import PHASES, Phase
from fastecb.engine.runs.migrations import FORMAT

# A phase's place in `PHASES`, and the steps of it that are done.
Position = tuple[int, int]
END_OF_WARMUP: Position = (1, 0)


class Accuracies(TypedDict):
    """In per cent. None with no labels, or no such branch."""

    cnn: float | None
    vit: float | None


class Oracle(Accuracies):
    step: int


class Snapshot(Accuracies):
    """Of one set of weights, after `step` steps of adaptation. `cnn` and `vit` are on the test images."""

    step: int
    whole_test: Accuracies
    validation: Accuracies
    class_mean: NotRequired[dict[str, float | None]]


class Selected(TypedDict):
    stage: str
    step: int  # Of adaptation.
    score: float


@dataclass
class Progress:
    """`step` steps of `phase` are done. The end of the warm-up phase is step 0 of "adapt"."""

    fingerprint: str
    backend: str = ""
    digests: dict[str, str] = field(default_factory=dict)
    # Those that shape the result. The run's config.yaml has them too, but may be edited.
    settings: dict[str, Any] = field(default_factory=dict)
    # With all that the weights which it began with had seen. None until that has been looked up.
    seen: Seen | None = None
    # A run goes on reading its data by the rules that it began with.
    began_in_format: int = FORMAT
    phase: Phase = "warmup"
    step: int = 0
    # The length of the adaptation that those steps were taken towards.
    adapt_steps: int | None = None
    # A stop came between a step and its validation.
    validation_due: bool = False
    # The stages that are over, in order, with their figures: None until they have been scored.
    ended: dict[str, Snapshot | None] = field(default_factory=dict)
    # Those figures are over other images than the test set now has.
    figures_are_stale: bool = False
    # By stage: what it found worth recording, and its score without labels.
    details: dict[str, dict[str, Any]] = field(default_factory=dict)
    target_scores: dict[str, float | None] = field(default_factory=dict)
    # A teacher's weights are not stored, so this tells whether they are still the same.
    teacher_checksum: str = ""
    # The weights chosen so far; None where the last step's will be.
    selected: Selected | None = None
    # The branch that adaptation delivers, so that it can be found without the method's code.
    deployed: str = "cnn"
    oracle: Oracle | None = None
    step_ms: dict[str, list[float]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=lambda: {"total": 0.0, "steps": 0.0, "data_wait": 0.0})
    # By stage, how the fast step compared with the plain one.
    step_check: dict[str, Any] = field(default_factory=dict)
    # What self-tuning chose, and for which GPU and shapes.
    tuning: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def position(self) -> Position:
        return PHASES.index(self.phase), self.step

    @property
    def selected_step(self) -> int:
        return self.selected["step"] if self.selected else self.step


class StageResult(TypedDict):
    name: str
    title: str
    steps: int | None  # None where it was not recorded.
    scores: Snapshot  # At its end.
    details: dict[str, Any]


class Predictions(TypedDict):
    counts: dict[str, int]
    least_certain: list[dict[str, Any]]


class Verdict(Predictions):
    criterion: str
    before: float | None
    after: float | None
    stages: dict[str, float | None]


class Comparison(TypedDict):
    """With the model in service: each one's `measure` on so many `images`, of the set that `by` names."""

    by: str
    measure: str
    images: int
    earlier: float | None
    retrained: float | None
    delivered: Literal["earlier", "retrained"]


class Result(TypedDict):
    """`result.json`. docs/runs.md describes each key."""

    stages: list[StageResult]
    warmup: Snapshot
    last: Snapshot
    selected: Snapshot
    oracle: NotRequired[Oracle]
    tested_on: str
    selection: str
    selected_stage: str
    deployed: str
    verdict: NotRequired[Verdict]
    comparison: NotRequired[Comparison]
    settings: dict[str, Any]
    data: dict[str, Any]
    timings: dict[str, Any]
    fast_paths: dict[str, Any]
    step_check: dict[str, Any]
    tuning: dict[str, Any]
    hardware: dict[str, Any]
    versions: dict[str, str | None]
    warnings: list[str]
    model_checksum: NotRequired[str]
