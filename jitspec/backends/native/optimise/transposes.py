"""Stores an intermediate matrix by columns where that spares the kernels around it a transposition.

A matmul with its lanes along the rows takes and gives columns. In a transformer, the residual stream, the
norms and attention can then stay in that layout from one matmul to the next.
"""

from __future__ import annotations

import collections
import functools
import itertools
from typing import TypeGuard

from ....core.sizes import is_symbolic
from ..ir.expressions import COUNTING
from ..ir.statements import Attend, Loop, Lowered, Map, Statement
from ..ir.views import Buffer, View
from .fusion import Place, locate, skips_along_rows

ROW_MULTIPLE = 16  # so that columns fill whole vectors
MAX_ROWS = 256  # Longer columns lie so far apart that they compete for a few sets of the cache.

Flexible = Map | Attend  # their kernels take any layout


def remove_transposes(lowered: Lowered) -> None:
    users: dict[Buffer, list[Flexible]] = collections.defaultdict(list)
    fixed: set[Buffer] = set()
    for statement in lowered.statements:
        buffers = dict.fromkeys([*statement.reads, *statement.writes])
        if _is_flexible(statement):
            for buffer in buffers:
                users[buffer].append(statement)
        else:
            windows = statement.windows if isinstance(statement, Loop) else []
            fixed.update(buffers, (window.start.buffer for window in windows))
    undecided = {buffer for buffer in users if buffer.is_scratch and buffer not in fixed}
    for buffer, statements in users.items():
        if buffer not in undecided:
            continue
        undecided.remove(buffer)
        if (columns := _row_length(buffer, statements)) is None:
            continue
        flipped = {v: _flipped(v, columns) for s in statements for v in s.views if v.buffer is buffer}
        changes = {old: new for old, new in flipped.items() if new is not None}
        count = functools.partial(_transpositions, statements, undecided)
        if len(changes) == len(flipped) and count(changes) < count({}):
            for statement in statements:
                _change(statement, changes)


def _is_flexible(statement: Statement) -> TypeGuard[Flexible]:
    if not isinstance(statement, Flexible):
        return False
    if isinstance(statement, Map) and (statement.indexes or statement.along is not None):
        return False
    return not is_symbolic([(view.offset, view.shape, view.strides) for view in statement.views])


def _row_length(buffer: Buffer, statements: list[Flexible]) -> int | None:
    """The buffer's stride along a dimension that is contiguous in another operand of one of its `Map`s."""
    if type(buffer.size) is not int or buffer.size % ROW_MULTIPLE:
        return None
    writers = [s for s in statements if isinstance(s, Map) and s.out.buffer is buffer]
    if any(s.out.contiguous_dim() is None for s in writers):  # as even and odd columns are, to be paired
        return None
    if any(map(skips_along_rows, writers)):
        return None
    for statement in statements:
        views = statement.views if isinstance(statement, Map) else []
        for own, other in itertools.product([view for view in views if view.buffer is buffer], views):
            dim = other.contiguous_dim()
            if dim is not None and (length := own.strides[dim]) > 1:
                rows, rest = divmod(buffer.size, length)
                if not rest and rows % ROW_MULTIPLE == 0 and rows <= MAX_ROWS:
                    return length
    return None


def _flipped(view: View, columns: int) -> View | None:
    rows = view.buffer.size // columns
    place = locate(view, 0, (rows, columns), (columns, 1))
    return place.view_of(view._replace(offset=0), (1, rows), view.shape) if isinstance(place, Place) else None


def _transpositions(statements: list[Flexible], undecided: set[Buffer], changes: dict[View, View]) -> int:
    """How many operands these statements would transpose. One whose result is undecided may yet flip it."""
    count = 0
    for statement in statements:
        if isinstance(statement, Attend):  # its lanes run along the queries
            named = statement.reading | statement.writing
            views = [view for name, view in named.items() if name in ("q", "out", "grad", "grad_q")]
            count += sum(changes.get(view, view).strides[-2] != 1 for view in views)
            continue
        views = [changes.get(view, view) for view in statement.views[bool(statement.reduce) :]]
        views = [view for view in views if view.buffer is not COUNTING and view.own().numel == view.numel]
        dims = list(map(View.contiguous_dim, views))
        if not statement.reduce and statement.out.buffer in undecided:
            dims = sorted(dims[1:], key=dims[1:].count, reverse=True)
        count += sum(dim is None or dim != dims[0] for dim in dims)
    return count


def _change(statement: Flexible, changes: dict[View, View]) -> None:
    if isinstance(statement, Map):
        return statement.change_views(lambda view: changes.get(view, view))
    for views in (statement.reading, statement.writing):
        views.update({name: changes.get(view, view) for name, view in views.items()})
