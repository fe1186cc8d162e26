"""The kernel for a `Contract`, and when threads share it."""

from __future__ import annotations

import functools
import math

from ..ir.expressions import Expr, in_order
from ..ir.statements import Contract, Tiling, cost
from ..ir.views import footprint
from .contract_emitter import ContractEmitter
from .contract_matvec import as_matvec
from .contract_pairs import OverlappingEmitter, PairEmitter, in_pairs, overlaps_epilogue
from .contract_panels import BY_LANES, PanelEmitter, with_panels
from .contract_plan import ContractPlan, ContractSpec, Epilogue, is_multiple
from .contract_rows import by_rows
from .map_kernel import Numbering
from .stand_ins import StandIns
from .target import Target
from .text import Code
from .typical import typical
from .vectors import Access, Kernel, Launch, Threads

# Threads share a contraction only if it outweighs waking them and moving the result between their caches.
# Both are estimates, on the scale of `tiling`.
PARALLEL_CYCLES = 20_000
HANDOVER_CYCLES = 0.5  # for each byte of a result that the next kernel must fetch from another core


class ContractKernel(ContractSpec):
    def emit(self) -> Code:
        code = Kernel(*self.arguments)
        if panels := with_panels(self):
            self._emit_by_rows(panels, code)
            return code.finish()
        vector, lanes, counts, *_ = self.tiling
        length = self.shape[vector]
        if not self.accesses[0].strides[vector] or type(length) is int or is_multiple(length, lanes):
            ContractEmitter(self, code).run()
            return code.finish()
        # Masks are slow on most processors, so a row that is shorter than a vector gets code of its own.
        narrow = self.tiling._replace(counts=(*counts[:vector], 1, *counts[vector + 1 :]))
        with code.when(code.test("sge", length, lanes)):
            ContractEmitter(self, code).run()
        with code.when(code.test("slt", length, lanes)):
            ContractEmitter(self._replace(tiling=narrow), code, is_narrow=True).run()
        return code.finish()

    def _emit_by_rows(self, panels: ContractSpec, code: Kernel) -> None:
        rows, plan = self.shape[-3], ContractPlan(self)
        limits = BY_LANES[plan.lanes]
        fewest = limits.fewest_rows_dot if plan.is_dot else limits.fewest_rows_outer
        if type(rows) is not int or rows < fewest:
            with code.when(code.test("slt", rows, fewest)):
                ContractEmitter(self, code).run()
        if type(rows) is not int or rows >= fewest:
            with code.when(code.test("sge", rows, fewest)):
                PanelEmitter(panels, code, math.prod(plan.task_sizes)).run()

    def tasks(self) -> int:
        return _count_tasks(self) if self.parallel else 0


class PairKernel(ContractKernel):
    def emit(self) -> Code:
        code = Kernel(*self.arguments)
        emitter = OverlappingEmitter if overlaps_epilogue(self) else PairEmitter
        emitter(self, code).run()
        return code.finish()


def describe(statement: Contract, target: Target) -> Launch:
    numbering = Numbering(target)
    table = numbering.stand_ins = StandIns(coarse=lambda _: 2)  # the plan goes by `typical`
    shape, tiling = table.each(statement.out.shape), statement.tiling
    assert tiling is not None
    accesses = tuple(Access(i, v.dtype, table.each(v.strides)) for i, v in enumerate(statement.operands))
    epilogue = (
        None
        if statement.epilogue is None
        else numbered_epilogue(statement.epilogue, numbering, len(accesses))
    )
    operands = [*(view.start for view in statement.operands), *numbering.operands]
    parameters = list(numbering.parameters)
    if not table.sizes:
        is_large = tiling.cycles >= PARALLEL_CYCLES + HANDOVER_CYCLES * footprint(statement.out)
        kernel = ContractKernel(shape, accesses, tiling, is_large, 0, epilogue)
        if paired := in_pairs(kernel):
            kernel = PairKernel(*paired)
        return Launch(as_matvec(kernel) or by_rows(kernel) or kernel, operands, parameters)
    kernel = ContractKernel(shape, accesses, tiling._replace(cycles=0), True, len(table.sizes), epilogue)
    threads = Threads(table.actual(kernel.tasks()), _surplus(statement, tiling))
    return Launch(kernel, operands, parameters, table.sizes, threads)


def numbered_epilogue(epilogue: Expr, numbering: Numbering, first_operand: int) -> Epilogue:
    order = in_order([epilogue])
    strides = (e.view.strides for e in order if e.op == "load")
    for expr in order:
        numbering.add(expr, strides)
    operations = tuple(
        o._replace(operand=first_operand + o.operand) if o.op == "load" else o for o in numbering.operations
    )
    counts = len(numbering.operands), len(numbering.parameters)
    return Epilogue(operations, numbering.numbers[epilogue], *counts, cost(order))


def _surplus(statement: Contract, tiling: Tiling) -> int:
    """By how many multiplications the contraction outweighs the cost of sharing it among threads."""
    out = statement.out
    per_cycle = math.prod(map(typical, out.shape)) / tiling.cycles
    per_result = round(HANDOVER_CYCLES * out.dtype.itemsize * per_cycle)
    return statement.work - round(PARALLEL_CYCLES * per_cycle) - per_result * out.own().numel


@functools.lru_cache(maxsize=1024)
def _count_tasks(kernel: ContractKernel) -> int:
    return math.prod(ContractPlan(kernel).task_sizes)
