"""Removes copies, as `stack` and `cat` make, by computing the source where the copy would put it.

It runs last, because the other passes assume that different buffers do not overlap.
"""

from __future__ import annotations

import bisect
import collections

from ..ir.statements import Loop, Lowered, Map, Statement, blocks, flattened
from ..ir.views import Buffer, InBuffer, View, may_overlap, same_elements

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


def _touches(statement: Statement, region: View) -> bool:
    if isinstance(statement, Loop) or (isinstance(statement, Map) and statement.indexes):
        return True
    return any(may_overlap(view, region) for view in statement.views)
