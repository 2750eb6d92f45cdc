"""How the update kernels find a block's gradients: in one flat buffer, or wherever backward left them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

BLOCK = 2048
# Tensor cores want each matrix to start on a 128-byte boundary.
ALIGNMENT = 64
# Their addresses are the kernel's arguments, which may take 4 KB in all.
MOST_SCATTERED = 448


class Scattered(NamedTuple):
    """Each parameter's gradient, contiguous in the flat buffer's order, and their `block_table`.

    As arguments the addresses need no upload: a graph keeps them, and an eager step passes its own.
    """

    tensors: tuple[torch.Tensor, ...]
    blocks: torch.Tensor


Gradients = torch.Tensor | Scattered


def block_table(starts: Sequence[int], sizes: Sequence[int], device: torch.device) -> torch.Tensor:
    """For each program: its parameter, its place there and in the flat buffer, and its number of elements.

    Parameters start on multiples of `ALIGNMENT`, with zeros between them.
    """
    rows = [
        (number, offset, start + offset, min(BLOCK, size - offset))
        for number, (start, size) in enumerate(zip(starts, sizes, strict=True))
        for offset in range(0, size, BLOCK)
    ]
    rows.sort(key=lambda row: -row[3])  # short blocks last, where they fill the final wave
    return torch.tensor(rows, dtype=torch.int64).to(device)


def gradient_arguments(
    grads: Gradients,
) -> tuple[int, torch.Tensor | tuple[torch.Tensor, ...], torch.Tensor | None]:
    """The number of programs, and the first arguments of `load_block`."""
    if isinstance(grads, Scattered):
        return len(grads.blocks), grads.tensors, grads.blocks
    return triton.cdiv(len(grads), BLOCK), grads, None


@triton.jit
def _find(
    tensors: tl.tuple, number: tl.tensor, FIRST: tl.constexpr, STOP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """That tensor's address and whether it is bf16, by bisection: arguments cannot be indexed."""
    if STOP - FIRST == 1:
        address = tensors[FIRST].to(tl.int64)
        is_low = tl.full((), tensors[FIRST].dtype.element_ty == tl.bfloat16, tl.int1)
    elif number < (FIRST + STOP) // 2:
        address, is_low = _find(tensors, number, FIRST, (FIRST + STOP) // 2)
    else:
        address, is_low = _find(tensors, number, (FIRST + STOP) // 2, STOP)
    return address, is_low


@triton.jit
def _load(
    address: tl.tensor, offset: tl.tensor, size: tl.tensor, KIND: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    pointer, place = address.to(tl.pointer_type(KIND)), tl.arange(0, BLOCK)
    if (size == BLOCK) & (address % 16 == 0):  # which lets the loads be wide
        values = tl.load(tl.multiple_of(pointer + offset, 16) + place)
    else:
        values = tl.load(pointer + offset + place, place < size, 0)
    return values


@triton.jit
def load_block(
    grads: tl.tensor, blocks: tl.tensor, size: tl.tensor, ACC: tl.constexpr,
    BLOCK: tl.constexpr, ALIGNMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """This program's indices in the flat buffers, their mask, and their gradients."""
    if blocks is None:
        index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        mask = index < size
        grad = tl.load(grads + index, mask)
    else:
        row = blocks + 4 * tl.program_id(0)
        offset, own_size = tl.load(row + 1), tl.load(row + 3).to(tl.int32)
        index = tl.multiple_of(tl.load(row + 2), ALIGNMENT) + tl.arange(0, BLOCK)
        mask = tl.arange(0, BLOCK) < (own_size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        address, is_low = _find(grads, tl.load(row).to(tl.int32), 0, len(grads))
        if is_low:
            grad = _load(address, offset, own_size, tl.bfloat16, BLOCK).to(ACC)
        else:
            grad = _load(address, offset, own_size, ACC, BLOCK)
    return index, mask, grad
