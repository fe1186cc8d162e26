"""How a routine's code reads and writes the items of its batch."""

from __future__ import annotations

import functools

import torch

from .procedure import Array, Integer, Procedure, Value


class Operand:
    """One item, or several that are computed together, one in each lane.

    `items` has the memory of each. If `lanes` is greater than their number, they follow the first in memory.
    """

    def __init__(self, items: list[Array], lanes: int, shape: list[Integer], strides: list[Integer]) -> None:
        self.items, self.lanes, self.shape, self.strides = items, lanes, shape, strides
        self.code: Procedure = items[0].code
        self.dtype: torch.dtype = items[0].dtype

    def _offset(self, index: Integer | tuple[Integer, ...]) -> Integer:
        indices = index if isinstance(index, tuple) else (index,)
        terms = [i * stride for i, stride in zip(indices, self.strides, strict=True)]
        return functools.reduce(lambda a, b: a + b, terms)

    def __getitem__(self, index: Integer | tuple[Integer, ...]) -> Value:
        offset = self._offset(index)
        if len(self.items) == 1:
            return self.items[0].load(offset, self.lanes)
        # Single loads are faster than a gather on most processors.
        return self.code.vector([item[offset] for item in self.items])

    def __setitem__(self, index: Integer | tuple[Integer, ...], value: Value | float) -> None:
        offset, value = self._offset(index), self.code.value(value, self.dtype).to(self.dtype)
        if len(self.items) == 1:
            return self.items[0].store(offset, value.spread(self.lanes))
        for lane, item in enumerate(self.items):
            item[offset] = value.lane(lane)

    def transposed(self) -> Operand:
        return Operand(self.items, self.lanes, self.shape[::-1], self.strides[::-1])
