"""The outer form for a tile that is one vector wide, with two terms of each sum in one broadcast.

Such a tile loads one element for each multiply-add, and so waits for loads. Here a load brings two
neighbouring terms. The vector operand is interleaved to match, so each row has two vectors of sums.
"""

from __future__ import annotations

import torch

from ..ir.expressions import fma
from .contract_emitter import ContractEmitter
from .contract_panels import with_panels
from .contract_plan import Cell, ContractSpec
from .text import Index
from .vectors import Access, Vector

LANES = 16  # It was measured with AVX-512 and float32. With narrower vectors, tiles are seldom one wide.
GROUP = 4  # lanes within which a shuffle is cheapest
ROWS = 8  # of a tile
MIN_TERMS = 64  # that repay adding up the pairs


def in_pairs(kernel: ContractSpec) -> ContractSpec | None:
    """The same contraction for `PairEmitter`, if its dimensions are rows, the vector's and terms."""
    tiling, (_, a, b, *_) = kernel.tiling, kernel.accesses
    if len(kernel.shape) != 3 or kernel.sizes or (tiling.vector, tiling.lanes) != (1, LANES):
        return None
    rows, _, terms = kernel.shape
    is_matmul = kernel.accesses[0].strides[1:] == (1, 0) and a.strides[1:] == (0, 1) and not b.strides[0]
    fits = rows >= ROWS and tiling.counts[1] == 1 and terms >= MIN_TERMS and terms % 2 == 0
    if not (is_matmul and fits and a.dtype is b.dtype is torch.float32) or with_panels(kernel):
        return None
    return kernel._replace(tiling=tiling._replace(counts=(ROWS, 1, 2)))


class PairEmitter(ContractEmitter):
    def _multiply(
        self, starts: dict[Access, str], indices: dict[int, Index], totals: list[str], count: int
    ) -> list[str]:
        code, results = self.code, []
        a, b = (code.address(access, [0, 0, indices[2]], starts[access]) for access in (self.a, self.b))
        pointers = [code.address(self.b, [0, 0, term], b) for term in (0, 1)]
        first, second = (code.read(pointer, self.b.dtype, 1, self.filled, LANES) for pointer in pointers)
        halves = [code.shuffle(first, second, _interleaved(half)) for half in (0, 1)]
        for row in range(ROWS):
            pair = code.read(code.address(self.a, [row, 0, 0], a), torch.float64)  # both terms, as one lane
            factor = code.pure(f"bitcast {code.widen(pair, LANES // 2)} to {self.zero.type}")
            for half, total in zip(halves, totals[2 * row : 2 * row + 2], strict=True):
                terms = (self.zero._replace(name=name).expr for name in (factor, half.name, total))
                results.append(code.evaluate(fma(*terms)).name)
        return results

    def _finish_outer(self, totals: dict[Cell, Vector], corner: list[Index]) -> None:
        sums = {cell: self._add_pairs(pair, 1, GROUP) for cell, pair in self._grouped(totals, 2).items()}
        super()._finish_outer(sums, corner)


def _interleaved(half: int) -> list[int]:
    """The lanes of two vectors in turn, from one half of each group."""
    lanes = [lane for lane in range(LANES) if lane % GROUP // (GROUP // 2) == half]
    return [lane + LANES * vector for lane in lanes for vector in (0, 1)]
