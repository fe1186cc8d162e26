"""The kernel for a `Map`: elementwise work, reductions, running sums, gathers and scatters."""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ....core.sizes import Size, hint, hints, is_symbolic, same, surely_equal
from ....core.tensor_spec import contiguous_strides
from ..ir.expressions import COUNTING, Detail, Expr, constant, maximum, minimum, where
from ..ir.statements import Map, cost
from ..ir.views import Buffer, View, simplify
from .stand_ins import StandIns
from .target import Target, lanes_for
from .text import Body, Code, Index
from .vectors import (
    FAILED,
    MAX_SHUFFLED_STRIDE,
    SHARES,
    Access,
    Kernel,
    Launch,
    Threads,
    Vector,
    identity,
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
# What a plan takes a size that varies to be. It ignores the hint, since later calls may be far from that.
TYPICAL_SIZE = 64
# Cycles for each vector, which choose the dimension that lanes run along.
GATHER, GATHER_LANE = 2, 1.5  # a gather takes the first, and the second for each lane
TRANSPOSE = 5
SHUFFLE = 2  # for each further vector that a strided load spans
FOLD_LEVEL = 3  # to halve the lanes of a result
_COMBINE = {"sum": operator.add, "prod": operator.mul, "max": maximum, "min": minimum}


class Operation(NamedTuple):
    """An `Expr` with numbers for its arguments. Two operations are new here:

    "parameter" is a float constant that comes from the table, and "count" is a load of `COUNTING`.
    If the offset of that load varies, `detail` is its stand-in.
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
    """A `Map` without its addresses and float constants, so that like statements share machine code.

    Sizes and strides that vary are stand-ins.
    """

    shape: tuple[int, ...]
    operations: tuple[Operation, ...]
    result: int
    at: int | None
    out: Access | None
    reduce: str | None
    along: int | None
    operands: int
    parameters: int
    sizes: int
    in_place: bool
    cost: int
    parallel: bool
    target: Target

    def emit(self) -> Code:
        return _MapEmitter(self).run()

    def tasks(self) -> int:
        if not self.parallel:
            return 0
        plan = _MapPlan(self)
        return SHARES if is_symbolic(self.shape) else math.prod(plan.counts) * plan.chunks


class _Numbering:
    """Gives each distinct operation, operand, parameter and size of a statement a number."""

    def __init__(self) -> None:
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
                operation = Operation("count", expr.dtype, args, self.stand_ins.of(offset), strides=steps)
            else:
                operation = Operation(
                    "count", expr.dtype, args, operand=self.parameter(offset), strides=steps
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
    # Threads pay from this many elements.
    least = max(PARALLEL_ELEMENTS, -(-PARALLEL_WORK // (2 + cost(statement.order))))
    varies = is_symbolic(shape)
    kernel = MapKernel(
        shape=numbering.stand_ins.each(shape),
        operations=tuple(numbering.operations),
        result=numbering.numbers[statement.expr],
        at=None if statement.at is None else numbering.numbers[statement.at],
        in_place=any(b is out.buffer and surely_equal(start, out.offset) for b, start in numbering.operands),
        out=None if statement.required else numbering.access(out, out_strides),
        reduce=statement.reduce if statement.along is None or any(along) else None,
        along=along.index(1) if any(along) else None,
        operands=len(numbering.operands),
        parameters=len(numbering.parameters),
        sizes=len(numbering.stand_ins.sizes),
        cost=cost(statement.order),
        parallel=(varies or out.numel >= least) and not scatters and not statement.required,
        target=target,
    )
    if varies and kernel.reduce:
        plan = _MapPlan(kernel)
        # Where the sizes do not imply this, the comparison makes it a condition.
        if not all(shape[dim] >= 1 for dim in plan.folded):
            raise ValueError("a kernel cannot reduce over no elements")
        kernel = kernel._replace(parallel=kernel.parallel and bool(plan.outer or plan.shares_steps))
    threads = Threads(SHARES, out.numel - least) if varies and kernel.parallel else None
    operands, parameters = list(numbering.operands), list(numbering.parameters)
    return Launch(kernel, operands, parameters, numbering.stand_ins.sizes, threads)


def _is_multiple(size: int, factor: int) -> bool:
    return same(size % factor, 0)


class _MapPlan:
    """Which dimension the lanes run along (`vector`), and how the others become loops."""

    def __init__(self, kernel: MapKernel) -> None:
        self.kernel = kernel
        shape, out = kernel.shape, kernel.out
        self.typical: tuple[int, ...] = hints(shape)
        self.loads = [o for o in kernel.operations if o.op == "load"]
        dims = range(len(shape))
        self.folded = [
            d for d in dims if out and kernel.reduce and (d == kernel.along or not hint(out.strides[d]))
        ]
        sizes = [o.stored.itemsize for o in self.loads if o.dtype.is_floating_point]
        self.most_lanes = kernel.target.vector_bytes // max(4, *sizes, out.dtype.itemsize if out else 0)
        self.vector: int | None = min([*reversed(dims), None], key=self._cycles)
        self.size = 1 if self.vector is None else shape[self.vector]
        self.lanes = lanes_for(hint(self.size), self.most_lanes)
        folds_columns = self.folded and self.vector not in self.folded and type(self.size) is int
        if folds_columns and kernel.cost <= WIDE_COST:
            may_be_large = is_symbolic(shape) or math.prod(shape) > WIDE_ELEMENTS
            while (
                may_be_large and self.lanes < WIDE_VECTORS * self.most_lanes and 4 * self.lanes <= self.size
            ):
                self.lanes *= 2
        self.across = self._across(self.vector)
        # The last vector overlaps the one before, unless computing an element twice would change it.
        self.overlaps = not kernel.in_place and kernel.at is None
        self.outer = [d for d in dims if d not in self.folded and d != self.vector]
        self.counts = [self._vectors_in(shape[d]) if d == self.across else shape[d] for d in self.outer]
        self.steps = 1 if self.vector in self.folded else self._vectors_in(self.size)
        self.shares_steps = type(self.steps) is Size or self.steps > CHUNK  # if there are threads
        self.chunks = -(-self.steps // CHUNK) if kernel.parallel and not is_symbolic(shape) else 1

    def _vectors_in(self, size: int) -> int:
        return (size + (self.lanes - 1)) // self.lanes

    def varying(self, dim: int | None) -> list[bool]:
        """For each operation, whether it differs along `dim`."""
        flags: list[bool] = []
        for o in self.kernel.operations:
            moves = dim is not None and o.op in ("load", "count") and hint(o.strides[dim]) != 0
            flags.append(moves or any(flags[arg] for arg in o.args))
        return flags

    def is_far(self, load: Operation, dim: int) -> bool:
        return abs(hint(load.strides[dim])) > MAX_SHUFFLED_STRIDE and not load.args

    def _across(self, dim: int | None) -> int | None:
        """A dimension along which far-strided loads are contiguous, so that tiles can be transposed."""
        kernel = self.kernel
        if dim is None or kernel.reduce or kernel.in_place or kernel.at is not None or self.typical[dim] < 4:
            return None
        far = [hints(load.strides) for load in self.loads if self.is_far(load, dim)]
        return next((s.index(1) for s in far if 1 in s and self.typical[s.index(1)] >= 3), None)

    def _cycles(self, dim: int | None) -> float:
        """An estimate for the kernel with its lanes along `dim`, or in scalar code for None."""
        kernel, total = self.kernel, math.prod(self.typical)
        if dim is None:
            return total * (kernel.cost + 2)
        varying, size, out = self.varying(dim), self.typical[dim], kernel.out
        out_stride = hint(out.strides[dim]) if out else 1
        if dim == kernel.along or (kernel.at is not None and (varying[kernel.at] or not out_stride)):
            return math.inf
        lanes, across = lanes_for(size, self.most_lanes), self._across(dim)
        gather, each = GATHER + GATHER_LANE * lanes, kernel.cost + 1.0
        for load in self.loads:
            strides = load.strides
            if self.is_far(load, dim):
                each += TRANSPOSE if across is not None and hint(strides[across]) == 1 else gather
            elif any(varying[arg] for arg in load.args):
                each += gather
            else:
                each += max(abs(hint(strides[dim])) - 1, 0) * SHUFFLE
        if out_stride not in (0, 1):
            each += 2 * gather  # a scatter
        has_tail = type(kernel.shape[dim]) is Size and not _is_multiple(kernel.shape[dim], lanes)
        vectors = total // size * (-(-size // lanes) + has_tail)
        if dim not in self.folded:
            return vectors * each
        outputs = total // math.prod(self.typical[d] for d in self.folded)
        return vectors * each + outputs * FOLD_LEVEL * lanes.bit_length()


class _MapEmitter(_MapPlan):
    def __init__(self, kernel: MapKernel) -> None:
        super().__init__(kernel)
        self.code = Kernel(kernel.operands, kernel.parameters, kernel.sizes)
        self.varies = self.varying(self.vector)
        self.parameters = {
            o: self.code.parameter(o.operand, o.dtype)
            for o in kernel.operations
            if o.op in ("count", "parameter") and o.detail is None
        }

    def run(self) -> Code:
        if is_symbolic(self.kernel.shape):
            self._share()
        else:
            self.code.tasks([*self.counts, self.chunks], self._chunk, self.kernel.parallel)
        return self.code.finish()

    def _chunk(self, task: list[Index]) -> None:
        """One task of a kernel whose shape is fixed."""
        code, (*outer, chunk) = self.code, task
        if self.chunks == 1:
            return self._row(outer, 0, self.steps)
        indices = self._row_start(outer)
        hoisted, whole = self._hoisted(indices), self._whole_steps() or self.steps
        first = code.linear([(chunk, CHUNK)])
        with code.when(code.test("slt", first, whole)):
            end = code.smaller(code.linear([(first, 1)], CHUNK), whole)
            code.loop(first, end, lambda step, _: self._whole(indices, step, hoisted))
        if whole != self.steps:
            with code.when(code.test("eq", chunk, self.chunks - 1)):
                self._partial(indices, whole, hoisted)

    def _share(self) -> None:
        """This thread's part of a kernel whose shape varies."""
        code = self.code
        ranges: list[tuple[Index, Index]] = [(0, count) for count in (*self.counts, self.steps)]
        if self.kernel.parallel:
            weights = [*self.counts, self.steps // CHUNK] if self.shares_steps else self.counts
            ranges[: len(weights)] = code.share([end for _, end in ranges[: len(weights)]], weights)
        *outer, steps = ranges
        lengths = [code.linear([(first, -1)], end) for first, end in ranges]
        with code.when(code.test("sgt", functools.reduce(code.smaller, lengths), 0)):
            starts, ends = [first for first, _ in outer], [end for _, end in outer]
            code.nest(ends, lambda indices, _: self._row(indices, *steps), starts=starts)

    def _row(self, outer: list[Index], first: Index, end: Index) -> None:
        """The steps from `first` to `end`, at these indices of the outer dimensions."""
        code, indices = self.code, self._row_start(outer)
        if self.vector in self.folded:
            return self._fold_lanes(indices)
        hoisted, whole = self._hoisted(indices), self._whole_steps()
        if whole is None:
            code.loop(first, end, lambda step, _: self._whole(indices, step, hoisted))
            return
        code.loop_if_any(first, code.smaller(end, whole), lambda step, _: self._whole(indices, step, hoisted))
        if self.across is not None:
            code.loop_if_any(
                code.larger(first, whole), end, lambda step, _: self._partial(indices, step, hoisted)
            )
        elif type(whole) is int and type(end) is int:
            self._partial(indices, whole, hoisted)
        else:
            with code.when(code.test("slt", whole, end)):
                self._partial(indices, whole, hoisted)

    def _row_start(self, outer: list[Index]) -> list[Index]:
        indices: list[Index] = [0] * len(self.kernel.shape)
        for dim, index in zip(self.outer, outer, strict=True):
            indices[dim] = self._clamped(index, self.kernel.shape[dim]) if dim == self.across else index
        return indices

    def _hoisted(self, indices: list[Index]) -> dict[int, Vector]:
        """The values that all steps of a row share."""
        if self.kernel.reduce or self.across is not None or same(self.steps, 1):
            return {}
        return self._values(indices, 0, {}, uniform_only=True)

    def _whole_steps(self) -> Index | None:
        """How many steps take a whole vector or tile, or None if all do. A short fixed size is whole."""
        code, lanes = self.code, self.lanes
        if not self.overlaps:
            is_short = type(self.size) is int and self.size < lanes
            return None if is_short or _is_multiple(self.size, lanes) else self.size // lanes
        sides = [self.size] if self.across is None else [self.size, self.kernel.shape[self.across]]
        unsure: list[Index] = [side for side in sides if type(side) is Size and not _is_multiple(side, lanes)]
        if not unsure:
            return None
        return code.select(code.test("slt", functools.reduce(code.smaller, unsure), lanes), 0, self.steps)

    def _whole(self, indices: list[Index], step: Index, hoisted: dict[int, Vector]) -> None:
        start = self._clamped(step, self.size) if self.overlaps else self.code.linear([(step, self.lanes)])
        self._vector(self._with(indices, self.vector, start), min(hint(self.size), self.lanes), hoisted)

    def _partial(self, indices: list[Index], step: Index, hoisted: dict[int, Vector]) -> None:
        """A step that may have fewer lanes. A tile is then done row by row, with gathers."""
        code, start = self.code, self.code.linear([(step, self.lanes)])
        here, count = self._with(indices, self.vector, start), self._count_from(start)
        if self.across is None:
            return self._vector(here, count, hoisted)
        height = code.smaller(self.kernel.shape[self.across], self.lanes)
        code.loop(0, height, lambda offset, _: self._element(self._below(here, offset), count, {}))

    def _count_from(self, start: Index) -> Index:
        """How many lanes of a vector that starts here are inside the tensor."""
        return self.code.smaller(self.code.linear([(start, -1)], self.size), self.lanes)

    def _clamped(self, index: Index, size: int) -> Index:
        """Where a vector starts. A last one that would stick out moves back."""
        code = self.code
        start = code.linear([(index, self.lanes)])
        if _is_multiple(size, self.lanes):
            return start
        return code.smaller(start, code.larger(size - self.lanes, 0))

    def _below(self, indices: list[Index], offset: Index) -> list[Index]:
        """The indices of a row of the tile that has its corner at `indices`."""
        assert self.across is not None
        return self._with(indices, self.across, self.code.linear([(offset, 1)], indices[self.across]))

    @staticmethod
    def _with(indices: list[Index], dim: int | None, index: Index) -> list[Index]:
        return [index if d == dim else old for d, old in enumerate(indices)]

    def _stride(self, access: Access) -> int:
        return 0 if self.vector is None else access.strides[self.vector]

    def _values(
        self, indices: list[Index], count: Index, given: dict[int, Vector], uniform_only: bool = False
    ) -> dict[int, Vector]:
        code, values = self.code, dict(given)
        for number, o in enumerate(self.kernel.operations):
            if number in values or (uniform_only and self.varies[number]):
                continue
            args, lanes = [values[arg] for arg in o.args], self.lanes if self.varies[number] else 1
            if o.op == "parameter":
                values[number] = self.parameters[o]
            elif o.op == "count":
                offset = o.detail if type(o.detail) is Size else code.scalar(self.parameters[o])
                start = code.linear(list(zip(indices, o.strides, strict=True)), offset)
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

    def _store(self, value: Vector, indices: list[Index], count: Index, offset: Vector | None = None) -> None:
        out = self.kernel.out
        assert out is not None
        value = value if count == 1 else self.code.widen(value, self.lanes)
        self.code.write(value, self._address(out, indices, offset), out.dtype, self._stride(out), count)

    def _vector(self, indices: list[Index], count: Index, given: dict[int, Vector]) -> None:
        if self.kernel.reduce:
            self._fold_rows(indices, count)
        elif self.across is not None:
            self._transposed(indices)
        else:
            self._element(indices, count, given)

    def _element(self, indices: list[Index], count: Index, given: dict[int, Vector]) -> None:
        code, kernel, values = self.code, self.kernel, self._values(indices, count, given)
        if kernel.out is not None:
            return self._store(
                values[kernel.result], indices, count, None if kernel.at is None else values[kernel.at]
            )
        wrong = code.evaluate(~values[kernel.result].expr & code.first_lanes(count, self.lanes).expr)
        with code.when(code.any_lane(wrong), rarely=True):
            code.store("i64", 1, "%context", FAILED)

    def _transposed(self, indices: list[Index]) -> None:
        code, across, lanes = self.code, self.across, self.lanes
        assert across is not None and self.vector is not None
        count, height, tiles = min(lanes, hint(self.size)), min(lanes, self.typical[across]), {}
        for number, o in enumerate(self.kernel.operations):
            if o.op == "load" and self.is_far(o, self.vector) and hint(o.strides[across]) == 1:
                corner = code.address(o.access, indices)
                step = self._stride(o.access) * o.stored.itemsize
                columns = [
                    code.read(code.at(corner, i * step), o.stored, 1, height, lanes) for i in range(count)
                ]
                tiles[number] = code.transpose(columns + columns[:1] * (lanes - count))[:height]

        def row(offset: Index, rows: dict[int, Vector]) -> None:
            self._element(self._below(indices, offset), count, rows)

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
        if self._sums_float32 and not self._flushes and (type(terms) is Size or terms > MAX_FLOAT_TERMS):
            dtype = torch.float64
        return self._filled(identity(kernel.reduce or "", dtype), dtype)

    def _filled(self, value: float, dtype: torch.dtype) -> Vector:
        return self.code.widen(self.code.evaluate(constant(value, dtype)), self.lanes)

    @property
    def _sums_float32(self) -> bool:
        kernel = self.kernel
        is_float32 = kernel.operations[kernel.result].dtype is torch.float32
        return is_float32 and kernel.reduce == "sum" and kernel.along is None

    @property
    def _flushes(self) -> bool:
        """Whether the sum is one loop of unknown length, which `_fold_loop` keeps accurate."""
        return (
            self._sums_float32 and len(self.folded) == 1 and type(self.kernel.shape[self.folded[0]]) is Size
        )

    def _fold_loop(self, stop: Index, step: int, body: Body, start: Vector, totals: list[str]) -> list[str]:
        """A loop that updates the totals. A long float32 sum flushes them into a float64 one now and then."""
        code, carried = self.code, [(start.type, total) for total in totals]
        if not self._flushes:
            return code.loop_if_any(0, stop, body, carried, step)
        # Half of the terms that are allowed, which leaves room for the tail of a row.
        period, wide = step * MAX_FLOAT_TERMS // 2, self._filled(0, torch.float64)

        def flushing(position: Index, values: list[str]) -> list[str]:
            parts = [start._replace(name=name) for name in body(position, values[:-1]) or ()]
            flushed = wide._replace(name=values[-1])

            def flush() -> list[str]:
                total = self._combine(flushed, functools.reduce(self._combine, parts))
                return [*(start.name for _ in parts), total.name]

            is_due = code.test(
                "eq", code.pure(f"and i64 {code.linear([(position, 1)], step)}, {period - 1}"), 0
            )
            return code.update_if(is_due, flush, [v.typed for v in (*parts, flushed)], rarely=True)

        first, *others, flushed = code.loop_if_any(0, stop, flushing, [*carried, wide.typed], step)

        def with_flushed() -> str:
            return self._combine(start._replace(name=first), wide._replace(name=flushed)).name

        return [code.either(start.type, first, code.test("sge", stop, period), with_flushed), *others]

    def _combine(self, total: Vector, term: Vector) -> Vector:
        return self.code.evaluate(_COMBINE[self.kernel.reduce or ""](total.expr, term.expr.to(total.dtype)))

    def _inside(self, indices: list[Index], dims: Sequence[int], inner: Sequence[Index]) -> list[Index]:
        moved = dict(zip(dims, inner, strict=True))
        return [moved.get(dim, index) for dim, index in enumerate(indices)]

    def _fold_rows(self, indices: list[Index], count: Index) -> None:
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

        if self._flushes:
            (total,) = self._fold_loop(sizes[0], 1, lambda i, totals: body([i], totals), start, [start.name])
        else:
            (total,) = self.code.nest(sizes, body, [start.typed])
        if self.kernel.along is None:
            self._store(start._replace(name=total), indices, count)

    def _fold_lanes(self, indices: list[Index]) -> None:
        """All lanes go into one result."""
        code, kernel, lanes = self.code, self.kernel, self.lanes
        dims = [dim for dim in self.folded if dim != self.vector]
        sizes, vectors = [kernel.shape[dim] for dim in dims], self.size // lanes
        # Several totals hide the latency of an addition.
        choices = (2,) if type(vectors) is Size else [n for n in (4, 2) if vectors and vectors % n == 0]
        unroll = max([n for n in choices if n * kernel.cost <= MAX_UNROLLED_COST], default=1)
        has_tail, span = not _is_multiple(self.size, lanes), unroll * lanes
        start = self._start(math.prod(sizes) * (vectors // unroll + has_tail))

        def row(inner: list[Index], totals: list[str]) -> list[str]:
            here = self._inside(indices, dims, inner)
            hoisted = self._values(here, 0, {}, uniform_only=True)

            def add(total: str, position: Index, count: Index) -> str:
                term = self._values(self._with(here, self.vector, position), count, hoisted)[kernel.result]
                if count != lanes:
                    term = code.evaluate(
                        where(code.first_lanes(count, lanes).expr, term.expr.to(start.dtype), start.expr)
                    )
                return self._combine(start._replace(name=total), term).name

            def step(position: Index, totals: list[str]) -> list[str]:
                return [
                    add(total, code.linear([(i, lanes)], position), lanes) for i, total in enumerate(totals)
                ]

            def rest(position: Index, total: list[str]) -> list[str]:
                return [add(total[0], position, self._count_from(position) if has_tail else lanes)]

            whole = self.size // span * span
            totals = self._fold_loop(whole, span, step, start, totals)
            if same(whole, self.size):
                return totals
            return [*code.loop_if_any(whole, self.size, rest, [(start.type, totals[0])], lanes), *totals[1:]]

        totals = [start._replace(name=name) for name in code.nest(sizes, row, [start.typed] * unroll)]
        while len(totals) > 1:
            totals = [self._combine(a, b) for a, b in zip(totals[::2], totals[1::2], strict=True)]
        total = totals[0]
        while total.lanes > 1:
            half = total.lanes // 2
            total = self._combine(
                *(code.shuffle(total, None, range(first, first + half)) for first in (0, half))
            )
        self._store(total, indices, 1)
