"""Chooses the tile of the filterwise method, which `filterwise.py` describes."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import torch

from ...ir.convolve import Axis, Convolve
from ..contract_plan import count_parts
from ..target import Target, lanes_for

MAX_VECTORS = 4  # of filters in a tile
MAX_UNROLLED = 90  # multiply-adds in the innermost loop
# In issue slots, of which a cycle has two for multiply-adds and two for loads. Measured with AVX-512.
IN_FLIGHT = 8  # multiply-adds that hide the latency of one
PER_LOAD = 0.1  # that a load costs even where the multiply-adds bound the loop
PER_STEP, PER_TILE, PER_SUM = 2, 30, 3
PER_TRANSFORM = 10  # for one vector of each point
POINTS = 4  # of Winograd's F(2, 3)
MIN_WINOGRAD_CHANNELS = 4  # With fewer, filters that hardly use one of their taps are common.
MAX_STACK = 48 << 10  # bytes of the transformed filters and input


class Filterwise(NamedTuple):
    """Rows and columns count results, each of which is a window of `pool` sums."""

    shape: tuple[int, int, int]  # filters, rows and columns
    channels: int  # that each filter reads
    is_depthwise: bool
    axes: tuple[Axis, Axis]
    pool: tuple[int, int]
    lanes: int
    spread: int  # neighbouring columns in one vector
    tile: tuple[int, int, int]  # vectors of filters, rows and columns
    together: int  # taps of a row that are written out, and so share their loads
    is_winograd: bool = False  # see `filterwise_winograd.py`
    workspace: int = 0

    @property
    def unit(self) -> int:
        """The filters in one vector."""
        return self.lanes // self.spread

    @property
    def span(self) -> tuple[int, int, int]:
        """The filters, rows and columns of a tile."""
        vectors, rows, columns = self.tile
        return min(vectors * self.unit, self.shape[0]), rows, columns

    @property
    def tiles(self) -> list[int]:
        return list(map(count_parts, self.shape, self.span))

    @property
    def grid(self) -> tuple[int, int, int]:
        """A tile's vectors of sums: their rows, their columns, and how many there are for each place."""
        vectors, rows, columns = self.tile
        return rows * self.pool[0], columns * self.pool[1] // self.spread, vectors

    @property
    def readers(self) -> dict[int, list[tuple[int, int]]]:
        """For each column of input that a step loads: the column of sums, and the tap, of each use."""
        across, uses = self.axes[1], dict[int, list[tuple[int, int]]]()
        for column, tap in itertools.product(range(self.grid[1]), range(self.together)):
            distance = column * self.spread * across.stride + tap * across.dilation
            uses.setdefault(distance, []).append((column, tap))
        return dict(sorted(uses.items()))

    @property
    def point(self) -> Filterwise:
        """What Winograd's method computes for each point: a row of taps, for every other row of the tile."""
        (height, width, vectors), axes = self.grid, (Axis(1, 1, 0, 1), self.axes[1])
        return self._replace(axes=axes, pool=(1, 1), tile=(vectors, height // 2, width), is_winograd=False)

    @property
    def row_length(self) -> int:
        """The elements that a tile reads in each row of the input."""
        across = self.axes[1]
        return ((self.grid[1] - 1) * across.stride + across.reach) * self.channels

    @property
    def row_vectors(self) -> int:
        return count_parts(self.row_length, self.lanes)

    @property
    def filter_vectors(self) -> int:
        return count_parts(self.shape[0], self.unit)

    @property
    def transformed(self) -> tuple[int, int]:
        """The vectors of each point in Winograd's method: of all filters, and of one tile's input."""
        return self.channels * self.axes[1].size * self.filter_vectors, self.grid[0] // 2 * self.row_vectors

    @property
    def cycles(self) -> float:
        """For one image."""
        if not self.is_winograd:
            return math.prod(self.tiles) * self._slots_per_tile / 2
        filters, inputs = self.transformed
        tile = POINTS * self.point._slots_per_tile + PER_TRANSFORM * (inputs + math.prod(self.point.grid))
        return (math.prod(self.tiles) * tile + PER_TRANSFORM * filters) / 2

    @property
    def _slots_per_tile(self) -> float:
        (height, width, vectors), (down, across) = self.grid, self.axes
        sums = height * width * vectors
        inputs = height * (width if self.together == 1 else len(self.readers))
        loads = inputs * (vectors if self.is_depthwise else 1) + self.together * vectors
        step = max(max(sums, IN_FLIGHT) * self.together, loads) + PER_LOAD * loads + PER_STEP
        steps = self.channels * down.size * across.size // self.together
        return steps * step + PER_TILE + PER_SUM * sums


def plan_filterwise(statement: Convolve, target: Target) -> Filterwise:
    assert statement.filters is not None
    (filters, rows, columns), spread = statement.out.shape[1:], statement.spread
    smallest = Filterwise(
        shape=(filters, rows, columns),
        channels=statement.filters.shape[1],
        is_depthwise=statement.is_depthwise,
        axes=statement.axes,
        pool=statement.pool,
        lanes=spread * lanes_for(filters, target.vector_bytes // statement.x.dtype.itemsize),
        spread=spread,
        tile=(1, 1, spread),
        together=1,
    )
    return _best_tile(smallest, target.registers, _suits_winograd(statement))


def _suits_winograd(statement: Convolve) -> bool:
    x, down = statement.x, statement.axes[0]
    has_channels_last = (x.strides[1], x.strides[3]) == (1, x.shape[1])
    has_channels = x.shape[1] >= MIN_WINOGRAD_CHANNELS and not statement.is_depthwise
    return has_channels_last and has_channels and (down.size, down.stride, down.dilation) == (3, 1, 1)


def _fits_winograd(plan: Filterwise) -> bool:
    """Bands must not overlap: a row is rounded differently in each, and threads would race to store it."""
    has_pairs_of_rows = plan.grid[0] % 2 == 0 and plan.shape[1] % plan.tile[1] == 0
    stack = POINTS * sum(plan.transformed) * plan.lanes * torch.float32.itemsize
    return has_pairs_of_rows and plan.row_length >= plan.lanes and stack <= MAX_STACK


@functools.lru_cache(maxsize=1024)
def _best_tile(smallest: Filterwise, registers: int, may_transform: bool) -> Filterwise:
    (filters, rows, columns), spread, options = smallest.shape, smallest.spread, [smallest]
    most_vectors = min(MAX_VECTORS, count_parts(filters, smallest.unit))
    for vectors, together in itertools.product(range(1, most_vectors + 1), {1, smallest.axes[1].size}):
        sums = min(registers - together * vectors - 1, MAX_UNROLLED // together)
        places = sums // (vectors * math.prod(smallest.pool))
        for width in range(1, min(places, columns // spread) + 1):
            height = count_parts(rows, count_parts(rows, places // width))
            options.append(smallest._replace(tile=(vectors, height, width * spread), together=together))
    transformed = [o._replace(is_winograd=True) for o in options if may_transform and _fits_winograd(o)]
    direct = [option for option in options if not _spills(option, registers)]
    return min(direct + transformed, key=lambda option: option.cycles)


def _spills(plan: Filterwise, registers: int) -> bool:
    """If taps share their loads, LLVM keeps a second pixel in a register."""
    return plan.together > 1 and math.prod(plan.grid) + plan.together * plan.tile[0] + 2 > registers
