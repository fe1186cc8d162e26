"""The direct method: vectors run along a band's pixels, and weights are broadcast from where they lie.

A band's input is copied once for each column of taps, padded and strided, with rows as long as the output's.
Each tap then reads one straight run, so vectors cross the ends of rows and no lane is idle.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from ..contract_plan import count_parts
from ..target import LINE, lanes_for
from ..text import Index
from ..vectors import Kernel, Vector
from .base import FLOAT, ConvolutionSpec, Emitter
from .plan import ITEM, Direct

MAX_UNROLLED_TAPS = 3  # in a row of the window
MAX_COLOURS = 4
AHEAD = 1024  # elements by which prefetches lead the copy of a picture
MAX_UNROLLED_EPILOGUE = 400  # for a whole tile, on the scale of `statements.cost`

# Takes a tile's first pixel, the place of each of its vectors from there, and its sums, filter by filter.
Sink = Callable[[Index, list[int], list[Vector]], None]


class DirectEmitter(Emitter):
    def __init__(self, kernel: ConvolutionSpec, code: Kernel, plan: Direct) -> None:
        super().__init__(kernel, code, plan.geometry, plan.lanes)
        assert kernel.filters is not None
        self.plan, self.filters = plan, kernel.filters
        self.channel_step = plan.channel_size if plan.packs else kernel.x.strides[1]

    def run(self) -> None:
        code, g, plan, workspace = self.code, self.geometry, self.plan, self.own_workspace()
        counts, height = [self.kernel.images, g.groups, *plan.bands], plan.tile[0]

        def band(number: Index, first: Index, end: Index) -> None:
            image, group, down, across = code.unravel(number, counts)
            row = self.moved_back(down, plan.rows, g.rows)
            column = self.moved_back(across, plan.columns, g.columns)
            x = code.address(self.kernel.x, [image, code.product([group, g.channels]), 0, 0])
            source = self.pack(workspace, x, row, column) if plan.packs else self.at(x, (column, 1))
            windows = self.at(workspace, (plan.packed_size, 1))
            if plan.leftover:
                self._gather_leftover(windows, source)

            def tiles(index: Index, _: list[str]) -> None:
                filter_ = code.linear([(group, g.filters)], self.moved_back(index, height, g.filters))
                corner = [image, filter_, 0, code.linear([(row, g.columns)], column)]
                self.multiply(source, filter_, functools.partial(self._store, corner))
                if plan.leftover:
                    self.repeat(plan.leftover, lambda pixel: self._dot(windows, pixel, corner))

            code.loop(first, end, tiles)

        self.each_band(code.product(counts), count_parts(g.filters, height), band)

    def pack(self, packed: str, x: str, top: Index, left: Index) -> str:
        """Copy what the band at this row and column reads. Each row overwrites what the last one spilt."""
        code, g, plan, lanes = self.code, self.geometry, self.plan, lanes_for(self.plan.columns, self.lanes)
        down, across, (copies, rows) = g.down, g.across, plan.copies
        _, channel_step, row_step, _ = self.kernel.x.strides
        gap = 1 if plan.shares_rows else down.dilation
        # Taps that are written out share their addresses and loads.
        together = across.size if across.size <= MAX_UNROLLED_TAPS else 1
        # Such a picture comes from the caller, so it is unlikely to be in the cache.
        is_picture = g.channels <= MAX_COLOURS and math.prod(g.source) >= 4 * AHEAD

        def copy_vectors(indices: list[Index], _: list[str]) -> None:
            channel, copy, first, i, number = indices
            row = code.linear([(top, down.stride), (copy, gap), (i, down.stride)], -down.padding)
            source = self.at(x, (channel, channel_step), (row, row_step))
            place = (channel, plan.channel_size), (copy, across.size * plan.copy_size), (i, plan.columns)
            column, taps = (
                code.linear([(number, lanes)], left),
                [code.linear([(first, 1)], t) for t in range(together)],
            )
            if is_picture:
                for line in range(across.stride):
                    self.prefetch(self.at(source, (column, across.stride), (line, lanes), (AHEAD, 1)))
            vectors = self.taps(source, self.row_width(row), column, taps, 0, lanes, min(lanes, plan.columns))
            for t, vector in enumerate(vectors):
                self.save(
                    vector,
                    self.at(packed, *place, (number, lanes), (first, plan.copy_size)),
                    (t, plan.copy_size),
                )

        code.nest(
            [g.channels, copies, across.size // together, rows, count_parts(plan.columns, lanes)],
            copy_vectors,
        )
        return packed

    def _tap_row(self, source: str, channel: Index, tap: Index) -> str:
        """Where a row of taps reads the band's first pixel."""
        code, plan, down = self.code, self.plan, self.geometry.down
        copy: Index = tap
        shift: Index = 0
        if plan.shares_rows:
            distance = code.product([tap, down.dilation])
            shift = self.divide(distance, down.stride)
            copy = code.linear([(shift, -down.stride)], distance)
        copy_step = self.geometry.across.size * plan.copy_size
        return self.at(source, (channel, self.channel_step), (copy, copy_step), (shift, plan.columns))

    def multiply(self, source: str, filter_: Index, sink: Sink) -> None:
        """Take one tile of filters through the band. The last vector moves back if it would stick out."""
        lanes, (_, width), pixels = self.lanes, self.plan.tile, self.plan.pixels - self.plan.leftover
        whole = pixels // (width * lanes)

        def tile(first: Index, places: list[int]) -> None:
            sums = self._sums(self.at(source, (first, 1)), filter_, places)
            sink(first, places, sums)
            self.check_weights(sums[:: len(places)])

        if whole:
            places = list(range(0, width * lanes, lanes))
            self.repeat(whole, lambda number: tile(self.code.product([number, width * lanes]), places))
        if rest := range(whole * width * lanes, pixels, lanes):
            tile(0, [min(place, pixels - lanes) for place in rest])

    def _sums(self, source: str, filter_: Index, places: list[int]) -> list[Vector]:
        code, g, plan, (height, _) = self.code, self.geometry, self.plan, self.plan.tile
        filter_step, channel_step, row_step, column_step = self.filters.strides
        weights = code.address(self.filters, [filter_, 0, 0, 0])

        def add_channel(channel: Index, sums: list[Vector]) -> list[Vector]:
            # The next tile's weights come from memory meanwhile.
            ahead = self.at(weights, (channel, height * g.taps), (height, filter_step))
            for offset in range(0, height * g.taps * ITEM, LINE):
                self.prefetch(code.at(ahead, offset))
            return self.loop(0, g.down.size, functools.partial(add_row, channel), sums)

        def add_row(channel: Index, row: Index, sums: list[Vector]) -> list[Vector]:
            inputs = self._tap_row(source, channel, row)
            taps = self.at(weights, (channel, channel_step), (row, row_step))

            def add_tap(column: Index, sums: list[Vector]) -> list[Vector]:
                vectors = [self.load(inputs, (column, plan.copy_size), (place, 1)) for place in places]
                numbers = [self.at(taps, (column, column_step), (i, filter_step)) for i in range(height)]
                return self.outer_product(numbers, vectors, sums)

            if g.across.size > MAX_UNROLLED_TAPS:
                return self.loop(0, g.across.size, add_tap, sums)
            for column in range(g.across.size):
                sums = add_tap(column, sums)
            return sums

        return self.accumulate(g.channels, g.taps, add_channel, height * len(places))

    def _store(self, corner: list[Index], first: Index, places: list[int], sums: list[Vector]) -> None:
        code, width, (image, filter_, _, pixel) = self.code, len(places), corner
        pixel = code.linear([(first, 1)], pixel)
        if self.kernel.epilogue.cost * len(sums) <= MAX_UNROLLED_EPILOGUE:
            totals = {(0, i // width, 0, places[i % width]): total for i, total in enumerate(sums)}
            return self.finish(totals, [image, filter_, 0, pixel], self.lanes)
        memory = code.stack(f"[{len(sums)} x {self.zero.type}]")
        for i, total in enumerate(sums):
            self.save(total, memory, (i, self.lanes))

        def store_row(row: Index) -> None:
            start = self.at(memory, (row, width * self.lanes))
            totals = {(0, 0, 0, place): self.load(start, (i, self.lanes)) for i, place in enumerate(places)}
            self.finish(totals, [image, code.linear([(row, 1)], filter_), 0, pixel], self.lanes)

        self.repeat(len(sums) // width, store_row)

    # A 7 x 7 plane is three vectors and one pixel. Such pixels get vectors that run along the sum.

    def _gather_leftover(self, windows: str, source: str) -> None:
        """Copy each one's window, in the order of a filter's weights."""
        code, g, plan = self.code, self.geometry, self.plan

        def copy(indices: list[Index], _: list[str]) -> None:
            channel, row, column, pixel = indices
            place = (column, plan.copy_size), (pixel, 1), (plan.pixels - plan.leftover, 1)
            value = code.read(self.at(self._tap_row(source, channel, row), *place), FLOAT)
            window = self.at(windows, (pixel, g.channels * g.taps))
            code.write(value, code.address(self.filters, [0, channel, row, column], window), FLOAT)

        code.nest([g.channels, g.down.size, g.across.size, plan.leftover], copy)

    def _dot(self, windows: str, pixel: Index, corner: list[Index]) -> None:
        code, plan, lanes, (image, filter_, _, first) = self.code, self.plan, self.lanes, corner
        terms, height = self.geometry.channels * self.geometry.taps, plan.tile[0]
        weights, window = code.address(self.filters, [filter_, 0, 0, 0]), self.at(windows, (pixel, terms))

        def step(index: Index, sums: list[Vector]) -> list[Vector]:
            inputs = self.load(window, (index, lanes)).expr
            rows = [self.load(weights, (index, lanes), (i, self.filters.strides[0])) for i in range(height)]
            return self.evaluate(
                [inputs.apply("fma", r.expr, s.expr) for r, s in zip(rows, sums, strict=True)]
            )

        sums = self.accumulate(terms // lanes, 1, step, height)
        width = lanes_for(height, lanes)
        sums += [self.zero] * (width - height)
        while len(sums) > 1 or sums[0].lanes > width:
            pairs = zip(sums[::2], sums[1::2], strict=True) if len(sums) > 1 else [(sums[0], None)]
            sums = [self._add_neighbours(a, b) for a, b in pairs]
        place = code.linear([(first, 1), (pixel, 1)], plan.pixels - plan.leftover)
        self.finish({(0, 0, 0, 0): sums[0]}, [image, filter_, 0, place], height, dim=1)

    def _add_neighbours(self, a: Vector, b: Vector | None) -> Vector:
        lanes = a.lanes * (2 if b else 1)
        even, odd = (self.code.shuffle(a, b, range(side, lanes, 2)) for side in (0, 1))
        return self.code.evaluate(even.expr + odd.expr)
