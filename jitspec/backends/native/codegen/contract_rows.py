"""One row times a weight that stays in the caches, as in a step of a recurrence or of decoding.

L2 delivers a line in little more than half the time if the processor prefetches it, which it does for a short
loop over ascending addresses. A tile jumps between the weight's rows, so this kernel reads one after another.
"""

from __future__ import annotations

from ..ir.expressions import fma
from .contract_emitter import MAX_CHAIN, ContractEmitter
from .contract_matvec import MIN_BYTES, MatvecKernel, one_row
from .contract_plan import ContractPlan, ContractSpec, count_parts
from .contract_stores import Lanes
from .target import power_of_two_within
from .text import Code, Index
from .vectors import Kernel, Vector

MAX_LOADS = 16  # of the weight, in one turn of a loop. With 32, Zen 5 no longer prefetched.
MIN_CHAINS = 4  # in one turn, to hide the latency of a multiply-add


class RowsKernel(MatvecKernel):
    def emit(self) -> Code:
        code = Kernel(*self.arguments)
        _Emitter(self, code).run()
        return code.finish()


def by_rows(kernel: ContractSpec) -> RowsKernel | None:
    """If the results fill a vector, no sum has to start afresh, and the weight is small."""
    if (matvec := one_row(kernel)) is None:
        return None
    plan, (columns, terms) = ContractPlan(matvec), matvec.shape
    fits = columns >= plan.lanes and terms <= MAX_CHAIN * plan.lanes and plan.larger_bytes < MIN_BYTES
    return RowsKernel(*matvec) if plan.is_dot and fits else None


class _Emitter(ContractEmitter):
    def __init__(self, kernel: RowsKernel, code: Kernel) -> None:
        super().__init__(kernel, code)
        self._repeats = kernel.tiling.repeats
        lanes, terms = self.lanes, self.shape[1]
        vectors = count_parts(terms, lanes)
        # A turn takes as many whole rows as fit. Fewer rows each get more chains of additions.
        self._together = min(lanes, power_of_two_within(MAX_LOADS // vectors))
        self._chains = max(1, MIN_CHAINS // self._together)
        # A long row starts with a loop. What its last vectors are multiplied by stays in registers.
        self._looped = (vectors - 1) // MAX_LOADS * MAX_LOADS * lanes
        self._factors = {
            term: self._factor(term, min(lanes, terms - term)) for term in range(self._looped, terms, lanes)
        }

    def run(self) -> None:
        if self._repeats:  # a weight that is read once comes faster forwards
            self._choose_direction()
        self.code.tasks(self.task_sizes, self._results, self.parallel)

    def _results(self, indices: list[Index]) -> None:
        """One vector of them. Each turn folds its rows into one vector, which waits on the stack."""
        code, lanes, together = self.code, self.lanes, self._together
        corner = self._corner([self._turned(indices[0], self.tiles[0])])
        turns = lanes // together
        memory = code.stack(f"[{turns} x {self.zero.type}]")

        def turn(index: Index, _: list[str]) -> None:
            start = self._starts([code.linear([(index, together)], corner[0]), 0])[self.b]
            sums = [self._row(start, row) for row in range(together)]
            code.write(self._folded(sums, 1, self.lanes_in_128_bits), *self._slot(memory, index))

        code.loop(0, turns, turn)
        parts = [code.read(*self._slot(memory, index), lanes) for index in range(turns)]
        total = self._folded(parts, together, self.lanes_in_128_bits)
        self.stores.tile({self.cells[0]: total}, corner, Lanes(0, lanes))

    def _row(self, start: str, row: int) -> Vector:
        """Its lanes add up to the row's result."""
        code, lanes, totals = self.code, self.lanes, [self.zero] * self._chains

        def add(totals: list[Vector], term: Index, count: int, factor: Vector) -> list[Vector]:
            """The chains take turns."""
            weights = code.read(code.address(self.b, [row, term], start), self.b.dtype, 1, count, lanes)
            total = code.evaluate(fma(weights.expr, factor.expr, totals[0].expr))
            code.add('fence syncscope("singlethread") seq_cst')  # no instruction, but LLVM keeps the order
            return [*totals[1:], total]

        def step(first: Index, names: list[str]) -> list[str]:
            totals = [self.zero._replace(name=name) for name in names]
            for vector in range(MAX_LOADS):
                term = code.linear([(first, 1)], vector * lanes)
                totals = add(totals, term, lanes, self._factor(term, lanes))
            return [total.name for total in totals]

        if self._looped:
            names = code.loop(0, self._looped, step, [total.typed for total in totals], MAX_LOADS * lanes)
            totals = [self.zero._replace(name=name) for name in names]
        for term, factor in self._factors.items():
            totals = add(totals, term, min(lanes, self.shape[1] - term), factor)
        return code.evaluate(sum((total.expr for total in totals[1:]), totals[0].expr))

    def _factor(self, term: Index, count: int) -> Vector:
        return self.code.read(self.code.address(self.a, [0, term]), self.a.dtype, 1, count, self.lanes)
