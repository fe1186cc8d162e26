"""Chooses the tile of sums that a contraction keeps in registers, from a rough count of cycles.

There are two forms. In the *outer* form a vector runs along the output, and the other operand is
broadcast. In the *dot* form it runs along the sum, and is folded at the end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from ..codegen.target import L1, L2, Target, goes_back_and_forth, lanes_for
from ..ir.expressions import HALVES, working
from ..ir.statements import Contract, Tiling
from ..ir.views import footprint

LATENCY = 4  # cycles of a multiply-add, of which two start in each cycle


def best_tiling(product: Contract, is_outer: bool, target: Target) -> Tiling | None:
    """In the outer form, the output and `b` are contiguous along the same dimension."""
    out, a, b = product.out, product.a, product.b
    dims = range(out.rank)
    kept = sorted((d for d in dims if out.strides[d]), key=lambda d: abs(out.strides[d]))
    sums = [d for d in dims if not out.strides[d]]
    dots = [d for d in sums if a.strides[d] == b.strides[d] == 1]
    if not kept or not (is_outer or dots):
        return None
    vector = kept[0] if is_outer else dots[0]
    lanes = lanes_for(out.shape[vector], target.vector_bytes // working(a.dtype).itemsize)
    units = [-(-size // lanes) if dim == vector else size for dim, size in enumerate(out.shape)]
    choices = _choices(product, kept, units, None if is_outer else lanes)
    is_thin = not any(a.strides[d] for d in kept)  # a vector times a matrix
    if is_outer and (is_thin or math.prod(units[d] for d in choices) < 2 * LATENCY):  # split each sum
        choices[sums[-1]] = [n for n in (1, 2, 4, 8) if units[sums[-1]] % n == 0]
    load_cycles = [1.5 if footprint(view) > L1 and view.strides[vector] else 0.5 for view in (a, b)]
    widening = [(view.dtype in HALVES) * (1 if view.strides[vector] else 1.5) for view in (a, b)]
    best = None
    for picked in itertools.product(
        *([n for n in options if n <= units[d]] for d, options in choices.items())
    ):
        held = math.prod(picked)
        if held >= target.registers:
            continue
        tile = dict(zip(choices, picked, strict=True))
        loads = [math.prod(n for d, n in tile.items() if view.strides[d]) for view in (a, b)]
        shared = min(loads) if min(loads) < held else 1
        if held + shared + 1 > target.registers:
            continue
        arithmetic = (held + loads[0] * widening[0] + loads[1] * widening[1]) / 2
        tiles, steps = (math.prod(-(-units[d] // tile.get(d, 1)) for d in group) for group in (kept, sums))
        memory = loads[0] * load_cycles[0] + loads[1] * load_cycles[1]
        is_one_run = not is_outer or picked[0] * lanes == b.strides[sums[-1]]
        if is_thin and is_one_run and tiles >= 3 and goes_back_and_forth(footprint(b)):
            memory *= 0.6
        step = max(arithmetic, memory, LATENCY) + 0.5
        cycles = tiles * (steps * step + held * (1 if is_outer else 1.75) + 12) + held
        cycles -= picked[0] / 8  # of two equal tiles, the one with longer runs of memory
        if best is None or cycles < best.cycles:
            best = Tiling(vector, lanes, tuple(tile.get(d, 1) for d in dims), cycles)
    return best


def _choices(
    product: Contract, kept: list[int], units: list[int], dot_lanes: int | None
) -> dict[int, Iterable[int]]:
    """Tile sizes to try: along the output's innermost dimension, across it, and along one more."""
    first = kept[0]
    choices: dict[int, Iterable[int]] = {first: range(1, 9)}
    if dot_lanes is not None:  # the sums along it are gathered into one vector
        # Rows that come from far memory are prefetched best when there are few at a time.
        counts = (4, 8, 16) if max(footprint(product.a), footprint(product.b)) <= L2 else (4, 8)
        choices[first] = sorted({min(n, units[first], dot_lanes) for n in counts})
    along = product.b if product.b.strides[first] else product.a
    if crossing := [d for d in kept[1:] if not along.strides[d]]:
        choices[max(crossing, key=units.__getitem__)] = range(1, 17)
    if rest := [d for d in kept if d not in choices]:
        choices[rest[0]] = (1, 2, 3, 4, 7, 8)
    return choices
