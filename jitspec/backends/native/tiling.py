"""Chooses how a contraction runs: which dimension is vectorised, what is packed first, and the register tile.

There are two forms. In the *outer* form a vector runs along the output, and the other operand is
broadcast. In the *dot* form it runs along the sum, and is folded at the end. Either reads weights where
they lie. The choice comes from a rough count of cycles.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...spec import contiguous_strides
from .codegen.target import Target, lanes_for
from .expressions import HALVES, load, working
from .statements import Contract, Map, Statement
from .views import Buffer, View, simplify

L1, L2 = 32 << 10, 512 << 10  # bytes that can be counted on to stay in each cache
MAX_PACKED = 1 << 18  # elements that packing may take beyond the size of the operands


class Tiling(NamedTuple):
    vector: int  # the dimension that lanes run along
    lanes: int
    counts: tuple[int, ...]  # per dimension, how many positions (or vectors) one tile covers
    cycles: float


class _Recipe(NamedTuple):
    """Vectorise along `group`, dimensions that only operand `side` has. No group means the dot form."""

    side: str
    group: tuple[int, ...] = ()
    pack: bool = False


def plan_products(statements: list[Statement], target: Target) -> list[Statement]:
    planned: list[Statement] = []
    for statement in statements:
        parts = _plan(statement, target) if isinstance(statement, Contract) else [statement]
        for part in parts:
            part.origin = statement.origin
        planned += parts
    return planned


def _simplified(product: Contract) -> Contract:
    shape, strides = simplify(product.out.shape, [view.strides for view in product.views])
    views: list[Any] = [
        View(v.buffer, v.offset, shape, s) for v, s in zip(product.views, strides, strict=True)
    ]
    return Contract(*[*views, None][:4])  # type: ignore[arg-type]


def _plan(product: Contract, target: Target) -> list[Statement]:
    product = _simplified(product)
    choice = _choose(product.out.shape, tuple((view.dtype, view.strides) for view in product.views), target)
    if choice is None:
        return _as_reduction(product)
    before, product, after = _apply(choice[0], product, target)
    product.tiling = choice[1]
    return [*before, product, *after]


def _as_reduction(product: Contract) -> list[Statement]:
    terms, out = load(product.a) * load(product.b), product.out
    kept = tuple(n if s else 1 for n, s in zip(out.shape, out.strides, strict=True))
    total = _new(kept, range(out.rank), terms.dtype)
    result = load(total) + load(product.init._replace(shape=kept)) if product.init else load(total)
    return [
        Map(total.expand(out.shape), terms, "sum" if kept != out.shape else None),
        Map(out._replace(shape=kept), result),
    ]


def _new(shape: tuple[int, ...], order: Any, dtype: Any, row: int = 0, align: int = 1) -> View:
    """A scratch view with its dimensions laid out in `order`. The last `row` of them are padded to `align`."""
    strides, step = [0] * len(shape), 1
    for count, dim in enumerate(reversed(order), 1):
        strides[dim], step = step, step * shape[dim]
        if count == row and step > align:
            step += -step % align
    return View(Buffer(dtype, step), 0, shape, tuple(strides))


def _is_run(view: View, group: tuple[int, ...]) -> bool:
    return tuple(view.strides[dim] for dim in group) == contiguous_strides([view.shape[dim] for dim in group])


def _apply(
    recipe: _Recipe, product: Contract, target: Target
) -> tuple[list[Statement], Contract, list[Statement]]:
    """The copies to make before, the contraction with the vector operand as `b`, and the copies after."""
    side, group, pack = recipe
    out, init = product.out, product.init
    a, b = (product.a, product.b) if side == "b" else (product.b, product.a)
    before: list[Statement] = []
    after: list[Statement] = []
    if not group:
        return before, Contract(out, a, b, init), after
    dtype = working(b.dtype)
    lanes = target.vector_bytes // dtype.itemsize
    if not _is_run(out, group) or (
        init and not _is_run(init, group) and any(init.strides[dim] for dim in group)
    ):
        kept = tuple(n if s else 1 for n, s in zip(out.shape, out.strides, strict=True))
        temp = _new(kept, [*(d for d in range(out.rank) if d not in group), *group], dtype, len(group), lanes)
        is_late = init and any(init.strides[dim] for dim in group)
        result = load(temp) + load(init._replace(shape=kept)) if init and is_late else load(temp)
        after.append(Map(out._replace(shape=kept), result))
        out, init = temp.expand(out.shape), None if is_late else init
    if pack:
        panel, size = lanes * target.registers // 8, b.shape[group[-1]]
        if len(group) == 1 and size > panel and size % panel == 0:  # each tile then reads one straight run
            out, a, b, init = (
                view and view.split(group[0], size // panel, panel) for view in (out, a, b, init)
            )  # type: ignore[assignment]
            group = (group[0] + 1,)
        own = tuple(n if s else 1 for n, s in zip(b.shape, b.strides, strict=True))
        order = sorted((d for d in range(b.rank) if d not in group), key=lambda d: out.strides[d] == 0)
        packed = _new(own, [*order, *group], dtype, len(group), lanes)
        before.append(Map(packed, load(b._replace(shape=own))))
        b = packed.expand(b.shape)
    return before, _simplified(Contract(out, a, b, init)), after


def _recipes(product: Contract) -> Iterator[_Recipe]:
    out = product.out
    yield _Recipe("b")
    for side, vector, other in (("b", product.b, product.a), ("a", product.a, product.b)):
        own = tuple(
            d for d in range(out.rank) if out.strides[d] and vector.strides[d] and not other.strides[d]
        )
        yield from (_Recipe(side, (dim,)) for dim in own if vector.strides[dim] == 1)
        yield from (_Recipe(side, own[start:], pack=True) for start in range(len(own)))


@functools.lru_cache(maxsize=4096)
def _choose(
    shape: tuple[int, ...], layouts: tuple[Any, ...], target: Target
) -> tuple[_Recipe, Tiling] | None:
    views: list[Any] = [View(Buffer(dtype, 0), 0, shape, strides) for dtype, strides in layouts]
    product = Contract(*[*views, None][:4])  # type: ignore[arg-type]
    if not product.out.dtype.is_floating_point or 0 not in product.out.strides:
        return None
    limit = MAX_PACKED + max(_elements(view) for view in product.views)
    options = []
    for recipe in _recipes(product):
        before, main, after = _apply(recipe, product, target)
        tiling = _best_tiling(main, bool(recipe.group), target)
        if tiling and all(copy.writes[0].size <= limit for copy in before):
            copying = sum(_copy_cycles(copy, target) for copy in before + after)  # type: ignore[arg-type]
            options.append((tiling.cycles + copying, len(options), recipe, tiling))
    return min(options)[2:] if options else None


def _elements(view: View) -> int:
    low, high = view.span()
    return min(high - low, math.prod(n for n, s in zip(view.shape, view.strides, strict=True) if s))


def _copy_cycles(copy: Map, target: Target) -> float:
    shape, (to, source) = simplify(
        copy.out.shape, [copy.out.strides, copy.loads[-1 if not copy.expr.args else 0].detail.strides]
    )
    if not shape:
        return 30
    lanes = lanes_for(shape[-1], target.vector_bytes // working(copy.out.dtype).itemsize)
    per_vector = 1.5 if source[-1] == 1 else 4 if 1 in source or source[-1] <= 4 else 1.5 * lanes
    per_vector += 3 * (copy.out.numel * copy.out.dtype.itemsize > L1)
    return 30 + math.prod(shape[:-1]) * -(-shape[-1] // lanes) * per_vector


def _best_tiling(product: Contract, is_outer: bool, target: Target) -> Tiling | None:
    out, a, b = product.out, product.a, product.b
    shape, dims = out.shape, range(out.rank)
    kept = sorted((d for d in dims if out.strides[d]), key=lambda d: abs(out.strides[d]))
    sums = [d for d in dims if not out.strides[d]]
    dots = [d for d in sums if a.strides[d] == b.strides[d] == 1]
    if not kept or not (is_outer or dots):
        return None
    vector = kept[0] if is_outer else dots[0]
    lanes = lanes_for(shape[vector], target.vector_bytes // working(a.dtype).itemsize)
    units = [-(-size // lanes) if dim == vector else size for dim, size in enumerate(shape)]
    first = kept[0]
    crossing = [d for d in kept[1:] if not (b if b.strides[first] else a).strides[d]]
    choices: dict[int, Any] = {
        first: range(1, 9) if is_outer else [min(n, units[first]) for n in (4, 8, 16) if n <= max(lanes, 4)]
    }
    if not is_outer:
        choices[first] = {min(count, lanes) for count in choices[first]}
    if crossing:
        choices[max(crossing, key=units.__getitem__)] = range(1, 17)
    if rest := [d for d in kept if d not in choices]:
        choices[rest[0]] = (1, 2, 3, 4, 7, 8)
    if is_outer and math.prod(units[d] for d in choices) < 8:  # too few sums to hide the latency of each
        choices[sums[-1]] = [n for n in (1, 2, 4, 8) if shape[sums[-1]] % n == 0]
    streams = [_elements(view) * view.dtype.itemsize > L1 and view.strides[vector] != 0 for view in (a, b)]
    extra = [(view.dtype in HALVES) * (1 if view.strides[vector] else 1.5) for view in (a, b)]
    best = None
    for picked in itertools.product(
        *([n for n in options if n <= units[d]] for d, options in choices.items())
    ):
        sums_held = math.prod(picked)
        if sums_held >= target.registers:
            continue
        tile = dict(zip(choices, picked, strict=True))
        loads = [math.prod(n for d, n in tile.items() if view.strides[d]) for view in (a, b)]
        shared = min(loads) if min(loads) < sums_held else 1
        if sums_held + shared + 1 > target.registers:
            continue
        arithmetic = (sums_held + loads[0] * extra[0] + loads[1] * extra[1]) / 2
        memory = sum(count * (1.5 if is_far else 0.5) for count, is_far in zip(loads, streams, strict=True))
        step = max(arithmetic, memory, 4) + 0.5
        tiles, steps = (math.prod(-(-units[d] // tile.get(d, 1)) for d in group) for group in (kept, sums))
        cycles = tiles * (steps * step + sums_held * (1 if is_outer else 1.75) + 12) + sums_held
        if best is None or cycles < best.cycles:
            best = Tiling(vector, lanes, tuple(tile.get(d, 1) for d in dims), cycles)
    return best
