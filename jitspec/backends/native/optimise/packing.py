"""Decides for each contraction what is copied into a better layout before it, and out of one after it.

The copies are ordinary statements, so fusion merges them with their neighbours. A copy of a weight that
a loop uses again and again is made once per call.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ....core.tensor_spec import contiguous_strides
from ..codegen import target as targets
from ..codegen.target import L1, L2, Target, lanes_for
from ..ir.expressions import load, working
from ..ir.statements import Contract, Loop, Lowered, Map, Statement, Tiling
from ..ir.views import Buffer, View, footprint, simplify
from .tiling import best_tiling

MAX_PACKED = 1 << 20  # bytes that packing may take beyond the size of the operands


class _Recipe(NamedTuple):
    """Vectorise along `group`, dimensions of the output and of `operand`. No group means the dot form."""

    operand: int  # 0 for `a`, 1 for `b`
    group: tuple[int, ...] = ()
    pack: bool = False


def plan_contractions(lowered: Lowered) -> None:
    for segment in lowered.segments:
        segment.statements = _Planner(segment.statements, targets.host()).plan(segment.statements)


class _Planner:
    def __init__(self, statements: list[Statement], target: Target) -> None:
        self.target = target
        self.planned: list[Statement] = []
        self.packed: dict[Any, Buffer] = {}
        changing = {buffer for statement in statements for buffer in statement.writes}
        self.uses: collections.Counter[View] = collections.Counter()  # of operands that stay as they are
        for outer in statements:
            body, trips = (outer.body, outer.trips) if isinstance(outer, Loop) else ([outer], 1)
            moving = {window.buffer for window in outer.windows} if isinstance(outer, Loop) else set()
            for product in (simplified(s) for s in body if isinstance(s, Contract)):
                for view in (product.a, product.b):
                    if view.buffer not in changing and view.buffer not in moving and footprint(view) <= L2:
                        self.uses[view] += trips

    def plan(self, statements: list[Statement]) -> list[Statement]:
        for statement in statements:
            if isinstance(statement, Loop):
                statement.body = [part for inner in statement.body for part in self._parts(inner)]
            parts = self._parts(statement)
            self.planned += parts
        return self.planned

    def _parts(self, statement: Statement) -> list[Statement]:
        if not isinstance(statement, Contract):
            return [statement]
        product = simplified(statement)
        uses = [min(max(self.uses[view], 1), 64) for view in (product.a, product.b)]
        layouts = tuple((view.dtype, view.strides) for view in product.views)
        choice = _choose(product.out.shape, layouts, tuple(uses), self.target)
        if choice is None:
            parts = _as_reduction(product)
        else:
            before, product, after = _apply(choice[0], product, self.target)
            product.tiling = choice[1]
            parts = [*before, product, *after]
        for part in parts:
            part.origin = statement.origin
        if choice is not None and before and uses[choice[0].operand] > 1:
            key = before[0].expr.view, before[0].out[1:]
            if key not in self.packed:
                self.packed[key] = product.b.buffer
                self.planned.append(before[0])  # ahead of the loop, if this is inside one
            product.b = product.b._replace(buffer=self.packed[key])
            del parts[0]
        return parts


def simplified(product: Contract) -> Contract:
    shape, strides = simplify(product.out.shape, [view.strides for view in product.views])
    return Contract.of(
        [View(v.buffer, v.offset, shape, s) for v, s in zip(product.views, strides, strict=True)]
    )


def _as_reduction(product: Contract) -> list[Statement]:
    terms, out = load(product.a) * load(product.b), product.out.own()
    total = View.new(out.shape, terms.dtype)
    result = load(total) + load(product.init._replace(shape=out.shape)) if product.init else load(total)
    fold = "sum" if out.shape != product.out.shape else None
    return [Map(total.expand(product.out.shape), terms, fold), Map(out, result)]


def _laid_out(
    shape: tuple[int, ...], outer: list[int], row: tuple[int, ...], dtype: torch.dtype, lanes: int
) -> View:
    """A scratch view whose dimensions lie in the order given. Each row starts at a whole vector."""
    strides, step = [0] * len(shape), 1
    for dim in reversed([*outer, *row]):
        strides[dim], step = step, step * shape[dim]
        if dim == row[0] and step > lanes:
            step += -step % lanes
    return View(Buffer(dtype, step), 0, shape, tuple(strides))


def _is_run(view: View, group: tuple[int, ...]) -> bool:
    return tuple(view.strides[dim] for dim in group) == contiguous_strides([view.shape[dim] for dim in group])


def _apply(recipe: _Recipe, product: Contract, target: Target) -> tuple[list[Map], Contract, list[Map]]:
    """The copies to make before, the contraction with the vector operand as `b`, and the copies after."""
    operand, group, pack = recipe
    out, init = product.out, product.init
    a, b = (product.a, product.b) if operand else (product.b, product.a)
    before, after = [], []
    dtype = working(b.dtype)
    lanes = target.vector_bytes // dtype.itemsize
    init_moves = init is not None and any(init.strides[dim] for dim in group)
    if not _is_run(out, group) or (init and init_moves and not _is_run(init, group)):
        kept = out.own().shape
        temp = _laid_out(kept, [dim for dim in range(out.rank) if dim not in group], group, dtype, lanes)
        result = load(temp) + load(init._replace(shape=kept)) if init and init_moves else load(temp)
        after.append(Map(out.own(), result))
        out, init = temp.expand(out.shape), None if init_moves else init
    product = Contract(out, a, b, init)
    if pack:
        panel, size = lanes * target.registers // 8, b.shape[group[-1]]
        if len(group) == 1 and size > panel and size % panel == 0:  # each tile then reads one straight run
            product = Contract.of([view.split(group[0], size // panel, panel) for view in product.views])
            group = (group[0] + 1,)
        source = product.b.own()
        others = sorted(
            (d for d in range(source.rank) if d not in group), key=lambda d: not product.out.strides[d]
        )
        packed = _laid_out(source.shape, others, group, dtype, lanes)
        before.append(Map(packed, load(source)))
        product.b = packed.expand(product.b.shape)
    return before, simplified(product), after


def _recipes(product: Contract) -> Iterator[_Recipe]:
    out = product.out
    yield _Recipe(1)
    yield from (
        _Recipe(1, (d,))
        for d in range(out.rank)
        if out.strides[d] == product.a.strides[d] == product.b.strides[d] == 1
    )
    for operand, vector, other in ((1, product.b, product.a), (0, product.a, product.b)):
        own = tuple(
            d for d in range(out.rank) if out.strides[d] and vector.strides[d] and not other.strides[d]
        )
        yield from (_Recipe(operand, (dim,)) for dim in own if vector.strides[dim] == 1)
        yield from (_Recipe(operand, own[start:], pack=True) for start in range(len(own)))


@functools.lru_cache(maxsize=4096)
def _choose(
    shape: tuple[int, ...], layouts: tuple[Any, ...], uses: tuple[int, ...], target: Target
) -> tuple[_Recipe, Tiling] | None:
    """The cheapest recipe. `uses` says how many products would share a copy of each operand."""
    product = Contract.of([View(Buffer(dtype, 0), 0, shape, strides) for dtype, strides in layouts])
    if not product.out.dtype.is_floating_point or 0 not in product.out.strides:
        return None
    limit = MAX_PACKED + max(map(footprint, product.views))
    options: list[tuple[float, int, _Recipe, Tiling]] = []
    for recipe in _recipes(product):
        before, main, after = _apply(recipe, product, target)
        tiling = best_tiling(main, bool(recipe.group), target)
        if tiling and all(copy.out.buffer.nbytes <= limit for copy in before):
            copying = sum(_copy_cycles(copy, target) for copy in before) / uses[recipe.operand]
            copying += sum(_copy_cycles(copy, target) for copy in after)
            options.append((tiling.cycles + copying, len(options), recipe, tiling))
    return min(options)[2:] if options else None


def _copy_cycles(copy: Map, target: Target) -> float:
    shape, (_, source) = simplify(copy.out.shape, [copy.out.strides, copy.loads[0].view.strides])
    if not shape:
        return 30
    lanes = lanes_for(shape[-1], target.vector_bytes // working(copy.out.dtype).itemsize)
    per_vector = 1.5 if source[-1] == 1 else 4 if 1 in source or abs(source[-1]) <= 4 else 1.5 * lanes
    per_vector += 3 * (footprint(copy.out) > L1)
    return 30 + math.prod(shape[:-1]) * -(-shape[-1] // lanes) * per_vector
