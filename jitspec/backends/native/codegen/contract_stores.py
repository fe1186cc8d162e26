"""Stores a tile of finished sums, through the contraction's `init` and epilogue."""

from __future__ import annotations

from typing import NamedTuple

from ....core.sizes import largest
from .contract_plan import Cell, ContractPlan, is_multiple
from .text import Index
from .vectors import Access, Kernel, Vector

# Operations of an epilogue, on the scale of `statements.cost`, that are written out for a whole tile. With
# more, the sums go to the stack and a loop takes them from there, which is quicker to compile.
MAX_UNROLLED = 128


class Lanes(NamedTuple):
    """What each vector of results covers."""

    dim: int
    filled: int


class Stores:
    def __init__(self, plan: ContractPlan, code: Kernel) -> None:
        self.plan, self.code, self.epilogue = plan, code, plan.epilogue
        operations = self.epilogue.operations if self.epilogue else ()
        self.loads = [o.access for o in operations if o.op == "load"]
        self.parameters = {o: code.parameter(o.operand, o.dtype) for o in operations if o.op == "parameter"}

    def tile(self, totals: dict[Cell, Vector], corner: list[Index], lanes: Lanes) -> None:
        plan, code = self.plan, self.code
        accesses = [plan.out, *self.loads] + ([plan.init] if plan.init else [])
        starts = {access: code.address(access, corner) for access in accesses}
        dim = max(plan.kept, key=lambda d: len({cell[d] for cell in totals}))
        has_rows = any(cell[dim] for cell in totals)
        if has_rows and self.epilogue and self.epilogue.cost * len(totals) > MAX_UNROLLED:
            return self._in_a_loop(totals, starts, lanes, dim)
        for cell, total in totals.items():
            self._store(total, starts, list(plan.position(cell)), lanes)

    def _in_a_loop(
        self, totals: dict[Cell, Vector], starts: dict[Access, str], lanes: Lanes, dim: int
    ) -> None:
        plan, code, model = self.plan, self.code, next(iter(totals.values()))
        row = [cell for cell in totals if not cell[dim]]
        memory = code.stack(f"[{len(totals)} x {model.type}]")

        def slot(index: Index, cell: Cell) -> str:
            return code.at(memory, code.linear([(index, len(row))], row.index(cell)), model.type)

        for cell, total in totals.items():
            code.write(
                total, slot(cell[dim], (*cell[:dim], 0, *cell[dim + 1 :])), total.dtype, 1, total.lanes
            )

        def store_row(index: Index, _: list[str]) -> None:
            place = code.linear([(index, plan.units[dim])])
            if not is_multiple(plan.shape[dim], plan.spans[dim]):
                place = code.smaller(place, largest(plan.shape[dim] - plan.units[dim], 0))
            for cell in row:
                position: list[Index] = [place if d == dim else p for d, p in enumerate(plan.position(cell))]
                total = code.read(slot(index, cell), model.dtype, 1, model.lanes, model.lanes)
                self._store(total, starts, position, lanes)

        code.loop(0, plan.counts[dim], store_row)

    def _store(self, total: Vector, starts: dict[Access, str], position: list[Index], lanes: Lanes) -> None:
        code, out, width = self.code, self.plan.out, total.lanes

        def read(access: Access) -> Vector:
            pointer = code.address(access, position, starts[access])
            return code.read(pointer, access.dtype, access.strides[lanes.dim], lanes.filled, width)

        if init := self.plan.init:
            total = code.evaluate(total.expr + read(init).expr)
        if self.epilogue:
            values: list[Vector] = []
            for o in self.epilogue.operations:
                if o.op == "total":
                    values.append(total)
                elif o.op == "parameter":
                    values.append(self.parameters[o])
                elif o.op == "load":
                    values.append(read(o.access))
                else:
                    values.append(code.operation(o.op, o.dtype, [values[arg] for arg in o.args], o.detail))
            total = code.widen(values[self.epilogue.result], width)
        code.write(
            total, code.address(out, position, starts[out]), out.dtype, out.strides[lanes.dim], lanes.filled
        )
