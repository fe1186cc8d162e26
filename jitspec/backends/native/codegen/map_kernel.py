"""The kernel for a `Map`: elementwise work, reductions, running sums, gathers and scatters."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator

import torch

from ....core.sizes import Size, is_symbolic, surely_equal
from ....core.tensor_spec import contiguous_strides
from ..ir.complex_numbers import Parts
from ..ir.expressions import COUNTING, Expr
from ..ir.statements import Map, cost
from ..ir.views import Buffer, View, simplify
from .map_emitter import MapEmitter
from .map_plan import MapPlan, MapSpec, Operation
from .stand_ins import StandIns
from .tabulated import best_definition
from .target import Target
from .text import Code
from .typical import TYPICAL_SIZE
from .vectors import (
    SHARES,
    Access,
    Launch,
    Threads,
)

# Threads share a kernel only if its work, on the scale of `statements.cost`, and its size outweigh waking
# them. Both are estimates with no measurement on record.
PARALLEL_WORK, PARALLEL_ELEMENTS = 600_000, 1 << 14


class MapKernel(MapSpec):
    __slots__ = ()

    def emit(self) -> Code:
        return MapEmitter(self).run()

    def tasks(self) -> int:
        if not self.parallel:
            return 0
        if is_symbolic(self.shape):
            return SHARES
        plan = MapPlan(self)
        return math.prod(plan.counts) * plan.chunks


class Numbering:
    """Gives each distinct operation, operand, parameter and size of a statement a number."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.operations: dict[Operation, int] = {}
        self.operands: dict[tuple[Buffer, int], int] = {}
        self.parameters: dict[int, int] = {}  # by their bits
        self.numbers: dict[Expr, int] = {}
        self.stand_ins = StandIns(lambda _: TYPICAL_SIZE)

    def access(self, view: View, strides: tuple[int, ...]) -> Access:
        operand = self.operands.setdefault(view.start, len(self.operands))
        return Access(operand, view.dtype, self.stand_ins.each(strides))

    def parameter(self, word: int) -> int:
        return self.parameters.setdefault(word, len(self.parameters))

    def add(self, expr: Expr, strides: Iterator[tuple[int, ...]]) -> None:
        args = tuple([self.numbers[arg] for arg in expr.args])
        if expr.op == "load" and expr.view.buffer is COUNTING:
            offset, steps = expr.view.offset, self.stand_ins.each(next(strides))
            if type(offset) is Size:
                start = self.stand_ins.of_operand(offset)
                operation = Operation("count", expr.dtype, args, start, strides=steps)
            else:
                operation = Operation(
                    "count", expr.dtype, args, operand=self.parameter(offset), strides=steps
                )
        elif expr.op == "load":
            operand, stored, steps = self.access(expr.view, next(strides))
            operation = Operation("load", expr.dtype, args, operand=operand, strides=steps, stored=stored)
        elif expr.op == "constant" and expr.is_float and (word := as_word(expr)):
            operation = Operation("parameter", expr.dtype, args, operand=self.parameter(word))
        elif expr.op == "function":
            operation = Operation(expr.op, expr.dtype, args, best_definition(str(expr.detail), self.target))
        else:
            operation = Operation(expr.op, expr.dtype, args, expr.detail)
        self.numbers[expr] = self.operations.setdefault(operation, len(self.operations))


def as_word(number: Expr) -> int:
    """The bits of a float constant, as a word of the table."""
    bits = struct.pack("<d" if number.dtype is torch.float64 else "<f4x", number.detail)
    return int.from_bytes(bits, "little", signed=True)


def describe(statement: Map, target: Target) -> Launch:
    out, scatters = statement.out, statement.at is not None
    # The first row orders the loops, and a scatter keeps index order. The second marks a running dimension.
    marks = [contiguous_strides(out.shape) if scatters else out.strides]
    marks.append(tuple(int(dim == statement.along) for dim in range(out.rank)))
    rows = [*marks, *(view.strides for view in statement.views)]
    shape, (_, along, out_strides, *load_strides) = simplify(out.shape, rows)
    numbering, remaining = Numbering(target), iter(load_strides)
    for expr in statement.order:
        numbering.add(expr, remaining)
    # Threads pay from this many elements.
    least = max(PARALLEL_ELEMENTS, -(-PARALLEL_WORK // (2 + cost(statement.order))))
    varies, written = is_symbolic(shape), [out, *(view for view, _ in statement.others)]
    kernel = MapKernel(
        shape=numbering.stand_ins.each(shape),
        operations=tuple(numbering.operations),
        result=numbering.numbers[statement.expr],
        at=None if statement.at is None else numbering.numbers[statement.at],
        in_place=any(
            b is v.buffer and surely_equal(n, v.offset) for b, n in numbering.operands for v in written
        ),
        out=None if statement.required else numbering.access(out, out_strides),
        others=tuple(
            (numbering.access(view, next(remaining)), numbering.numbers[e]) for view, e in statement.others
        ),
        reduce=statement.reduce if statement.along is None or any(along) else None,
        along=along.index(1) if any(along) else None,
        operands=len(numbering.operands),
        parameters=len(numbering.parameters),
        sizes=len(numbering.stand_ins.sizes),
        cost=cost(statement.order),
        parallel=(varies or out.numel >= least) and not scatters and not statement.required,
        target=target,
        interleaves=len(written) == 2 and Parts(*written).is_interleaved,
    )
    if varies and kernel.reduce:
        plan = MapPlan(kernel)
        # Where the sizes do not imply this, the comparison makes it a condition.
        if not all(shape[dim] >= 1 for dim in plan.folded):
            raise ValueError("a kernel cannot reduce over no elements")
        kernel = kernel._replace(parallel=kernel.parallel and bool(plan.shared()))
    threads = Threads(SHARES, out.numel - least) if varies and kernel.parallel else None
    operands, parameters = list(numbering.operands), list(numbering.parameters)
    return Launch(kernel, operands, parameters, numbering.stand_ins.sizes, threads)
