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
import operator
from collections.abc import Callable, Sequence

from ...ir.expressions import Expr, at_least, at_most, fma
from ..contract_plan import count_parts
from ..target import LINE, lanes_for
from ..text import Index
from ..vectors import Kernel, Vector
from .base import ConvolutionSpec, Emitter
from .direct import DirectEmitter
from .plan import ITEM, POINTS, Winograd

TAPS = 9
MAX_UNEVENNESS = 1 << 12  # between a filter's taps, in their sums of squares over the channels

Transform = Callable[..., list[Expr]]


# The transforms along one axis. The filter's usual factors of 1/2 are in the output's, where they are free.


def _input_transform(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a - c, b + c, c - b, d - b]


def _filter_transform(a: Expr, b: Expr, c: Expr) -> list[Expr]:
    ends = a + c
    return [a, ends + b, ends - b, c]


def _output_transform(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [fma(b + c, 0.5, a), fma(b - c, 0.5, d)]


def _along_both(transform: Transform, square: Sequence[Vector], side: int) -> list[Expr]:
    """The square and the result go row by row."""
    columns = [transform(*(vector.expr for vector in square[column::side])) for column in range(side)]
    return [point for row in zip(*columns, strict=True) for point in transform(*row)]


class WinogradEmitter(Emitter):
    """The input's transform has vectors along a row of patches, and all later steps along the filters."""

    max_chain = 48  # shorter, because the output's transform adds up the errors of nine sums

    def __init__(self, kernel: ConvolutionSpec, code: Kernel, plan: Winograd) -> None:
        super().__init__(kernel, code, plan.direct.geometry, plan.direct.lanes)
        self.plan, self.direct = plan, DirectEmitter(kernel, code, plan.direct)
        workspace, starts = self.own_workspace(), itertools.accumulate(plan.parts.values(), initial=0)
        self.parts = {name: self.at(workspace, (at, 1)) for name, at in zip(plan.parts, starts, strict=False)}

    def run(self) -> None:
        code, plan = self.code, self.plan
        counts = [self.kernel.images, plan.bands]
        first_item, _ = self.share(code.product([*counts, plan.slabs]))

        def band(number: Index, first: Index, end: Index) -> None:
            image, down = code.unravel(number, counts)
            x, top = code.address(self.kernel.x, [image, 0, 0, 0]), code.product([down, 2 * plan.rows])
            self._transform_input(x, top)

            def slab(index: Index, _: list[str]) -> None:
                done = code.linear([(number, plan.slabs), (first_item, -1)], index)
                is_new = code.test("slt", done, plan.slabs) if plan.keeps_filters else "true"
                self._slab(x, top, index, is_new)
                self._store(image, top, code.product([index, plan.slab]))

            code.loop(first, end, slab)

        self.each_band(code.product(counts), plan.slabs, band)

    def _slab(self, x: str, top: Index, slab: Index, is_new: str) -> None:
        """Leave the sums in the planes of the workspace. `is_new` says if this thread has yet to meet it."""
        code, plan = self.code, self.plan
        first, place = code.product([slab, plan.slab]), slab if plan.keeps_filters else 0
        filters = self.at(self.parts["filters"], (place, POINTS * plan.filter_point))
        flag, weights = self.at(self.parts["is_uneven"], (place, 1)), self._weights(first)
        with code.when(is_new):
            code.store("i1", self._transform_filters(weights, filters), flag)

        def by_transforms() -> list[str]:
            self._multiply(filters, self.at(weights, (plan.slab, self.direct.filters.strides[0])), is_new)
            is_not_finite = self._transform_products()
            self._transpose()
            return [is_not_finite]

        is_even = code.test("eq", code.load("i1", flag), "false", "i1")
        (has_failed,) = code.update_if(is_even, by_transforms, [("i1", "true")])
        with code.when(has_failed):
            self._directly(x, top, first)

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
            place = (channel, plan.patches), (down, plan.columns), (across, lanes)
            for point, vector in enumerate(self.evaluate(_along_both(_input_transform, square, 4))):
                self.save(vector, self.parts["inputs"], *place, (point, plan.input_point))

        code.nest([g.channels, plan.rows, count_parts(plan.columns, lanes)], patches)

    def _transform_filters(self, weights: str, filters: str) -> str:
        """Returns whether any filter is uneven."""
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
            target = self.at(filters, (vector, lanes), (number, lanes * plan.slab))

            def channel(index: Index, energies: list[Vector]) -> list[Vector]:
                taps = [
                    self.load(block, (index, per_channel * lanes), (t, per_tap * lanes)) for t in range(TAPS)
                ]
                for point, value in enumerate(self.evaluate(_along_both(_filter_transform, taps, 3))):
                    self.save(value, target, (index, plan.slab), (point, plan.filter_point))
                return self.evaluate(
                    [fma(t.expr, t.expr, e.expr) for t, e in zip(taps, energies, strict=True)]
                )

            return self.loop(0, lanes, channel, energies)

        def one_vector(vector: Index, flags: list[str]) -> list[str]:
            blocks = self.geometry.channels // lanes
            energies = self.loop(0, blocks, functools.partial(channels, vector), [self.zero] * TAPS)
            least, most = (functools.reduce(pick, [e.expr for e in energies]) for pick in (at_most, at_least))
            is_uneven = code.any_lane(code.evaluate(least * MAX_UNEVENNESS < most))
            return [code.pure(f"or i1 {flags[0]}, {is_uneven}")]

        return code.loop(0, plan.tile[1], one_vector, [("i1", "false")])[0]

    def _transpose_block(self, source: str, source_step: int, target: str, target_step: int) -> None:
        rows = [self.load(source, (i, source_step)) for i in range(self.lanes)]
        for i, column in enumerate(self.code.transpose(rows)):
            self.save(column, target, (i, target_step))

    def _multiply(self, filters: str, next_weights: str, prefetches: str) -> None:
        """One matmul for each point. The next slab's weights come from memory meanwhile."""
        code, plan, lanes, channels = self.code, self.plan, self.lanes, self.geometry.channels
        (height, width), tiles = plan.tile, count_parts(plan.patches, plan.tile[0])
        per_step = count_parts(plan.slab * TAPS * ITEM, POINTS * tiles)
        pace = code.select(prefetches, per_step, 0)

        def tile(point: Index, number: Index, rows: int) -> None:
            inputs = self.at(self.parts["inputs"], (point, plan.input_point), (number, height))
            weights = self.at(filters, (point, plan.filter_point))
            done = code.linear([(point, tiles * channels), (number, channels)])
            ahead = code.at(next_weights, code.product([done, pace]))

            def step(channel: Index, sums: list[Vector]) -> list[Vector]:
                for offset in range(0, per_step, LINE):
                    self.prefetch(code.at(code.at(ahead, code.product([channel, pace])), offset))
                vectors = [self.load(weights, (channel, plan.slab), (i, lanes)) for i in range(width)]
                numbers = [self.at(inputs, (channel, plan.patches), (i, 1)) for i in range(rows)]
                return self.outer_product(numbers, vectors, sums)

            products = self.at(
                self.parts["products"], (point, plan.product_point), (number, height * plan.slab)
            )
            for i, total in enumerate(self.accumulate(channels, 1, step, rows * width)):
                self.save(total, products, (i, lanes))

        def matmul(point: Index) -> None:
            whole, rest = divmod(plan.patches, height)
            self.repeat(whole, lambda number: tile(point, number, height))
            if rest:
                tile(point, whole, rest)

        self.repeat(POINTS, matmul)

    def _transform_products(self) -> str:
        """Write each pixel's vectors of sums. Returns whether any is not finite."""
        code, plan, lanes, columns = self.code, self.plan, self.lanes, self.geometry.columns

        def patch(indices: list[Index], carried: list[str]) -> list[str]:
            down, from_right, vector = indices
            # If a row's length is odd, its last patch spills into the next row's first. So that comes later.
            across = code.linear([(from_right, -1)], plan.columns - 1)
            number = code.linear([(down, plan.columns)], across)
            source = self.at(self.parts["products"], (number, plan.slab), (vector, lanes))
            square = [self.load(source, (point, plan.product_point)) for point in range(POINTS)]
            results = self.evaluate(_along_both(_output_transform, square, 4))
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

    def _store(self, image: Index, top: Index, first: Index) -> None:
        """Take the planes through the epilogue. The last band may have rows beyond the output."""
        code, g, plan, lanes = self.code, self.geometry, self.plan, self.lanes
        start = code.product([top, g.columns])
        pixels = code.smaller(code.linear([(start, -1)], g.rows * g.columns), plan.direct.pixels)
        whole = self.divide(pixels, lanes)
        rest = code.linear([(whole, -lanes)], pixels)

        def plane(index: Index) -> None:
            def store(vector: Index, count: Index) -> None:
                total = self.load(self.parts["planes"], (index, plan.plane), (vector, lanes))
                corner = [image, code.linear([(index, 1)], first), 0, code.linear([(vector, lanes)], start)]
                self.finish({(0, 0, 0, 0): total}, corner, count)

            code.loop_if_any(0, whole, lambda vector, _: store(vector, lanes))
            if rest != 0:
                with code.when(code.test("sgt", rest, 0)):
                    store(whole, rest)

        self.repeat(plan.slab, plane)
