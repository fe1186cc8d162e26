"""The kernel for a `Map`: elementwise work, reductions, running sums, gathers and scatters."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ....core.tensor_spec import contiguous_strides
from ..ir.expressions import COUNTING, Detail, Expr, constant, maximum, minimum, where
from ..ir.statements import Map, cost
from ..ir.views import Buffer, View, simplify
from .target import Target, lanes_for
from .text import Code, Index
from .vectors import (
    FAILED,
    MAX_SHUFFLED_STRIDE,
    Access,
    Kernel,
    Launch,
    Vector,
    identity,
    vector_type,
)

MAX_FLOAT_TERMS = 64  # a longer chain of float32 additions is done in float64, to bound its error
# The rest are estimates with no measurement on record. Costs are on the scale of `statements.cost`.
# Threads share a kernel only if its work and its size outweigh waking them.
PARALLEL_WORK, PARALLEL_ELEMENTS = 600_000, 1 << 14
CHUNK = 256  # vectors in one parallel task: enough to hide its set-up, and few enough to balance the threads
# A cheap reduction down the columns of a tensor that outgrows L2 is bound by memory. It takes up to this
# many vectors of each row at once, so that it uses whole cache lines.
WIDE_VECTORS, WIDE_ELEMENTS, WIDE_COST = 8, 1 << 18, 8
MAX_TRANSPOSED_COST = 4  # of an expression that is written out for each row of a transposed tile
MAX_UNROLLED_COST = 64  # of one iteration of a reduction that is unrolled
# Cycles for each vector, which choose the dimension that lanes run along.
GATHER, GATHER_LANE = 2, 1.5  # a gather takes the first, and the second for each lane
TRANSPOSE = 5
SHUFFLE = 2  # for each further vector that a strided load spans
FOLD_LEVEL = 3  # to halve the lanes of a result
_COMBINE = {"sum": operator.add, "prod": operator.mul, "max": maximum, "min": minimum}


class Operation(NamedTuple):
    """An `Expr` with numbers for its arguments. Two operations are new here:

    "parameter" is a float constant that comes from the table, and "count" is a load of `COUNTING`.
    """

    op: str
    dtype: torch.dtype
    args: tuple[int, ...]
    detail: Detail = None
    operand: int = 0  # which operand a "load" reads, or which parameter a "parameter" or "count" does
    strides: tuple[int, ...] = ()  # of a "load" or "count"
    stored: torch.dtype = torch.int64  # the dtype in memory, for a "load"

    @property
    def access(self) -> Access:
        return Access(self.operand, self.stored, self.strides)


class MapKernel(NamedTuple):
    """A `Map` without its addresses and float constants, so that like statements share machine code."""

    shape: tuple[int, ...]
    operations: tuple[Operation, ...]
    result: int
    at: int | None
    out: Access | None
    reduce: str | None
    along: int | None
    operands: int
    in_place: bool
    cost: int
    parallel: bool
    target: Target

    def emit(self) -> Code:
        return _MapEmitter(self).run()

    def tasks(self) -> int:
        return math.prod(_MapPlan(self).task_sizes) if self.parallel else 0


class _Numbering:
    """Gives each distinct operation, operand and parameter of a statement a number."""

    def __init__(self) -> None:
        self.operations: dict[Operation, int] = {}
        self.operands: dict[tuple[Buffer, int], int] = {}
        self.parameters: dict[int, int] = {}  # by their bits
        self.numbers: dict[Expr, int] = {}

    def access(self, view: View, strides: tuple[int, ...]) -> Access:
        return Access(self.operands.setdefault(view.start, len(self.operands)), view.dtype, strides)

    def parameter(self, word: int) -> int:
        return self.parameters.setdefault(word, len(self.parameters))

    def add(self, expr: Expr, strides: Iterator[tuple[int, ...]]) -> None:
        args = tuple([self.numbers[arg] for arg in expr.args])
        if expr.op == "load" and expr.view.buffer is COUNTING:
            operation = Operation(
                "count", expr.dtype, args, operand=self.parameter(expr.view.offset), strides=next(strides)
            )
        elif expr.op == "load":
            operand, stored, steps = self.access(expr.view, next(strides))
            operation = Operation("load", expr.dtype, args, operand=operand, strides=steps, stored=stored)
        elif expr.op == "constant" and expr.is_float and (word := _as_word(expr)):
            operation = Operation("parameter", expr.dtype, args, operand=self.parameter(word))
        else:
            operation = Operation(expr.op, expr.dtype, args, expr.detail)
        self.numbers[expr] = self.operations.setdefault(operation, len(self.operations))


def _as_word(number: Expr) -> int:
    """The bits of a float constant, as a word of the table."""
    bits = struct.pack("<d" if number.dtype is torch.float64 else "<f4x", number.detail)
    return int.from_bytes(bits, "little", signed=True)


def describe(statement: Map, target: Target) -> Launch:
    out, scatters = statement.out, statement.at is not None
    # The first row orders the loops, and a scatter keeps index order. The second marks a running dimension.
    marks = [contiguous_strides(out.shape) if scatters else out.strides]
    marks.append(tuple(int(dim == statement.along) for dim in range(out.rank)))
    rows = [*marks, out.strides, *(e.view.strides for e in statement.loads)]
    shape, (_, along, out_strides, *load_strides) = simplify(out.shape, rows)
    numbering, remaining = _Numbering(), iter(load_strides)
    for expr in statement.order:
        numbering.add(expr, remaining)
    is_large = statement.work >= PARALLEL_WORK and out.numel >= PARALLEL_ELEMENTS
    kernel = MapKernel(
        shape=shape,
        operations=tuple(numbering.operations),
        result=numbering.numbers[statement.expr],
        at=None if statement.at is None else numbering.numbers[statement.at],
        in_place=out.start in numbering.operands,
        out=None if statement.required else numbering.access(out, out_strides),
        reduce=statement.reduce if statement.along is None or any(along) else None,
        along=along.index(1) if any(along) else None,
        operands=len(numbering.operands),
        cost=cost(statement.order),
        parallel=is_large and not scatters and not statement.required,
        target=target,
    )
    return Launch(kernel, list(numbering.operands), list(numbering.parameters))


class _MapPlan:
    """Which dimension the lanes run along (`vector`), and how the others become loops."""

    def __init__(self, kernel: MapKernel) -> None:
        self.kernel = kernel
        shape, out = kernel.shape, kernel.out
        self.loads = [o for o in kernel.operations if o.op == "load"]
        dims = range(len(shape))
        self.folded = [d for d in dims if out and kernel.reduce and (d == kernel.along or not out.strides[d])]
        sizes = [o.stored.itemsize for o in self.loads if o.dtype.is_floating_point]
        self.most_lanes = kernel.target.vector_bytes // max(4, *sizes, out.dtype.itemsize if out else 0)
        self.vector: int | None = min([*reversed(dims), None], key=self._cycles)
        self.size = 1 if self.vector is None else shape[self.vector]
        self.lanes = lanes_for(self.size, self.most_lanes)
        folds_columns = self.folded and self.vector not in self.folded
        if folds_columns and math.prod(shape) > WIDE_ELEMENTS and kernel.cost <= WIDE_COST:
            while self.lanes < WIDE_VECTORS * self.most_lanes and 4 * self.lanes <= self.size:
                self.lanes *= 2
        self.across = self._across(self.vector)
        self.outer = [d for d in dims if d not in self.folded and d != self.vector]
        self.steps = 1 if self.vector in self.folded else -(-self.size // self.lanes)
        self.chunks = -(-self.steps // CHUNK) if kernel.parallel else 1
        counts = [-(-shape[d] // self.lanes) if d == self.across else shape[d] for d in self.outer]
        self.task_sizes = [*counts, self.chunks]

    def varying(self, dim: int | None) -> list[bool]:
        """For each operation, whether it differs along `dim`."""
        flags: list[bool] = []
        for o in self.kernel.operations:
            moves = dim is not None and o.op in ("load", "count") and o.strides[dim] != 0
            flags.append(moves or any(flags[arg] for arg in o.args))
        return flags

    def is_far(self, load: Operation, dim: int) -> bool:
        return abs(load.strides[dim]) > MAX_SHUFFLED_STRIDE and not load.args

    def _across(self, dim: int | None) -> int | None:
        """A dimension along which far-strided loads are contiguous, so that tiles can be transposed."""
        kernel = self.kernel
        if dim is None or kernel.reduce or kernel.in_place or kernel.at is not None or kernel.shape[dim] < 4:
            return None
        far = [load.strides for load in self.loads if self.is_far(load, dim)]
        return next((s.index(1) for s in far if 1 in s and kernel.shape[s.index(1)] >= 3), None)

    def _cycles(self, dim: int | None) -> float:
        """An estimate for the kernel with its lanes along `dim`, or in scalar code for None."""
        kernel, total = self.kernel, math.prod(self.kernel.shape)
        if dim is None:
            return total * (kernel.cost + 2)
        varying, size, out = self.varying(dim), kernel.shape[dim], kernel.out
        if dim == kernel.along or (
            out and kernel.at is not None and (varying[kernel.at] or not out.strides[dim])
        ):
            return math.inf
        lanes, across = lanes_for(size, self.most_lanes), self._across(dim)
        gather, each = GATHER + GATHER_LANE * lanes, kernel.cost + 1.0
        for load in self.loads:
            strides = load.strides
            if self.is_far(load, dim):
                each += TRANSPOSE if across is not None and strides[across] == 1 else gather
            elif any(varying[arg] for arg in load.args):
                each += gather
            else:
                each += max(abs(strides[dim]) - 1, 0) * SHUFFLE
        if out and out.strides[dim] not in (0, 1):
            each += 2 * gather  # a scatter
        vectors = total // size * -(-size // lanes)
        if dim not in self.folded:
            return vectors * each
        outputs = total // math.prod(kernel.shape[d] for d in self.folded)
        return vectors * each + outputs * FOLD_LEVEL * lanes.bit_length()


class _MapEmitter(_MapPlan):
    def __init__(self, kernel: MapKernel) -> None:
        super().__init__(kernel)
        self.code = Kernel(kernel.operands)
        self.varies = self.varying(self.vector)
        self.parameters = {
            o: self.code.parameter(o.operand, o.dtype)
            for o in kernel.operations
            if o.op in ("count", "parameter")
        }

    def run(self) -> Code:
        self.code.tasks(self.task_sizes, self._task, self.kernel.parallel)
        return self.code.finish()

    def _task(self, task: list[Index]) -> None:
        code, kernel = self.code, self.kernel
        indices: list[Index] = [0] * len(kernel.shape)
        for dim, index in zip(self.outer, task, strict=False):
            indices[dim] = self._clamped(index, kernel.shape[dim]) if dim == self.across else index
        if self.vector in self.folded:
            return self._fold_lanes(indices)
        hoisted: dict[int, Vector] = {}
        if not kernel.reduce and self.across is None and self.steps != 1:
            hoisted = self._values(indices, 0, {}, uniform_only=True)
        # The last vector overlaps the one before, unless computing an element twice would change it.
        only_once = kernel.in_place or kernel.at is not None
        tail = self.size % self.lanes if only_once and self.size > self.lanes else 0
        whole, count = self.steps - bool(tail), min(self.size, self.lanes)

        def step(index: Index, _: Any = None, count: int = count) -> None:
            start = code.linear([(index, self.lanes)]) if tail else self._clamped(index, self.size)
            self._vector(self._with(indices, self.vector, start), count, hoisted)

        if self.chunks == 1:
            code.loop(0, whole, step)
            if tail:
                step(whole, count=tail)
            return
        first = code.linear([(task[-1], CHUNK)])
        with code.when(code.test("slt", first, whole)):
            code.loop(first, code.smaller(code.linear([(first, 1)], CHUNK), whole), step)
        if tail:
            with code.when(code.test("eq", task[-1], self.chunks - 1)):
                step(whole, count=tail)

    def _clamped(self, index: Index, size: int) -> Index:
        """Where a vector starts. A last one that would stick out moves back."""
        start = self.code.linear([(index, self.lanes)])
        return self.code.smaller(start, max(size - self.lanes, 0)) if size % self.lanes else start

    @staticmethod
    def _with(indices: list[Index], dim: int | None, index: Index) -> list[Index]:
        return [index if d == dim else old for d, old in enumerate(indices)]

    def _stride(self, access: Access) -> int:
        return 0 if self.vector is None else access.strides[self.vector]

    def _values(
        self, indices: list[Index], count: int, given: dict[int, Vector], uniform_only: bool = False
    ) -> dict[int, Vector]:
        code, values = self.code, dict(given)
        for number, o in enumerate(self.kernel.operations):
            if number in values or (uniform_only and self.varies[number]):
                continue
            args, lanes = [values[arg] for arg in o.args], self.lanes if self.varies[number] else 1
            if o.op == "parameter":
                values[number] = self.parameters[o]
            elif o.op == "count":
                start = code.linear(
                    list(zip(indices, o.strides, strict=True)), code.scalar(self.parameters[o])
                )
                values[number] = code.counting(start, self._stride(o.access), lanes)
            elif o.op == "load":
                offsets = args[0] if args and args[0].lanes > 1 else None
                pointer = self._address(o.access, indices, args[0] if args and not offsets else None)
                values[number] = code.read(pointer, o.stored, self._stride(o.access), count, lanes, offsets)
            else:
                values[number] = code.operation(o.op, o.dtype, args, o.detail)
        return values

    def _address(self, access: Access, indices: list[Index], offset: Vector | None = None) -> str:
        pointer = self.code.address(access, indices)
        return (
            self.code.at(pointer, self.code.scalar(offset), f"[{access.dtype.itemsize} x i8]")
            if offset
            else pointer
        )

    def _store(self, value: Vector, indices: list[Index], count: int, offset: Vector | None = None) -> None:
        out = self.kernel.out
        assert out is not None
        value = value if count == 1 else self.code.widen(value, self.lanes)
        self.code.write(value, self._address(out, indices, offset), out.dtype, self._stride(out), count)

    def _vector(self, indices: list[Index], count: int, given: dict[int, Vector]) -> None:
        if self.kernel.reduce:
            self._fold_rows(indices, count)
        elif self.across is not None:
            self._transposed(indices, count)
        else:
            self._element(indices, count, given)

    def _element(self, indices: list[Index], count: int, given: dict[int, Vector]) -> None:
        code, kernel, values = self.code, self.kernel, self._values(indices, count, given)
        if kernel.out is not None:
            return self._store(
                values[kernel.result], indices, count, None if kernel.at is None else values[kernel.at]
            )
        wrong = code.evaluate(~values[kernel.result].expr & code.first_lanes(count, self.lanes).expr)
        with code.when(code.any_lane(wrong), rarely=True):
            code.store("i64", 1, "%context", FAILED)

    def _transposed(self, indices: list[Index], count: int) -> None:
        code, across, lanes = self.code, self.across, self.lanes
        assert across is not None and self.vector is not None
        height, tiles = min(lanes, self.kernel.shape[across]), {}
        for number, o in enumerate(self.kernel.operations):
            if o.op == "load" and self.is_far(o, self.vector) and o.strides[across] == 1:
                corner = code.address(o.access, indices)
                step = self._stride(o.access) * o.stored.itemsize
                columns = [
                    code.read(code.at(corner, i * step), o.stored, 1, height, lanes) for i in range(count)
                ]
                tiles[number] = code.transpose(columns + columns[:1] * (lanes - count))[:height]

        def row(offset: Index, rows: dict[int, Vector]) -> None:
            self._element(
                self._with(indices, across, code.linear([(offset, 1)], indices[across])), count, rows
            )

        if self.kernel.cost <= MAX_TRANSPOSED_COST and len(tiles) == 1:  # the tile stays in registers
            for offset in range(height):
                row(offset, {number: rows[offset] for number, rows in tiles.items()})
            return
        spilled = {
            number: (code.stack(f"[{height * lanes * 8} x i8]"), rows[0].dtype)
            for number, rows in tiles.items()
        }

        def place(number: int, offset: Index) -> tuple[str, torch.dtype]:
            memory, dtype = spilled[number]
            return code.at(memory, code.linear([(offset, lanes * dtype.itemsize)])), dtype

        for number, rows in tiles.items():
            for offset, vector in enumerate(rows):
                code.write(vector, *place(number, offset), 1, lanes)
        code.loop(
            0,
            height,
            lambda offset, _: row(offset, {n: code.read(*place(n, offset), 1, lanes, lanes) for n in tiles}),
        )

    # Reductions

    def _start(self, terms: int) -> Vector:
        kernel = self.kernel
        dtype = kernel.operations[kernel.result].dtype
        if (
            kernel.reduce == "sum"
            and dtype is torch.float32
            and terms > MAX_FLOAT_TERMS
            and kernel.along is None
        ):
            dtype = torch.float64
        return self.code.widen(
            self.code.evaluate(constant(identity(kernel.reduce or "", dtype), dtype)), self.lanes
        )

    def _combine(self, total: Vector, term: Vector) -> Vector:
        return self.code.evaluate(_COMBINE[self.kernel.reduce or ""](total.expr, term.expr.to(total.dtype)))

    def _inside(self, indices: list[Index], dims: Sequence[int], inner: Sequence[Index]) -> list[Index]:
        moved = dict(zip(dims, inner, strict=True))
        return [moved.get(dim, index) for dim, index in enumerate(indices)]

    def _fold_rows(self, indices: list[Index], count: int) -> None:
        """Each lane has its own result."""
        sizes = [self.kernel.shape[dim] for dim in self.folded]
        start = self._start(math.prod(sizes))

        def body(inner: list[Index], carried: list[str]) -> list[str]:
            here = self._inside(indices, self.folded, inner)
            total = self._combine(
                start._replace(name=carried[0]), self._values(here, count, {})[self.kernel.result]
            )
            if self.kernel.along is not None:
                self._store(total, here, count)
            return [total.name]

        (total,) = self.code.nest(sizes, body, [(start.type, start.name)])
        if self.kernel.along is None:
            self._store(start._replace(name=total), indices, count)

    def _fold_lanes(self, indices: list[Index]) -> None:
        """All lanes go into one result."""
        code, kernel, lanes = self.code, self.kernel, self.lanes
        dims = [dim for dim in self.folded if dim != self.vector]
        sizes, (whole, tail) = [kernel.shape[dim] for dim in dims], divmod(self.size, lanes)
        # Several totals hide the latency of an addition.
        fits = [n for n in (4, 2) if whole and whole % n == 0 and n * kernel.cost <= MAX_UNROLLED_COST]
        unroll = max(fits, default=1)
        start = self._start(math.prod(sizes) * (whole // unroll + bool(tail)))
        kind = vector_type(start.dtype, lanes)

        def row(inner: list[Index], totals: list[str]) -> list[str]:
            here = self._inside(indices, dims, inner)
            hoisted = self._values(here, 0, {}, uniform_only=True)

            def add(total: str, position: Index, count: int) -> str:
                term = self._values(self._with(here, self.vector, position), count, hoisted)[kernel.result]
                if count < lanes:
                    term = code.evaluate(
                        where(code.first_lanes(count, lanes).expr, term.expr.to(start.dtype), start.expr)
                    )
                return self._combine(start._replace(name=total), term).name

            def step(position: Index, totals: list[str]) -> list[str]:
                return [
                    add(total, code.linear([(i, lanes)], position), lanes) for i, total in enumerate(totals)
                ]

            if whole:
                totals = code.loop(
                    0, whole * lanes, step, [(kind, total) for total in totals], unroll * lanes
                )
            return [add(totals[0], whole * lanes, tail), *totals[1:]] if tail else totals

        totals = [start._replace(name=name) for name in code.nest(sizes, row, [(kind, start.name)] * unroll)]
        while len(totals) > 1:
            totals = [self._combine(a, b) for a, b in zip(totals[::2], totals[1::2], strict=True)]
        total = totals[0]
        while total.lanes > 1:
            half = total.lanes // 2
            total = self._combine(
                *(code.shuffle(total, None, range(first, first + half)) for first in (0, half))
            )
        self._store(total, indices, 1)
