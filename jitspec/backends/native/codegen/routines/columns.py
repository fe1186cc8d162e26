"""A small matrix on a kernel's stack, and the arithmetic of elimination."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

import torch

from ...ir.algorithms import MAX_ORDER
from ..target import Target
from .procedure import Array, Integer, Procedure, Value

WIDE = torch.float64


def room(size: Integer) -> int:
    return size if isinstance(size, int) else MAX_ORDER


def minus_product(total: Value, a: Value, b: Value) -> Value:
    return (-a).intrinsic("fmuladd", b, total)


def larger(a: Value, b: Value) -> Value:
    return a.code.where(b > a, b, a)


class Columns:
    """A square matrix on the stack, from whose columns multiples of `multipliers` are subtracted.

    The columns of a single matrix are padded, so that this can go a vector at a time.
    """

    def __init__(self, code: Procedure, size: Integer, lanes: int, target: Target) -> None:
        self._code = code
        self._step = 1 if lanes > 1 or code.unrolls else target.vector_bytes // WIDE.itemsize
        self._width = lanes * self._step
        self._height = (size + self._step - 1) & -self._step
        self._elements = code.array(WIDE, room(self._height) * (room(size) + 1), lanes)
        self.multipliers = self[size]
        if self._step > 1:
            for start in code.range(0, self._height * (size + 1), self._step):
                self._elements.store(start, code.value(0, WIDE).spread(self._step))

    def __getitem__(self, column: Integer) -> Array:
        return self._elements.after(column * self._height)

    def _rows(self, first: Integer = 0, end: Integer | None = None) -> Iterator[Integer]:
        return self._code.range(first & -self._step, self._height if end is None else end, self._step)

    def clear(self, column: Integer) -> None:
        for row in self._rows():
            self[column].store(row, self._code.value(0, WIDE).spread(self._width))

    def scale(self, column: Integer, factor: Value) -> None:
        """The result also becomes the `multipliers`."""
        for row in self._rows():
            scaled = self[column].load(row, self._width) * factor
            self[column].store(row, scaled)
            self.multipliers.store(row, scaled)

    def subtract(self, column: Integer, factor: Value, first: Integer, end: Integer | None = None) -> None:
        """From the rows from `first` to `end`, and perhaps a few on either side."""
        elements = self[column]
        for row in self._rows(first, end):
            old, multipliers = elements.load(row, self._width), self.multipliers.load(row, self._width)
            elements.store(row, minus_product(old, factor, multipliers))

    def magnitude(self, column: Integer) -> Value:
        """The sum of its absolute values."""
        total = self._code.variable(self._code.value(0, WIDE), self._width)
        for row in self._rows():
            total.set(total + abs(self[column].load(row, self._width)))
        return (
            total if self._step == 1 else functools.reduce(operator.add, map(total.lane, range(self._step)))
        )
