import copy

import pytest
import torch

from fastecb.data_pipeline.batch import Batch


@pytest.fixture
def batch():
    rows = torch.arange(6)
    return Batch(
        rows, rows + 10, strong=rows + 20, more={"strong2": rows + 30}, draws=rows / 9, source_count=4
    )


def test_further_views_read_as_attributes_and_an_undeclared_one_says_so(batch):
    assert batch.strong2 is batch.more["strong2"]
    assert copy.deepcopy(batch).strong2.tolist() == batch.strong2.tolist()
    with pytest.raises(AttributeError, match="no view 'plain': declare it"):
        _ = batch.plain
    assert not hasattr(batch, "label")


def test_rows_are_told_apart(batch):
    assert batch.labeled[batch.source_rows].tolist() == [0, 1, 2, 3]
    assert batch.labeled[batch.target_rows].tolist() == [4, 5]
    source_only = Batch(batch.labeled, batch.labels)
    assert (source_only.source_rows, source_only.target_rows) == (slice(0, 6), slice(6, 6))


def test_map_reaches_every_tensor_and_keeps_the_rest(batch):
    negated = batch.map(torch.neg)
    assert set(batch.tensors()) == {"labeled", "labels", "strong", "strong2", "draws"}
    torch.testing.assert_close(negated.tensors(), {name: -tensor for name, tensor in batch.tensors().items()})
    assert (negated.weak, negated.source_count) == (None, 4)
