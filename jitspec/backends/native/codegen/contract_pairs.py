"""The outer form for a tile that is one vector wide, with two terms of each sum in one broadcast.

Such a tile loads one element for each multiply-add, and so waits for loads. Here a load brings two
neighbouring terms. The vector operand is interleaved to match, so each row has two vectors of sums.
"""

from __future__ import annotations

import itertools
import math

import torch

from ....core.tensor_spec import contiguous_strides
from ..ir.expressions import fma
from .contract_emitter import MAX_CHAIN, ContractEmitter
from .contract_panels import with_panels
from .contract_plan import Cell, ContractSpec
from .contract_stores import Lanes
from .text import Index
from .vectors import Access, Kernel, Vector

LANES = 16  # It was measured with AVX-512 and float32. With narrower vectors, tiles are seldom one wide.
GROUP = 4  # lanes within which a shuffle is cheapest
ROWS = 8  # of a tile
MAX_OVERLAP = 0.1  # of the rows, which a last tile computes again. Pairs gain little more than that.
MIN_TERMS = 64  # that repay adding up the pairs
MAX_TAPS = 7  # that are written out
# One of these can run beside the sums. A longer chain holds them up: `mish` took a quarter longer.
SHORT_FUNCTIONS = ("tabulated_ndtr", "sigmoid", "tanh", "exp", "expm1")
NO_TILE = -1


def in_pairs(kernel: ContractSpec) -> ContractSpec | None:
    """The same contraction for `PairEmitter`, if its dimensions are rows, the vector's and terms.

    In a convolution, the terms are two dimensions: channels and taps.
    """
    tiling, (out, a, b, *_) = kernel.tiling, kernel.accesses
    if len(kernel.shape) not in (3, 4) or kernel.sizes or (tiling.vector, tiling.lanes) != (1, LANES):
        return None
    rows, _, *terms = kernel.shape
    is_matmul = out.strides[1] == 1 and not any((*out.strides[2:], a.strides[1], b.strides[0]))
    has_pairs = a.strides[2:] == contiguous_strides(terms) and terms[0] % 2 == 0
    if not (is_matmul and has_pairs and b.strides[1] == 1 and a.dtype is b.dtype is torch.float32):
        return None
    fits = rows >= ROWS and -rows % ROWS <= MAX_OVERLAP * rows and tiling.counts[1] == 1
    if not fits or math.prod(terms) < MIN_TERMS or math.prod(terms[1:]) > MAX_TAPS or with_panels(kernel):
        return None
    return kernel._replace(tiling=tiling._replace(counts=(ROWS, 1, 2, 1)[: len(kernel.shape)]))


def overlaps_epilogue(kernel: ContractSpec) -> bool:
    """Whether it is for `OverlappingEmitter`, which neither prefetches nor starts a sum afresh."""
    functions = kernel.epilogue.functions if kernel.epilogue else []
    is_short = len(functions) == 1 and functions[0] in SHORT_FUNCTIONS
    _, _, terms, *taps = kernel.shape
    return is_short and not taps and not kernel.tiling.streams and terms <= 2 * MAX_CHAIN


class PairEmitter(ContractEmitter):
    def _sum(self, starts: dict[Access, str], indices: dict[int, Index], totals: list[str]) -> list[str]:
        """The taps of two channels are written out, since a pair may lie across both."""
        if not indices:
            return super()._sum(starts, indices, totals)
        return self._multiply(starts, indices, totals, self.filled)

    def _multiply(
        self, starts: dict[Access, str], indices: dict[int, Index], totals: list[str], count: int
    ) -> list[str]:
        code, rank = self.code, len(self.shape)
        here = [indices.get(dim, 0) for dim in range(rank)]
        a, b = (code.address(access, here, starts[access]) for access in (self.a, self.b))
        terms = itertools.product(range(2), *map(range, self.shape[3:]))
        pointers = [code.address(self.b, [0, 0, *term], b) for term in terms]
        for term in range(0, len(pointers), 2):
            totals = self._add_pair(code.at(a, term, "float"), pointers[term : term + 2], totals)
        return totals

    def _add_pair(self, a: str, pointers: list[str], totals: list[str]) -> list[str]:
        code, results = self.code, []
        first, second = (code.read(pointer, self.b.dtype, 1, self.filled, LANES) for pointer in pointers)
        halves = [code.shuffle(first, second, _interleaved(half)) for half in (0, 1)]
        for row in range(ROWS):
            pointer = code.at(a, row * self.a.strides[0], "float")
            pair = code.read(pointer, torch.float64)  # both terms, as one lane
            factor = code.pure(f"bitcast {code.widen(pair, LANES // 2)} to {self.zero.type}")
            for half, total in zip(halves, totals[2 * row : 2 * row + 2], strict=True):
                terms = (self.zero._replace(name=name).expr for name in (factor, half.name, total))
                results.append(code.evaluate(fma(*terms)).name)
        return results

    def _finish_outer(self, totals: dict[Cell, Vector], corner: list[Index]) -> None:
        super()._finish_outer(self._pairs_added(totals), corner)

    def _pairs_added(self, totals: dict[Cell, Vector]) -> dict[Cell, Vector]:
        return {cell: self._add_pairs(pair, 1, GROUP) for cell, pair in self._grouped(totals, 2).items()}


class OverlappingEmitter(PairEmitter):
    """Takes each tile through the epilogue while the next one is summed, a row at a time.

    A function, such as gelu, is a long chain with few multiply-adds. On its own it leaves those units idle.
    """

    def __init__(self, kernel: ContractSpec, code: Kernel) -> None:
        super().__init__(kernel, code)
        self.waiting = code.stack(f"[{ROWS} x {self.zero.type}]")  # the sums of the tile before
        self.waiting_corner = code.stack("[2 x i64]")

    def run(self) -> None:
        self.code.store("i64", NO_TILE, self.waiting_corner)
        super().run()
        self.code.loop(0, ROWS, lambda row, _: self._finish_row(row))

    def _sum(self, starts: dict[Access, str], indices: dict[int, Index], totals: list[str]) -> list[str]:
        code, (steps,) = self.code, self.steps
        each = steps // ROWS

        def step(index: Index, totals: list[str]) -> list[str]:
            return self._multiply(starts, {2: code.linear([(index, 2)])}, totals, 2)

        def turn(row: Index, totals: list[str]) -> list[str]:
            with code.when(code.test("ne", code.load("i64", self.waiting_corner), NO_TILE)):
                self._finish_row(row)
            first = code.linear([(row, each)])
            return code.loop(first, code.linear([(first, 1)], each), step, self._typed(totals))

        totals = code.loop(0, ROWS, turn, self._typed(totals))
        return code.loop_if_any(ROWS * each, steps, step, self._typed(totals))

    def _finish_outer(self, totals: dict[Cell, Vector], corner: list[Index]) -> None:
        code = self.code
        for row, total in enumerate(self._pairs_added(totals).values()):
            code.write(total, code.at(self.waiting, row, total.type), total.dtype, 1, LANES)
        for dim in (0, 1):
            code.store("i64", corner[dim], self.waiting_corner, 8 * dim)

    def _finish_row(self, row: Index) -> None:
        code = self.code
        top, left = (code.load("i64", self.waiting_corner, 8 * dim) for dim in (0, 1))
        total = code.read(code.at(self.waiting, row, self.zero.type), self.zero.dtype, 1, LANES, LANES)
        self.stores.tile({(0, 0, 0): total}, [code.linear([(row, 1)], top), left, 0], Lanes(1, self.filled))


def _interleaved(half: int) -> list[int]:
    """The lanes of two vectors in turn, from one half of each group."""
    lanes = [lane for lane in range(LANES) if lane % GROUP // (GROUP // 2) == half]
    return [lane + LANES * vector for lane in lanes for vector in (0, 1)]
