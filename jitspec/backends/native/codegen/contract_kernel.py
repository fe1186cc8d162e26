"""The kernel for a `Contract`: a tile of sums held in registers, in the form that `tiling` chose."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from ..ir.expressions import constant, fma, working
from ..ir.statements import Contract, Tiling
from ..ir.views import Buffer, View, footprint
from .target import L2, goes_back_and_forth, lanes_for
from .text import Code, Index
from .vectors import TURN, Access, Kernel, Launch, Vector, stored_type

MAX_CHAIN = 256  # additions in a row before a sum starts afresh, which keeps the error as low as BLAS's
# Multiply-adds written out when the innermost sum is short. It trades code size for loop overhead.
MAX_UNROLLED = 72
# Threads share a contraction only if it outweighs waking them and moving the result between their caches.
# Both are estimates, on the scale of `tiling`.
PARALLEL_CYCLES = 20_000
HANDOVER_CYCLES = 0.5  # for each byte of a result that the next kernel must fetch from another core


class ContractKernel(NamedTuple):
    shape: tuple[int, ...]
    accesses: tuple[Access, ...]  # out, a, b and perhaps init
    tiling: Tiling
    parallel: bool

    def emit(self) -> Code:
        return _ContractEmitter(self).run()

    def tasks(self) -> int:
        return math.prod(_ContractPlan(self).task_sizes) if self.parallel else 0


def describe(statement: Contract) -> Launch:
    accesses = tuple(Access(i, view.dtype, view.strides) for i, view in enumerate(statement.views))
    tiling = statement.tiling
    assert tiling is not None
    is_large = tiling.cycles >= PARALLEL_CYCLES + HANDOVER_CYCLES * footprint(statement.out)
    kernel = ContractKernel(statement.out.shape, accesses, tiling, is_large)
    return Launch(kernel, [view.start for view in statement.views], [])


class _ContractPlan:
    def __init__(self, kernel: ContractKernel) -> None:
        self.shape, (self.out, self.a, self.b, *init) = kernel.shape, kernel.accesses
        self.init = init[0] if init else None
        self.parallel = kernel.parallel
        self.vector, self.lanes, self.counts = kernel.tiling.vector, kernel.tiling.lanes, kernel.tiling.counts
        dims = range(len(self.shape))
        self.units = [self.lanes if dim == self.vector else 1 for dim in dims]
        self.spans = [count * unit for count, unit in zip(self.counts, self.units, strict=True)]
        self.sums = [dim for dim in dims if not self.out.strides[dim]]
        self.kept = [dim for dim in dims if self.out.strides[dim]]
        self.is_dot = self.vector in self.sums
        if self.is_dot:
            self.sums.sort(key=lambda dim: dim == self.vector)
        self.loops = self._loop_order()
        self.task_sizes = [-(-self.shape[dim] // self.spans[dim]) for dim in self.loops]

    def _loop_order(self) -> list[int]:
        """The output's order, unless that would stream a large operand many times: then it goes outermost."""
        a_bytes, b_bytes = self.bytes_of(self.a), self.bytes_of(self.b)
        if max(a_bytes, b_bytes) <= L2:
            return self.kept
        larger = self.a if a_bytes > b_bytes else self.b
        return sorted(self.kept, key=lambda dim: not larger.strides[dim])

    def bytes_of(self, access: Access) -> int:
        return footprint(View(Buffer(access.dtype, 0), 0, self.shape, access.strides))


class _ContractEmitter(_ContractPlan):
    def __init__(self, kernel: ContractKernel) -> None:
        super().__init__(kernel)
        self.code = Kernel(len(kernel.accesses))
        self.zero = self.code.widen(self.code.evaluate(constant(0, working(self.a.dtype))), self.lanes)
        self.cells = list(itertools.product(*map(range, self.counts)))
        self.backwards: str | None = None

    def run(self) -> Code:
        code = self.code
        largest = max(map(self.bytes_of, (self.a, self.b)))
        if not self.parallel and goes_back_and_forth(largest):
            turn = code.load("i64", "%context", TURN)
            code.store("i64", code.pure(f"xor i64 {turn}, 1"), "%context", TURN)
            self.backwards = code.test("ne", turn, 0)
        code.tasks(self.task_sizes, self._tile, self.parallel)
        return code.finish()

    def _turned(self, index: Index, count: int) -> Index:
        """The index counted from the end, on the passes that go backwards."""
        if self.backwards is None or count == 1:
            return index
        return self.code.select(self.backwards, self.code.linear([(index, -1)], count - 1), index)

    def _tile(self, task: list[Index]) -> None:
        code = self.code
        task = [self._turned(task[0], self.task_sizes[0]), *task[1:]]
        corner: list[Index] = [0] * len(self.shape)
        for dim, index in zip(self.loops, task, strict=True):  # a last tile that would stick out moves back
            corner[dim] = code.linear([(index, self.spans[dim])])
            if self.shape[dim] % self.spans[dim]:
                corner[dim] = code.smaller(corner[dim], max(self.shape[dim] - self.spans[dim], 0))
        starts = {
            access: code.address(access, corner) for access in (self.out, self.a, self.b, self.init) if access
        }
        totals = dict(zip(self.cells, self._sum(starts), strict=True))
        if self.is_dot:
            self._finish_dot(totals, starts)
        else:
            self._finish_outer(totals, starts)

    def _position(self, cell: tuple[int, ...]) -> list[Index]:
        """Where a cell lies in its tile. A last vector that would stick out moves back."""
        return [
            min(i * unit, max(size - unit, 0))
            for i, unit, size in zip(cell, self.units, self.shape, strict=True)
        ]

    def _sum(self, starts: dict[Access, str]) -> list[Vector]:
        """The loops over the summed dimensions. Returns a vector of sums for each cell of the tile."""
        code, (*outer, last) = self.code, self.sums
        size, span = self.shape[last], self.spans[last]
        whole, tail = divmod(size, span)
        zeros = [(self.zero.type, self.zero.name)] * len(self.cells)

        def typed(totals: list[str]) -> list[tuple[str, str]]:
            return [(self.zero.type, total) for total in totals]

        def innermost(
            indices: dict[int, Index], totals: list[str], first: Index = 0, end: Index = whole
        ) -> list[str]:
            def step(index: Index, totals: list[str], count: int = span) -> list[str]:
                return self._multiply(starts, {**indices, last: code.linear([(index, span)])}, totals, count)

            if end == whole and whole * len(self.cells) <= MAX_UNROLLED:
                for index in range(whole):
                    totals = step(index, totals)
            else:
                turns = whole if end == whole and max(self.task_sizes) == 1 else 1  # no tiles to turn around
                totals = code.loop(
                    first, end, lambda i, sums: step(self._turned(i, turns), sums), typed(totals)
                )
            return step(whole, totals, tail) if tail and end == whole else totals

        def run(first: Index, end: Index) -> list[str]:
            """The sums over a range of the outermost summed dimension."""
            if not outer:
                return innermost({}, [zero for _, zero in zeros], first, end)

            def body(index: Index, totals: list[str]) -> list[str]:
                rest = [self.shape[dim] for dim in outer[1:]]
                return code.nest(
                    rest,
                    lambda inner, t: innermost(dict(zip(outer, [index, *inner], strict=True)), t),
                    typed(totals),
                )

            return code.loop(first, end, body, zeros)

        lengths = [*(self.shape[dim] for dim in outer), whole]
        chunk = max(1, MAX_CHAIN // max(1, math.prod(lengths[1:])))
        if lengths[0] <= chunk * 3 // 2:  # a short second chain is not worth its code
            return [self.zero._replace(name=total) for total in run(0, lengths[0])]

        def part(first: Index, totals: list[str]) -> list[str]:
            parts = run(first, code.smaller(code.linear([(first, 1)], chunk), lengths[0]))
            return [code.pure(f"fadd {self.zero.type} {a}, {b}") for a, b in zip(totals, parts, strict=True)]

        totals = code.loop(0, lengths[0], part, zeros, chunk)
        if tail and not outer:
            totals = self._multiply(starts, {last: whole * span}, totals, tail)
        return [self.zero._replace(name=total) for total in totals]

    def _multiply(
        self, starts: dict[Access, str], indices: dict[int, Index], totals: list[str], count: int
    ) -> list[str]:
        """One step of every sum in the tile."""
        code = self.code
        count = min(count if self.is_dot else self.shape[self.vector], self.lanes)
        here = [indices.get(dim, 0) for dim in range(len(self.shape))]
        pointers = {access: code.address(access, here, starts[access]) for access in (self.a, self.b)}
        loaded: dict[tuple[Access, int], Vector] = {}

        def offset(access: Access, cell: tuple[int, ...]) -> int:
            return sum(
                int(i) * stride for i, stride in zip(self._position(cell), access.strides, strict=True)
            )

        def operand(access: Access, cell: tuple[int, ...]) -> Vector:
            distance = offset(access, cell)
            key = access, distance
            if key not in loaded:
                pointer = code.at(pointers[access], distance, stored_type(access.dtype))
                loaded[key] = code.read(pointer, access.dtype, access.strides[self.vector], count, self.lanes)
            return loaded[key]

        # Going by the operand with more values keeps only the other one's in registers.
        leading = max((self.a, self.b), key=lambda access: len({offset(access, cell) for cell in self.cells}))
        results = dict(zip(self.cells, totals, strict=True))
        for cell in sorted(self.cells, key=lambda cell: offset(leading, cell)):
            total = self.zero._replace(name=results[cell])
            results[cell] = code.evaluate(
                fma(operand(self.a, cell).expr, operand(self.b, cell).expr, total.expr)
            ).name
        return list(results.values())

    def _store(
        self, total: Vector, starts: dict[Access, str], cell: tuple[int, ...], dim: int, count: int
    ) -> None:
        code, position = self.code, self._position(cell)
        if init := self.init:
            first = code.read(
                code.address(init, position, starts[init]), init.dtype, init.strides[dim], count, total.lanes
            )
            total = code.evaluate(total.expr + first.expr)
        code.write(
            total,
            code.address(self.out, position, starts[self.out]),
            self.out.dtype,
            self.out.strides[dim],
            count,
        )

    def _grouped(
        self, totals: dict[tuple[int, ...], Vector], dim: int
    ) -> dict[tuple[int, ...], list[Vector]]:
        groups: dict[tuple[int, ...], list[Vector]] = {}
        for cell, total in totals.items():
            groups.setdefault((*cell[:dim], 0, *cell[dim + 1 :]), []).append(total)
        return groups

    def _finish_outer(self, totals: dict[tuple[int, ...], Vector], starts: dict[Access, str]) -> None:
        for cell, parts in self._grouped(totals, self.sums[-1]).items():
            total = self.code.evaluate(sum((part.expr for part in parts[1:]), parts[0].expr))
            self._store(total, starts, cell, self.vector, min(self.shape[self.vector], self.lanes))

    def _finish_dot(self, totals: dict[tuple[int, ...], Vector], starts: dict[Access, str]) -> None:
        """Fold each sum's lanes, and gather those along the output's last dimension into one vector."""
        dim = self.kept[-1]
        count = self.counts[dim]
        width = lanes_for(count, self.lanes)
        for cell, parts in self._grouped(totals, dim).items():
            parts += [self.zero] * (width - count)
            while len(parts) > 1:
                parts = [self._add_pairs(a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
            total = parts[0]
            while total.lanes > width:
                total = self._add_pairs(total, None)
            self._store(total, starts, cell, dim, count)

    def _add_pairs(self, a: Vector, b: Vector | None) -> Vector:
        even, odd = (self.code.shuffle(a, b, range(first, a.lanes * (2 if b else 1), 2)) for first in (0, 1))
        return self.code.evaluate(even.expr + odd.expr)
