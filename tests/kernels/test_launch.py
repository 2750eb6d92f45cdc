"""The launcher: its memory of binaries, its errors, and the names of what it launches."""

import importlib
import inspect
import json
import pkgutil
import runpy
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from fastecb import kernels
from fastecb.kernels import launch as launcher
from fastecb.kernels.launch import CompileError, launch, plain_references, record_launches, uses_kernels
from tests import toy
from tests.kernels.losses.loss_checks import every_loss, inputs_for, outputs_of


def scale(x, size, factor, BLOCK: tl.constexpr, FLIP: tl.constexpr = False):
    pass


def copy(source, target, BLOCK: tl.constexpr):
    tl.store(target + tl.arange(0, BLOCK), tl.load(source + tl.arange(0, BLOCK)))


@pytest.fixture
def run(monkeypatch):
    """Launches `scale`, and returns what went straight to a binary: None if Triton was asked."""
    direct = []
    binary = SimpleNamespace(run=lambda *args: direct.append(args), function="code", packed_metadata="meta")
    kernel = triton.JITFunction(scale)
    monkeypatch.setattr(kernel, "run", lambda *args, **options: direct.append(None) or binary)
    monkeypatch.setattr(launcher, "_binaries", {})
    monkeypatch.setattr(launcher, "_direct", True)
    driver = SimpleNamespace(get_current_stream=lambda device: "stream")
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))

    def run(*args, **options):
        launcher._run_on_gpu(kernel, (7,), args, options, 0)
        return direct.pop()

    return run


def test_a_like_call_goes_straight_to_the_binary_with_its_own_values(run):
    first, second = torch.zeros(8), torch.zeros(8)
    assert run(first, 8, 0.5, BLOCK=16, num_warps=2) is None
    preamble = 7, 1, 1, "stream", "code", "meta", None, None, None
    assert run(second, 8, 0.25, BLOCK=16, num_warps=2) == (*preamble, second.data_ptr(), 8, 0.25, 16, False)


def test_whatever_triton_specialises_on_makes_a_call_unlike(run):
    x = torch.zeros(8)
    run(x, 8, 0.5, BLOCK=16)
    for args in [(x[1:], 8, 0.5), (x.half(), 8, 0.5), (x, 1, 0.5), (x, 8, 2), (x, None, 0.5)]:
        assert run(*args, BLOCK=16) is None
    for options in [{"BLOCK": 32}, {"BLOCK": 16, "FLIP": True}, {"BLOCK": 16, "num_warps": 8}]:
        assert run(x, 8, 0.5, **options) is None


def test_calls_that_the_key_cannot_describe_are_not_remembered(run):
    x = torch.zeros(8)
    run(x, 8, 0.5, 16, 1.5)
    run(x, (x, x), 0.5, 16)
    run(x, 8, factor=x, BLOCK=16)
    assert not launcher._binaries


@pytest.mark.parametrize(
    ("version", "direct"),
    [("3.8.0", True), ("3.8.1+git0", True), ("3.6.0", False), ("3.9.0", False), ("3.80.0", False)],
)
def test_only_a_tested_triton_is_bypassed(version, direct, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    assert runpy.run_path(launcher.__file__)["_direct"] == direct


def test_any_other_triton_is_asked_every_time(run, monkeypatch):
    monkeypatch.setattr(launcher, "_direct", False)
    x = torch.zeros(8)
    assert [run(x, 8, 0.5, BLOCK=16) for _ in range(2)] == [None, None]
    assert not launcher._binaries


@pytest.mark.gpu
@every_loss
def test_the_public_and_the_direct_launch_give_the_same_bits(loss, monkeypatch):
    if not launcher._direct:
        pytest.skip("this Triton is never bypassed")
    inputs, function = inputs_for(loss, "cuda"), getattr(kernels, loss)
    outputs_of(function, inputs_for(loss, "cuda", seed=1))
    with monkeypatch.context() as patch:
        patch.setattr(launcher, "_ask_triton", None)
        direct = outputs_of(function, inputs)
    monkeypatch.setattr(launcher, "_direct", False)
    monkeypatch.setattr(launcher, "_binaries", None)
    assert all(map(torch.equal, outputs_of(function, inputs), direct))


@pytest.mark.slow
def test_the_host_time_benchmark_runs():
    program = "from benchmarks import host_time as h; h.ROUNDS = h.CALLS = 1; h.main()"
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=toy.REPOSITORY, env=toy.environment()
    )
    assert set(json.loads(output)["saved_share"]) == {
        name for name in kernels.__all__ if inspect.isfunction(getattr(kernels, name))
    }


def test_plain_references_nests_holds_on_other_threads_and_ends_with_an_error(kernel_device):
    logits = torch.ones((2, 3), device=kernel_device)
    with pytest.raises(IndexError), plain_references(), record_launches() as launches:
        with plain_references():
            pass
        with ThreadPoolExecutor() as pool:
            pool.submit(kernels.entropy, logits).result()
        raise IndexError
    assert not launches and uses_kernels(logits)


def test_kernels_disabled_inside_plain_references_stay_so(kernel_device, monkeypatch):
    monkeypatch.setattr(launcher, "_enabled", True)  # so that it is put back
    with plain_references():
        launcher.disable_kernels()
    assert not uses_kernels(torch.ones(1, device=kernel_device))


def launch_copy(*, block=8, **options):
    source = torch.ones(8, device="cuda")
    launch(triton.jit(copy), (1,), source, torch.empty_like(source), BLOCK=block, **options)


@pytest.mark.gpu
def test_source_that_does_not_compile_is_a_compile_error_of_one_line():
    with pytest.raises(CompileError, match=r"^Triton cannot compile copy: .*power of 2.*$") as caught:
        launch_copy(block=7)
    assert isinstance(caught.value.__cause__, triton.CompilationError)


@pytest.mark.gpu
def test_a_kernel_too_large_for_the_card_is_a_compile_error(monkeypatch):
    monkeypatch.setattr("triton.compiler.compiler.max_shared_mem", lambda device: -1)
    with pytest.raises(CompileError, match="out of resource"):
        launch_copy()


@pytest.mark.gpu
def test_a_missing_ptxas_is_a_compile_error(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.knobs.NvidiaTool, "from_path", lambda path: None)
    with pytest.raises(CompileError, match="Cannot find ptxas"):
        launch_copy()


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"], ids=["absent", "failing"])
def test_a_c_compiler_that_cannot_build_the_driver_is_a_compile_error(compiler, tmp_path):
    program = "import torch, fastecb.kernels as k; k.entropy(torch.ones((2, 3), device='cuda'))"
    environment = toy.environment(CC=compiler, TRITON_CACHE_DIR=str(tmp_path))
    process = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "CompileError: Triton cannot compile entropy_forward" in process.stderr


@pytest.mark.gpu
def test_wrong_arguments_and_a_full_card_keep_their_own_errors(monkeypatch):
    def no_room(*_):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    with pytest.raises(KeyError):
        launch_copy(no_such_option=1)
    with pytest.raises(TypeError):
        launch(triton.jit(copy), (1,), torch.ones(8, device="cuda"))
    with pytest.raises(IndexError):
        launch(triton.jit(copy), (), *torch.ones((2, 8), device="cuda"), BLOCK=8)
    monkeypatch.setattr(triton.runtime.driver.active.utils, "load_binary", no_room)
    with pytest.raises(RuntimeError, match="out of memory") as caught:
        launch_copy()
    assert not isinstance(caught.value, CompileError)


def test_no_two_kernels_share_a_name():
    """A profile knows a kernel by its name alone."""
    homes = defaultdict(set)
    for module in pkgutil.walk_packages(kernels.__path__, "fastecb.kernels."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, triton.runtime.KernelInterface):
                homes[value.fn.__name__].add(value.fn.__module__)
    assert "entropy_forward" in homes
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
