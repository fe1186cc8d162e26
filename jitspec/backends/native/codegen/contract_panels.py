"""For many rows, a streamed weight is copied to the stack, a panel of columns at a time.

The constants come from measurements with float32 on x86, so other code has no panels.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ....core.sizes import is_symbolic, same
from .contract_emitter import ContractEmitter
from .contract_plan import ContractPlan, ContractSpec
from .text import Index
from .vectors import Access, Kernel

MAX_TERMS = 512  # of a sum, or of one part of it. The panel then takes 32 KiB with AVX2, and 64 with AVX-512.
STEP = 4  # terms that share the instructions which count and prefetch
BLOCK_GROWTH = 4  # Each block copies the weight again, and its rows are read slowly enough to come from L3.


class Panels(NamedTuple):
    tile: tuple[int, int]  # rows and vectors
    burst: int  # lines that a step prefetches
    fewest_rows_dot: int  # for which panels are faster than the dot form
    fewest_rows_outer: int


BY_LANES = {8: Panels((6, 2), 1, 56, 24), 16: Panels((8, 2), 4, 40, 12)}


def with_panels(kernel: ContractSpec) -> ContractSpec | None:
    """The same contraction for `PanelEmitter`, if its dimensions end in rows, columns and terms."""
    if not kernel.tiling.streams or len(kernel.shape) < 3:
        return None
    (*_, columns, terms), (out, a, b, *init) = kernel.shape, kernel.accesses
    weight, rows = (a, b) if same(a.strides[-3], 0) else (b, a)
    if is_symbolic((kernel.shape[:-3], columns, terms, weight.strides, out.strides[-2:])):
        return None
    is_matmul = same((weight.strides[-3], rows.strides[-2], *out.strides[-2:]), (0, 0, 1, 0))
    lanes = kernel.tiling.lanes
    if not is_matmul or lanes not in BY_LANES or weight.dtype is not torch.float32:
        return None
    tile = BY_LANES[lanes].tile
    if columns < tile[1] * lanes or terms > MAX_TERMS or terms % lanes:
        return None
    rank = len(kernel.shape)
    tiling = kernel.tiling._replace(vector=rank - 2, counts=(*[1] * (rank - 3), *tile, 1))
    panels = kernel._replace(accesses=(out, rows, weight, *init), tiling=tiling)
    plan = ContractPlan(panels)
    return panels if plan.larger is weight and plan.loops[-1] == rank - 3 and len(plan.sums) == 1 else None


class PanelEmitter(ContractEmitter):
    """The outer form, on a copy of the weight's columns that one block reads. The copy takes `b`'s place.

    It has no lanes to add up, and its loads neither cross lines nor compete for a few sets of the cache.
    """

    def __init__(self, kernel: ContractSpec, code: Kernel, launched: int) -> None:
        """`launched` is the number of tasks that threads share, which is that of the other form."""
        super().__init__(kernel, code)
        self.launched, self.width = launched, self.spans[-2]
        self.b = self.larger._replace(strides=(*[0] * (len(self.shape) - 2), 1, self.width), operand=-1)
        self.offsets = {access: self._offsets(access) for access in (self.a, self.b)}
        self.panel = code.stack(f"[{self.shape[-1]} x <{self.width} x float>]")
        self.spans[-1], self.steps = STEP, [self.shape[-1] // STEP]
        self.chains = [chain and chain // STEP for chain in self.chains]

    def _places(self, dim: int) -> list[int]:
        """There are more rows and columns than one tile has, so no cell moves back."""
        return [i * self.units[dim] for i in range(self.counts[dim])]

    @property
    def _burst(self) -> int:
        return BY_LANES[self.lanes].burst

    def _block_tiles(self) -> int:
        return BLOCK_GROWTH * super()._block_tiles()

    def _share(self, tasks: int) -> tuple[Index, Index]:
        if not self.parallel:
            return 0, tasks
        code, launched = self.code, self.code.integer(self.launched)
        begin, end = (
            code.pure(f"udiv i64 {code.product([n, tasks])}, {launched}") for n in ("%begin", "%end")
        )
        return begin, end

    def _starts(self, corner: list[Index]) -> dict[Access, str]:
        starts = {access: self.code.address(access, corner) for access in (self.a, self.larger)}
        return starts | {self.b: self.panel}

    def _multiply(
        self, starts: dict[Access, str], indices: dict[int, Index], totals: list[str], count: int
    ) -> list[str]:
        ((dim, first),) = indices.items()
        for term in range(count):
            totals = super()._multiply(starts, {dim: self.code.linear([(first, 1)], term)}, totals, 1)
        return totals

    def _begin_block(self, outer: list[Index]) -> None:
        code, weight, lanes = self.code, self.larger, self.lanes
        start, leading = code.address(weight, self._corner([*outer, 0])), [0] * (len(self.shape) - 2)
        is_transposed = weight.strides[-2] != 1

        def place(access: Access, start: str, column: Index, term: Index, down: int, right: int) -> str:
            first = code.address(access, [*leading, column, term], start)
            return code.address(access, [*leading, right, down], first)

        def copy_square(indices: list[Index], _: list[str]) -> None:
            term, column = (code.linear([(index, lanes)]) for index in indices)
            steps = [(0, i) if is_transposed else (i, 0) for i in range(lanes)]
            sources = [place(weight, start, column, term, *step) for step in steps]
            square = [code.read(source, weight.dtype, 1, lanes, lanes) for source in sources]
            for i, vector in enumerate(code.transpose(square) if is_transposed else square):
                code.write(vector, place(self.b, self.panel, column, term, i, 0), weight.dtype, 1, lanes)

        code.nest([self.shape[-1] // lanes, self.counts[-2]], copy_square)
