"""Decides for each contraction what is copied into a better layout before it, and out of one after it.

The copies are ordinary statements, so fusion merges them with their neighbours. A copy of a weight that
a loop uses again and again is made once per call.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ....core.sizes import hint, is_symbolic, same
from ..codegen import target as targets
from ..codegen.target import L1, L2, LINE, Target, lanes_for
from ..codegen.typical import SIZES_TO_SUIT, TYPICAL_SIZE, typical, typical_bytes
from ..codegen.vectors import MAX_SHUFFLED_STRIDE
from ..ir.expressions import load, working
from ..ir.statements import Contract, Loop, Lowered, Map, Statement, Tiling
from ..ir.views import Buffer, View, footprint, simplify
from .recipes import Recipe, apply, beats_streaming, candidates, has_lanes_along_rows, simplified, streaming
from .tiling import best_tiling

# Bytes that a copy may take beyond the largest operand. Packing overlapping windows, as of a convolution,
# multiplies their size, so this trades memory for speed.
MAX_PACKED = 1 << 20
# A copy whose size varies has no such bound, so it may be only this many times its source: a 3x3 window.
MAX_GROWTH = 9
MAX_USES = 64  # a copy that is shared this often is nearly free, and the cap lets `_choose` hit its cache
# Estimated cycles of a copy, on the scale of `tiling`: to launch it, and for each vector by how it is read.
COPY_LAUNCH = 30
COPY_CONTIGUOUS, COPY_SHUFFLED, COPY_GATHERED_LANE = 1.5, 4, 1.5
COPY_BEYOND_L1 = 3  # more for each vector
VARYING_TRANSPOSE = 4  # times dearer if the sizes vary. Softmax took over twice as long on transposed scores.


class _Choice(NamedTuple):
    recipe: Recipe
    shape: tuple[int, ...]  # that the tiling is for
    tiling: Tiling
    cycles: list[float]  # with the copies, at each of the sizes that it has to suit


def plan_contractions(lowered: Lowered) -> None:
    for segment in lowered.segments:
        segment.statements = _Planner(segment.statements, targets.host()).plan(segment.statements)


class _Planner:
    def __init__(self, statements: list[Statement], target: Target) -> None:
        self.target = target
        self.planned: list[Statement] = []
        self.packed: dict[tuple[View, tuple[int, ...]], Buffer] = {}  # by the source and the copy's strides
        changing = {buffer for statement in statements for buffer in statement.writes}
        self.uses: collections.Counter[View] = collections.Counter()  # of operands that stay as they are
        for outer in statements:
            body: list[Statement] = [outer]
            trips, moving = 1, set()
            if isinstance(outer, Loop):
                body, moving = outer.body, {window.buffer for window in outer.windows}
                trips = MAX_USES if is_symbolic(outer.trips) else outer.trips
            for contraction in (simplified(s) for s in body if isinstance(s, Contract)):
                for view in (contraction.a, contraction.b):
                    stays = view.buffer not in changing and view.buffer not in moving
                    if stays and typical_bytes(view) <= L2:
                        self.uses[view] += trips

    def plan(self, statements: list[Statement]) -> list[Statement]:
        for statement in statements:
            parts = self._parts(statement)  # this may add a shared copy to `planned`
            self.planned += parts
        return self.planned

    def _parts(self, statement: Statement) -> list[Statement]:
        if isinstance(statement, Loop):
            statement.body = [part for inner in statement.body for part in self._parts(inner)]
        if not isinstance(statement, Contract):
            return [statement]
        contraction = simplified(statement)
        uses = [min(max(self.uses[view], 1), MAX_USES) for view in (contraction.a, contraction.b)]
        layouts = tuple((view.dtype, view.strides) for view in contraction.views)
        choice = _choose(contraction.out.shape, layouts, tuple(uses), self.target)
        if choice is None:
            parts = _as_reduction(contraction)
        else:
            before, contraction, after = apply(choice.recipe, contraction, self.target)
            assert same(contraction.out.shape, choice.shape), "other conditions merged other dimensions"
            weight = max(contraction.a, contraction.b, key=typical_bytes)
            repeats = contraction.out.rank == 2 and not choice.recipe.group and self.uses[weight] > 1
            contraction.tiling = choice.tiling._replace(repeats=repeats)
            parts = [*before, contraction, *after]
        for part in parts:
            part.origin = statement.origin
        if choice is not None and before and uses[choice.recipe.operand] > 1:
            copy = parts.pop(0)
            key = before[0].expr.view, before[0].out.strides
            if key not in self.packed:
                self.packed[key] = contraction.b.buffer
                self.planned.append(copy)  # ahead of the loop, if this is inside one
            contraction.b = contraction.b._replace(buffer=self.packed[key])
        return parts


def _as_reduction(contraction: Contract) -> list[Statement]:
    """For a contraction that no tiling suits, such as one of integers."""
    terms, out = load(contraction.a) * load(contraction.b), contraction.out.own()
    total = View.new(out.shape, terms.dtype)
    result = (
        load(total) + load(contraction.init._replace(shape=out.shape)) if contraction.init else load(total)
    )
    fold = None if same(out.shape, contraction.out.shape) else "sum"
    return [Map(total.expand(contraction.out.shape), terms, fold), Map(out, result)]


@functools.lru_cache(maxsize=4096)
def _choose(
    shape: tuple[int, ...],
    layouts: tuple[tuple[torch.dtype, tuple[int, ...]], ...],
    uses: tuple[int, ...],
    target: Target,
) -> _Choice | None:
    """The cheapest recipe. `uses` says how many contractions would share a copy of each operand.

    It adds no conditions, so sizes may be in the cache's key.
    """
    contraction = Contract.of([View(Buffer(dtype, 0), 0, shape, strides) for dtype, strides in layouts])
    if not contraction.out.dtype.is_floating_point or all(map(contraction.out.moves, range(len(shape)))):
        return None
    streamed = streaming(contraction)
    if streamed is None:
        return _cheapest(candidates(contraction), contraction, uses, target)
    usual = None if is_symbolic(shape) else _cheapest(candidates(contraction), contraction, uses, target)
    if usual and beats_streaming(usual.recipe, contraction, target):
        # Measured with AVX-512 alone. There the processor's own prefetching falls behind on short rows.
        streams = target.vector_bytes >= LINE and has_lanes_along_rows(usual.recipe, contraction)
        return usual._replace(tiling=usual.tiling._replace(streams=streams))
    return _cheapest([streamed], contraction, uses, target) or usual


def _cheapest(
    recipes: Iterable[Recipe], contraction: Contract, uses: tuple[int, ...], target: Target
) -> _Choice | None:
    shape, limit = contraction.out.shape, MAX_PACKED + max(map(footprint, contraction.views))
    nears = SIZES_TO_SUIT if is_symbolic(shape) else [TYPICAL_SIZE]
    options = []
    for recipe in recipes:
        before, main, after = apply(recipe, contraction, target)
        tiling = best_tiling(main, bool(recipe.group), target, recipe.streams)
        if tiling and all(_fits(copy, limit) for copy in before):
            cycles = [
                _tile_cycles(main, tiling, near) * (_elements(shape, near) / _elements(main.out.shape, near))
                + sum(_copy_cycles(copy, target, near) for copy in before) / uses[recipe.operand]
                + sum(_copy_cycles(copy, target, near) * _penalty(copy) for copy in after)
                for near in nears
            ]
            options.append(_Choice(recipe, main.out.shape, tiling, cycles))
    fewest = [min(cycles) for cycles in zip(*(option.cycles for option in options), strict=True)]
    return min(options, key=lambda option: sum(map(operator.truediv, option.cycles, fewest)), default=None)


def _penalty(copy: Map) -> float:
    """Of a copy out of a contraction. Fusion merges it into its readers, which then all have to transpose."""
    out, source = copy.out, copy.loads[0].view
    if not is_symbolic(out.shape):
        return 1
    keeps_rows = any(same(steps, (1, 1)) for steps in zip(out.strides, source.strides, strict=True))
    return 1 if keeps_rows else VARYING_TRANSPOSE


def _elements(shape: tuple[int, ...], near: int) -> int:
    """Merged dimensions that vary have one typical size, so costs are scaled to the unmerged shape."""
    return math.prod(typical(size, near) for size in shape)


def _tile_cycles(contraction: Contract, tiling: Tiling, near: int) -> float:
    """The tiling's estimate, for other sizes than the typical ones. A last tile wastes half of itself."""
    cycles = tiling.cycles
    for dim, size in enumerate(contraction.out.shape):
        waste = (tiling.counts[dim] * (tiling.lanes if dim == tiling.vector else 1) - 1) / 2
        cycles *= (typical(size, near) + waste) / (typical(size) + waste)
    return cycles


def _fits(copy: Map, limit: int) -> bool:
    size = copy.out.buffer.nbytes
    if is_symbolic(size) and footprint(copy.out) > MAX_GROWTH * footprint(copy.loads[0].view):
        return False
    return hint(size) <= limit


def _copy_cycles(copy: Map, target: Target, near: int) -> float:
    shape, (_, source) = simplify(copy.out.shape, [copy.out.strides, copy.loads[0].view.strides])
    if not shape:
        return COPY_LAUNCH
    row = typical(shape[-1], near)
    source = tuple(s if type(s) is int else MAX_SHUFFLED_STRIDE + 1 for s in source)
    lanes = lanes_for(row, target.vector_bytes // working(copy.out.dtype).itemsize)
    if source[-1] == 1:
        per_vector = COPY_CONTIGUOUS
    elif 1 in source or abs(source[-1]) <= MAX_SHUFFLED_STRIDE:
        per_vector = COPY_SHUFFLED  # transposed in tiles, or picked from a wide load
    else:
        per_vector = COPY_GATHERED_LANE * lanes
    if typical_bytes(copy.out) > L1:
        per_vector += COPY_BEYOND_L1
    return COPY_LAUNCH + _elements(copy.out.shape, near) / row * -(-row // lanes) * per_vector
