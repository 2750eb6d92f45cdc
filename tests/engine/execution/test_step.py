"""What makes the step fast, shown with no GPU, and that none of it changes the result."""

from collections import Counter
from dataclasses import replace

import pytest
import timm
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._python_dispatch import TorchDispatchMode

from fastecb.engine.bench.authors import LiteralTrainer
from fastecb.engine.bench.counting import META, meta_step, step_collectives, step_flops
from fastecb.engine.bench.workload import TOY_VIT, Workload
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.stepper import Stepper
from fastecb.engine.models.building import build_modules
from fastecb.engine.models.forward.compiled import blocks_of
from fastecb.engine.models.forward.resnet import is_plain_resnet
from fastecb.engine.models.forward.selection import choose_forward, is_repeatable
from fastecb.engine.models.forward.vit import is_plain_vit
from fastecb.kernels.launch import record_launches
from tests.traces import TRACES, Trace

CPU = World(torch.device("cpu"))
TOY = Workload(toy=True)
SMALL_VIT = TOY_VIT | {"img_size": 32}


class Operators(TorchDispatchMode):
    def __enter__(self):
        self.calls = Counter()
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def test_a_paper_size_step_reads_nothing_back_and_takes_at_most_24_tflop():
    assert 23e12 < step_flops(Workload(), "adapt") <= 24e12


def test_no_block_of_the_real_nets_misses_the_fused_kernels():
    step = meta_step(Workload(), "adapt", World(META))
    with Operators() as operators, record_launches() as launches:
        step()
    assert not [
        name for name in operators.calls if "batch_norm" in name or "max_pool" in name or name == "relu_"
    ]
    assert not {"native_layer_norm", "gelu", "linalg_vector_norm"} & set(operators.calls)
    kernels = Counter(launch.kernel.fn.__name__ for launch in launches)
    assert kernels["_moments"] == 8 * 36
    assert kernels["_nesterov_step"] == 14  # one for each module of each update


@pytest.mark.slow
def test_no_block_of_the_real_nets_falls_back_from_the_compiler(monkeypatch):
    ran, real = [], torch.compile

    def counting(graph, _):
        return lambda *args: (ran.append(graph), graph(*args))[1]

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real(function, backend=counting, **options)
    )
    for phase, vit_passes, cnn_passes in (("warmup", 1, 1), ("adapt", 3, 8)):
        ran.clear()
        meta_step(Workload(), phase, World(META), fusion="compile")()
        assert len(ran) == 11 * vit_passes + 16 * cnn_passes


@pytest.mark.slow
def test_the_compiled_path_passes_a_trace(monkeypatch):
    """Traced and differentiated as on a GPU. Only generating C++ is left out, which takes minutes."""
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real(function, backend=aot_eager, **options)
    )
    learner, _ = Trace.open(TRACES[0]).replay(CPU, fusion="compile")
    assert learner.fusion == {"vit": "compile", "cnn": "compile"}


def test_every_buffer_keeps_its_address():
    stepper, learner, batch = TOY.stepper(CPU, "adapt", precision="bf16")

    def addresses():
        flat = [
            t for u in learner.updaters.values() for t in (u.master, u.grads, u.rule.velocity, u.rates.base)
        ]
        return [
            t.data_ptr() for t in (*flat, *learner.modules.state_dict().values(), *batch.tensors().values())
        ]

    before = addresses()
    stepper(0)
    learner.load(learner.state())
    stepper(1)
    assert addresses() == before


def test_in_bf16_every_forward_sees_the_weights_that_the_last_update_left():
    stepper, learner, _ = TOY.stepper(CPU, "adapt", precision="bf16")
    seen = []

    def check(conv, inputs, output):
        master = learner.updaters["cnn"].weights()["conv1.weight"]
        assert torch.equal(output, torch.conv2d(inputs[0], master.bfloat16(), None, 2, 3))
        seen.append(master.clone())

    learner.modules["cnn"].conv1.register_forward_hook(check)
    stepper(0)
    assert len(seen) == 8 and len(torch.stack(seen).unique(dim=0)) == 7  # update 3 leaves the CNN alone


def test_bf16_losses_follow_float32s():
    low, full = (TOY.stepper(CPU, "adapt", precision=precision)[0](0) for precision in ("bf16", "fp32"))
    torch.testing.assert_close(low[:3], full[:3], rtol=0.05, atol=0)


def test_a_vit_with_dropout_runs_the_tables_passes():
    config = TOY.config(precision="fp64")
    config = replace(config, model=replace(config.model, vit_kwargs=SMALL_VIT | {"drop_path_rate": 0.5}))
    learner, rows = Learner(config, build_modules(config.model, 32, TOY.classes), CPU), []
    learner.modules["vit"].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    learner.step("adapt", TOY.batch(CPU, torch.float64))
    assert sorted(rows) == [4, 4, 8, 8, 8]


@pytest.mark.parametrize(
    "rate", ["drop_rate", "pos_drop_rate", "patch_drop_rate", "attn_drop_rate", "drop_path_rate"]
)
def test_any_dropout_stops_the_reuse(rate):
    assert is_repeatable(timm.create_model("vit_tiny_patch16_224", **SMALL_VIT))
    assert not is_repeatable(timm.create_model("vit_tiny_patch16_224", **SMALL_VIT, **{rate: 0.2}))


@pytest.mark.parametrize(
    ("name", "kwargs", "fused"),
    [
        ("vit_tiny_patch16_224", {"reg_tokens": 2, "no_embed_class": True, "pre_norm": True}, True),
        ("vit_tiny_patch16_224", {"depth": 1, "img_size": 40}, True),
        ("vit_tiny_patch16_224", {"global_pool": "avg"}, False),
        ("vit_tiny_patch16_224", {"init_values": 0.1}, True),
        ("vit_tiny_patch16_224", {"qk_norm": True}, False),
        ("vit_tiny_patch16_224", {"qkv_bias": False}, False),
        ("vit_tiny_patch16_224", {"act_layer": "gelu_tanh"}, False),
        ("deit_tiny_distilled_patch16_224", {}, False),
        ("resnet50", {}, True),
        ("resnet50d", {}, False),
        ("seresnet18", {}, False),
        ("resnetblur18", {}, False),
        ("resnet18", {"avg_down": True}, False),
        ("resnet18", {"drop_path_rate": 0.1}, False),
    ],
    ids=str,
)
def test_a_variant_gets_a_fast_pass_only_if_that_is_exact(name, kwargs, fused, kernel_device):
    small = (
        SMALL_VIT
        if "patch" in name
        else {"layers": [1] * 4, "channels": [64, 8, 8, 8], "zero_init_last": False}
    )
    model = timm.create_model(name, **small | kwargs).to(kernel_device, torch.float64)
    assert (is_plain_vit(model) or is_plain_resnet(model)) == fused
    if fused:
        side = kwargs.get("img_size", 32)
        images = torch.randn((3, 3, side, side), dtype=torch.float64, device=kernel_device)
        forward, _ = choose_forward(model, "triton", lean=True, peers=None, convolve=torch.nn.Conv2d.forward)
        torch.testing.assert_close(forward(images), model(images), rtol=1e-9, atol=1e-9)


def test_other_architectures_match_the_literal_table():
    config = TOY.config(precision="fp64")
    model = replace(
        config.model,
        vit_kwargs=SMALL_VIT | {"global_pool": "avg"},
        cnn="test_efficientnet",
        cnn_kwargs={"num_classes": 12},
    )
    optimizer = replace(config.optimizer, cnn_lr=1e-4, classifier_lr_scale=10.0)
    config = replace(config, model=model, optimizer=optimizer)
    modules = [build_modules(model, 32, TOY.classes).double() for _ in range(2)]
    modules[1].load_state_dict(modules[0].state_dict())
    assert len(list(blocks_of(modules[0]["cnn"]))) > 1
    batch, literal, learner = (
        TOY.batch(CPU, torch.float64),
        LiteralTrainer(config, modules[0]),
        Learner(config, modules[1], CPU),
    )
    classifier = modules[0]["cnn"].classifier
    rest = [p for name, p in modules[0]["cnn"].named_parameters() if "classifier" not in name]
    literal.optimizers["cnn"].param_groups[0]["params"] = rest
    literal.optimizers["cnn"].add_param_group({"params": classifier.parameters(), "lr": 1e-3})
    literal.step("adapt", batch, 0)
    Stepper(learner, "adapt", batch)(0)
    torch.testing.assert_close(
        learner.state(momentum=False), dict(modules[0].state_dict()), rtol=0, atol=1e-10
    )


def test_batch_norm_takes_one_collective_a_layer_and_direction():
    layers = sum(isinstance(part, torch.nn.BatchNorm2d) for part in TOY.modules().modules())
    shared, apart = (step_collectives(TOY, "adapt", mode) for mode in ("global", "per_rank"))
    assert (shared["batch_norm_collectives"], apart["batch_norm_collectives"]) == (layers * (8 + 6), 0)
    assert shared["gradient_collectives"] == apart["gradient_collectives"] == 14
