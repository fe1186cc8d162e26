"""The filterwise method, for small images: vectors run along the filters, and pixels are broadcast.

So no lane is lost at the end of a short row, and a pooling window is a few whole vectors. The input comes
padded, and the weights and the result have their filters innermost. If the filters fill only half a vector,
each takes two lanes, for two neighbouring columns.
"""

from __future__ import annotations

import functools
import itertools
import math

import torch

from ...ir.expressions import fma
from ..contract_stores import apply_epilogue
from ..text import Index
from ..vectors import Access, Kernel, Vector
from .base import FLOAT, ConvolutionSpec, Emitter
from .filterwise_plan import Filterwise
from .plan import Geometry


class FilterwiseEmitter(Emitter):
    def __init__(self, kernel: ConvolutionSpec, code: Kernel, plan: Filterwise) -> None:
        filters, rows, columns = plan.shape
        geometry = Geometry(1, plan.channels, filters, (0, 0), rows, columns, *plan.axes)
        super().__init__(kernel, code, geometry, plan.lanes)
        assert kernel.filters is not None
        self.plan, self.filters = plan, kernel.filters
        # A tile's sums pass through the stack, so that the epilogue is compiled once and has all registers.
        self.sums = code.stack(f"[{math.prod(plan.grid)} x {self.zero.type}]")

    def run(self) -> None:
        code, plan = self.code, self.plan
        slabs, bands, pieces = plan.tiles

        def tile(image: Index, numbers: list[Index], _: list[str]) -> None:
            band, slab, piece = numbers
            corner = [image, *map(self.moved_back, (slab, band, piece), plan.span, plan.shape)]
            self.compute(corner)
            self._store(corner)

        def image(number: Index, first: Index, end: Index) -> None:
            code.nest([end, slabs, pieces], functools.partial(tile, number), starts=[first, 0, 0])

        self.each_band(self.kernel.images, bands, image)

    def _count(self, vector: int) -> int:
        """How many filters one of a tile's vectors has."""
        return min(self.plan.unit, self.plan.span[0] - vector * self.plan.unit)

    def _along_filters(self, pointer: str, vector: int) -> Vector:
        count = self._count(vector) * self.plan.spread
        return self.code.read(self.at(pointer, (vector, self.lanes)), FLOAT, 1, count, self.lanes)

    def compute(self, corner: list[Index]) -> None:
        """Leave a tile's sums on the stack."""
        sums = self.sums_at(self.input_at(corner), self.code.address(self.filters, [corner[1], 0, 0, 0]))
        for i, total in enumerate(sums):
            self.save(total, self.sums, (i, self.lanes))
        self.check_weights(sums[: self.plan.tile[0]])

    def input_at(self, corner: list[Index]) -> str:
        code, plan, (down, across), (image, filter_, top, left) = self.code, self.plan, self.plan.axes, corner
        row = code.product([top, plan.pool[0] * down.stride])
        column = code.product([left, plan.pool[1] * across.stride])
        return code.address(self.kernel.x, [image, filter_ if plan.is_depthwise else 0, row, column])

    def sums_at(self, x: str, weights: str) -> list[Vector]:
        """In the order of `plan.grid`."""
        code, plan, (down, across) = self.code, self.plan, self.plan.axes

        def add_channel(channel: Index, sums: list[Vector]) -> list[Vector]:
            def add_taps(taps: list[Index], names: list[str]) -> list[str]:
                below, beside = map(code.product, zip(taps, (down.dilation, across.dilation), strict=True))
                inputs = code.address(self.kernel.x, [0, channel, below, beside], x)
                return self._step(inputs, code.address(self.filters, [0, channel, *taps], weights), names)

            names = code.nest([down.size, across.size // plan.together], add_taps, [s.typed for s in sums])
            return [self.zero._replace(name=name) for name in names]

        return self.accumulate(plan.channels, self.geometry.taps, add_channel, math.prod(plan.grid))

    def _step(self, inputs: str, weights: str, sums: list[str]) -> list[str]:
        """Add the terms of `plan.together` taps. Each pixel is loaded once for all of them."""
        code, plan, (height, width, vectors), sums = self.code, self.plan, self.plan.grid, list(sums)
        factors = {
            (tap, vector): self._along_filters(code.address(self.filters, [0, 0, 0, tap], weights), vector)
            for tap in range(plan.together)
            for vector in range(vectors)
        }
        for row, (distance, uses) in itertools.product(range(height), plan.readers.items()):
            pointer = code.address(self.kernel.x, [0, 0, row * plan.axes[0].stride, distance], inputs)
            shared = None if plan.is_depthwise else self._broadcast(pointer)
            for vector in range(vectors):
                pixel = shared or self._along_filters(pointer, vector)
                for column, tap in uses:
                    place = (row * width + column) * vectors + vector
                    total = self.zero._replace(name=sums[place])
                    sums[place] = code.evaluate(fma(factors[tap, vector].expr, pixel.expr, total.expr)).name
        return sums

    def _broadcast(self, pointer: str) -> Vector:
        code = self.code
        if self.plan.spread == 1:
            return code.read(pointer, FLOAT)
        pairs = code.widen(code.read(pointer, torch.float64), self.plan.unit)  # two pixels, as one lane
        return self.zero._replace(name=code.pure(f"bitcast {pairs} to {self.zero.type}"))

    # Results

    def _store(self, corner: list[Index]) -> None:
        code, plan = self.code, self.plan
        (_, width, vectors), (_, rows, columns) = plan.grid, plan.tile
        per_filter = {
            (o.access, vector): self._read(o.access, corner, vector)
            for o in self.kernel.epilogue.operations
            for vector in range(vectors)
            if o.op == "load" and o.strides[2:] == (0, 0)
        }

        def store_place(indices: list[Index], _: list[str]) -> None:
            (row, group), (image, filter_, top, left) = indices, corner
            place = [image, filter_, code.linear([(row, 1)], top), code.linear([(group, plan.spread)], left)]
            step = vectors * self.lanes
            window = self.at(self.sums, (row, plan.pool[0] * width * step), (group, plan.pool[1] * step))
            for vector in range(vectors):
                self._store_vector(place, vector, self.at(window, (vector, self.lanes)), per_filter)

        code.nest([rows, columns // plan.spread], store_place)

    def _store_vector(
        self, place: list[Index], vector: int, window: str, per_filter: dict[tuple[Access, int], Vector]
    ) -> None:
        code, plan, out, epilogue = self.code, self.plan, self.kernel.out, self.kernel.epilogue
        totals = {o: self._total(window, o.detail) for o in epilogue.operations if o.op == "total"}

        def read(access: Access) -> Vector:
            return per_filter.get((access, vector)) or self._read(access, place, vector)

        result = apply_epilogue(code, epilogue, self.parameters | totals, self.zero, read)
        for column in range(plan.spread):
            part = code.shuffle(result, None, range(column * plan.unit, (column + 1) * plan.unit))
            code.write(part, self._address(out, place, vector, column), out.dtype, 1, self._count(vector))

    def _total(self, window: str, position: object) -> Vector:
        """The sums at one position of the pooling windows. The lanes of each column end up together."""
        plan, (_, width, vectors) = self.plan, self.plan.grid
        row, first = divmod(position if isinstance(position, int) else 0, plan.pool[1])
        columns = [divmod(first + i * plan.pool[1], plan.spread) for i in range(plan.spread)]
        parts = [self.load(window, (row * width + column, vectors * self.lanes)) for column, _ in columns]
        lanes = [
            i * self.lanes + filter_ * plan.spread + side
            for i, (_, side) in enumerate(columns)
            for filter_ in range(plan.unit)
        ]
        return self.code.shuffle(parts[0], parts[-1], lanes)

    def _address(self, access: Access, place: list[Index], vector: int, column: int) -> str:
        start = self.code.address(access, place)
        return self.code.address(access, [0, vector * self.plan.unit, 0, column], start)

    def _read(self, access: Access, place: list[Index], vector: int) -> Vector:
        code, unit, parts = self.code, self.plan.unit, []
        for column in range(self.plan.spread):
            pointer = self._address(access, place, vector, column)
            part = code.read(pointer, access.dtype, access.strides[1], self._count(vector), unit)
            parts.append(code.widen(part, unit))
        return code.shuffle(parts[0], parts[-1], range(self.lanes))
