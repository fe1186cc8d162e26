"""The ways to compute a contraction: which operand to vectorise, and what to copy before and after."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ....core.sizes import hint, is_symbolic, same
from ....core.tensor_spec import contiguous_strides
from ..codegen.target import L1, L2, LINE, Target
from ..ir.expressions import load, working
from ..ir.statements import Contract, Map
from ..ir.views import Buffer, View, footprint, simplify
from .tiling import is_thin, widest_row

PANEL_SHARE = 8  # a packed panel is as wide as one in this many vector registers, like a typical tile
# A tile of a large weight is reused for row after row. It stays in the cache only if the sum is done in parts
# of at most this many bytes. Each part needs memory for a whole result.
PART_BYTES, MAX_PARTS = L1 // 16, 8
MIN_STREAMED = 256  # terms. A shorter sum in the dot form spends too much of its time on adding up lanes.
# For fixed shapes, from measurements with AVX2 and weights of 1 to 9 MB.
FEWEST_ROWS, MOST_ROWS = 2, 1024  # for which a weight may be streamed. More would need large parts.
PANEL_ROWS, TILE_ROWS = 16, 24  # lanes along the rows are faster, if those fill whole panels or one tile
MAX_STRIDED = 4 * L2  # but not for a weight of more bytes, if each term of a sum is in another line
ROWS_FOR_PACKING = 256  # from here on, a copy of the weight pays


class Recipe(NamedTuple):
    """Vectorise along `group`, dimensions of the output and of `operand`. No group means the dot form."""

    operand: int  # 0 for `a`, 1 for `b`
    group: tuple[int, ...] = ()
    pack: bool = False
    parts: int = 1  # that the sum is done in
    streams: bool = False  # see `Tiling`


def simplified(contraction: Contract) -> Contract:
    shape, strides = simplify(contraction.out.shape, [view.strides for view in contraction.views])
    return Contract.of(
        [View(v.buffer, v.offset, shape, s) for v, s in zip(contraction.views, strides, strict=True)]
    )


def _laid_out(
    shape: tuple[int, ...], outer: list[int], row: tuple[int, ...], dtype: torch.dtype, lanes: int
) -> View:
    """A scratch view whose dimensions lie in the order given. Fixed rows start at whole vectors."""
    strides, step = [0] * len(shape), 1
    for dim in reversed([*outer, *row]):
        strides[dim], step = step, step * shape[dim]
        if dim == row[0] and type(step) is int and step > lanes:
            step += -step % lanes
    return View(Buffer(dtype, step), 0, shape, tuple(strides))


def _is_run(view: View, group: tuple[int, ...]) -> bool:
    """Whether these dimensions together are contiguous."""
    strides = tuple(view.strides[dim] for dim in group)
    return same(strides, contiguous_strides([view.shape[dim] for dim in group]))


def apply(recipe: Recipe, contraction: Contract, target: Target) -> tuple[list[Map], Contract, list[Map]]:
    """The copies to make before, the contraction with the vector operand as `b`, and the copies after."""
    operand, group, pack, parts, _ = recipe
    out, init = contraction.out, contraction.init
    a, b = (contraction.a, contraction.b) if operand else (contraction.b, contraction.a)
    if parts > 1:
        return _in_parts(Contract(out, a, b, init), parts, pack)
    before, after = [], []
    dtype = working(b.dtype)
    lanes = target.vector_bytes // dtype.itemsize
    init_moves = init is not None and any(init.moves(dim) for dim in group)
    if not _is_run(out, group) or (init and init_moves and not _is_run(init, group)):
        kept = out.own().shape
        temp = _laid_out(kept, [dim for dim in range(out.rank) if dim not in group], group, dtype, lanes)
        result = load(temp) + load(init._replace(shape=kept)) if init and init_moves else load(temp)
        after.append(Map(out.own(), result))
        out, init = temp.expand(out.shape), None if init_moves else init
    contraction = Contract(out, a, b, init)
    if pack:
        panel, size = lanes * target.registers // PANEL_SHARE, b.shape[group[-1]]
        widest = lanes * widest_row(target) if is_thin(contraction) else panel  # that one tile takes
        if len(group) == 1 and type(size) is int and size > widest and size % panel == 0:
            # Each tile then reads one straight run.
            panel = max(width for width in range(panel, widest + 1, panel) if size % width == 0)
            contraction = Contract.of(
                [view.split(group[0], size // panel, panel) for view in contraction.views]
            )
            group = (group[0] + 1,)
        source = contraction.b.own()
        others = sorted(
            (d for d in range(source.rank) if d not in group), key=lambda d: not contraction.out.moves(d)
        )
        packed = _laid_out(source.shape, others, group, dtype, lanes)
        before.append(Map(packed, load(source)))
        contraction.b = packed.expand(contraction.b.shape)
    return before, simplified(contraction), after


def _in_parts(contraction: Contract, parts: int, pack: bool) -> tuple[list[Map], Contract, list[Map]]:
    """As `apply`, for a sum along the last dimension. `pack` copies each part of `b` into one run."""
    out, init, length = contraction.out.own(), contraction.init, contraction.out.shape[-1] // parts
    partial = View.new((parts, *out.shape), working(out.dtype))
    terms = [load(partial.select(0, part)) for part in range(parts)]
    terms += [load(init._replace(shape=out.shape))] if init else []
    a, b = (view.split(-1, parts, length) for view in (contraction.a, contraction.b))
    part, term = a.rank - 2, a.rank - 1  # the dimensions that the sum has become
    sums, before = partial.permute(*range(1, out.rank), 0, term).expand(a.shape), []
    if pack:
        packed = _laid_out(b.own().shape, [part, *range(part)], (term,), b.dtype, lanes=1)
        before, b = [Map(packed, load(b.own()))], packed.expand(a.shape)
    return before, simplified(Contract(sums, a, b, None)), [Map(out, sum(terms[1:], terms[0]))]


def _weight_and_rows(contraction: Contract) -> tuple[View, View]:
    a, b = contraction.a, contraction.b
    is_b = is_symbolic(a.own().shape) if is_symbolic(a.shape) else a.own().numel < b.own().numel
    return (b, a) if is_b else (a, b)


def has_lanes_along_rows(recipe: Recipe, contraction: Contract) -> bool:
    """Whether it is a matmul that broadcasts each element of its weight."""
    weight, rows = _weight_and_rows(contraction)
    is_matmul = contraction.out.rank == 3 and not weight.moves(0)
    return is_matmul and bool(recipe.group) and recipe.operand == int(rows is contraction.b)


def beats_streaming(recipe: Recipe, contraction: Contract, target: Target) -> bool:
    """For fixed shapes. The estimates of cycles cannot tell, since they know no memory beyond L2."""
    weight, rows = _weight_and_rows(contraction)
    count = rows.own().numel // rows.shape[-1]
    if contraction.out.rank != 3 or not FEWEST_ROWS <= count <= MOST_ROWS:
        return True
    if weight.moves(0):  # a long input or a batch of matrices, rather than a weight
        return True
    if not recipe.group:
        return False
    if has_lanes_along_rows(recipe, contraction):
        fills_tiles = count % PANEL_ROWS == 0 or (
            PANEL_ROWS < count <= TILE_ROWS and target.vector_bytes < LINE
        )
        return fills_tiles and (weight.strides[-1] == 1 or footprint(weight) <= MAX_STRIDED)
    return recipe.pack and count >= ROWS_FOR_PACKING


def streaming(contraction: Contract) -> Recipe | None:
    """Reads a weight that is too large for the cache where it lies.

    To copy it would take longer than a few rows do, and with many the kernel is nearly as fast without.
    """
    out, b = contraction.out, contraction.b
    weight, rows = _weight_and_rows(contraction)
    if out.rank < 2 or out.moves(-1) or is_symbolic(weight.own().shape):
        return None
    length = out.shape[-1]
    if footprint(weight) <= L2 or is_symbolic(length) or length < MIN_STREAMED:
        return None
    least = -(-length * weight.dtype.itemsize // PART_BYTES)
    parts = next((n for n in range(least, MAX_PARTS + 1) if length % n == 0), 1)
    if same((weight.strides[-1], rows.strides[-1]), (1, 1)):
        has_windows = hint(rows.own().numel) * rows.dtype.itemsize > footprint(rows)  # a copy would grow
        return Recipe(int(rows is b), pack=parts > 1 and not has_windows, parts=parts, streams=True)
    if same((weight.strides[-2], out.strides[-2], rows.strides[-2]), (1, 1, 0)):
        return Recipe(int(weight is b), (out.rank - 2,), parts=parts, streams=True)
    return None


def candidates(contraction: Contract) -> Iterator[Recipe]:
    out = contraction.out
    yield Recipe(1)
    yield from (
        Recipe(1, (d,))
        for d in range(out.rank)
        if all(same(view.strides[d], 1) for view in (out, contraction.a, contraction.b))
    )
    for operand, vector, other in ((1, contraction.b, contraction.a), (0, contraction.a, contraction.b)):
        own = tuple(d for d in range(out.rank) if out.moves(d) and vector.moves(d) and not other.moves(d))
        yield from (Recipe(operand, (dim,)) for dim in own if same(vector.strides[dim], 1))
        yield from (Recipe(operand, own[start:], pack=True) for start in range(len(own)))
