"""Stores a tile of finished sums, through the contraction's `init` and epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....core.sizes import largest
from .contract_plan import Cell, ContractPlan, Epilogue, is_multiple
from .map_plan import Operation
from .target import LINE
from .text import Index
from .vectors import Access, Kernel, Vector

# Operations of an epilogue, on the scale of `statements.cost`, that are written out for a whole tile. With
# more, the sums go to the stack and a loop takes them from there, which is quicker to compile.
MAX_UNROLLED = 128
# A function is a long chain. To hide its latency, it takes this many registers at a time.
INTERLEAVED, INTERLEAVED_AVX512 = 4, 8


class Lanes(NamedTuple):
    """What each vector of results covers."""

    dim: int
    filled: int


class _Result(NamedTuple):
    total: Vector
    position: Sequence[Index]  # in the tile


def epilogue_parameters(code: Kernel, epilogue: Epilogue) -> dict[Operation, Vector]:
    return {o: code.parameter(o.operand, o.dtype) for o in epilogue.operations if o.op == "parameter"}


def apply_epilogue(
    code: Kernel,
    epilogue: Epilogue,
    parameters: dict[Operation, Vector],
    total: Vector,
    read: Callable[[Access], Vector],
) -> Vector:
    values: list[Vector] = []
    for o in epilogue.operations:
        if o in parameters:  # and the sums of an epilogue that pools
            values.append(parameters[o])
        elif o.op == "total":
            values.append(total)
        elif o.op == "load":
            values.append(read(o.access))
        else:
            values.append(code.operation(o.op, o.dtype, [values[arg] for arg in o.args], o.detail))
    return code.widen(values[epilogue.result], total.lanes)


class Stores:
    def __init__(self, plan: ContractPlan, code: Kernel) -> None:
        self.plan, self.code, self.epilogue = plan, code, plan.epilogue
        operations = self.epilogue.operations if self.epilogue else ()
        self.loads = [o.access for o in operations if o.op == "load"]
        self.parameters = epilogue_parameters(code, self.epilogue) if self.epilogue else {}

    def tile(self, totals: dict[Cell, Vector], corner: list[Index], lanes: Lanes) -> None:
        plan, code = self.plan, self.code
        accesses = [plan.out, *self.loads] + ([plan.init] if plan.init else [])
        starts = {access: code.address(access, corner) for access in accesses}
        dim = max(plan.kept, key=lambda d: len({cell[d] for cell in totals}))
        row = [cell for cell in totals if not cell[dim]]
        height, together = len(totals) // len(row), self._together(next(iter(totals.values())))
        rows = math.gcd(height, max(1, together // len(row)))  # for each turn of a loop
        if rows < height and self.epilogue and self.epilogue.cost * len(totals) > MAX_UNROLLED:
            return self._in_a_loop(totals, starts, lanes, dim, rows)
        self._store_all(
            [_Result(total, plan.position(cell)) for cell, total in totals.items()], starts, lanes
        )

    def _together(self, total: Vector) -> int:
        """How many cells go through the epilogue as one vector. The dot form's would not even fill one."""
        if not self.epilogue or not self.epilogue.functions:
            return 1
        is_avx512 = self.plan.lanes * total.dtype.itemsize >= LINE
        return (INTERLEAVED_AVX512 if is_avx512 else INTERLEAVED) * self.plan.lanes // total.lanes

    def _in_a_loop(
        self, totals: dict[Cell, Vector], starts: dict[Access, str], lanes: Lanes, dim: int, rows: int
    ) -> None:
        plan, code, model = self.plan, self.code, next(iter(totals.values()))
        row = [cell for cell in totals if not cell[dim]]
        memory = code.stack(f"[{len(totals)} x {model.type}]")

        def slot(index: Index, cell: Cell) -> str:
            return code.at(memory, code.linear([(index, len(row))], row.index(cell)), model.type)

        for cell, total in totals.items():
            first = (*cell[:dim], 0, *cell[dim + 1 :])
            code.write(total, slot(cell[dim], first), total.dtype, 1, total.lanes)

        def result(index: Index, cell: Cell) -> _Result:
            place = code.linear([(index, plan.units[dim])])
            if not is_multiple(plan.shape[dim], plan.spans[dim]):
                place = code.smaller(place, largest(plan.shape[dim] - plan.units[dim], 0))
            position = [place if d == dim else p for d, p in enumerate(plan.position(cell))]
            return _Result(code.read(slot(index, cell), model.dtype, 1, model.lanes, model.lanes), position)

        def turn(first: Index, _: list[str]) -> None:
            results = [result(code.linear([(first, 1)], i), cell) for i in range(rows) for cell in row]
            self._store_all(results, starts, lanes)

        code.loop(0, plan.counts[dim], turn, step=rows)

    def _store_all(self, results: list[_Result], starts: dict[Access, str], lanes: Lanes) -> None:
        while results:
            count = min(self._together(results[0].total), 1 << (len(results).bit_length() - 1))
            self._store(results[:count], starts, lanes)
            results = results[count:]

    def _store(self, results: list[_Result], starts: dict[Access, str], lanes: Lanes) -> None:
        code, out, width = self.code, self.plan.out, results[0].total.lanes

        def read(access: Access) -> Vector:
            pointers = [code.address(access, position, starts[access]) for _, position in results]
            stride = access.strides[lanes.dim]
            return self._joined(
                [code.read(p, access.dtype, stride, lanes.filled, width) for p in pointers], width
            )

        total = self._joined([result.total for result in results], width)
        if init := self.plan.init:
            total = code.evaluate(total.expr + read(init).expr)
        if self.epilogue:
            total = apply_epilogue(code, self.epilogue, self.parameters, total, read)
        for i, (_, position) in enumerate(results):
            part = (
                total if len(results) == 1 else code.shuffle(total, None, range(i * width, (i + 1) * width))
            )
            pointer = code.address(out, position, starts[out])
            code.write(part, pointer, out.dtype, out.strides[lanes.dim], lanes.filled)

    def _joined(self, vectors: list[Vector], width: int) -> Vector:
        """One after the other. Their number is a power of two."""
        while len(vectors) > 1:
            vectors, width = [self.code.widen(vector, width) for vector in vectors], 2 * width
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.code.shuffle(a, b, range(width)) for a, b in pairs]
        return vectors[0]
