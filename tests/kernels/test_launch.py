"""The launcher: its errors, and the names of what it launches."""

import importlib
import pkgutil
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from fastecb import kernels
from fastecb.kernels import launch as launcher
from fastecb.kernels.launch import CompileError, launch, plain_references, record_launches, uses_kernels
from tests import toy


def copy(source, target, BLOCK: tl.constexpr):
    tl.store(target + tl.arange(0, BLOCK), tl.load(source + tl.arange(0, BLOCK)))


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
    assert "CompileError: Triton cannot compile cross_entropy_forward" in process.stderr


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
    assert "cross_entropy_forward" in homes
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
