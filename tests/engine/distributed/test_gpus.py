import pytest
import torch

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.distributed.world import choose_device

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.fixture
def choose(monkeypatch):
    def choose(builds, capability, setting="auto"):
        for name, value in {
            "is_available": True, "device_count": 1, "set_device": None, "get_arch_list": builds.split(),
            "get_device_capability": capability, "get_device_name": "Tesla V100",
        }.items():  # fmt: skip
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
        return choose_device(setting).type

    return choose


@pytest.mark.parametrize(
    ("builds", "capability"),
    [
        (CUDA_13, (7, 5)), (CUDA_13, (8, 9)), (CUDA_13, (10, 3)), (CUDA_13, (13, 0)), ("compute_70", (9, 0)),
        ("sm_90a", (9, 0)), ("sm_100f", (10, 3)), ("gfx90a gfx942", (9, 4)), ("", (7, 0)),
    ],
)  # fmt: skip
def test_a_card_that_can_run_some_build_is_taken(choose, builds, capability):
    assert choose(builds, capability) == "cuda"


@pytest.mark.parametrize(
    ("builds", "capability"),
    [
        (CUDA_13, (6, 1)), (CUDA_13, (11, 0)), ("sm_80 sm_90", (12, 0)), ("sm_86 compute_86", (8, 0)),
        ("sm_100a", (10, 3)), ("compute_90a", (10, 0)), ("compute_100f", (12, 0)),
    ],
)  # fmt: skip
def test_a_card_that_can_run_none_is_refused(choose, builds, capability):
    with pytest.raises(InputError, match="compute capability"):
        choose(builds, capability, "cuda")


def test_an_old_card_is_named_with_what_to_do(choose):
    message = r"Tesla V100, has compute capability 7\.0, .* built for 7\.5, 8\.0, .* an older CUDA .* the CPU"
    with pytest.raises(InputError, match=message):
        choose(CUDA_13, (7, 0))
    assert choose(CUDA_13, (7, 0), "cpu") == "cpu"


@pytest.mark.gpu
def test_the_card_at_hand_is_taken():
    assert choose_device("cuda") == torch.device("cuda", 0)
