"""What a `Contract`'s kernel depends on, and the order of its loops."""

from __future__ import annotations

import math
from typing import NamedTuple

from ....core.sizes import largest, same, smallest
from ..ir.statements import Tiling
from ..ir.views import Buffer, View
from .map_plan import Operation
from .target import L2
from .typical import typical, typical_bytes
from .vectors import Access

BLOCK_BYTES = L2 // 2  # of the operands that one block of tiles reads. The rest of L2 is for what passes by.

Cell = tuple[int, ...]  # one vector of sums, by its index in the tile


class Epilogue(NamedTuple):
    """As in a `MapSpec`. Its operands follow the contraction's."""

    operations: tuple[Operation, ...]
    result: int
    operands: int
    parameters: int
    cost: int

    @property
    def functions(self) -> list[str]:
        return [str(o.detail) for o in self.operations if o.op == "function"]


class ContractSpec(NamedTuple):
    shape: tuple[int, ...]
    accesses: tuple[Access, ...]  # out, a, b and perhaps init
    tiling: Tiling
    parallel: bool
    sizes: int = 0  # how many stand-ins the shape and the strides have
    epilogue: Epilogue | None = None

    @property
    def arguments(self) -> tuple[int, int, int]:
        """How many operands, parameters and sizes its launch has."""
        operands, parameters = (self.epilogue.operands, self.epilogue.parameters) if self.epilogue else (0, 0)
        return len(self.accesses) + operands, parameters, self.sizes


def is_multiple(size: int, factor: int) -> bool:
    return same(size % factor, 0)


def count_parts(size: int, each: int) -> int:
    return (size + each - 1) // each


class ContractPlan:
    def __init__(self, kernel: ContractSpec) -> None:
        self.shape, (self.out, self.a, self.b, *init) = kernel.shape, kernel.accesses
        self.init, self.epilogue = init[0] if init else None, kernel.epilogue
        self.parallel, self.varies = kernel.parallel, kernel.sizes > 0
        self.has_blocks = self.varies or kernel.tiling.streams
        self.vector, self.lanes, self.counts = kernel.tiling.vector, kernel.tiling.lanes, kernel.tiling.counts
        dims = range(len(self.shape))
        self.units = [self.lanes if dim == self.vector else 1 for dim in dims]
        self.spans = [count * unit for count, unit in zip(self.counts, self.units, strict=True)]
        self.places = [self._places(dim) for dim in dims]
        self.sums = [dim for dim in dims if not self.out.strides[dim]]
        self.kept = [dim for dim in dims if self.out.strides[dim]]
        self.is_dot = self.vector in self.sums
        if self.is_dot:
            self.sums.sort(key=lambda dim: dim == self.vector)
        a_bytes, b_bytes = self._bytes_of(self.a), self._bytes_of(self.b)
        self.larger, self.larger_bytes = (self.a, a_bytes) if a_bytes > b_bytes else (self.b, b_bytes)
        self.loops = self._loop_order()
        self.tiles = [count_parts(self.shape[dim], self.spans[dim]) for dim in self.loops]
        # A task is a block of the innermost loop, or else one tile.
        self.task_sizes, self.block = self.tiles, 1
        if self.has_blocks:
            self.block = self._block_tiles()
            self.task_sizes = [count_parts(self.tiles[-1], self.block), *self.tiles[:-1]]

    def _places(self, dim: int) -> list[int]:
        """Where the cells lie in a tile, along one dimension. One that would stick out moves back."""
        size, unit, count = self.shape[dim], self.units[dim], self.counts[dim]
        if count == 1 or is_multiple(size, self.spans[dim]):
            return [i * unit for i in range(count)]
        return [0, *(smallest(i * unit, largest(size - unit, 0)) for i in range(1, count))]

    def position(self, cell: Cell) -> list[int]:
        return [places[i] for places, i in zip(self.places, cell, strict=True)]

    def _bytes_of(self, access: Access) -> int:
        return typical_bytes(View(Buffer(access.dtype, 0), 0, self.shape, access.strides))

    def _loop_order(self) -> list[int]:
        """The output's order, unless that would stream a large operand many times: then it goes outermost."""
        order = self.kept
        if self.larger_bytes > L2:
            order = sorted(order, key=lambda dim: not self.larger.strides[dim])
        if self.varies:  # a block should have more than one tile
            order = sorted(order, key=lambda dim: not same(count_parts(self.shape[dim], self.spans[dim]), 1))
        return order

    def _block_tiles(self) -> int:
        """How many tiles of the innermost loop read no more than stays in the cache."""
        dim = self.loops[-1]
        terms = self.spans[dim] * math.prod(typical(self.shape[d]) for d in self.sums)
        itemsize = sum(access.dtype.itemsize for access in (self.a, self.b) if access.strides[dim])
        return max(1, BLOCK_BYTES // (terms * max(itemsize, 1)))
