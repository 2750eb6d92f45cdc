"""The teacher's pass, the student's step and `predict` on one CPU thread, beside plain timm and ONNX Runtime.

The clock is this process's CPU time, which counts the threads that decode and which other programs barely
move. `speed_up` is over timm in the same run. Each way must first give timm's answers.
"""

import copy
import time
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms

from benchmarks.feeding_images import write_images
from fastecb.data_pipeline.batch import Batch
from fastecb.data_pipeline.images.reading import MEAN, STD, evaluation_view, resize_side
from fastecb.engine.bench.workload import refuse_fallback
from fastecb.engine.config.schema import Config, with_values
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.stepper import Stepper
from fastecb.engine.inference import export
from fastecb.engine.inference.deployed import DeployedModel, write_model
from fastecb.engine.inference.predict import Predictor
from fastecb.engine.models.building import build_modules

SIDE, IMAGES, CLASSES, PHOTO_SIDE = 112, 32, 8, 300
CPU = World(torch.device("cpu"))
CONFIG = with_values(
    Config(),
    {
        "data.image_size": SIDE,
        "model.vit": "vit_small_patch14_dinov2.lvd142m",
        "model.vit_kwargs": {"init_values": 0.1},  # timm's 1e-5 would hide a fault in the blocks
        "model.cnn": "resnet18",
        "model.cnn_kwargs": {"num_classes": 0, "zero_init_last": False},
        "model.pretrained": False,
        "optimizer.rule": "adamw",
        "runtime.precision": "fp32",
    },
)
STUDENT_ALONE = with_values(CONFIG, {"model.vit": None, "method.name": "source_only"})

pytestmark = pytest.mark.benchmark(timer=time.process_time)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def timm_seconds():
    return {}


@pytest.fixture
def measure(benchmark, timm_seconds, way):
    def measure(group, work):
        benchmark.group = group
        benchmark.pedantic(work, rounds=3)
        if benchmark.stats:
            seconds = benchmark.stats["min"]
            if way == "timm":
                timm_seconds[group] = seconds
            if group in timm_seconds:
                benchmark.extra_info["speed_up"] = timm_seconds[group] / seconds

    return measure


def modules_of(config):
    torch.manual_seed(0)
    return build_modules(config.model, SIDE, CLASSES)


def session_of(model):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images})[0])


@pytest.fixture(scope="module")
def views():
    return torch.randn((IMAGES, 3, SIDE, SIDE), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("way", ["timm", "fastecb", "onnxruntime"])
def test_teachers_pass(measure, views, way):
    modules = modules_of(CONFIG)
    plain = copy.deepcopy(modules["vit"]).eval().requires_grad_(False)
    if way == "timm":
        work = partial(plain, views)
    elif way == "onnxruntime":
        pytest.importorskip("onnxscript")
        program = torch.onnx.export(plain, (views,), input_names=["images"], verbose=False)
        work = partial(session_of(program.model_proto.SerializeToString()), views.numpy())
    else:
        learner, fed = Learner(CONFIG, modules, CPU), views.contiguous(memory_format=torch.channels_last)

        def work():
            with learner.evaluating(), torch.no_grad():
                return learner.networks.vit(fed)

    torch.testing.assert_close(work()[:2], plain(views[:2]), rtol=0, atol=1e-4)
    measure("teacher's pass", work)


@pytest.mark.parametrize("way", ["timm", "fastecb"])
def test_students_step(measure, views, way):
    """ONNX Runtime does not train."""
    modules, labels = modules_of(STUDENT_ALONE), torch.arange(IMAGES) % CLASSES
    plain = copy.deepcopy(torch.nn.Sequential(modules["cnn"], modules["cnn_head"]))
    with torch.no_grad():
        first_loss = F.cross_entropy(plain(views), labels).item()
    if way == "timm":
        optimizer = torch.optim.AdamW(plain.parameters())

        def work():
            optimizer.zero_grad()
            (loss := F.cross_entropy(plain(views), labels)).backward()
            optimizer.step()
            return loss

    else:
        fed, steps = views.contiguous(memory_format=torch.channels_last), count()
        batch = Batch(fed, labels, None, None, source_count=IMAGES)
        stepper = Stepper(Learner(STUDENT_ALONE, modules, CPU), "warmup", batch, warn=refuse_fallback)

        def work():
            return stepper(next(steps))[0]

    assert work().item() == pytest.approx(first_loss, abs=1e-4)
    measure("student's step", work)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A model file, with JPEGs of Office-31's size beside it."""
    folder = tmp_path_factory.mktemp("inference")
    write_images(folder, ["photos"], CLASSES, IMAGES // CLASSES, PHOTO_SIDE)
    state = dict(modules_of(STUDENT_ALONE).state_dict())
    write_model(folder / "model.safetensors", state, STUDENT_ALONE, list(map(str, range(CLASSES))))
    return folder


@pytest.mark.parametrize("way", ["timm", "fastecb", "onnxruntime", "onnxruntime int8"])
def test_predict(measure, run, way):
    """From files to confidences."""
    paths, model = sorted(run.rglob("*.jpg")), DeployedModel(run)
    resize = transforms.Resize((resize_side(SIDE),) * 2, transforms.InterpolationMode.BICUBIC)
    view = transforms.Compose(
        [resize, transforms.CenterCrop(SIDE), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    )

    def plain(paths=paths):
        return model(torch.stack([view(Image.open(path)) for path in paths])).softmax(1).amax(1).tolist()

    if way == "timm":
        work = plain
    elif way == "fastecb":
        predictor = Predictor(run, "cpu")

        def work():
            return [prediction.confidence for prediction in predictor.predict(paths)]

    else:
        pytest.importorskip("onnxscript")
        file = run / "model.onnx"
        export.export_int8(run, file, paths) if "int8" in way else export.export_onnx(run, file)
        session = session_of(file)

        def work():
            crops = np.stack([evaluation_view(Image.open(path), SIDE) for path in paths])
            return session(crops).amax(1).tolist()

    assert work()[:4] == pytest.approx(plain(paths[:4]), abs=0.05 if "int8" in way else 1e-5)
    measure("predict", work)
