"""Depthwise convolution and max pooling. A tile is one vector wide and several rows high.

Each vector of input is loaded once for all the rows of the tile that read it, and masks do the padding.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.expressions import INF, fma, maximum
from ..contract_plan import count_parts
from ..target import LINE, lanes_for
from ..text import Index
from ..vectors import Kernel, Vector
from .base import FLOAT, ConvolutionSpec, Emitter
from .plan import ITEM, MAX_UNROLLED_TAPS, Depthwise

MAX_ROWS = 8  # of a tile. That many sums hide the latency of a multiply-add.
TALL_ROWS = 14  # for a small window without a stride, where the masks and the shared rows would weigh most


class DepthwiseEmitter(Emitter):
    def __init__(self, kernel: ConvolutionSpec, code: Kernel, plan: Depthwise) -> None:
        g = plan.geometry
        super().__init__(kernel, code, g, lanes_for(g.columns, plan.lanes))
        is_unrolled = g.taps <= MAX_UNROLLED_TAPS
        is_tall = g.down.stride == 1 and is_unrolled
        self.height = count_parts(g.rows, count_parts(g.rows, TALL_ROWS if is_tall else MAX_ROWS))
        # If equally wide tiles leave enough lanes to spare, the taps of a row share one load.
        even = count_parts(g.columns, count_parts(g.columns, self.lanes))
        shares = (even - 1) * g.across.stride + g.across.reach <= self.lanes * g.across.stride
        masks_well = plan.lanes * ITEM >= LINE  # AVX2's masked stores are slow
        self.width = even if shares and is_unrolled and masks_well else min(g.columns, self.lanes)
        self.has_long_rows = g.columns * ITEM > LINE
        self.fill = 0 if kernel.filters else -INF

    def run(self) -> None:
        code, g = self.code, self.geometry
        tiles = [count_parts(g.rows, self.height), count_parts(g.columns, self.width)]

        def channels(image: Index, first: Index, end: Index) -> None:
            code.nest([end, *tiles], lambda indices, _: self._tile(image, *indices), starts=[first, 0, 0])

        self.each_band(self.kernel.images, g.groups, channels)

    def _tile(self, image: Index, channel: Index, down: Index, across: Index) -> None:
        g = self.geometry
        top, left = self.moved_back(down, self.height, g.rows), self.moved_back(across, self.width, g.columns)
        corner = [image, channel, top, left]
        sums = [self.filled(self.fill, self.lanes)] * self.height
        if g.taps <= MAX_UNROLLED_TAPS:
            sums = self._add(corner, range(g.across.size), sums)
        else:
            sums = self.loop(0, g.across.size, lambda column, sums: self._add(corner, [column], sums), sums)
        totals = {(0, 0, row, 0): total for row, total in enumerate(sums)}
        self.finish(totals, corner, self.width)
        self.check_weights(sums[:1])
        if self.has_long_rows and g.taps <= MAX_UNROLLED_TAPS:  # as for the input, in `_read`
            start = self.code.address(self.kernel.out, corner)
            for row in range(self.height, 2 * self.height):
                self.prefetch(self.code.address(self.kernel.out, [0, 0, row, 0], start))

    def _add(self, corner: list[Index], columns: Sequence[Index], sums: list[Vector]) -> list[Vector]:
        """Add these columns of taps."""
        code, down, filters, sums = self.code, self.geometry.down, self.kernel.filters, list(sums)
        weights = {
            (tap, column): code.read(code.address(filters, [corner[1], 0, tap, column]), FLOAT).expr
            for tap in range(down.size)
            for column in columns
            if filters
        }
        readers: dict[int, list[tuple[int, int]]] = {}  # by the input's row: the tile's row, and the tap
        for row in range(self.height):
            for tap in range(down.size):
                readers.setdefault(row * down.stride + tap * down.dilation, []).append((row, tap))
        for distance in sorted(readers):
            for column, vector in zip(columns, self._read(corner, distance, columns), strict=True):
                for row, tap in readers[distance]:
                    total = sums[row].expr
                    total = (
                        fma(weights[tap, column], vector.expr, total)
                        if filters
                        else maximum(total, vector.expr)
                    )
                    sums[row] = code.evaluate(total)
        return sums

    def _read(self, corner: list[Index], distance: int, columns: Sequence[Index]) -> list[Vector]:
        """What these columns of taps see, this many rows below the first that the tile reads."""
        code, g, (image, channel, top, left) = self.code, self.geometry, corner
        down, across, (height, width) = g.down, g.across, g.source
        offset = distance - down.padding
        is_inside = offset >= 0 and (g.rows - self.height) * down.stride + offset < height
        limit = width if is_inside else self.row_width(code.linear([(top, down.stride)], offset))
        first_row = code.address(self.kernel.x, [image, channel, code.product([top, down.stride]), 0])
        row = self.at(first_row, (offset, self.kernel.x.strides[2]))
        if 0 <= offset < self.height * down.stride and self.has_long_rows:
            # Long rows are read in pieces, which the hardware does not follow. So fetch those a tile below.
            below = self.at(row, (self.height * down.stride, self.kernel.x.strides[2]), (left, across.stride))
            for distance in range(0, across.stride * self.lanes * ITEM, LINE):
                self.prefetch(code.at(below, distance))
        return self.taps(row, limit, left, columns, self.fill, self.lanes, self.width)
