"""The settings of a run, as plain dataclasses. Defaults are the paper's."""

from collections.abc import Iterator, Mapping
from dataclasses import Field, asdict, dataclass, field, fields, is_dataclass
from typing import Any, Literal, NotRequired, TypedDict, get_args

# A run numbers its steps in two phases: the stages that runs of different methods can share, and adaptation.
Phase = Literal["warmup", "adapt"]
PHASES: tuple[Phase, ...] = ("warmup", "adapt")


StrongOperation = Literal[
    "identity", "autocontrast", "equalize", "brightness", "contrast", "posterize", "solarize",
    "colour", "sharpness", "rotate", "shear_x", "shear_y", "translate_x", "translate_y",
]  # fmt: skip


def key(
    default: Any,
    shapes: Phase | None,
    doc: str,
    low: float | None = None,
    high: float | None = None,
    *,
    inherited: bool = False,
) -> Any:
    """A setting. `shapes` is the first phase whose result depends on it; None leaves it free to change.

    An `inherited` one that is left null takes the value of the run that is being continued.
    """
    metadata = {"shapes": shapes, "doc": doc, "low": low, "high": high, "inherited": inherited}
    if isinstance(default, dict | list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def setting(default: Any, doc: str, low: float | None = None, high: float | None = None) -> Any:
    """A method's setting, with its meaning and its range."""
    return key(default, "adapt", doc, low, high)


@dataclass(frozen=True)
class DataConfig:
    # Where the images lie is free to change: a checkpoint holds a fingerprint of the splits themselves.
    root: str = key("", None, "Folder that holds the domains, or `demo:digits` for the built-in digits")
    lists: str | None = key(
        None, None, "Folder of split lists. Omit it for `<root>/<domain>/<class>/<image>`"
    )
    source: str | list[str] = key(  # noqa: RUF009
        "", "warmup", "The labelled domain, or a list of them: each a folder or a CSV table under `data.root`"
    )
    target: str = key("", "warmup", "The domain to adapt to")
    shots: int | Literal["all"] = key(
        3, "warmup", "Labelled target images per class; 0 is UDA, and `all` uses every label", 0
    )
    active: bool = key(
        False,
        "warmup",
        "Active learning: withhold the shots' labels. It is on for a method that asks for as many",
    )
    labels: str | None = key(None, None, "A table of further target labels, as `fastecb suggest` writes")
    image_size: int = key(224, "warmup", "Side of a view in pixels", 16, 1024)
    bit_depth: int | None = key(
        None,
        "warmup",
        "Bits that 16-bit images really use, such as 12. Unset, one that would look black is refused",
        8,
        16,
        inherited=True,
    )
    image_column: str | None = key(
        None, None, "In a table of labels, the column of image paths; by default, the only one that has them"
    )
    label_column: str | None = key(
        None, None, "In a table or data set, the column of labels; by default, the one headed as such"
    )
    split_column: str | None = key(
        None,
        None,
        "In a table, the column that marks the test rows, or `none`; by default, the one headed as such",
    )
    backend: Literal["auto", "pillow", "dali", "cache"] = key(
        "auto", None, "What decodes and augments images. `auto` also reads large photos from reduced copies"
    )
    workers: int | None = key(
        None, None, "Decoding workers per rank; by default, its share of the cores", 0, 256
    )
    cache_dir: str | None = key(
        None, None, "Where `cache` keeps its store; by default, the user's cache folder"
    )

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else tuple(self.source)

    @property
    def source_name(self) -> str:
        return "+".join(self.sources)


@dataclass(frozen=True)
class AugmentationConfig:
    flip: bool = key(True, "warmup", "Mirror half of the views. Turn it off for digits, text and signs")
    crop: bool = key(True, "warmup", "Crop at a random place; otherwise, at the centre")
    operations: list[StrongOperation] = key(  # noqa: RUF009
        list(get_args(StrongOperation)), "adapt", "What a strong view draws its three operations from"
    )
    cutout: float = key(0.5, "adapt", "The largest side of a strong view's cutout, over the width", 0, 1)


@dataclass(frozen=True)
class ModelConfig:
    vit: str | None = key(
        "vit_base_patch16_224.augreg2_in21k_ft_in1k",
        "warmup",
        "A timm name with its weight tag, or `hf-hub:<repository>`. `null` trains a CNN alone",
    )
    cnn: str = key("resnet34.tv_in1k", "warmup", "The same, or `alexnet`")
    pretrained: bool = key(True, "warmup", "Download the encoders' weights")
    vit_weights: str | None = key(
        None, "warmup", "A local state dict, or a run's model or checkpoint, in place of the download"
    )
    cnn_weights: str | None = key(None, "warmup", "The same for the CNN")
    in_service: bool = key(
        False,
        "warmup",
        "`cnn_weights` is the model in service: start from its head too, and keep it if the new one is worse",
    )
    vit_kwargs: dict[str, Any] = key({}, "warmup", "Passed to `timm.create_model`")  # noqa: RUF009
    cnn_kwargs: dict[str, Any] = key({}, "warmup", "Passed to `timm.create_model`")  # noqa: RUF009
    normalization: Literal["declared", "imagenet"] | None = key(
        None,
        "warmup",
        "The pixels' mean and std: by default, those that each encoder's weights declare",
        inherited=True,
    )
    resnet_variant: Literal["timm", "authors"] = key(
        "timm", "warmup", "`authors` pools without padding and strides in a bottleneck's first convolution"
    )
    authors_checkpoint: str | None = key(
        None, "warmup", "Start from a folder of the ECB authors' `the_best_{G1,G2,F1,F2}.pth.tar` files"
    )


@dataclass(frozen=True)
class TeacherConfig:
    model: str | None = key(
        None, "warmup", "Distillation's frozen teacher, named as `model.vit` is. Unset, `model.vit` teaches"
    )
    weights: str | None = key(None, "warmup", "A local state dict in place of the download")
    kwargs: dict[str, Any] = key({}, "warmup", "Passed to `timm.create_model`")  # noqa: RUF009
    image_size: int | None = key(
        None, "warmup", "Side of the view that it reads; by default, as its weights declare", 16, 1024
    )
    mean: list[float] | None = key(  # noqa: RUF009
        None, "warmup", "Of each channel, from 0 to 1; by default, as its weights declare"
    )
    std: list[float] | None = key(None, "warmup", "See `mean`")  # noqa: RUF009
    precision: Literal["auto", "bf16", "fp32", "fp64"] | None = key(
        None, "warmup", "By default, `runtime.precision`"
    )


@dataclass(frozen=True)
class MethodChoice:
    """Plain values, so that a stored run opens without its method's code."""

    name: str = key("ecb", "adapt", "A built-in method, `file.py:Class` or `package.module:Class`")
    settings: dict[str, Any] = key({}, "adapt", "The method's own keys")  # noqa: RUF009


@dataclass(frozen=True)
class MethodConfig:
    """The settings of a method that declares none."""

    tau_vit: float = setting(0.6, "A confidence threshold for the ViT's labels", 0, 1)
    tau_cnn: float = setting(0.9, "A confidence threshold for the CNN's labels", 0, 1)
    find_and_conquer: bool = setting(True, "Whether to play a game between two heads")
    conquer_steps: int = setting(4, "The CNN's turns in that game", 1, 64)
    teaching: Literal["both", "vit_to_cnn", "cnn_to_vit", "none"] = setting("both", "Which branch teaches")
    entropy_weight: float = setting(0.1, "The weight of an entropy term", 0)


@dataclass(frozen=True)
class OptimizerConfig:
    vit_lr: float = key(1e-4, "warmup", "Base learning rate of the ViT; 5e-5 under AdamW", 0)
    cnn_lr: float = key(1e-3, "warmup", "Base learning rate of the CNN; 4e-4 under AdamW", 0)
    head_lr: float = key(1e-2, "warmup", "Base learning rate of the heads; 4e-3 under AdamW", 0)
    adapt_lr_scale: float = key(1.0, "adapt", "Multiplies every learning rate during adaptation", 0)
    classifier_lr_scale: float | None = key(
        None,
        "warmup",
        "Multiplies the learning rate of parameters named `classifier`; by default, as the model declares",
        0,
        inherited=True,
    )
    rule: Literal["sgd", "adamw"] = key("sgd", "warmup", "SGD with Nesterov momentum, or AdamW")
    momentum: float = key(0.9, "warmup", "SGD's momentum, or AdamW's first beta", 0.01, 0.999)
    beta2: float = key(0.999, "warmup", "AdamW's second beta", 0.01, 0.999999)
    weight_decay: float = key(5e-4, "warmup", "On every parameter; 0.05 under AdamW", 0, 1)
    schedule: Literal["paper", "cosine", "constant"] = key(
        "paper", "warmup", "How the learning rates fall within each stage"
    )
    lr_gamma: float = key(
        1e-4, "warmup", "Under `paper`, step `t` of a stage uses `base * (1 + lr_gamma * t) ** -lr_power`", 0
    )
    lr_power: float = key(0.75, "warmup", "See `lr_gamma`", 0)
    ramp: float = key(
        0.0,
        "warmup",
        "Under `cosine`, the learning-rate warm-up: the share of each stage in which they rise from zero",
        0,
        0.5,
    )
    backend: Literal["fused", "apex"] = key(
        "fused", None, "Our one-launch update, or NVIDIA apex's `FusedSGD`"
    )


class ExtraStage(TypedDict):
    """Plain values, so that a stored run opens without the stage's code."""

    __pydantic_config__ = {"extra": "forbid"}  # type: ignore[misc]  # noqa: RUF012

    name: str
    steps: int
    settings: NotRequired[dict[str, Any]]


@dataclass(frozen=True)
class ScheduleConfig:
    warmup_steps: int = key(100_000, "warmup", "Supervised steps of both branches", 0)
    head_start_steps: int = key(
        0, "warmup", "Distillation steps after those. A ViT that teaches is frozen until adaptation", 0
    )
    head_start_variant: Literal["auto", "plain", "centred", "shifted"] = key(
        "auto", "warmup", "What the teacher assumes of the target's classes; `auto` chooses without labels"
    )
    extra_stages: list[ExtraStage] = key(  # noqa: RUF009
        [], "warmup", "[Stages of your own](architecture.md#adding-a-stage), which run before adaptation"
    )
    adapt_steps: int = key(50_000, None, "Adaptation steps. Raise it to continue a finished run", 0)
    batch_size: int = key(32, "warmup", "Images per step from each set, over all ranks", 2, 65_536)
    eval_every: int = key(500, "adapt", "Steps between validations, which choose the model", 1)
    selection: Literal["validation", "last", "coverage", "clusters", "information", "agreement"] | None = key(
        None,
        "adapt",
        "Which weights are delivered; by default `validation`, or `coverage` if there are no such images",
        inherited=True,
    )
    checkpoint_every: int = key(2000, None, "Steps between checkpoints", 1)
    log_every: int = key(50, None, "Steps between rows of `metrics.jsonl`", 1, 100_000)
    warmup_from: str | None = key(None, None, "Another run, whose finished warm-up this one starts from")
    oracle: bool = key(
        False, "adapt", "Also report the best test accuracy seen, as the paper does; never selects"
    )


@dataclass(frozen=True)
class RuntimeConfig:
    device: Literal["auto", "cuda", "cpu"] = key("auto", None, "`auto` takes a GPU where there is one")
    precision: Literal["auto", "bf16", "fp32", "fp64"] = key(
        "auto", "warmup", "`auto` is bf16 where the hardware has it, else fp32"
    )
    lean: bool = key(True, None, "Reuse the ViT's features, and skip the tokens that its last block drops")
    fusion: Literal["auto", "triton", "compile", "none"] = key(
        "auto",
        None,
        "`auto`, on a GPU: Triton kernels for timm's ResNets and ViTs, `torch.compile` for other nets",
    )
    streams: bool = key(True, None, "Try to run independent work on separate CUDA streams")
    cuda_graph: bool = key(True, None, "Try to capture the step as one CUDA graph")
    tune: bool = key(
        True, None, "On a GPU, time a few variants of the step on first use of the GPU and shapes"
    )
    zero_stage: Literal[0, 1, 2] | None = key(
        None, None, "On several ranks, update the ViT through a DeepSpeed engine at this ZeRO stage"
    )
    batch_norm: Literal["global", "per_rank"] = key(
        "global", "warmup", "`per_rank` is faster on several ranks, and differs from the paper"
    )
    timeout_seconds: int = key(600, None, "How long a rank waits for a silent one during training", 1)
    force_distributed: bool = key(False, None, "Run the collectives on a single rank too, to test a node")


@dataclass(frozen=True)
class Config:
    output: str = key("", None, "The run folder. The same command again resumes")
    seed: int = key(1, "warmup", "Seeds the heads, the drawn shots and every step's plan", 0, 2**32 - 1)
    data: DataConfig = field(default_factory=DataConfig)
    augmentation: AugmentationConfig = field(default_factory=AugmentationConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    method: MethodChoice = field(default_factory=MethodChoice)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)

    def steps(self, phase: Phase) -> int:
        schedule = self.schedule
        extra = sum(stage["steps"] for stage in schedule.extra_stages)
        return (
            schedule.adapt_steps
            if phase == "adapt"
            else schedule.warmup_steps + schedule.head_start_steps + extra
        )

    @property
    def vit_teaches(self) -> bool:
        return self.schedule.head_start_steps > 0 and self.teacher.model is None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"method": {"name": self.method.name, **self.method.settings}}


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """Each setting's dotted name, declaration and value."""
    for declared in fields(section):
        value = getattr(section, declared.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{declared.name}.")
        elif declared.name == "settings":
            yield from ((prefix + name, declared, own) for name, own in value.items())
        else:
            yield prefix + declared.name, declared, value


def shaping(config: Config, phase: Phase = "adapt") -> dict[str, Any]:
    """The settings on which the result depends, up to the end of `phase`."""
    phases = PHASES[: PHASES.index(phase) + 1]
    return {name: value for name, declared, value in walk(config) if declared.metadata["shapes"] in phases}


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """`values` go by dotted name, and are not validated."""
    settings = config.to_dict()
    for name, value in values.items():
        section, _, leaf = name.rpartition(".")
        (settings[section] if section else settings)[leaf] = value
    return from_dict(settings)


def inheriting(config: Config, earlier: Config, phase: Phase = "adapt") -> Config:
    """`config`, as it applies to a run that takes from `earlier` all up to the end of `phase`."""
    left_open = {
        name for name, declared, value in walk(config) if declared.metadata["inherited"] and value is None
    }
    taken = shaping(earlier, phase)
    return with_values(config, {name: value for name, value in taken.items() if name in left_open})


def differences(before: Config, now: Config, phase: Phase = "adapt") -> list[str]:
    old, new = shaping(before, phase), shaping(inheriting(now, before), phase)
    if before.method.name != now.method.name:  # their keys cannot be compared
        new = {name: value for name, value in new.items() if name in old}
    return [
        f"{name} was {old.get(name)!r}, now {value!r}"
        for name, value in new.items()
        if value != old.get(name)
    ]


def from_dict(settings: dict[str, Any]) -> Config:
    """The inverse of `to_dict`, for settings that were validated before they were stored."""
    defaults, own = vars(Config()), dict(settings["method"])
    settings = settings | {"method": {"name": own.pop("name"), "settings": own}}
    return Config(
        **{
            name: type(defaults[name])(**value) if isinstance(value, dict) else value
            for name, value in settings.items()
        }
    )
