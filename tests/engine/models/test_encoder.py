import pytest
import torch
from torch import nn

from fastecb.engine.models.encoder import Encoder


@pytest.fixture
def encoder():
    return Encoder(nn.Linear(3, 2).double(), torch.float64, lean=True)


@pytest.mark.parametrize("seed", range(5))
def test_a_slice_never_gets_another_slices_features(encoder, seed):
    """Python gives a new tensor the id of one that has just been dropped."""
    images = torch.randn((8, 3), dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    for _ in range(20):
        encoder.remember(images[:4])
        torch.testing.assert_close(encoder.frozen(images[4:]), encoder.module(images[4:]).detach())


def test_features_are_reused_until_the_view_is_written_to(encoder):
    images, passes = torch.ones((2, 3), dtype=torch.float64), []
    encoder.module.register_forward_hook(lambda *_: passes.append(1))
    encoder.remember(images)
    first = encoder.frozen(images)
    assert len(passes) == 1
    images *= 2
    assert not torch.equal(encoder.frozen(images), first)
