import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.resources import SHARED_MEMORY_LIMIT, TARGETS, compile_in_subprocess
from fastecb.data_pipeline.backends.geometry import square_edits
from fastecb.data_pipeline.batch import ViewFormat
from fastecb.data_pipeline.images.augment import apply_operation
from fastecb.data_pipeline.plan import MAGNITUDES, Distortions
from fastecb.kernels.augment import reference
from fastecb.kernels.augment.crop import crop_views
from fastecb.kernels.augment.edit import edit_squares
from fastecb.kernels.augment.operations import EDIT_FIELDS, WINDOW_FIELDS, Operation
from fastecb.kernels.launch import record_launches

# Neither a multiple of a block nor within one.
SIDE = 73


def awkward_squares(side):
    """Noise, a narrow range of levels, a picture that is mostly white, and a flat one."""
    generator = np.random.default_rng(0)
    noise = generator.integers(256, size=(side, side, 3))
    mostly_white = np.where(generator.random((side, side, 1)) < 0.8, 255, noise)
    flat = np.broadcast_to([0, 90, 255], noise.shape)
    return np.stack([noise, noise // 5 + (30, 90, 150), mostly_white, flat]).astype(np.uint8)


def draw_edits(operations, sizes, side, seed):
    low, high = np.array([MAGNITUDES.get(operation, (0, 0)) for operation in Operation]).T
    magnitudes = np.random.default_rng(seed).uniform(low[operations], high[operations])
    drawn = Distortions(operations, magnitudes, None)
    return magnitudes, torch.from_numpy(square_edits(drawn, sizes, side))


@pytest.mark.parametrize("operation", Operation, ids=lambda operation: operation.name)
def test_each_operation_is_pillows(operation, kernel_device):
    squares = awkward_squares(SIDE)
    magnitudes, edits = draw_edits(np.full((4, 1), operation), np.full((4, 2), SIDE), SIDE, seed=operation)
    inputs = (torch.from_numpy(squares), torch.arange(4), edits)
    edited = edit_squares(*(tensor.to(kernel_device) for tensor in inputs)).cpu().numpy()
    for ours, square, (magnitude,) in zip(edited, squares, magnitudes, strict=True):
        theirs = np.asarray(apply_operation(Image.fromarray(square), operation, magnitude))
        close = (np.abs(ours.astype(int) - theirs) <= 1).all(axis=2)
        assert close.mean() >= (0.99 if operation >= Operation.ROTATE else 1)


@pytest.mark.parametrize("side", [2, 16, SIDE, pytest.param(256, marks=pytest.mark.gpu)])
def test_chains_equal_the_reference(side, kernel_device):
    generator = np.random.default_rng(side)
    operations = generator.permutation(np.arange(30) % len(Operation)).reshape(10, 3)
    sizes = np.vstack([[[20000, 1], [1, 20000]], generator.integers(20, 900, size=(8, 2))])
    _, edits = draw_edits(operations, sizes, side, seed=1)
    squares, numbers = (
        torch.from_numpy(awkward_squares(side)),
        torch.from_numpy(generator.integers(4, size=10)),
    )
    expected = squares.new_empty(10, side, side, 3)
    reference.edit_squares(squares, numbers, edits, expected)

    inputs = [tensor.to(kernel_device, copy=True) for tensor in (squares, numbers, edits)]
    assert torch.equal(edit_squares(*inputs).cpu(), expected)
    assert torch.equal(inputs[0].cpu(), squares)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_crops_equal_the_reference(dtype, kernel_device):
    generator, size = np.random.default_rng(2), 64
    corners = generator.integers(SIDE, size=(8, 2))
    windows = np.hstack(
        [
            generator.integers([4, 2, SIDE - size + 1, SIDE - size + 1], size=(8, 4)),
            corners,
            corners + generator.integers(40, size=(8, 2)),
        ]
    )
    made = []
    for crop, device in ((crop_views, kernel_device), (reference.crop_views, torch.device("cpu"))):
        view_format = ViewFormat(size, device, dtype)
        made.append(view_format.zeros(8))
        squares = torch.from_numpy(awkward_squares(SIDE)).to(device)
        crop(squares, torch.from_numpy(windows).to(device), view_format.levels(), made[-1])
    assert torch.equal(made[0].cpu(), made[1])


@pytest.mark.gpu
def test_a_square_past_four_gigabytes_is_reached():
    view_format = ViewFormat(224, torch.device("cuda"), torch.float32)
    small = torch.from_numpy(awkward_squares(256)[:1]).cuda()
    large = small.new_zeros(22_000, 256, 256, 3)
    large[-1] = small[0]
    _, edits = draw_edits(np.array([[Operation.EQUALIZE]]), np.array([[256, 256]]), 256, seed=0)
    made = []
    for squares in (small, large):
        windows = torch.tensor([[len(squares) - 1, 0, 0, 0, 0, 0, 0, 0]], device="cuda")
        out = view_format.zeros(1)
        crop_views(squares, windows, view_format.levels(), out)
        made.append((out, edit_squares(squares, windows[:, 0], edits.cuda())))
    torch.testing.assert_close(*made, rtol=0, atol=0)


def launch_strong_views():
    view_format = ViewFormat(224, torch.device("meta"), torch.bfloat16)
    squares = torch.empty(100, 256, 256, 3, dtype=torch.uint8, device="meta")
    table = squares.new_empty(32, dtype=torch.int64)
    edited = edit_squares(squares, table, table.new_empty(32, 3, EDIT_FIELDS))
    crop_views(edited, table.new_empty(32, WINDOW_FIELDS), view_format.levels(), view_format.zeros(32))


def test_strong_views_are_seven_launches():
    with record_launches() as launches:
        launch_strong_views()
    assert len(launches) == 7


@pytest.mark.slow
def test_the_kernels_compile_for_every_target():
    compiled = compile_in_subprocess("tests.kernels.augment.test_augment:launch_strong_views")
    kernels = ("_curve_kernel", "_edit_kernel", "_crop_kernel")
    assert {(item.kernel, item.target) for item in compiled} == {(k, t) for k in kernels for t in TARGETS}
    assert all(item.spill_bytes == 0 and item.shared_bytes <= SHARED_MEMORY_LIMIT for item in compiled)
