import pytest
import torch

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.distributed.world import World


def test_a_batch_that_the_ranks_do_not_divide_is_refused_with_sizes_that_work():
    with pytest.raises(
        InputError, match=r"batch of 30 or 33, or one of these numbers of ranks: 1, 2, 4, 8, 16, 32\."
    ):
        World(torch.device("cpu"), size=3).check_batch(32)


@pytest.mark.parametrize("size", [1, 3, 8])
def test_the_ranks_shares_hold_each_row_once(size):
    for count in (0, 2, 17):
        shares = [World(torch.device("cpu"), rank, size).share_of(count) for rank in range(size)]
        assert [row for share in shares for row in share] == list(range(count))
