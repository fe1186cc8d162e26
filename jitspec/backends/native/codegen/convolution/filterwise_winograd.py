"""The filterwise method with Winograd's F(2, 3) down the rows: four products for two results, not six.

Each of the four *points* is a convolution of one transformed row of the input with one transformed row of
taps. As in `winograd.py`, a tile is computed directly instead if a result is not finite, or if a filter
hardly uses one of its taps.
"""

from __future__ import annotations

import functools
import math

from ...ir.expressions import at_least, at_most, fma
from ..text import Index
from ..vectors import Access, Kernel, Vector
from .base import FLOAT, ConvolutionSpec
from .filterwise import FilterwiseEmitter
from .filterwise_plan import POINTS, Filterwise
from .winograd import MAX_UNEVENNESS, filter_transform, input_transform, output_transform


class FilterwiseWinogradEmitter(FilterwiseEmitter):
    """The transformed filters, and one tile's transformed input and products, lie on the stack."""

    def __init__(self, kernel: ConvolutionSpec, code: Kernel, plan: Filterwise) -> None:
        super().__init__(kernel, code, plan)
        point, channels, taps = plan.point, plan.channels, plan.axes[1].size
        row, filters = plan.row_vectors * self.lanes, plan.filter_vectors * self.lanes
        # The elements of each point.
        self.input_size, self.weight_size = point.grid[0] * row, channels * taps * filters
        self.product_size = math.prod(point.grid) * self.lanes
        self.inputs, self.weights, self.products = (
            code.stack(f"[{POINTS * size} x float]")
            for size in (self.input_size, self.weight_size, self.product_size)
        )
        transformed = kernel._replace(
            x=Access(0, FLOAT, (0, 1, row, channels)),
            filters=Access(0, FLOAT, (1, taps * filters, 0, filters)),
        )
        self.point = FilterwiseEmitter(transformed, code, point)
        self.is_even = self._transform_filters()

    def compute(self, corner: list[Index]) -> None:
        code = self.code

        def multiply(point: Index) -> None:
            inputs = self.at(self.inputs, (point, self.input_size))
            weights = self.at(self.weights, (point, self.weight_size), (corner[1], 1))
            for i, total in enumerate(self.point.sums_at(inputs, weights)):
                self.save(total, self.products, (point, self.product_size), (i, self.lanes))

        def by_transforms() -> list[str]:
            self._transform_input(self.input_at(corner))
            self.repeat(POINTS, multiply)
            return [self._transform_products()]

        (has_failed,) = code.update_if(self.is_even, by_transforms, [("i1", "true")])
        with code.when(has_failed, rarely=True):
            super().compute(corner)

    def _transform_filters(self) -> str:
        """Returns whether each filter makes use of all its taps."""
        code, plan, lanes = self.code, self.plan, self.lanes
        filters = plan.shape[0]

        def column_of_taps(indices: list[Index], flags: list[str]) -> list[str]:
            first, column = self.moved_back(indices[0], lanes, filters), indices[1]

            def channel(index: Index, energies: list[Vector]) -> list[Vector]:
                pointers = [code.address(self.filters, [first, index, row, column]) for row in range(3)]
                taps = [code.read(pointer, FLOAT, 1, min(filters, lanes), lanes).expr for pointer in pointers]
                target = code.address(self.point.filters, [first, index, 0, column], self.weights)
                for point, value in enumerate(self.evaluate(filter_transform(*taps))):
                    self.save(value, target, (point, self.weight_size))
                return self.evaluate([fma(t, t, e.expr) for t, e in zip(taps, energies, strict=True)])

            energies = [energy.expr for energy in self.loop(0, plan.channels, channel, [self.zero] * 3)]
            least, most = (functools.reduce(pick, energies) for pick in (at_most, at_least))
            is_uneven = code.any_lane(code.evaluate(least * MAX_UNEVENNESS < most))
            return [code.select(is_uneven, "false", flags[0], "i1")]

        return code.nest([plan.filter_vectors, plan.axes[1].size], column_of_taps, [("i1", "true")])[0]

    def _transform_input(self, x: str) -> None:
        """A row's columns and channels are one run of memory."""
        plan, row_step = self.plan, self.kernel.x.strides[2]

        def vector(indices: list[Index], _: list[str]) -> None:
            pair, first = indices[0], self.moved_back(indices[1], self.lanes, plan.row_length)
            rows = [self.load(x, (pair, 2 * row_step), (first, 1), (i, row_step)).expr for i in range(POINTS)]
            target = self.at(self.inputs, (pair, self.point.kernel.x.strides[2]), (first, 1))
            for point, value in enumerate(self.evaluate(input_transform(*rows))):
                self.save(value, target, (point, self.input_size))

        self.code.nest([plan.point.grid[0], plan.row_vectors], vector)

    def _transform_products(self) -> str:
        """Write the tile's sums. Returns whether any is not finite."""
        code, lanes, (pairs, width, vectors) = self.code, self.lanes, self.plan.point.grid
        row = width * vectors * lanes

        def place(indices: list[Index], carried: list[str]) -> list[str]:
            pair, vector = indices
            source = self.at(self.products, (pair, row), (vector, lanes))
            products = [self.load(source, (point, self.product_size)).expr for point in range(POINTS)]
            upper, lower = self.evaluate(output_transform(*products))
            for i, total in enumerate((upper, lower)):
                self.save(total, self.sums, (pair, 2 * row), (vector, lanes), (i, row))
            zeros = self.zero._replace(name=carried[0])  # until a sum is not finite
            return [code.evaluate(fma(upper.expr + lower.expr, 0, zeros.expr)).name]

        (zeros,) = code.nest([pairs, width * vectors], place, [self.zero.typed])
        return code.any_lane(code.evaluate(self.zero._replace(name=zeros).expr.is_nan()))
