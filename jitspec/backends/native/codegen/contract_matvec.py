"""One row times a weight that comes from memory, as in decoding.

Only bandwidth counts here. A core gets the most of it from a few long runs of addresses that lie far apart,
each prefetched a little ahead. Tiles would read many short ones.
"""

from __future__ import annotations

from ..ir.expressions import fma
from .contract_emitter import READ_INTO_L1, ContractEmitter
from .contract_plan import ContractPlan, ContractSpec, count_parts
from .target import L2
from .text import Code, Index
from .vectors import Kernel, Vector

MIN_BYTES = 2 * L2  # of the weight
RUNS = 4
NEAR_BYTES, NEAR_RUNS = 4 * L2, 2  # a small weight tends to come from L3, where fewer runs are faster
AHEAD = 2048  # bytes
READ_ONCE = ("i32", "0"), ("i32", "0"), ("i32", "1")  # as `READ_INTO_L1`, without locality
MAX_STEPS = 1024  # of a sum, which never starts afresh here
BLOCK = 256  # vectors of sums that the outer form keeps on the stack


class MatvecKernel(ContractSpec):
    """Its dimensions are the columns and the terms. A tile, and a task, is one vector of results."""

    def emit(self) -> Code:
        code = Kernel(*self.arguments)
        _Emitter(self, code).run()
        return code.finish()

    def tasks(self) -> int:
        return count_parts(self.shape[0], self.tiling.lanes) if self.parallel else 0


def one_row(kernel: ContractSpec) -> MatvecKernel | None:
    """With the row as `a` and the weight as `b`, if it is such a product, of fixed sizes."""
    if len(kernel.shape) != 2 or kernel.sizes:
        return None
    plan, (out, a, b, *init) = ContractPlan(kernel), kernel.accesses
    row = b if plan.larger is a else a
    if out.strides != (1, 0) or row.strides[0]:
        return None
    counts = plan.lanes if plan.is_dot else 1, 1
    tiling = kernel.tiling._replace(counts=counts, cycles=0, streams=False)
    return MatvecKernel(*kernel._replace(accesses=(out, row, plan.larger, *init), tiling=tiling))


def as_matvec(kernel: ContractSpec) -> MatvecKernel | None:
    if (matvec := one_row(kernel)) is None:
        return None
    plan, (columns, terms) = ContractPlan(matvec), matvec.shape
    if plan.larger_bytes < MIN_BYTES or columns < RUNS * plan.lanes:
        return None
    per_step = plan.lanes if plan.is_dot else RUNS
    return None if terms % per_step or terms // per_step > MAX_STEPS else matvec


class _Emitter(ContractEmitter):
    def __init__(self, kernel: MatvecKernel, code: Kernel) -> None:
        super().__init__(kernel, code)
        self._hints = READ_ONCE if kernel.tiling.bypasses_caches else READ_INTO_L1

    def run(self) -> None:
        begin, end = self._share(self.tiles[0])
        if self.is_dot:
            self._dot(begin, end)
        else:
            self.code.loop(begin, end, lambda first, _: self._outer(first, end), step=BLOCK)

    def _weights(self, indices: list[Index], ahead: Index) -> Vector:
        """Loads a vector, and prefetches what lies `ahead` bytes further on."""
        code, pointer = self.code, self.code.address(self.b, indices)
        code.call("void", "llvm.prefetch.p0", ("ptr", code.at(pointer, ahead)), *self._hints)
        return code.read(pointer, self.b.dtype, 1, self.lanes, self.lanes)

    def _dot(self, begin: Index, end: Index) -> None:
        """Each run is an equal part of this thread's rows of the weight."""
        code, lanes, runs = self.code, self.lanes, NEAR_RUNS if self.larger_bytes <= NEAR_BYTES else RUNS
        memory = code.stack(f"[{runs * lanes} x {self.zero.type}]")
        length = code.pure(f"udiv i64 {code.linear([(begin, -1), (end, 1)], runs - 1)}, {runs}")

        def corner(run: Index, turn: Index) -> list[Index]:
            tile = code.linear([(run, length), (turn, 1)], begin)
            return self._corner([code.smaller(tile, code.linear([(end, 1)], -1))])

        def row(turn: Index, number: Index) -> None:
            rows = [code.linear([(number, 1)], corner(run, turn)[0]) for run in range(runs)]

            def step(term: Index, totals: list[str]) -> list[str]:
                x = code.read(code.address(self.a, [0, term]), self.a.dtype, 1, lanes, lanes)
                weights = [self._weights([row, term], AHEAD) for row in rows]
                sums = [self.zero._replace(name=total) for total in totals]
                return [
                    code.evaluate(fma(w.expr, x.expr, s.expr)).name
                    for w, s in zip(weights, sums, strict=True)
                ]

            totals = code.loop(0, self.shape[1], step, [self.zero.typed] * runs, lanes)
            for run, total in enumerate(totals):
                code.write(
                    self.zero._replace(name=total), *self._slot(memory, code.linear([(run, lanes)], number))
                )

        def finish(turn: Index, run: Index) -> None:
            slots = {cell: self._slot(memory, code.linear([(run, lanes)], cell[0])) for cell in self.cells}
            self._finish_dot(
                {cell: code.read(*slot, lanes) for cell, slot in slots.items()}, corner(run, turn)
            )

        def tiles(turn: Index, _: list[str]) -> None:
            code.loop(0, lanes, lambda number, _: row(turn, number))
            code.loop(0, runs, lambda run, _: finish(turn, run))

        code.loop(0, length, tiles)

    def _outer(self, first: Index, end: Index) -> None:
        """One block of columns. Each run is a quarter of the terms."""
        code, lanes, length = self.code, self.lanes, self.shape[1] // RUNS
        memory, size = code.stack(f"[{BLOCK} x {self.zero.type}]"), self.b.dtype.itemsize
        count = code.smaller(code.linear([(first, -1)], end), BLOCK)
        # Near the end of the block, what comes next is the start of the following row.
        turning = code.linear([(count, 1)], -AHEAD // (lanes * size))
        wrapped = code.linear([(count, -lanes * size)], AHEAD + self.b.strides[1] * size)

        def corner(tile: Index) -> list[Index]:
            return self._corner([code.linear([(tile, 1)], first)])

        def add_rows(turn: Index, _: list[str]) -> None:
            terms = [code.linear([(turn, 1)], run * length) for run in range(RUNS)]
            xs = [code.read(code.address(self.a, [0, term]), self.a.dtype) for term in terms]

            def step(tile: Index, _: list[str]) -> None:
                ahead, (column, _term) = (
                    code.select(code.test("slt", tile, turning), AHEAD, wrapped),
                    corner(tile),
                )
                part = self.zero.expr
                for term, x in zip(terms, xs, strict=True):
                    part = fma(self._weights([column, term], ahead).expr, x.expr, part)
                slot = self._slot(memory, tile)
                code.write(code.evaluate(code.read(*slot, lanes).expr + part), *slot)

            code.loop(0, count, step)

        def finish(tile: Index, _: list[str]) -> None:
            self._finish_outer({self.cells[0]: code.read(*self._slot(memory, tile), lanes)}, corner(tile))

        code.loop(0, count, lambda tile, _: code.write(self.zero, *self._slot(memory, tile)))
        code.loop(0, length, add_rows)
        code.loop(0, count, finish)
