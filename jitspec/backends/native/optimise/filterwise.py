"""Gives each filterwise convolution its epilogue, which may pool, and keeps channels last between them."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from ....core.sizes import hint, is_symbolic, same
from ..ir.convolve import CHANNELS_LAST, MAX_POOL, Convolve
from ..ir.expressions import COUNTING, Expr, load, rewrite_loads, total
from ..ir.statements import Loop, Lowered, Map, Statement, blocks, flattened
from ..ir.views import Buffer, View
from .fusion import Place, Split, locate

Users = dict[Buffer, list[Statement]]


def fuse_filterwise(lowered: Lowered) -> None:
    layers = _filterwise_layers(flattened(lowered.statements))
    if not layers:
        return
    restores = [statement for backup in lowered.backups.values() for statement in backup.restore]
    users: Users = collections.defaultdict(list)
    everything = lowered.statements + restores
    for statement in [*flattened(everything), *(s for s in everything if isinstance(s, Loop))]:
        for buffer in dict.fromkeys([*statement.reads, *statement.writes]):
            users[buffer].append(statement)
    # Layouts come first, in all blocks: fusion replaces statements that `users` lists.
    for layer in layers:
        _put_channels_last(layer, users)
    for block in blocks(lowered.segments):
        for layer in _filterwise_layers(block):
            reader = users[layer.out.buffer][-1]
            if len(users[layer.out.buffer]) != 2 or reader not in block or reader in lowered.backups:
                continue
            first, last = block.index(layer), block.index(reader)
            written = {buffer.holder for between in block[first + 1 : last + 1] for buffer in between.writes}
            kept = {buffer.holder for buffer in layer.reads}
            if layer.declines:  # a write to an input may have no backup, so nothing may fail after it
                kept.update(lowered.input_buffers.values())
            if written.isdisjoint(kept) and (fused := _fused(layer, reader)):
                block[first : last + 1] = [*block[first + 1 : last], *fused]


def _is_filterwise(statement: Statement) -> bool:
    return isinstance(statement, Convolve) and statement.is_filterwise


def _filterwise_layers(statements: Sequence[Statement]) -> list[Convolve]:
    return [s for s in statements if isinstance(s, Convolve) and s.is_filterwise]


def _locate(view: View, tensor: View) -> Place | Split | None:
    """Where a view lies in a tensor that covers its buffer, by the tensor's own dimensions."""
    order = [dim for dim in tensor.memory_order() if not same(tensor.shape[dim], 1)]
    shape, strides = (tuple(part[dim] for dim in order) for part in (tensor.shape, tensor.strides))
    place = locate(view, 0, shape, strides) if order else None
    if not isinstance(place, Place):
        return place
    start = [place.start[order.index(dim)] if dim in order else 0 for dim in range(tensor.rank)]
    return Place(start, [(order[dim], step) for dim, step in place.moves])


def _put_channels_last(layer: Convolve, users: Users) -> None:
    """Lay the input out as the filterwise convolution before it computes it, which spares a transposition."""
    x = layer.x
    if not x.buffer.is_scratch or not x.covers_buffer():
        return
    layers = [other for other in _filterwise_layers(users[x.buffer]) if other.x == x]
    maps = [s for s in users[x.buffer] if isinstance(s, Map) and not s.indexes]
    sources = [buffer for s in maps if s.out.buffer is x.buffer for buffer in s.reads]
    is_fed = any(_is_filterwise(users[buffer][0]) and buffer in users[buffer][0].writes for buffer in sources)
    if not is_fed or len(layers) + len(maps) < len(users[x.buffer]):
        return
    if any(other.spread > 1 for other in layers):  # it loads two neighbouring pixels at once
        return
    new = x.dense_like(CHANNELS_LAST)._replace(buffer=x.buffer)
    moved = {}
    for view in {view for statement in maps for view in statement.views if view.buffer is x.buffer}:
        place = _locate(view, x)
        if not isinstance(place, Place):
            return
        moved[view] = place.view_of(new, new.strides, view.shape)
    for statement in maps:
        statement.change_views(lambda view: moved.get(view, view))
    for other in layers:
        other.x = new


class _Reading(NamedTuple):
    """How an elementwise statement reads a convolution's result."""

    dims: dict[int, int]  # for each dimension of the result that it moves along, its own
    pool: tuple[int, int]
    positions: dict[View, int]  # of each load, within the pooling window

    def aligned(self, view: View) -> View:
        """One of the statement's views, with the dimensions of the result."""
        shape = tuple(view.shape[self.dims[d]] if d in self.dims else 1 for d in range(4))
        strides = tuple(view.strides[self.dims[d]] if d in self.dims else 0 for d in range(4))
        return view._replace(shape=shape, strides=strides)


def _reading(result: View, reader: Map) -> _Reading | Split | None:
    """None unless it reads the result element by element, or in windows that do not overlap."""
    places = {}
    for view in dict.fromkeys(e.view for e in reader.loads if e.view.buffer is result.buffer):
        place = _locate(view, result)
        if not isinstance(place, Place):
            return place
        places[view] = place
    moves, *others = [place.moves for place in places.values()]
    if is_symbolic([(p.start, p.moves) for p in places.values()]) or any(other != moves for other in others):
        return None
    wide = [own for own, size in enumerate(reader.out.shape) if not same(size, 1)]
    dims, steps = {moves[own][0]: own for own in wide}, dict(moves[own] for own in wide)
    if len(dims) < len(wide):
        return None
    window = [steps.get(dim, 1 + max(place.start[dim] for place in places.values())) for dim in range(4)]
    if window[:2] != [1, 1] or min(window) < 1 or math.prod(window) > MAX_POOL:
        return None
    if any(place.start[dim] >= window[dim] for place in places.values() for dim in range(4)):
        return None
    positions = {view: place.start[2] * window[3] + place.start[3] for view, place in places.items()}
    return _Reading(dims, (window[2], window[3]), positions)


def _fused(layer: Convolve, reader: Statement) -> list[Statement] | None:
    """The convolution with the reader as its epilogue, and a copy if the reader stores in another layout."""
    if not isinstance(reader, Map) or not reader.is_pointwise or reader.indexes:
        return None
    if any(e.op == "libm" for e in reader.order) or any(e.view.buffer is COUNTING for e in reader.loads):
        return None
    if reader.out.buffer.holder in {buffer.holder for buffer in reader.reads}:  # tiles may overlap
        return None
    reading = _reading(layer.out, reader)
    if isinstance(reading, Split):
        reader = reader.copy()
        reader.change_views(reading.apply)
        return _fused(layer, reader)
    if reading is None:
        return None
    out, positions = reading.aligned(reader.out), reading.positions
    loads = {e.view: reading.aligned(e.view) for e in reader.loads if e.view not in positions}
    if not _suits_tiles(layer, reading.pool, out, list(loads.values())):
        return None
    is_pooled = reading.pool != (1, 1)

    def in_place_of(e: Expr) -> Expr:
        if e.view in positions:
            return total(e.dtype, positions[e.view] if is_pooled else None)
        return Expr("load", e.dtype, (), loads[e.view])

    fused = dataclasses.replace(
        layer,
        out=out if out.strides[1] == 1 else out.dense_like(CHANNELS_LAST),
        pool=reading.pool,
        epilogue=rewrite_loads(reader.order, in_place_of)[reader.expr],
        origin=tuple(dict.fromkeys(layer.origin + reader.origin)),
    )
    if fused.out is out:
        return [fused]
    copy = Map(out, load(fused.out))
    copy.origin = reader.origin
    return [fused, copy]


def _suits_tiles(layer: Convolve, pool: tuple[int, int], out: View, loads: list[View]) -> bool:
    """Whether the kernel can store `out`, and each of its loads is one piece or one element."""
    if any(is_symbolic((view.shape[1:], view.strides[1:])) for view in (out, *loads)):
        return False
    if not same(out.shape[:2], layer.out.shape[:2]) or out.shape[3] < layer.spread:
        return False
    # A last window that is not read in full may stick out.
    extents = zip(out.shape[2:], pool, layer.out.shape[2:], strict=True)
    if any(count * size > limit for count, size, limit in extents):
        return False
    is_broadcast = any(hint(stride) == 0 for _, stride in out.wide_dims())
    return not is_broadcast and all(view.strides[1] in (0, 1) for view in loads)
