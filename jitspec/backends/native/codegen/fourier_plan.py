"""What a `Fourier` statement's kernel depends on, how it splits a row, and its table of twiddle factors."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from ..ir.statements import FourierPlan
from . import butterflies
from .target import Target, lanes_for
from .vectors import Access

# The rows of the table, each with real and then imaginary parts. With w = exp(-2j * pi / length):
ROOTS = 0  # w ** k
GRID = 1  # w ** (row * column), between the two steps of a split row
UNTANGLE = 2  # between the transform of a real signal and that of its even and odd samples


class Signal(NamedTuple):
    """How a kernel addresses a complex operand. The transform runs along the last stride."""

    real: Access
    imag: Access
    is_interleaved: bool
    is_transposed: bool  # lanes run along the batch, but it is contiguous along the transform


class FourierSpec(NamedTuple):
    """Sizes and strides that vary are stand-ins."""

    batch: tuple[int, ...]
    length: int
    source: Signal
    result: Signal
    inverse: bool
    is_real: bool
    is_scaled: bool
    plan: FourierPlan
    max_radix: int
    sizes: int
    parallel: bool


def max_radix(target: Target) -> int:
    """A butterfly takes two registers for each element. A few spills cost less than another pass."""
    return 16 if target.registers >= 32 else 8


@functools.lru_cache(maxsize=256)
def split_row(length: int, dtype: torch.dtype, target: Target) -> FourierPlan:
    """The cheapest matrix to read one row as."""

    def cost(plan: FourierPlan) -> float:
        rows, columns, lanes = plan.rows, length // plan.rows, plan.lanes
        across, down = -(-columns // lanes), -(-rows // lanes)
        first, second = (butterflies.cost(butterflies.radices(n, max_radix(target))) for n in (rows, columns))
        tile = 2 * lanes * (2 + math.log2(lanes))
        return (
            across * rows * (first + butterflies.PASS_COST) + down * columns * second + across * down * tile
        )

    most = target.vector_bytes // dtype.itemsize
    options = [
        FourierPlan(None, rows, lanes_for(side, most))
        for rows in range(1, length + 1)
        if length % rows == 0
        for side in (rows, length // rows)
    ]
    return min(options, key=lambda plan: (cost(plan), plan.rows % 2, abs(plan.rows**2 - length)))


@functools.lru_cache(maxsize=64)
def twiddles(length: int, rows: int, inverse: bool, dtype: torch.dtype) -> torch.Tensor:
    """A table of shape (3, 2, length). Only `UNTANGLE` depends on the direction."""

    def roots(steps: np.ndarray, count: int) -> np.ndarray:
        return np.exp(-2j * np.pi * steps / count)

    k = np.arange(length)
    untangle = -1j * roots(k, 2 * length)
    grid = np.outer(np.arange(rows), np.arange(length // rows)).ravel()
    table = np.stack([roots(k, length), roots(grid, length), untangle.conj() if inverse else untangle])
    parts = np.stack([table.real, table.imag], axis=1)
    parts[np.abs(parts) < 1e-14] = 0  # at right angles
    return torch.tensor(parts, dtype=dtype, device="cpu")
