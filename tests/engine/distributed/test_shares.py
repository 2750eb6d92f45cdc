import pytest
import torch

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.distributed.world import World


def test_a_batch_that_the_ranks_do_not_divide_is_refused_with_sizes_that_work():
    with pytest.raises(
        InputError, match=r"batch of 30 or 33, or one of these numbers of ranks: 1, 2, 4, 8, 16, 32\."
    ):
        World(torch.device("cpu"), size=3).check_batch(32)
