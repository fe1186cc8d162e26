"""Chooses the tile of sums that a contraction keeps in registers, from a rough count of cycles.

There are two forms. In the *outer* form a vector runs along the output, and the other operand is
broadcast. In the *dot* form it runs along the sum, and is folded at the end.

The cycle counts describe a core that starts two multiply-adds and two loads in each cycle. They are
estimates that only have to rank tiles, and no measurement of them is on record. After changing one, run the
benchmarks.

A dimension that varies counts with its `typical` size, and with the average waste of a last tile.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from ....core.sizes import hint, is_symbolic, same
from ..codegen.target import FEW_ROWS, L1, L2, LINE, Target, goes_back_and_forth, lanes_for
from ..codegen.typical import typical, typical_bytes
from ..ir.expressions import HALVES, working
from ..ir.statements import Contract, Tiling
from ..ir.views import View

LATENCY = 4  # cycles of a multiply-add
PER_CYCLE = 2  # multiply-adds that start in each cycle
NEAR_LOAD, FAR_LOAD = 0.5, 1.5  # cycles for a vector from L1, and for one that streams from further away
NARROW_L2_LOAD = 1  # for a vector of less than a line that comes from L2, as measured with AVX2
# The share of load time that is left when a pass starts with the tiles that the last one left in L1.
BACK_AND_FORTH = 0.6
STEP_OVERHEAD = 0.5  # cycles to count and branch, for each step of a sum
TILE_OVERHEAD = 12  # cycles to find a tile's addresses and to enter and leave its loop
# Cycles to finish one vector of sums. The outer form stores it, and the dot form first adds up its lanes.
FINISH_OUTER, FINISH_DOT = 1, 1.75
# Of two equal tiles, prefer the one with longer runs of memory. At most two cycles, so it only breaks ties.
LONGER_RUN_BONUS = 1 / 8
STREAMED_COLUMNS = 6  # of the dot form with AVX-512. That leaves 4 rows, so little is wasted on a last tile.
# A matrix times a vector takes only `FEW_ROWS` at a time if they are longer than this many cache lines. With
# 16 such rows and AVX-512, reading the matrix from L2 took up to 1.7 times as long.
SHORT_ROW = 5
MAX_ADDRESSES = 8  # rows of a tile, if each needs a register for its address because their distance varies


def is_thin(contraction: Contract) -> bool:
    """Whether it is a vector times a matrix."""
    out = contraction.out
    return not any(out.moves(dim) and contraction.a.moves(dim) for dim in range(out.rank))


def widest_row(target: Target) -> int:
    """The most vectors of a thin contraction's result that one tile holds. All share each broadcast."""
    return 24 if target.registers >= 32 else 8  # with AVX2, 12 took up to an eighth longer


def best_tiling(
    contraction: Contract, is_outer: bool, target: Target, streams: bool = False
) -> Tiling | None:
    """In the outer form, the output and `b` are contiguous along the same dimension."""
    out, a, b = contraction.out, contraction.a, contraction.b
    dims = range(out.rank)
    kept = sorted((d for d in dims if out.moves(d)), key=lambda d: abs(hint(out.strides[d])))
    sums = [d for d in dims if not out.moves(d)]
    dots = [d for d in sums if same(a.strides[d], 1) and same(b.strides[d], 1)]
    if not kept or not (is_outer or dots):
        return None
    vector = kept[0] if is_outer else dots[0]
    lanes = lanes_for(typical(out.shape[vector]), target.vector_bytes // working(a.dtype).itemsize)
    # The extent of each dimension, in vectors along `vector`.
    units = [-(-size // lanes) if dim == vector else size for dim, size in enumerate(map(typical, out.shape))]
    varying = {d for d in dims if type(out.shape[d]) is not int}
    choices = _choices(contraction, kept, units, None if is_outer else lanes)
    if streams and is_outer and not varying:  # a step prefetches one line, so it should not read more
        choices[vector] = range(1, 1 + max(2, LINE // target.vector_bytes))
        choices |= {dim: [1] for dim in choices if dim != vector and b.moves(dim)}
    if streams and not is_outer and lanes * b.dtype.itemsize >= LINE:
        choices[kept[0]] = [min(STREAMED_COLUMNS, units[kept[0]])]
    thin = is_thin(contraction)
    if thin and is_outer and not streams and not varying and units[vector] <= widest_row(target):
        choices[vector] = {*choices[vector], units[vector]}
    has_few_sums = thin or math.prod(units[d] for d in choices) < PER_CYCLE * LATENCY
    if is_outer and has_few_sums and not streams and sums[-1] not in varying:
        # Too few independent sums to hide the latency, so split each one.
        choices[sums[-1]] = [n for n in (1, 2, 4, 8) if units[sums[-1]] % n == 0]
    a_load, b_load = (_load_cycles(view, vector, target) for view in (a, b))
    a_widening, b_widening = (_widening(view, vector) for view in (a, b))
    finish = FINISH_OUTER if is_outer else FINISH_DOT
    sizes = [[n for n in options if n <= units[d]] for d, options in choices.items()]
    turns = thin and not varying and goes_back_and_forth(typical_bytes(b))
    a_dims, b_dims = ([d for d in choices if view.moves(d)] for view in (a, b))

    def parts(dim: int, count: int) -> float:
        if dim not in varying:
            return -(-units[dim] // count)
        return units[dim] / count + (1 - 1 / (count * lanes if dim == vector else count)) / 2

    best = None
    for picked in itertools.product(*sizes):
        held = math.prod(picked)  # vectors of sums
        if held >= target.registers:
            continue
        tile = dict(zip(choices, picked, strict=True))
        a_loads, b_loads = (math.prod([tile[d] for d in group]) for group in (a_dims, b_dims))
        # The operand with fewer values stays in registers if they are reused. The other passes through one.
        fewer = min(a_loads, b_loads)
        resident = fewer if fewer < held else 1
        if held + resident + 1 > target.registers:
            continue
        arithmetic = (held + a_loads * a_widening + b_loads * b_widening) / PER_CYCLE
        tiles, steps = (math.prod([parts(d, tile.get(d, 1)) for d in group]) for group in (kept, sums))
        memory = a_loads * a_load + b_loads * b_load
        run = tile[kept[0]]  # along the output's innermost dimension
        # A single tile turns its sum around instead.
        if turns and tiles != 2 and (not is_outer or same(run * lanes, b.strides[sums[-1]])):  # one run
            memory *= BACK_AND_FORTH
        step = max(arithmetic, memory, LATENCY) + STEP_OVERHEAD
        cycles = tiles * (steps * step + held * finish + TILE_OVERHEAD) + held - run * LONGER_RUN_BONUS
        if best is None or cycles < best.cycles:
            best = Tiling(vector, lanes, tuple(tile.get(d, 1) for d in dims), cycles, streams)
    is_matvec = thin and not is_outer and not streams and not varying and out.rank == 2
    if best and is_matvec and lanes * b.dtype.itemsize >= LINE and units[vector] > SHORT_ROW:
        return best._replace(counts=tuple(min(count, FEW_ROWS) for count in best.counts))
    return best


def _load_cycles(operand: View, vector: int, target: Target) -> float:
    size = typical_bytes(operand)
    if size <= L1 or not operand.moves(vector):
        return NEAR_LOAD
    return NARROW_L2_LOAD if target.vector_bytes < LINE and size <= L2 else FAR_LOAD


def _widening(operand: View, vector: int) -> float:
    """The instructions that turn one load into float32. A broadcast half takes more than a vector of them."""
    if operand.dtype not in HALVES:
        return 0
    return 1 if operand.moves(vector) else 1.5


def _choices(
    contraction: Contract, kept: list[int], units: list[int], dot_lanes: int | None
) -> dict[int, Iterable[int]]:
    """Tile sizes to try: along the output's innermost dimension, across it, and along one more."""
    first, shape = kept[0], contraction.out.shape
    choices: dict[int, Iterable[int]] = {first: range(1, 9)}
    if dot_lanes is not None:  # the sums along it are gathered into one vector
        # Rows that come from far memory are prefetched best when there are few at a time.
        counts = (
            (4, 8, 16) if max(typical_bytes(contraction.a), typical_bytes(contraction.b)) <= L2 else (4, 8)
        )
        choices[first] = sorted({min(n, units[first], dot_lanes) for n in counts})
    along = contraction.b if contraction.b.moves(first) else contraction.a
    if crossing := [d for d in kept[1:] if not along.moves(d)]:
        # A batch that varies is often smaller than a tile, so a fixed dimension that fills one comes first.
        fixed = [d for d in crossing if type(shape[d]) is int and shape[d] >= MAX_ADDRESSES]
        dim = max(fixed or crossing, key=units.__getitem__)
        varies = is_symbolic([shape[dim], contraction.a.strides[dim], contraction.b.strides[dim]])
        choices[dim] = range(1, 1 + (MAX_ADDRESSES if varies else 16))
    if rest := [d for d in kept if d not in choices and type(shape[d]) is int]:
        choices[rest[0]] = (1, 2, 3, 4, 7, 8)
    return choices
