"""One test for each fault that fused losses are known to have."""

import math

import pytest
import torch

from benchmarks.loss_cases import loss_of, trained
from fastecb import kernels
from fastecb.kernels import reference
from fastecb.kernels.losses import head
from tests.kernels.losses.loss_checks import (
    HEAD,
    PSEUDO_LABEL_LOSSES,
    assert_same,
    check_against_reference,
    every_loss,
    inputs_for,
    outputs_of,
    quiet_interpreter,
    remake,
)

# On a GPU nearly every case compiles kernels of its own.
pytestmark = [quiet_interpreter, *[pytest.mark.slow] * torch.cuda.is_available()]
ROW_LOSSES = ["cross_entropy", "pseudo_label_loss", "discrepancy", "entropy", "consistency_loss"]
both_pseudo_label_losses = pytest.mark.parametrize("loss", PSEUDO_LABEL_LOSSES)


def matrices(inputs):
    """The floating-point inputs, detached so that a test can write to them."""
    return [value.detach() for value in inputs if torch.is_tensor(value) and value.is_floating_point()]


@every_loss
def test_inputs_survive_and_backward_can_run_twice(loss, kernel_device):
    inputs = inputs_for(loss, kernel_device)
    before = [matrix.clone() for matrix in matrices(inputs)]
    value = loss_of(getattr(kernels, loss)(*inputs))
    first = torch.autograd.grad(value, trained(inputs), retain_graph=True)
    second = torch.autograd.grad(value, trained(inputs))
    assert all(map(torch.equal, [*matrices(inputs), *first], [*before, *second]))
    assert_same(second, outputs_of(getattr(reference, loss), inputs)[-len(second) :])


VIEWS = {
    "row slice": lambda x: x.repeat_interleave(2, 0)[1::2],
    "column slice": lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :],
    "transpose": lambda x: x.t().contiguous().t(),
    "expanded row": lambda x: x[1:2].expand_as(x),
}


@every_loss
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_the_same_as_its_copy(loss, view, kernel_device):
    views = [remake(value, VIEWS[view]) for value in inputs_for(loss, kernel_device)]
    if view == "expanded row" and loss == HEAD:
        views[1], views[3] = inputs_for(loss, kernel_device)[1:4:2]  # equal classes would leave no gradient
    copies = [remake(value, torch.Tensor.contiguous) for value in views]
    assert not views[0].is_contiguous()
    assert_same(outputs_of(getattr(kernels, loss), views), outputs_of(getattr(kernels, loss), copies))


@every_loss
@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)])
def test_offsets_beyond_32_bits(loss, strides, kernel_device, tmp_path):
    size = 2**31 + 64
    if kernel_device.type == "cpu":  # a sparse file: only the pages that are touched exist
        memory = torch.from_file(str(tmp_path / "memory"), shared=True, size=size, dtype=torch.float16)
        (tmp_path / "memory").unlink()
    else:
        memory = torch.empty(size, dtype=torch.float16, device=kernel_device)
    inputs = inputs_for(loss, kernel_device, rows=3, classes=3, dtype=torch.float16, width=3)
    for index, matrix in enumerate(matrices(inputs)):
        far = memory.as_strided((3, 3), strides, 8 * index).copy_(matrix)
        inputs[index] = far.detach().requires_grad_(inputs[index].requires_grad)
    check_against_reference(loss, inputs)


@pytest.fixture
def new_memory_holds_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@both_pseudo_label_losses
@pytest.mark.usefixtures("new_memory_holds_nan")
def test_dropped_rows_get_zero_gradient_whatever_they_hold(loss, kernel_device):
    inputs = inputs_for(loss, kernel_device)
    dropped = ~getattr(reference, loss)(*inputs).mask
    assert 0 < dropped.sum() < len(dropped)
    inputs[0].detach()[dropped] = math.nan
    assert not check_against_reference(loss, inputs)[4][dropped].any()


@pytest.mark.usefixtures("new_memory_holds_nan")
def test_rows_of_weight_zero_are_ignored_whatever_they_hold(kernel_device):
    logits, target = inputs_for("cross_entropy", kernel_device)
    weight = torch.arange(9, device=kernel_device) >= 2
    logits.detach()[0], target[1] = math.nan, -100
    _, grad = check_against_reference("cross_entropy", [logits, target], weight=weight)
    assert not grad[:2].any()


@both_pseudo_label_losses
def test_no_row_passes_the_threshold(loss, kernel_device):
    inputs = [*inputs_for(loss, kernel_device)[:-1], 1.0]
    value, mask, _, _, *grads = check_against_reference(loss, inputs, temperature=5.0)
    assert not any(tensor.any() for tensor in (value, mask, *grads))


@every_loss
@pytest.mark.usefixtures("new_memory_holds_nan")
def test_no_rows_at_all(loss, kernel_device):
    outputs = check_against_reference(loss, inputs_for(loss, kernel_device, rows=0))
    assert not any(tensor.any() for tensor in outputs)


@both_pseudo_label_losses
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_confidence_equal_to_the_threshold_and_tied_logits(loss, strict, dtype, kernel_device):
    inputs = inputs_for(loss, kernel_device, dtype=dtype)
    tied = [3, 4, 15, 16, 30]
    if loss == HEAD:
        inputs[2].fill_(1)
        inputs[3].fill_(-20)[tied] = 0
    else:
        inputs[1].fill_(-math.inf)[:, tied] = 2.5
    _, mask, labels, *_ = check_against_reference(loss, [*inputs[:-1], 0.2], strict=strict)
    assert mask.tolist() == [not strict] * 9
    assert labels.tolist() == [3] * 9


def test_the_first_index_wins_across_chunks_and_after_a_banned_chunk(kernel_device):
    student, teacher, _ = inputs_for("pseudo_label_loss", kernel_device, rows=3, classes=50_000)
    teacher[:, :5000], teacher[:, [6000, 6001, 40_000]] = -math.inf, 40
    assert check_against_reference("pseudo_label_loss", [student, teacher, 0.3])[2].tolist() == [6000] * 3


@pytest.mark.parametrize("loss", ROW_LOSSES)
def test_huge_logits_and_banned_classes(loss, kernel_device):
    inputs = inputs_for(loss, kernel_device)
    for matrix in matrices(inputs):
        matrix[:3] += 1e4
        matrix[3:5] *= 1e3
        matrix[:, 0] = -math.inf
    if loss == "cross_entropy":
        inputs[1].clamp_(min=1)
    assert all(output.isfinite().all() for output in check_against_reference(loss, inputs))


def test_a_soft_target_that_leaves_a_banned_class_empty(kernel_device):
    logits, scores = inputs_for("discrepancy", kernel_device)
    logits.detach()[:, 0] = scores.detach()[:, 0] = -math.inf
    assert check_against_reference("cross_entropy", [logits, scores.detach().softmax(1)])[0].isfinite()


@every_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(loss, dtype, kernel_device):
    check_against_reference(loss, inputs_for(loss, kernel_device, dtype=dtype), upstream=1024.0)


@every_loss
def test_nan_in_a_kept_row_makes_the_loss_nan(loss, kernel_device):
    inputs = inputs_for(loss, kernel_device)
    inputs[0].detach()[4, 7] = math.nan
    if loss in PSEUDO_LABEL_LOSSES:
        inputs[-1] = 0.0
    assert loss_of(getattr(kernels, loss)(*inputs)).isnan()


@both_pseudo_label_losses
def test_a_teacher_with_no_softmax_drops_its_row_and_shows_nan_confidence(loss, kernel_device):
    inputs = inputs_for(loss, kernel_device)
    teacher = inputs[2 if loss == HEAD else 1]
    teacher[0, 5], teacher[1, 5], teacher[2] = math.nan, math.inf, -math.inf
    _, mask, _, confidence, *_ = check_against_reference(loss, [*inputs[:-1], 0.0], equal_nan=True)
    assert confidence.isnan().tolist() == (~mask).tolist() == [True] * 3 + [False] * 6


@every_loss
@pytest.mark.parametrize("classes", [1, 31, 126, 345, 1000, pytest.param(50_000, marks=pytest.mark.slow)])
def test_every_number_of_classes(loss, classes, kernel_device, monkeypatch):
    # Over the head's real tiles, the interpreter would take a minute.
    if kernel_device.type == "cpu" and classes == 50_000:
        wide = {"ROWS": 4, "CLASSES": 4096, "STEP": 16, "DOT": False}
        monkeypatch.setitem(head._LOGIT_TILES, "small", wide)
        monkeypatch.setitem(head._GRADIENT_TILES, "small", {"ROWS": 1024, "COLUMNS": 16, "STEP": 1024})
    inputs = inputs_for(loss, kernel_device, rows=3, classes=classes, width=16)
    if loss in PSEUDO_LABEL_LOSSES:
        inputs[-1] = 0.0
    check_against_reference(loss, inputs, **({"p": 2} if loss == "discrepancy" else {}))


@pytest.mark.parametrize("classes", [1, 31, 126, 345, 1000, pytest.param(50_000, marks=pytest.mark.slow)])
def test_every_number_of_classes_in_the_absolute_discrepancy(classes, kernel_device):
    """In float64: on peaked rows its gradient cancels, and the float32 reference itself is off by 1e-3."""
    check_against_reference(
        "discrepancy", inputs_for("discrepancy", kernel_device, 3, classes, torch.float64)
    )


@every_loss
def test_a_scaled_loss_under_autocast(loss, kernel_device):
    inputs = inputs_for(loss, kernel_device)
    inputs[0] = remake(inputs[0], torch.Tensor.bfloat16)
    with torch.autocast(kernel_device.type, torch.bfloat16):
        ours, theirs = (getattr(module, loss)(*inputs) for module in (kernels, reference))
    assert_same(*(outputs_of(lambda *_, result=result: result, inputs, 65536.0) for result in (ours, theirs)))


@pytest.mark.slow
@every_loss
def test_compiles_to_one_graph(loss, kernel_device):
    inputs, function = inputs_for(loss, kernel_device), getattr(kernels, loss)
    backend = "inductor" if kernel_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    assert all(map(torch.equal, outputs_of(compiled, inputs, 3.0), outputs_of(function, inputs, 3.0)))


@pytest.mark.slow
def test_compiles_with_dynamic_shapes_and_tensor_options(kernel_device):
    def total(student, teacher, thresholds):
        result = kernels.pseudo_label_loss(student, teacher, thresholds, temperature=0.5)
        return result.loss + kernels.cross_entropy(student, teacher.softmax(1), weight=result.confidence)

    compiled = torch.compile(total, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (9, 5):
        student, teacher, _ = inputs_for("pseudo_label_loss", kernel_device, rows)
        inputs = [student, teacher, torch.linspace(0.5, 1, 31, device=kernel_device)]
        assert_same(outputs_of(compiled, inputs), outputs_of(total, inputs))


@every_loss
def test_cpu_tensors_compile_to_one_graph(loss):
    inputs, function = inputs_for(loss, "cpu"), getattr(kernels, loss)
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    assert_same(outputs_of(compiled, inputs), outputs_of(function, inputs))


@pytest.mark.parametrize("label", [-1, -100, 31, 2**32 + 1, 2**60])
def test_a_label_outside_the_classes_makes_the_loss_nan(label, kernel_device):
    logits, target = inputs_for("cross_entropy", kernel_device)
    target[2] = label
    value, grad = outputs_of(kernels.cross_entropy, [logits, target])
    assert value.isnan()
    assert grad.isnan().any(1).tolist() == [row == 2 for row in range(9)]


@both_pseudo_label_losses
def test_a_threshold_tensor_out_of_range_makes_the_loss_nan(loss, kernel_device):
    inputs = [*inputs_for(loss, kernel_device)[:-1], torch.tensor(60.0, device=kernel_device)]
    assert getattr(kernels, loss)(*inputs).loss.isnan()


def test_a_second_derivative_is_refused_rather_than_wrong(kernel_device):
    (logits,) = inputs_for("entropy", kernel_device)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(kernels.entropy(logits), logits, create_graph=True)
