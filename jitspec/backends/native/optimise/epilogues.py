"""Moves the elementwise statement that reads a contraction's result into that contraction, as its epilogue.

A bias, an activation and a residual then take no pass over memory of their own. The tiling stays as it is.
"""

from __future__ import annotations

import collections
import dataclasses

from ....core.sizes import hint, is_symbolic, same, surely_equal
from ..codegen.typical import typical_bytes
from ..ir.convolve import Convolve
from ..ir.expressions import COUNTING, Expr, rewrite_loads, total, working
from ..ir.statements import (
    Contract,
    Loop,
    Lowered,
    Map,
    Statement,
    blocks,
    can_fail,
    flattened,
    holders_touched,
)
from ..ir.views import Buffer, View, simplify
from .fusion import Place, Split, locate

# For a smaller result, a kernel of its own costs next to nothing, and leaves the contraction's
# code to be shared with others of its shape.
MIN_BYTES = 4 << 10

Producer = Contract | Convolve


def fuse_epilogues(lowered: Lowered) -> None:
    restores = [statement for backup in lowered.backups.values() for statement in backup.restore]
    # A loop counts as well, since only it shows which buffers its windows move through.
    statements = lowered.statements + restores
    uses = collections.Counter(b for s in flattened(statements) for b in holders_touched(s))
    uses.update(w.start.buffer.holder for s in statements if isinstance(s, Loop) for w in s.windows)
    inputs = set(lowered.input_buffers.values())
    for block in blocks(lowered.segments):
        waiting: dict[Buffer, Producer] = {}  # by their results. Nothing since has changed their operands.
        moved = set()
        for position, statement in enumerate(block):
            written = {buffer.holder for buffer in statement.writes}
            if not written.isdisjoint(inputs):  # it may have no backup, so nothing may fail in it or after it
                waiting = {b: c for b, c in waiting.items() if not can_fail(c)}
            for buffer in dict.fromkeys(statement.reads):
                contraction = waiting.pop(buffer, None)
                if contraction is None or statement in lowered.backups or block[position] is not statement:
                    continue
                if fused := _fused(contraction, statement):
                    block[position] = fused
                    moved.add(contraction)
            waiting = {b: c for b, c in waiting.items() if written.isdisjoint(holders_touched(c))}
            if isinstance(statement, Producer) and _is_candidate(statement, uses):
                waiting[statement.out.buffer] = statement
        block[:] = [statement for statement in block if statement not in moved]


def _is_candidate(contraction: Producer, uses: collections.Counter[Buffer]) -> bool:
    if isinstance(contraction, Convolve) and contraction.is_filterwise:
        return False  # it has a pass of its own
    out = contraction.out
    pays = isinstance(contraction, Convolve) or typical_bytes(out) >= MIN_BYTES
    return out.buffer.is_scratch and uses[out.buffer] == 2 and pays


def _fused(contraction: Producer, reader: Statement) -> Producer | None:
    if not isinstance(reader, Map) or not reader.is_pointwise or reader.indexes:
        return None
    if any(e.op == "libm" for e in reader.order) or any(e.view.buffer is COUNTING for e in reader.loads):
        return None
    # Tiles overlap and come in any order, so none may read what another has stored.
    if reader.out.buffer.holder in {buffer.holder for buffer in (*reader.reads, *contraction.reads)}:
        return None
    result, *others = {e.view for e in reader.loads if e.view.buffer is contraction.out.buffer}
    if others or not surely_equal(result.numel, contraction.out.own().numel):
        return None
    views = [result, *reader.views]
    shape, rows = simplify(result.shape, [view.strides for view in views])
    if any(hint(stride) <= 0 for stride in rows[0]):
        return None
    place = locate(contraction.out, result.offset, shape, rows[0])
    if isinstance(place, Split) and isinstance(contraction, Contract):
        split = _split(contraction, place)
        return split and _fused(split, reader)
    if not isinstance(place, Place):
        return None
    moved = {
        view: place.view_of(view, strides, contraction.out.shape)
        for view, strides in zip(views, rows, strict=True)
    }
    if not _suits_tiles(contraction, moved[reader.out], [moved[e.view] for e in reader.loads]):
        return None
    value = total(working(contraction.views[1].dtype))

    def in_place_of(e: Expr) -> Expr:
        return value.to(result.dtype) if e.view == result else Expr("load", e.dtype, (), moved[e.view])

    return dataclasses.replace(
        contraction,
        out=moved[reader.out],
        epilogue=rewrite_loads(reader.order, in_place_of)[reader.expr],
        origin=tuple(dict.fromkeys(contraction.origin + reader.origin)),
    )


def _split(contraction: Contract, split: Split) -> Contract | None:
    """With one dimension in two, unless a tile would lie across both."""
    tiling, dim = contraction.tiling, split.dim
    assert tiling is not None
    if not same(split.inner % (tiling.counts[dim] * (tiling.lanes if dim == tiling.vector else 1)), 0):
        return None
    counts = *tiling.counts[:dim], 1, *tiling.counts[dim:]
    return dataclasses.replace(
        Contract.of([split.apply(view) for view in contraction.views]),
        origin=contraction.origin,
        tiling=tiling._replace(vector=tiling.vector + (tiling.vector >= dim), counts=counts),
    )


def _suits_tiles(contraction: Producer, out: View, loads: list[View]) -> bool:
    """Whether each vector of sums is stored in one piece, and each load is one piece or one element."""
    if isinstance(contraction, Convolve):
        return _suits_planes(out, loads, crosses_rows=not contraction.is_depthwise)
    assert contraction.tiling is not None
    kept = [dim for dim in range(out.rank) if contraction.out.moves(dim)]
    dim = contraction.tiling.vector if contraction.tiling.vector in kept else kept[-1]
    is_contiguous = all(same(view.strides[dim], 1) for view in (out, *loads) if view.moves(dim))
    return is_contiguous and all(map(out.moves, kept))


def _suits_planes(out: View, loads: list[View], crosses_rows: bool) -> bool:
    *_, rows, columns = out.shape
    for view in (out, *loads):
        *_, row_step, step = view.strides
        if is_symbolic(view.strides[1:]) or step not in (0, 1):
            return False
        if crosses_rows and rows > 1 and row_step != step * columns:
            return False
    return out.moves(3)
