"""Writes the loops of a `Map`'s kernel, as its plan says."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Sequence

import torch

from ....core.sizes import Size, hint, is_symbolic, same
from ..ir.expressions import constant, maximum, minimum, where
from .map_plan import CHUNK, MapPlan, MapSpec, is_multiple
from .text import Body, Code, Index
from .vectors import FAILED, Access, Kernel, Vector, identity

MAX_FLOAT_TERMS = 64  # a longer chain of float32 additions is done in float64, to bound its error
MOST_TOTALS = 4  # vectors that one sum is spread over
MIN_SPREAD_ROWS = 16  # that repay several totals, where each lane has its own result
# These are estimates with no measurement on record, on the scale of `statements.cost`.
MAX_TRANSPOSED_COST = 4  # of an expression that is written out for each row of a transposed tile
MAX_UNROLLED_COST = 64  # of one iteration of a reduction that is unrolled
_COMBINE = {"sum": operator.add, "prod": operator.mul, "max": maximum, "min": minimum}


class MapEmitter(MapPlan):
    def __init__(self, kernel: MapSpec) -> None:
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
            shared, weights = self.shared(), self.weights()
            shares = code.share([ranges[i][1] for i in shared], [weights[i] for i in shared])
            for i, share in zip(shared, shares, strict=True):
                ranges[i] = share
        *outer, steps = ranges
        lengths = [code.linear([(first, -1)], end) for first, end in ranges]
        unknown: list[Index] = [length for length in lengths if isinstance(length, str)]
        with code.when(code.test("sgt", functools.reduce(code.smaller, unknown or [1]), 0)):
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
            return None if is_short or is_multiple(self.size, lanes) else self.size // lanes
        sides = [self.size] if self.across is None else [self.size, self.kernel.shape[self.across]]
        unsure: list[Index] = [side for side in sides if type(side) is Size and not is_multiple(side, lanes)]
        if not unsure:
            return None
        return code.select(code.test("slt", functools.reduce(code.smaller, unsure), lanes), 0, self.steps)

    def _whole(self, indices: list[Index], step: Index, hoisted: dict[int, Vector]) -> None:
        start = self._clamped(step, self.size) if self.overlaps else self.code.linear([(step, self.lanes)])
        self._vector(self._with(indices, self.vector, start), min(hint(self.size), self.lanes), hoisted)

    def _partial(self, indices: list[Index], step: Index, hoisted: dict[int, Vector]) -> None:
        """A step that may have fewer lanes, or a tile that may have fewer rows."""
        code, start = self.code, self.code.linear([(step, self.lanes)])
        count = self._count_from(start)
        if self.across is None and (isinstance(count, int) or self.masks_well()):
            return self._vector(self._with(indices, self.vector, start), count, hoisted)
        scalar = copy.copy(self)  # writes into the same function, as if the plan had no lanes
        scalar.vector, scalar.across, scalar.lanes, scalar.varies = None, None, 1, self.varying(None)

        def each_lane(row: list[Index]) -> None:
            end = code.linear([(count, 1)], start)
            code.loop(start, end, lambda i, _: scalar._vector(self._with(row, self.vector, i), 1, hoisted))

        if self.across is None:
            return each_lane(indices)
        height = code.smaller(self.kernel.shape[self.across], self.lanes)
        code.loop(0, height, lambda offset, _: each_lane(self._below(indices, offset)))

    def _count_from(self, start: Index) -> Index:
        """How many lanes of a vector that starts here are inside the tensor."""
        return self.code.smaller(self.code.linear([(start, -1)], self.size), self.lanes)

    def _clamped(self, index: Index, size: int) -> Index:
        """Where a vector starts. A last one that would stick out moves back."""
        code = self.code
        start = code.linear([(index, self.lanes)])
        if is_multiple(size, self.lanes):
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
        assert self.kernel.out is not None
        self._write(self.kernel.out, value, indices, count, offset)

    def _write(
        self, out: Access, value: Vector, indices: list[Index], count: Index, offset: Vector | None = None
    ) -> None:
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
        if kernel.interleaves and kernel.out is not None and same(self._stride(kernel.out), 2):
            real, imag = (code.widen(values[n], self.lanes) for n in (kernel.result, kernel.others[0][1]))
            return code.write_pairs(real, imag, self._address(kernel.out, indices), kernel.out.dtype, count)
        for access, number in kernel.others:
            self._write(access, values[number], indices, count)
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
        """Whether the sum is one loop that may be long, which `_fold_loop` keeps accurate."""
        if not self._sums_float32 or len(self.folded) != 1:
            return False
        length = self.kernel.shape[self.folded[0]]
        per_step = MOST_TOTALS * self.lanes if self.vector in self.folded else 1
        return type(length) is Size or length > MAX_FLOAT_TERMS * per_step

    def _fold_loop(self, stop: Index, step: int, body: Body, start: Vector, totals: list[str]) -> list[str]:
        """A loop that updates the totals. A long float32 sum flushes them into a float64 one now and then."""
        code, carried = self.code, [(start.type, total) for total in totals]
        if not self._flushes:
            return code.loop_if_any(0, stop, body, carried, step)
        # Half of the terms that are allowed, which leaves room for the tail of a row. It is a power of two.
        period, wide = step * MAX_FLOAT_TERMS // 2, self._filled(0, torch.float64)

        def flushing(position: Index, values: list[str]) -> list[str]:
            parts = [start._replace(name=name) for name in body(position, values[:-1]) or ()]
            flushed = wide._replace(name=values[-1])

            def flush() -> list[str]:
                total = self._combine(flushed, functools.reduce(self._combine, parts))
                return [*(start.name for _ in parts), total.name]

            done = code.linear([(position, 1)], step)
            is_due = code.test("eq", code.pure(f"and i64 {done}, {period - 1}"), 0)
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
        elif self._spreads_rows(sizes):

            def several(first: Index, totals: list[str]) -> list[str]:
                return [body([self.code.linear([(first, 1)], i)], [t])[0] for i, t in enumerate(totals)]

            totals = self.code.loop(0, sizes[0], several, [start.typed] * MOST_TOTALS, MOST_TOTALS)
            total = self._combine_all(start, totals).name
        else:
            (total,) = self.code.nest(sizes, body, [start.typed])
        if self.kernel.along is None:
            self._store(start._replace(name=total), indices, count)

    def _spreads_rows(self, sizes: list[int]) -> bool:
        """Whether to take several totals, because no other results would hide an addition's latency."""
        kernel, (length, *others) = self.kernel, sizes or [1]
        is_long = type(length) is int and length >= MIN_SPREAD_ROWS and length % MOST_TOTALS == 0
        is_alone = all(same(count, 1) for count in (*self.counts, self.steps))
        is_cheap = MOST_TOTALS * kernel.cost <= MAX_UNROLLED_COST
        return is_long and is_alone and is_cheap and not others and kernel.along is None

    def _combine_all(self, model: Vector, names: list[str]) -> Vector:
        totals = [model._replace(name=name) for name in names]
        while len(totals) > 1:
            totals = [self._combine(a, b) for a, b in zip(totals[::2], totals[1::2], strict=True)]
        return totals[0]

    def _fold_lanes(self, indices: list[Index]) -> None:
        """All lanes go into one result."""
        code, kernel, lanes = self.code, self.kernel, self.lanes
        dims = [dim for dim in self.folded if dim != self.vector]
        sizes, vectors = [kernel.shape[dim] for dim in dims], self.size // lanes
        # Several totals hide the latency of an addition. A size that varies gets wider vectors instead.
        choices = [n for n in (MOST_TOTALS, 2) if type(vectors) is int and vectors and vectors % n == 0]
        unroll = max([n for n in choices if n * self.vector_cost() <= MAX_UNROLLED_COST], default=1)
        has_tail = not is_multiple(self.size, lanes)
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

            def tail() -> list[str]:
                return [add(totals[0], whole, code.integer(self.size - whole)), *totals[1:]]

            whole = vectors * lanes
            totals = self._fold_loop(whole, unroll * lanes, step, start, totals)
            if not has_tail:
                return totals
            if type(whole) is int:
                return tail()
            return code.update_if(code.test("slt", whole, self.size), tail, [(start.type, totals[0])])

        total = self._combine_all(start, code.nest(sizes, row, [start.typed] * unroll))
        while total.lanes > 1:
            half = total.lanes // 2
            total = self._combine(
                *(code.shuffle(total, None, range(first, first + half)) for first in (0, half))
            )
        self._store(total, indices, 1)
