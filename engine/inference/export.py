"""`fastecb export`: a run's model as one ONNX file."""

import json
import logging
import os
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastecb.data_pipeline.atomic import replacing
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.inference.deployed import CropClassifier, DeployedModel
from fastecb.engine.inference.exported import EXTRA, open_session, run_session
from fastecb.engine.inference.int8 import draw_samples, in_batches, quantised
from fastecb.engine.inference.sources import OnNote, log_note
from fastecb.engine.runs.lineage import seen_by
from fastecb.engine.runs.rule import answers_of

OPSET = 18
# The most that ONNX Runtime's probabilities may differ from PyTorch's.
TOLERANCE = 1e-3
# The share of images on which an int8 model must give the same class.
LEAST_AGREEMENT = 0.9
_INPUT = "uint8 RGB, NHWC; the graph normalises it"
_CHECKSUM = "fastecb_crc32"


class Agreement(NamedTuple):
    """Of an int8 model with `predict`, on images that it was not fitted to."""

    images: int
    same_class: int
    # Of the probability of `predict`'s class.
    mean_difference: float
    largest_difference: float

    def in_words(self) -> str:
        return (
            f"It gives `predict`'s class on {self.same_class} of {self.images} images "
            f"({self.same_class / self.images:.1%}) that it was not fitted to. Their confidence differs by "
            f"{self.mean_difference:.3f} on average, and by {self.largest_difference:.3f} at most."
        )


class Answers(NamedTuple):
    probabilities: np.ndarray
    decisions: np.ndarray


def export(
    run: Path, out: Path | None, int8: bool, images: Sequence[Path], on_note: OnNote
) -> tuple[Path, str]:
    """The file, by default beside the model, and how well it agrees with `predict`, in words."""
    if images and not int8:
        raise InputError("The images are only for int8, which is fitted to them.")
    suffix = ".int8.onnx" if int8 else ".onnx"
    out = out or (run / f"model{suffix}" if run.is_dir() else run.with_suffix(suffix))
    if int8:
        return out, export_int8(run, out, images, on_note).in_words()
    return out, f"ONNX Runtime's probabilities are within {export_onnx(run, out):.0e} of PyTorch's."


def export_onnx(run: Path, out: Path) -> float:
    """Write `out` only if ONNX Runtime agrees with PyTorch. Returns the largest difference in probability."""
    _check_ready(out)
    proto, difference = _checked_graph(CropClassifier(DeployedModel(run)))
    _write(proto, out)
    return difference


def export_int8(run: Path, out: Path, images: Sequence[Path] = (), on_note: OnNote = log_note) -> Agreement:
    """Fitted to `images`, or else to the run's target, and written only if it agrees well enough."""
    _check_ready(out)
    classifier = CropClassifier(DeployedModel(run))
    samples = draw_samples(run, classifier.model, images, on_note)
    proto = quantised(_checked_graph(classifier)[0], samples.calibrating)
    ours, theirs = _both_answers(classifier, proto, samples.judging)
    count, same = len(ours.decisions), int((theirs.decisions == ours.decisions).sum())
    differences = abs(ours.probabilities - theirs.probabilities)[range(count), ours.probabilities.argmax(1)]
    agreement = Agreement(count, same, float(differences.mean()), float(differences.max()))
    if same < LEAST_AGREEMENT * count or not np.isfinite(differences).all():
        raise InputError(
            f"In int8 this model keeps its class on only {same} of {count} images, under "
            f"{LEAST_AGREEMENT:.0%}, so nothing was written. Export it without --int8."
        )
    proto.metadata_props.add(key="int8_agreement", value=json.dumps(agreement._asdict()))
    _write(proto, out)
    return agreement


def _check_ready(out: Path) -> None:
    try:
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401 (torch's exporter runs on it)
    except ImportError as error:
        raise InputError(f"Exporting needs {EXTRA} ({error})") from error
    if out.suffix != ".onnx":
        raise InputError(f"--out: {out} must end in .onnx")
    if os.path.lexists(out) and not _is_our_export(out):
        raise InputError(
            f"{out} exists, and is not as `fastecb export` wrote it. Move it away, or choose another --out."
        )


def _checked_graph(classifier: CropClassifier) -> tuple[Any, float]:
    """In float32, with its largest difference from PyTorch."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    model, side = classifier.model, classifier.model.image_size
    generator = torch.Generator().manual_seed(0)
    crops = torch.randint(256, (3, side, side, 3), dtype=torch.uint8, generator=generator)

    program = _trace(classifier, crops[:2])
    ClearMetadataAndDocStringPass()(program.model)  # its stack traces name this machine's folders
    preprocessing = {key: model.preprocessing[key] for key in ("resize", "filter", "crop")}
    metadata = {
        "classes": model.classes,
        "answers": answers_of(model.classes, model.rule),
        "preprocessing": preprocessing | {"bit_depth": model.bit_depth, "input": _INPUT},
        "seen": seen_by(model.path),
    } | ({"rule": asdict(model.rule)} if model.rule else {})
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    proto = program.model_proto
    ours, theirs = _both_answers(classifier, proto, crops.numpy())
    difference = float(abs(theirs.probabilities - ours.probabilities).max())
    if not difference <= TOLERANCE:
        raise InputError(f"ONNX Runtime differs from PyTorch by {difference:.2g}, so nothing was written")
    return proto, difference


def _both_answers(classifier: CropClassifier, proto: Any, crops: np.ndarray) -> tuple[Answers, Answers]:
    """PyTorch's, and ONNX Runtime's."""
    outputs = [classifier(torch.from_numpy(batch)) for batch in in_batches(crops)]
    pairs = outputs if classifier.model.rule else [(each, each.argmax(1)) for each in outputs]
    ours = Answers(*(torch.cat(column).numpy() for column in zip(*pairs, strict=True)))
    return ours, Answers(*run_session(open_session(proto.SerializeToString()), crops))


def _write(proto: Any, out: Path) -> None:
    proto.metadata_props.add(key=_CHECKSUM, value=_checksum(proto))
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as scratch:
        scratch.write_bytes(proto.SerializeToString())


def _checksum(proto: Any) -> str:
    metadata = sorted((entry.key, entry.value) for entry in proto.metadata_props if entry.key != _CHECKSUM)
    return f"{zlib.crc32(json.dumps(metadata).encode(), zlib.crc32(proto.graph.SerializeToString())):08x}"


def _is_our_export(path: Path) -> bool:
    """One that has since been quantised or edited is its user's work, though it keeps our metadata."""
    import onnx
    from google.protobuf.message import DecodeError

    if path.is_symlink() or not path.is_file() or path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        return False
    try:
        proto = onnx.load(path, load_external_data=False)
    except DecodeError:
        return False
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    if _CHECKSUM in metadata:
        return metadata[_CHECKSUM] == _checksum(proto)
    # Version 0.1.0 wrote no checksum.
    return proto.producer_name == "pytorch" and _INPUT in metadata.get("preprocessing", "")


def _trace(classifier: CropClassifier, example: torch.Tensor) -> torch.onnx.ONNXProgram:
    # The exporter talks of its own internals, which the comparison afterwards makes moot.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    outputs = ["probabilities", "decisions"] if classifier.model.rule else ["probabilities"]
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                classifier, (example,), input_names=["images"], output_names=outputs,
                dynamic_shapes=({0: "batch"},), opset_version=OPSET, verbose=False,
            )  # fmt: skip
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"PyTorch cannot export this CNN: {str(error.__cause__ or error)[:500]}") from error
    assert program is not None
    return program
