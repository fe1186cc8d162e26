"""Chooses the tile of the filterwise method, which `filterwise.py` describes."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from ...ir.convolve import Axis, Convolve
from ..contract_plan import count_parts
from ..target import Target, lanes_for

MAX_VECTORS = 4  # of filters in a tile
MAX_UNROLLED = 90  # multiply-adds in the innermost loop
# In issue slots, of which a cycle has two for multiply-adds and two for loads. Measured with AVX-512.
IN_FLIGHT = 8  # multiply-adds that hide the latency of one
PER_LOAD = 0.1  # that a load costs even where the multiply-adds bound the loop
PER_STEP, PER_TILE, PER_SUM = 2, 30, 3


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
    def cycles(self) -> float:
        """For one image."""
        (height, width, vectors), (down, across) = self.grid, self.axes
        sums = height * width * vectors
        inputs = height * (width if self.together == 1 else len(self.readers))
        loads = inputs * (vectors if self.is_depthwise else 1) + self.together * vectors
        step = max(max(sums, IN_FLIGHT) * self.together, loads) + PER_LOAD * loads + PER_STEP
        steps = self.channels * down.size * across.size // self.together
        return math.prod(self.tiles) * (steps * step + PER_TILE + PER_SUM * sums) / 2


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
    return _best_tile(smallest, target.registers)


@functools.lru_cache(maxsize=1024)
def _best_tile(smallest: Filterwise, registers: int) -> Filterwise:
    (filters, rows, columns), spread, options = smallest.shape, smallest.spread, [smallest]
    most_vectors = min(MAX_VECTORS, count_parts(filters, smallest.unit))
    for vectors, together in itertools.product(range(1, most_vectors + 1), {1, smallest.axes[1].size}):
        sums = min(registers - together * vectors - 1, MAX_UNROLLED // together)
        places = sums // (vectors * math.prod(smallest.pool))
        for width in range(1, min(places, columns // spread) + 1):
            height = count_parts(rows, count_parts(rows, places // width))
            options.append(smallest._replace(tile=(vectors, height, width * spread), together=together))
    return min(options, key=lambda option: option.cycles)
