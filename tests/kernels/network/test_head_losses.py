"""The losses that are fused with their heads, against plain PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F

from fastecb.engine.methods.parts.head_losses import head_cross_entropy, head_discrepancy
from fastecb.engine.models.heads import Head
from fastecb.kernels import cross_entropy, discrepancy
from fastecb.kernels.launch import record_launches
from fastecb.kernels.network.head_losses import MOST_CLASSES, cosine_cross_entropy, cosine_discrepancy

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5}


def logits(hidden, weight):
    return 7.3 * F.normalize(hidden) @ weight.T


def fused(tensors, labels):
    if len(tensors) == 2:
        return cosine_cross_entropy(*tensors, labels, 7.3)
    return cosine_discrepancy(*tensors, 7.3)


def plain(tensors, labels):
    if len(tensors) == 2:
        return F.cross_entropy(logits(*tensors), labels)
    return (logits(*tensors[:2]).softmax(1) - logits(*tensors[2:]).softmax(1)).abs().mean()


def draw(heads, rows, classes, width, device, dtype=torch.float64):
    torch.manual_seed(0)
    tensors = [torch.randn(width, count).T / 3 for count in (rows, classes) * heads]
    return [x.to(device, dtype).requires_grad_() for x in tensors], torch.randint(classes, (rows,)).to(device)


def assert_same(tensors, labels):
    wide = [x.detach().double().requires_grad_() for x in tensors]
    with record_launches() as launches:
        ours = fused(tensors, labels)
        ours = ours, *torch.autograd.grad(-3 * ours, tensors)
    expected = plain(wide, labels)
    for found, right in zip(ours, (expected, *torch.autograd.grad(-3 * expected, wide)), strict=True):
        assert (found - right).norm() <= TOLERANCES[found.dtype] * right.norm()
    return len(launches)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("sizes", [(1, 2, 5), (18, 35, 70), (3, 1, 8)], ids=str)
@pytest.mark.parametrize("heads", [1, 2])
def test_the_loss_and_its_gradients(heads, sizes, dtype, kernel_device):
    assert assert_same(*draw(heads, *sizes, kernel_device, dtype)) == 1 + heads


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("size", [0, 1e-14])
def test_a_row_whose_norm_is_floored(heads, size, kernel_device):
    tensors, labels = draw(heads, 3, 4, 6, kernel_device)
    tensors[0].detach()[1] *= size
    assert_same(tensors, labels)


@pytest.mark.parametrize("heads", [1, 2])
def test_too_many_classes_leave_the_head_to_the_blas(heads, kernel_device):
    assert assert_same(*draw(heads, 2, MOST_CLASSES + 1, 4, kernel_device)) == 2


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_equal_heads_have_no_discrepancy_and_no_gradient(dtype, kernel_device):
    tensors, _ = draw(1, 3, 31, 40, kernel_device, dtype)
    twins = [x.detach().clone() for x in tensors]
    loss = fused(tensors + twins, None)
    assert not any(x.any() for x in (loss, *torch.autograd.grad(loss, tensors)))


@pytest.mark.parametrize("label", [-1, 4, 2**32 + 1])
def test_a_label_that_is_no_class_gives_nan(label, kernel_device):
    tensors, labels = draw(1, 3, 4, 6, kernel_device)
    labels[1] = label
    assert fused(tensors, labels).isnan()


@pytest.mark.parametrize("heads", [1, 2])
def test_nan_features_give_nan(heads, kernel_device):
    tensors, labels = draw(heads, 3, 4, 6, kernel_device)
    tensors[0].detach()[1, 2] = torch.nan
    assert fused(tensors, labels).isnan()


def test_labels_of_another_length_are_refused(kernel_device):
    tensors, labels = draw(1, 3, 4, 6, kernel_device)
    with pytest.raises(ValueError, match="target must have shape"):
        fused(tensors, labels[:2])


@pytest.mark.parametrize(("heads", "wanted"), [(1, [0]), (1, [1]), (2, [0, 2]), (2, [1, 3]), (2, [3])])
def test_only_the_gradients_that_backward_asks_for_are_computed(heads, wanted, kernel_device):
    tensors, labels = draw(heads, 3, 4, 6, kernel_device)
    inputs, loss = [tensors[index] for index in wanted], fused(tensors, labels)
    with record_launches() as launches:
        loss.backward(inputs=inputs)
    written = [dict(zip(each.kernel.arg_names, each.args, strict=False)) for each in launches]
    assert sum(args[name] is not None for args in written for name in ("hidden_grad", "weight_grad")) == len(
        wanted
    )
    expected = torch.autograd.grad(plain(tensors, labels), inputs)
    torch.testing.assert_close([x.grad for x in inputs], list(expected), rtol=0, atol=1e-13)


def test_on_a_cpu_they_are_the_plain_lines_bit_for_bit(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    torch.manual_seed(0)
    first, second, x, y = Head(9, 5), Head(9, 5), torch.randn(6, 9, requires_grad=True), torch.arange(6) % 5
    leaves = x, *first.parameters(), *second.parameters()
    for pair in (
        (head_cross_entropy(first, x, y), cross_entropy(first(x), y)),
        (head_discrepancy(first, second, x), discrepancy(first(x), second(x))),
    ):
        outcomes = [(loss, *torch.autograd.grad(loss, leaves, materialize_grads=True)) for loss in pair]
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_hook_on_a_head_is_not_skipped(kernel_device):
    head, x = Head(9, 5).to(kernel_device), torch.randn(2, 9, device=kernel_device)
    head.register_forward_hook(lambda _, __, logits: logits * 0)
    loss = head_cross_entropy(head, x, torch.arange(2, device=kernel_device))
    assert loss.exp().item() == pytest.approx(5)
