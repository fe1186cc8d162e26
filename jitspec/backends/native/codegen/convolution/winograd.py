"""Winograd's F(2 x 2, 3 x 3), which takes 16 products for four results where the direct method takes 36.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". The filters are transformed on every
call. With a patch this small, each result depends only on its own window, and the error is that of a direct
sum. Two cases are computed directly instead, one band and one slab at a time:

- A result is not finite. The transforms subtract, so they would turn an infinity into NaN.
- A filter hardly uses one of its taps, as a masked or an identity filter does. The input under that tap
  would cancel only up to rounding, where the direct sum ignores it.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

from ...ir.expressions import Expr, at_least, at_most, fma
from ..contract_plan import count_parts
from ..target import lanes_for
from ..text import Index
from ..vectors import Kernel, Vector
from .base import ConvolutionSpec, Emitter
from .direct import DirectEmitter
from .plan import ITEM, POINTS, Winograd

TAPS = 9
MAX_UNEVENNESS = 1 << 12  # between a filter's taps, in their sums of squares over the channels

Transform = Callable[..., list[Expr]]


# The transforms along one axis. The filter's usual factors of 1/2 are in the output's, where they are free.


def input_transform(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a - c, b + c, c - b, d - b]


def filter_transform(a: Expr, b: Expr, c: Expr) -> list[Expr]:
    ends = a + c
    return [a, ends + b, ends - b, c]


def output_transform(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [fma(b + c, 0.5, a), fma(b - c, 0.5, d)]


def _along_both(transform: Transform, square: Sequence[Vector], side: int) -> list[Expr]:
    """The square and the result go row by row."""
    columns = [transform(*(vector.expr for vector in square[column::side])) for column in range(side)]
    return [point for row in zip(*columns, strict=True) for point in transform(*row)]


class WorkspaceEmitter(Emitter):
    """Knows the parts of this thread's workspace."""

    def __init__(self, kernel: ConvolutionSpec, code: Kernel, plan: Winograd) -> None:
        super().__init__(kernel, code, plan.direct.geometry, plan.direct.lanes)
        self.plan = plan
        workspace, starts = self.own_workspace(), itertools.accumulate(plan.parts.values(), initial=0)
        self.parts = {name: self.at(workspace, (at, 1)) for name, at in zip(plan.parts, starts, strict=False)}

    def clear(self, memory: str, size: int) -> None:
        self.repeat(size // self.lanes, lambda i: self.save(self.zero, memory, (i, self.lanes)))


class SlabEmitter(WorkspaceEmitter):
    """The input's transform has vectors along a row of patches, and all later steps along the filters."""

    max_chain = 48  # shorter, because the output's transform adds up the errors of nine sums

    def __init__(self, kernel: ConvolutionSpec, code: Kernel, plan: Winograd) -> None:
        super().__init__(kernel, code, plan)
        self.direct = DirectEmitter(kernel, code, plan.direct)
        self.zeros = code.stack(f"[{math.prod(plan.tile)} x {self.zero.type}]")  # a tile's first products
        self.energies = code.stack(f"[{plan.tile[1] * TAPS} x {self.zero.type}]")  # each tap's sum of squares

    def run(self, x: str, top: Index, slab: Index, is_new_band: str, is_new_slab: str) -> None:
        """Leave the sums in the planes of the workspace. Only what is new has to be transformed."""
        self.clear(self.zeros, math.prod(self.plan.tile) * self.lanes)
        with self.code.when(is_new_band):
            self._transform_input(x, top)
        self._slab(x, top, slab, is_new_slab if self.plan.keeps_filters else "true")

    def _slab(self, x: str, top: Index, slab: Index, is_new: str) -> None:
        code, plan = self.code, self.plan
        first, place = code.product([slab, plan.slab]), slab if plan.keeps_filters else 0
        filters = self.at(self.parts["filters"], (place, POINTS * plan.filter_point))
        flag, weights = self.at(self.parts["is_even"], (place, 1)), self._weights(first)
        if plan.block < self.geometry.channels:
            is_even = self._multiply_in_blocks(weights, filters)
        else:
            with code.when(is_new):
                self._transform_filters(weights, filters, is_first="true")
                code.store("i1", self._is_even(), flag)
            is_even = code.load("i1", flag)

        def by_transforms() -> list[str]:
            if plan.block == self.geometry.channels:
                self._multiply(filters, 0, self._next_slab(weights), is_new)
            is_not_finite = self._transform_products()
            self._transpose()
            return [is_not_finite]

        (has_failed,) = code.update_if(is_even, by_transforms, [("i1", "true")])
        with code.when(has_failed):
            self._directly(x, top, first)

    def _multiply_in_blocks(self, weights: str, filters: str) -> str:
        """For filters that are used once: each block's stay in the cache. Returns whether all are even."""
        code, plan, (_, channel_step, _, tap_step) = self.code, self.plan, self.direct.filters.strides
        blocks, size, following = (
            self.geometry.channels // plan.block,
            plan.block * TAPS,
            self._next_slab(weights),
        )

        def block(number: Index) -> None:
            start = self.at(weights, (number, plan.block * channel_step))
            self._transform_filters(start, filters, is_first=code.test("eq", number, 0))
            if tap_step == 1:
                is_last = code.test("eq", number, blocks - 1)
                ahead = code.select(is_last, following, self.at(start, (1, size)), "ptr")
            else:  # with the channels last, a block is not one run of a filter
                ahead = self.at(following, (number, size))
            self._multiply(filters, code.product([number, plan.block]), ahead, "true")

        self.repeat(blocks, block)
        return self._is_even()

    def _next_slab(self, weights: str) -> str:
        return self.at(weights, (self.plan.slab, self.direct.filters.strides[0]))

    def _weights(self, filter_: Index) -> str:
        return self.code.address(self.direct.filters, [filter_, 0, 0, 0])

    def _transform_input(self, x: str, top: Index) -> None:
        code, g, plan = self.code, self.geometry, self.plan
        lanes, (_, channel_step, row_step, _) = lanes_for(plan.columns, self.lanes), self.kernel.x.strides

        def patches(indices: list[Index], _: list[str]) -> None:
            channel, down, across = indices
            square = []
            for i in range(4):
                row = code.linear([(top, 1), (down, 2)], i - g.down.padding)
                source = self.at(x, (channel, channel_step), (row, row_step))
                for shift in (0, 2):
                    first = code.linear([(across, 2 * lanes)], shift - g.across.padding)
                    wide = self.padded(source, self.row_width(row), first, self.filled(0, 2 * lanes))
                    square += [self.pick(wide, 2, 0), self.pick(wide, 2, 1)]
            for point, vector in enumerate(self.evaluate(_along_both(input_transform, square, 4))):
                place = (channel, plan.patches), (down, plan.needed(point)[1]), (across, lanes)
                self.save(vector, self.at(self.parts["inputs"], *place), (point, plan.input_point))

        code.nest([g.channels, plan.rows, count_parts(plan.columns, lanes)], patches)

    def _transform_filters(self, weights: str, filters: str, is_first: str) -> None:
        """Those of one block."""
        code, plan, lanes = self.code, self.plan, self.lanes
        filter_step, channel_step, _, tap_step = self.direct.filters.strides
        # The weights of `lanes` channels are `TAPS` runs of one vector. They are transposed to the stack.
        run_step, (per_channel, per_tap) = (lanes, (TAPS, 1)) if tap_step == 1 else (tap_step, (1, lanes))
        block = code.stack(f"[{TAPS * lanes} x {self.zero.type}]")

        def channels(vector: Index, number: Index, energies: list[Vector]) -> list[Vector]:
            start = self.at(weights, (vector, lanes * filter_step), (number, lanes * channel_step))
            self.repeat(
                TAPS,
                lambda run: self._transpose_block(
                    self.at(start, (run, run_step)), filter_step, self.at(block, (run, lanes * lanes)), lanes
                ),
            )
            target = self.at(filters, (vector, plan.block * lanes), (number, lanes * lanes))

            def channel(index: Index, energies: list[Vector]) -> list[Vector]:
                taps = [
                    self.load(block, (index, per_channel * lanes), (t, per_tap * lanes)) for t in range(TAPS)
                ]
                for point, value in enumerate(self.evaluate(_along_both(filter_transform, taps, 3))):
                    self.save(value, target, (index, lanes), (point, plan.filter_point))
                return self.evaluate(
                    [fma(t.expr, t.expr, e.expr) for t, e in zip(taps, energies, strict=True)]
                )

            return self.loop(0, lanes, channel, energies)

        def one_vector(vector: Index) -> None:
            start = [
                old._replace(name=code.select(is_first, self.zero.name, old.name, old.type))
                for old in self._energies(vector)
            ]
            for tap, energy in enumerate(
                self.loop(0, plan.block // lanes, functools.partial(channels, vector), start)
            ):
                self.save(energy, self.energies, (vector, TAPS * lanes), (tap, lanes))

        self.repeat(plan.tile[1], one_vector)

    def _energies(self, vector: Index) -> list[Vector]:
        return [self.load(self.energies, (vector, TAPS * self.lanes), (t, self.lanes)) for t in range(TAPS)]

    def _is_even(self) -> str:
        """Whether each filter of the slab makes use of all its taps."""
        code = self.code

        def one_vector(vector: Index, flags: list[str]) -> list[str]:
            energies = [energy.expr for energy in self._energies(vector)]
            least, most = (functools.reduce(pick, energies) for pick in (at_most, at_least))
            is_uneven = code.any_lane(code.evaluate(least * MAX_UNEVENNESS < most))
            return [code.select(is_uneven, "false", flags[0], "i1")]

        return code.loop(0, self.plan.tile[1], one_vector, [("i1", "true")])[0]

    def _transpose_block(self, source: str, source_step: int, target: str, target_step: int) -> None:
        rows = [self.load(source, (i, source_step)) for i in range(self.lanes)]
        for i, column in enumerate(self.code.transpose(rows)):
            self.save(column, target, (i, target_step))

    def _multiply(self, filters: str, first: Index, next_weights: str, prefetches: str) -> None:
        """One matmul for each point, over the block from channel `first`."""
        code, plan = self.code, self.plan
        by_patches: dict[int, list[int]] = {}
        for point in range(POINTS):
            by_patches.setdefault(math.prod(plan.needed(point)), []).append(point)
        for patches, points in by_patches.items():
            table = sum(point << 4 * i for i, point in enumerate(points))  # four bits for each

            def matmul(i: Index, patches: int = patches, table: int = table) -> None:
                shifted = code.pure(f"lshr i64 {table}, {code.product([i, 4])}")
                point = i if len(by_patches) == 1 else code.pure(f"and i64 {shifted}, 15")
                self._matmul(point, patches, filters, first, next_weights, prefetches)

            self.repeat(len(points), matmul)

    def _matmul(
        self, point: Index, patches: int, filters: str, first: Index, next_weights: str, prefetches: str
    ) -> None:
        """Meanwhile, this point's share of the next block's weights comes from memory."""
        code, plan, lanes, (tallest, width) = self.code, self.plan, self.lanes, self.plan.tile
        tiles, filter_step = count_parts(patches, tallest), self.direct.filters.strides[0]
        height, pace = (
            count_parts(patches, tiles),
            code.select(prefetches, count_parts(TAPS * ITEM, tiles), 0),
        )
        length = count_parts(plan.block, count_parts(plan.block, self.max_chain))
        share = self.at(next_weights, (self.divide(code.product([point, plan.slab]), POINTS), filter_step))

        def tile(number: Index, rows: int) -> None:
            place = (point, plan.input_point), (first, plan.patches), (number, height)
            inputs, weights = (
                self.at(self.parts["inputs"], *place),
                self.at(filters, (point, plan.filter_point)),
            )
            ahead = code.at(share, code.product([number, plan.block, pace]))
            products = self.at(
                self.parts["products"], (point, plan.product_point), (number, height * plan.slab)
            )

            def step(channel: Index, sums: list[Vector]) -> list[Vector]:
                for i in range(count_parts(plan.slab, POINTS)):
                    self.prefetch(self.at(code.at(ahead, code.product([channel, pace])), (i, filter_step)))
                vectors = [
                    self.load(weights, (channel, lanes), (i, plan.block * lanes)) for i in range(width)
                ]
                numbers = [self.at(inputs, (channel, plan.patches), (i, 1)) for i in range(rows)]
                return self.outer_product(numbers, vectors, sums)

            def chain(number: Index) -> None:
                start = code.product([number, length])
                end = code.linear([(start, 1)], length)
                end = code.smaller(end, plan.block) if plan.block % length else end
                sums = self.loop(start, end, step, [self.zero] * (rows * width))
                is_first = code.test("eq", code.linear([(start, 1)], first), 0)
                before = code.select(is_first, self.zeros, products, "ptr")
                for i, total in enumerate(sums):
                    self.save(
                        code.evaluate(total.expr + self.load(before, (i, lanes)).expr), products, (i, lanes)
                    )

            self.repeat(count_parts(plan.block, length), chain)

        whole, rest = divmod(patches, height)
        self.repeat(whole, lambda number: tile(number, height))
        if rest:
            tile(whole, rest)

    def _transform_products(self) -> str:
        """Write each pixel's vectors of sums. Returns whether any is not finite."""
        code, plan, lanes, columns = self.code, self.plan, self.lanes, self.geometry.columns

        def patch(indices: list[Index], carried: list[str]) -> list[str]:
            down, from_right, vector = indices
            # If a row's length is odd, its last patch spills into the next row's first. So that comes later.
            across = code.linear([(from_right, -1)], plan.columns - 1)
            source = self.at(self.parts["products"], (across, plan.slab), (vector, lanes))
            rows = [self.at(source, (down, plan.needed(point)[1] * plan.slab)) for point in range(POINTS)]
            square = [self.load(row, (point, plan.product_point)) for point, row in enumerate(rows)]
            results = self.evaluate(_along_both(output_transform, square, 4))
            pixel = code.linear([(down, 2 * columns), (across, 2)])
            target = self.at(self.parts["pixels"], (pixel, plan.slab), (vector, lanes))
            for i, result in enumerate(results):
                self.save(result, target, (i // 2 * columns + i % 2, plan.slab))
            total = functools.reduce(operator.add, [result.expr for result in results])
            return [code.evaluate(fma(total, 0, self.zero._replace(name=carried[0]).expr)).name]

        (zeros,) = code.nest([plan.rows, plan.columns, plan.tile[1]], patch, [self.zero.typed])
        return code.any_lane(code.evaluate(self.zero._replace(name=zeros).expr.is_nan()))

    def _transpose(self) -> None:
        plan, lanes = self.plan, self.lanes

        def block(indices: list[Index], _: list[str]) -> None:
            pixels, filters = indices
            source = self.at(self.parts["pixels"], (pixels, lanes * plan.slab), (filters, lanes))
            target = self.at(self.parts["planes"], (filters, lanes * plan.plane), (pixels, lanes))
            self._transpose_block(source, plan.slab, target, plan.plane)

        self.code.nest([count_parts(plan.direct.pixels, lanes), plan.tile[1]], block)

    def _directly(self, x: str, top: Index, first: Index) -> None:
        plan, (height, _) = self.plan, self.plan.direct.tile
        source = self.direct.pack(self.parts["direct"], x, top, 0)

        def tiles(number: Index) -> None:
            filter_ = self.moved_back(number, height, plan.slab)

            def store(pixel: Index, places: list[int], sums: list[Vector]) -> None:
                corner = self.at(self.parts["planes"], (filter_, plan.plane), (pixel, 1))
                for total, (row, place) in zip(sums, itertools.product(range(height), places), strict=True):
                    self.save(total, corner, (row, plan.plane), (place, 1))

            self.direct.multiply(source, self.code.linear([(filter_, 1)], first), store)

        self.repeat(count_parts(plan.slab, height), tiles)
