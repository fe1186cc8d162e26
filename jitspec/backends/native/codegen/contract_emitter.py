"""Writes the loops of a `Contract`: a tile of sums held in registers, in the form that `tiling` chose.

A last tile that would stick out moves back, and computes some results again. If a dimension that varies is
shorter than a tile, the cells that would stick out move back too. So only a dimension that is shorter than a
vector needs masks.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ....core.sizes import is_symbolic, largest, same, smallest
from ..ir.expressions import constant, fma, working
from .contract_plan import Cell, ContractPlan, ContractSpec, count_parts, is_multiple
from .contract_stores import Lanes, Stores
from .target import FEW_ROWS, L1, L2, LINE, goes_back_and_forth, lanes_for, power_of_two_within
from .text import Index, Typed
from .vectors import TURN, Access, Kernel, Vector, stored_type

MAX_CHAIN = 256  # additions in a row before a sum starts afresh, which keeps the error as low as BLAS's
# For float32 with AVX2, where MKL halves a sum of over 192 terms. With 256, the largest error was over twice
# its own in one product of six.
MAX_NARROW_CHAIN = 128
# Multiply-adds written out when the innermost sum is short. It trades code size for loop overhead.
MAX_UNROLLED = 72
MAX_UNROLLED_ROW = 32  # vectors, in a tile of a few rows. A loop along them took up to 1.7 times as long.
ASCENDING_BYTES = L1 // 2  # of a run in a pass that goes backwards. A longer one would evict what comes next.

READ_INTO_L2 = ("i32", "0"), ("i32", "2"), ("i32", "1")  # for `llvm.prefetch`: a read, its locality, of data
READ_INTO_L1 = ("i32", "0"), ("i32", "3"), ("i32", "1")  # was faster with bursts
_FRACTION = 4  # bits of a `_Prefetch`'s numbers that are below one byte


class _Prefetch(NamedTuple):
    """How one tile fetches its share of what a later one will read."""

    start: str  # of the later tile
    done: Index  # bytes that the turns before have fetched
    pace: Index  # bytes for each step of the sum


class ContractEmitter(ContractPlan):
    def __init__(self, kernel: ContractSpec, code: Kernel, is_narrow: bool = False) -> None:
        super().__init__(kernel)
        self.code, self.stores = code, Stores(self, code)
        self.zero = code.widen(code.evaluate(constant(0, working(self.a.dtype))), self.lanes)
        self.lanes_in_128_bits = min(self.lanes, 16 // self.zero.dtype.itemsize)
        self.cells = list(itertools.product(*map(range, self.counts)))
        self.backwards: str | None = None
        self.ahead: _Prefetch | None = None  # for the current tile
        self.streamed = self._streamed()
        length = self.shape[self.vector]
        self.filled = length if is_narrow else self.lanes  # the lanes in use, in the outer form
        if type(length) is int:
            self.filled = min(length, self.lanes)
        self.offsets = {access: self._offsets(access) for access in (self.a, self.b)}
        # The steps of each summed dimension. What is left of the last one takes one more, with a mask.
        *outer, last = self.sums
        size, span = self.shape[last], self.spans[last]
        whole = size // span if type(size) is int or is_multiple(size, span) else (size - 1) // span
        self.steps = [*(self.shape[dim] // self.spans[dim] for dim in outer), whole]
        self.tail = size - whole * span
        self.chains = [self._chain(level) for level in range(len(self.sums))]

    def _offsets(self, access: Access) -> dict[Cell, int]:
        """How far into a tile each cell reads the operand."""
        distances = [
            [place * stride for place in places]
            for places, stride in zip(self.places, access.strides, strict=True)
        ]
        return dict(zip(self.cells, map(sum, itertools.product(*distances)), strict=True))

    def _chain(self, level: int) -> int | None:
        """After how many steps of this summed dimension the sums start afresh. None means never."""
        steps = self.steps[level:]
        if level and not is_symbolic(steps):
            return None
        is_narrow = self.a.dtype is torch.float32 and self.lanes * self.a.dtype.itemsize < LINE
        longest = MAX_NARROW_CHAIN if is_narrow and not self.is_dot else MAX_CHAIN
        chain = largest(1, longest // largest(1, math.prod(steps[1:])))
        is_short = not is_symbolic(steps) and steps[0] <= chain * 3 // 2
        return None if is_short else chain  # a short second chain is not worth its code

    # The loops over tiles

    def run(self) -> None:
        if self.has_blocks:
            return self._blocks()
        self._choose_direction()
        self.code.tasks(self.task_sizes, self._tile, self.parallel)

    def _choose_direction(self) -> None:
        """Go the other way than the last pass did, if that pays. Each call starts forwards."""
        code = self.code
        if not self.parallel and goes_back_and_forth(self.larger_bytes):
            turn = code.load("i64", "%context", TURN)
            code.store("i64", code.pure(f"xor i64 {turn}, 1"), "%context", TURN)
            self.backwards = code.test("ne", turn, 0)

    def _blocks(self) -> None:
        """Run this thread's tasks. Their indices are counted up, since a division can outlast a tile."""
        code, counts = self.code, [count for count in self.task_sizes if not same(count, 1)]
        chains = [chain for chain in self.chains if chain is not None]
        offsets = [offset for access in (self.a, self.b) for offset in self.offsets[access].values()]
        for size in (*counts, self.tiles[-1], *self.steps, *chains, *offsets):
            code.integer(size)  # once, ahead of the loops

        def task(_: Index, indices: list[str]) -> list[str]:
            moving = iter(indices)
            block, *outer = (0 if same(count, 1) else next(moving) for count in self.task_sizes)
            first = code.product([block, self.block])
            end = code.smaller(code.linear([(first, 1)], self.block), self.tiles[-1])
            pace = self._pace(code.linear([(first, -1)], end))
            self._begin_block(outer)

            def turn(index: Index, _: list[str]) -> None:
                self._tile([*outer, index], code.linear([(first, -1)], index), pace)

            code.loop(first, end, turn)
            return self._following(indices, counts)

        begin, end = self._share(math.prod(counts))
        rest, starts = str(begin), []
        for count in map(code.integer, reversed(counts[1:])):
            starts.append(code.pure(f"urem i64 {rest}, {count}"))
            rest = code.pure(f"udiv i64 {rest}, {count}")
        code.loop_if_any(begin, end, task, [("i64", index) for index in [rest, *starts[::-1]][: len(counts)]])

    def _share(self, tasks: int) -> tuple[Index, Index]:
        return ("%begin", "%end") if self.parallel else (0, tasks)

    def _begin_block(self, outer: list[Index]) -> None:
        """Prepare for the turns of the innermost loop, at these indices of the others."""

    def _following(self, indices: list[str], counts: list[int]) -> list[str]:
        code, following = self.code, []
        carry: Index = 1
        for index, count in reversed(list(zip(indices, counts, strict=True))):
            raised = code.linear([(carry, 1)], index)
            wraps = code.test("eq", raised, count)
            following.append(code.select(wraps, 0, raised))
            carry = code.select(wraps, 1, 0)
        return following[::-1]

    def _turned(self, index: Index, count: int) -> Index:
        """On a pass that goes backwards, runs of indices come in reverse. Each ascends, to be prefetched."""
        if self.backwards is None or count == 1:
            return index
        code, run = self.code, power_of_two_within(ASCENDING_BYTES * count // self.larger_bytes)
        within = code.pure(f"and i64 {index}, {run - 1}")
        done = code.linear([(index, 1), (within, -1)])  # by the runs before this one
        first = code.larger(code.linear([(done, -1)], count - run), 0)  # the last run may be shorter
        return code.select(self.backwards, code.linear([(first, 1), (within, 1)]), index)

    def _corner(self, indices: list[Index]) -> list[Index]:
        code = self.code
        corner: list[Index] = [0] * len(self.shape)
        for dim, index in zip(self.loops, indices, strict=True):
            corner[dim] = code.linear([(index, self.spans[dim])])
            if not is_multiple(self.shape[dim], self.spans[dim]):
                corner[dim] = code.smaller(corner[dim], largest(self.shape[dim] - self.spans[dim], 0))
        return corner

    def _starts(self, corner: list[Index]) -> dict[Access, str]:
        code, large = self.code, self.larger
        starts = {access: code.address(access, corner) for access in (self.a, self.b)}
        if self._reads_rows_once:
            # On Zen 5, loads from a base and an index came from L2 a third faster than from a moving pointer.
            elements = code.linear(list(zip(corner, large.strides, strict=True)))
            offset = code.opaque(code.product([elements, large.dtype.itemsize]))
            starts[large] = code.at(code.pointers[large.operand], offset)
        return starts

    @property
    def _reads_rows_once(self) -> bool:
        """Whether it is a matrix times a vector, or a batch of those, and each load takes a cache line."""
        fills_lines = self.is_dot and self.lanes * self.larger.dtype.itemsize >= LINE
        return fills_lines and not self.has_blocks and all(self.larger.strides)

    def _tile(self, indices: list[Index], turn: Index = 0, pace: Index = 0) -> None:
        corner = self._corner([self._turned(indices[0], self.tiles[0]), *indices[1:]])
        starts = self._starts(corner)
        self.ahead = self._ahead(starts[self.larger], turn, pace)
        sums = self._sum(starts, {}, [self.zero.name] * len(self.cells))
        totals = {cell: self.zero._replace(name=total) for cell, total in zip(self.cells, sums, strict=True)}
        if self.is_dot:
            self._finish_dot(totals, corner)
        else:
            self._finish_outer(totals, corner)

    # Prefetching. The turns of a block reuse one tile of a large operand, and only the first would wait for
    # memory. So they fetch the next tile meanwhile, at an even pace.

    def _streamed(self) -> int | None:
        """The dimension along which the next tile lies, if it is to be prefetched."""
        strides = self.larger.strides
        moving = [dim for dim in self.loops if strides[dim]]
        if not self.has_blocks or self.larger_bytes <= L2 or not moving or self.loops[-1] in moving:
            return None
        return moving[-1] if any(same(strides[dim], 1) for dim in (moving[-1], self.sums[-1])) else None

    @property
    def _burst(self) -> int:
        """Lines that a step fetches at once. If each vector fills a line, one would fall behind."""
        is_wide = self.larger.strides[self.vector] and self.lanes * self.larger.dtype.itemsize >= LINE
        return self.counts[self.streamed] if is_wide and self.streamed is not None else 1

    def _is_one_run(self, dim: int) -> bool:
        strides, last = self.larger.strides, self.sums[-1]
        return same((strides[dim], strides[last]), (self.shape[last], 1))

    def _pace(self, turns: Index) -> Index:
        if self.streamed is None:
            return 0
        code, per_step = self.code, self.spans[self.streamed] * self.spans[self.sums[-1]]
        total = max(LINE, per_step * self.larger.dtype.itemsize // self._burst) << _FRACTION
        return code.smaller(
            code.linear([(code.pure(f"udiv i64 {total - 1}, {turns}"), 1)], 1), LINE << _FRACTION
        )

    def _ahead(self, start: str, turn: Index, pace: Index) -> _Prefetch | None:
        code, dim = self.code, self.streamed
        if dim is None:
            return None
        # Memory takes longer to answer than bursts take to get through a small tile.
        tiles = 2 if self._burst > 1 and self.is_dot and self._is_one_run(dim) else 1
        following = code.at(
            start, tiles * self.spans[dim] * self.larger.strides[dim], stored_type(self.larger.dtype)
        )
        # A tile need not start at a line, and then the one before has fetched its first.
        return _Prefetch(code.at(following, LINE - 1), code.product([turn, pace, self.steps[-1]]), pace)

    def _prefetch(self, ahead: _Prefetch, here: list[Index], step: Index) -> None:
        """Fetch a burst of lines: the next if the tile is one run of bytes, or else the next to be used."""
        code, large, last, dim = self.code, self.larger, self.sums[-1], self.streamed
        assert dim is not None
        position = code.linear([(code.product([step, ahead.pace]), 1)], ahead.done)
        offset: Index = code.pure(f"lshr i64 {position}, {_FRACTION}")
        here = [0 if d == last else index for d, index in enumerate(here)]
        size, burst = large.dtype.itemsize, self._burst
        distances = [i * LINE for i in range(burst)]
        if self._is_one_run(dim):
            offset = code.product([offset, burst])
        else:
            across, along = (1, LINE // size) if same(large.strides[last], 1) else (LINE // size, 1)
            lines = count_parts(self.spans[dim], across)
            line = code.pure(f"udiv i64 {offset}, {LINE}")
            bursts, deep = count_parts(lines, burst), count_parts(burst, lines)
            here[dim] = code.linear([(code.pure(f"urem i64 {line}, {bursts}"), across * burst)])
            here[last] = code.linear([(code.pure(f"udiv i64 {line}, {bursts}"), along * deep)])
            across, along = across * large.strides[dim] * size, along * large.strides[last] * size
            offset, distances = 0, [i % lines * across + i // lines * along for i in range(burst)]
        first = code.at(code.address(large, here, ahead.start), offset)
        for distance in distances:
            hints = READ_INTO_L1 if burst > 1 else READ_INTO_L2
            code.call("void", "llvm.prefetch.p0", ("ptr", code.at(first, distance)), *hints)

    # The loops over the sum. `totals` names a vector of sums for each cell of the tile.

    def _unrolls(self, steps: int) -> bool:
        if self._reads_rows_once and len(self.cells) <= FEW_ROWS:
            return steps <= MAX_UNROLLED_ROW
        return steps * len(self.cells) <= MAX_UNROLLED

    def _typed(self, totals: list[str]) -> list[Typed]:
        return [(self.zero.type, total) for total in totals]

    def _sum(self, starts: dict[Access, str], indices: dict[int, Index], totals: list[str]) -> list[str]:
        """Add the terms along the summed dimensions that are not in `indices`."""
        code, level = self.code, len(indices)
        dim, steps, chain = self.sums[level], self.steps[level], self.chains[level]
        span, is_last = self.spans[dim], dim == self.sums[-1]

        def step(index: Index, totals: list[str], count: int = span) -> list[str]:
            inner = {**indices, dim: code.linear([(index, span)])}
            if is_last and self.ahead:
                self._prefetch(self.ahead, [inner.get(d, 0) for d in range(len(self.shape))], index)
            return (
                self._multiply(starts, inner, totals, count) if is_last else self._sum(starts, inner, totals)
            )

        def afresh(first: Index, totals: list[str]) -> list[str]:
            assert chain is not None
            end = code.smaller(code.linear([(first, 1)], chain), steps)
            parts = code.loop(first, end, step, [self.zero.typed] * len(totals))
            return [code.pure(f"fadd {self.zero.type} {a}, {b}") for a, b in zip(totals, parts, strict=True)]

        if chain is not None:
            loop = code.loop_if_any if is_last and is_symbolic(self.tail) else code.loop
            totals = loop(0, steps, afresh, self._typed(totals), chain)
        elif is_last and self._unrolls(steps):
            for index in range(steps):
                totals = step(index, totals)
        else:
            has_one_tile = all(same(count, 1) for count in self.tiles)  # so there are no tiles to turn around
            turns = steps if is_last and has_one_tile else 1
            totals = code.loop(
                0, steps, lambda i, sums: step(self._turned(i, turns), sums), self._typed(totals)
            )
        return step(steps, totals, self.tail) if is_last and not same(self.tail, 0) else totals

    def _multiply(
        self, starts: dict[Access, str], indices: dict[int, Index], totals: list[str], count: int
    ) -> list[str]:
        """One step of every sum in the tile. In the dot form, it has `count` terms."""
        code, offsets = self.code, self.offsets
        count = count if self.is_dot else self.filled
        here = [indices.get(dim, 0) for dim in range(len(self.shape))]
        pointers = {access: code.address(access, here, starts[access]) for access in (self.a, self.b)}
        loaded: dict[tuple[Access, int], Vector] = {}

        def operand(access: Access, cell: Cell) -> Vector:
            key = access, offsets[access][cell]
            if key not in loaded:
                pointer = code.at(pointers[access], offsets[access][cell], stored_type(access.dtype))
                loaded[key] = code.read(pointer, access.dtype, access.strides[self.vector], count, self.lanes)
            return loaded[key]

        results = dict(zip(self.cells, totals, strict=True))
        for cell in self._cell_order:
            total = self.zero._replace(name=results[cell])
            results[cell] = code.evaluate(
                fma(operand(self.a, cell).expr, operand(self.b, cell).expr, total.expr)
            ).name
        return list(results.values())

    @functools.cached_property
    def _cell_order(self) -> list[Cell]:
        """Going by the operand with more values keeps only the other one's in registers."""
        leading = max(self.offsets.values(), key=lambda offsets: len(set(offsets.values())))
        if not self.varies:
            return sorted(self.cells, key=leading.__getitem__)
        distinct = {offset: number for number, offset in enumerate(dict.fromkeys(leading.values()))}
        return sorted(self.cells, key=lambda cell: distinct[leading[cell]])

    # Results

    def _slot(self, memory: str, index: Index) -> tuple[str, torch.dtype, int, int]:
        """The arguments with which to read or write a vector of sums on the stack."""
        return self.code.at(memory, index, self.zero.type), self.zero.dtype, 1, self.lanes

    def _grouped(self, totals: dict[Cell, Vector], dim: int) -> dict[Cell, list[Vector]]:
        groups: dict[Cell, list[Vector]] = {}
        for cell, total in totals.items():
            groups.setdefault((*cell[:dim], 0, *cell[dim + 1 :]), []).append(total)
        return groups

    def _finish_outer(self, totals: dict[Cell, Vector], corner: list[Index]) -> None:
        results = {
            cell: self.code.evaluate(sum((part.expr for part in parts[1:]), parts[0].expr))
            for cell, parts in self._grouped(totals, self.sums[-1]).items()
        }
        self.stores.tile(results, corner, Lanes(self.vector, self.filled))

    def _finish_dot(self, totals: dict[Cell, Vector], corner: list[Index]) -> None:
        """Fold each sum's lanes, and gather those along the output's last dimension into one vector."""
        dim = self.kept[-1]
        count = self.counts[dim]
        width = lanes_for(count, self.lanes)
        stored = count if is_multiple(self.shape[dim], count) else smallest(count, self.shape[dim])
        # Shuffles are cheapest within 128 bits, so where rows vary, and tiles are many, those come first.
        group = self.lanes_in_128_bits if self.has_blocks else self.lanes
        results = {}
        for cell, parts in self._grouped(totals, dim).items():
            total = self._folded(parts + [self.zero] * (width - count), 1, group)
            while total.lanes > width:
                total = self._add_pairs([total], group if total.lanes > group else 1, total.lanes)
            results[cell] = total
        self.stores.tile(results, corner, Lanes(dim, stored))

    def _folded(self, parts: list[Vector], each: int, group: int) -> Vector:
        """Gather the sums of parts that hold `each` into one vector, first within `group` lanes."""
        while len(parts) > 1:
            unit, within = (1, group) if each < group else (group, self.lanes)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts, each = [self._add_pairs(pair, unit, within) for pair in pairs], 2 * each
        return parts[0]

    def _add_pairs(self, vectors: Sequence[Vector], unit: int, within: int) -> Vector:
        """Add neighbouring runs of `unit` lanes, taking `within` lanes from each vector in turn."""
        first, lanes = vectors[0], vectors[0].lanes
        second = vectors[1] if len(vectors) > 1 else None
        order = sorted(range(lanes * len(vectors)), key=lambda lane: lane % lanes // within)
        even, odd = (
            self.code.shuffle(first, second, [lane for lane in order if lane // unit % 2 == side])
            for side in (0, 1)
        )
        return self.code.evaluate(even.expr + odd.expr)
