"""Removes copies, as `stack` and `cat` make, by computing the source where the copy would put it.

It runs last, because the other passes assume that different buffers do not overlap.
"""

from __future__ import annotations

import bisect
import collections
import itertools

from ..ir.statements import Loop, Lowered, Map, Statement, blocks, flattened, holders_touched
from ..ir.views import Buffer, InBuffer, InTensor, View, may_overlap, same_elements

# Other accesses to the destination that are checked for overlap. With more the copy stays, which keeps the
# pass from taking quadratic time.
MAX_NEIGHBOURS = 64


def _is_whole_copy(statement: Statement) -> bool:
    """Whether it copies all of a scratch buffer, and keeps its dtype and layout."""
    if not isinstance(statement, Map) or not statement.is_pointwise:
        return False
    if statement.expr.op != "load" or statement.expr.args:
        return False
    source, out = statement.expr.view, statement.out
    is_alike = source.dtype is out.dtype and same_elements(
        source, out._replace(buffer=source.buffer, offset=0)
    )
    return is_alike and source.buffer.is_scratch and source.covers_buffer()


def elide_copies(lowered: Lowered) -> None:
    """Writes to inputs stay where they are, since a hit may be abandoned before them."""
    inputs, everything = set(lowered.input_buffers.values()), flattened(lowered.statements)
    uses = collections.Counter(
        b for statement in everything for b in {view.buffer for view in statement.views}
    )
    for block in blocks(lowered.segments):
        places: dict[Buffer, list[int]] = collections.defaultdict(list)
        for position, statement in enumerate(block):
            for buffer in {*statement.reads, *statement.writes}:
                places[buffer].append(position)
        removed: set[int] = set()
        holders: set[Buffer] = set()  # those that another buffer has been moved into
        for position, copy in enumerate(block):
            if not isinstance(copy, Map) or not _is_whole_copy(copy):
                continue
            source, out = copy.expr.view.buffer, copy.out
            own = places[source]
            is_used_in_another_block = uses[source] != len(own)
            if is_used_in_another_block or source in holders:
                continue
            if out.buffer in inputs or isinstance(out.buffer.home, InBuffer):
                continue
            if any(isinstance(block[i], Loop) or (i > position and source in block[i].writes) for i in own):
                continue
            if source in block[own[0]].reads:  # a loop carries it
                continue
            others = places[out.buffer]
            others = others[bisect.bisect_left(others, own[0]) : bisect.bisect(others, own[-1])]
            if len(others) <= MAX_NEIGHBOURS and not any(
                _touches(block[i], out) for i in others if i != position
            ):
                source.home = InBuffer(out.buffer, out.offset)
                removed.add(position)
                holders.add(out.buffer)
        block[:] = [statement for position, statement in enumerate(block) if position not in removed]


def overwrite_temporaries(lowered: Lowered) -> None:
    """Compute a temporary in the tensor that a merged update turns it into, as clipping does a gradient."""
    statements = lowered.statements
    if not any(isinstance(statement, Map) and statement.others for statement in statements):
        return
    restores = [statement for backup in lowered.backups.values() for statement in backup.restore]
    uses = collections.Counter(buffer for s in statements + restores for buffer in holders_touched(s))
    for segment in lowered.segments:
        seen: collections.Counter[Buffer] = collections.Counter()
        for statement in segment.statements:
            seen.update(holders_touched(statement))
            if not isinstance(statement, Map) or not statement.others:
                continue
            views, read = statement.views, {buffer.holder for buffer in statement.reads}
            new = [
                b for b in statement.writes if _is_allocated(b, lowered) and seen[b] == 1 and b not in read
            ]
            done = [b for b in statement.reads if b.is_scratch and seen[b] == uses[b]]
            for target, source in itertools.product(new, done):
                are_whole = all(
                    _is_all_of(b, v) for b in (target, source) for v in views if v.buffer.holder is b
                )
                is_free = (
                    source.is_scratch and source not in statement.writes and target not in statement.reads
                )
                if are_whole and is_free and source.dtype is target.dtype:
                    _move(statement, source, target)


def _is_allocated(buffer: Buffer, lowered: Lowered) -> bool:
    """Whether it is a tensor that the entry makes for kernels to fill."""
    return isinstance(buffer.home, InTensor) and buffer.home.value in lowered.makers


def _is_all_of(buffer: Buffer, view: View) -> bool:
    return view.buffer is buffer and type(buffer.size) is int and view.covers_buffer()


def _move(update: Map, source: Buffer, target: Buffer) -> None:
    source.home = InBuffer(target, 0)
    # Its kernel has to know that it works in place.
    update.change_views(lambda view: view._replace(buffer=target) if view.buffer is source else view)


def _touches(statement: Statement, region: View) -> bool:
    if isinstance(statement, Loop) or (isinstance(statement, Map) and statement.indexes):
        return True
    return any(may_overlap(view, region) for view in statement.views)
