"""Merges the elementwise statements of an in-place update into one `Map` with several outputs.

An optimizer writes a parameter, its gradient and its moments, with several operators for each. Merged, they
take one pass over memory. The arithmetic and the checks on one step counter become one kernel in the same
way, and that kernel serves every parameter.
"""

from __future__ import annotations

import collections
import functools
import operator
from typing import Any

from ....core.sizes import same, surely_equal
from ..ir.expressions import COUNTING, Expr
from ..ir.statements import Backup, Contract, Lowered, Map, Statement, holders_touched
from ..ir.views import Buffer, FloatBuffer, View, simplify

# Twice what a statement may grow to in `fusion`. AdamW with clipping has about 40 operations.
MAX_OPERATIONS = 320


def merge_updates(lowered: Lowered) -> None:
    inputs, statements = set(lowered.input_buffers.values()), lowered.statements
    if not any(_is_update(statement, inputs) for statement in statements):
        return
    restores = [statement for backup in lowered.backups.values() for statement in backup.restore]
    uses = collections.Counter(buffer for s in statements + restores for buffer in holders_touched(s))
    for segment in lowered.segments:
        replaced: dict[Statement, Map | None] = {}
        for group in _groups(segment.statements, inputs, lowered.backups):
            members = group.members
            if len(members) > 1 and any(_is_update(member, inputs) for member in members):
                replaced |= dict.fromkeys(members)
                replaced[members[-1]] = merged = _merged(group, uses)
                _merge_backups(lowered.backups, members, merged)
        segment.statements = [new for old in segment.statements if (new := replaced.get(old, old))]


def _is_update(statement: Statement, inputs: set[Buffer]) -> bool:
    """Whether it writes an input or computes a Python float. Other work is left as `fusion` has put it."""
    return any(buffer in inputs or type(buffer) is FloatBuffer for buffer in statement.writes)


def _merge_backups(backups: dict[Statement, Backup], members: list[Map], merged: Map) -> None:
    """A kernel makes all its stores even if its check fails, so it may save old elements itself."""
    if parts := [backups.pop(member) for member in members if member in backups]:
        saves = [statement for part in parts for statement in part.save]
        backups[merged] = Backup(saves, [statement for part in parts[::-1] for statement in part.restore])


def _length(statement: Statement) -> int | None:
    """How many elements it has, if it goes straight through each of its operands or reads one element."""
    if not isinstance(statement, Map) or statement.reduce or statement.indexes or statement.declines:
        return None
    shape, strides = simplify(statement.out.shape, [view.strides for view in statement.views])
    if not shape:
        return 1
    is_flat = len(shape) == 1 and all(same(stride, 1) or same(stride, 0) for (stride,) in strides)
    return shape[0] if is_flat and not statement.required and same(strides[0][0], 1) else None


def _flat(view: View, length: int) -> View:
    if same(length, 1):
        return View(view.buffer, view.offset, (), ())
    moves = any(not same(stride, 0) for _, stride in view.wide_dims())
    return View(view.buffer, view.offset, (length,), (int(moves),))


class _Group:
    """Statements that can all run in the place of the last."""

    def __init__(self, statement: Map, length: int, position: int) -> None:
        self.positions, self.length = {statement: position}, length
        self.operations, self.can_fail = len(statement.order), statement.required
        self.is_open = True  # nothing since its last member has to follow it
        self.written = {buffer.holder for buffer in statement.writes}
        self.views: dict[Buffer, set[View]] = collections.defaultdict(set)  # by holder
        for view in statement.views:
            if view.buffer is not COUNTING:
                self.views[view.buffer.holder].add(_flat(view, length))

    @property
    def members(self) -> list[Map]:
        return sorted(self.positions, key=self.positions.__getitem__)

    def can_take(self, other: _Group) -> bool:
        """Whether each element of what either writes is touched at one index only."""
        if not surely_equal(self.length, other.length) or self.operations + other.operations > MAX_OPERATIONS:
            return False
        both = self.views.keys() & other.views.keys() & (self.written | other.written)
        return all(len(self.views[buffer] | other.views[buffer]) == 1 for buffer in both)

    def take(self, other: _Group) -> None:
        self.positions |= other.positions
        self.operations += other.operations
        self.can_fail |= other.can_fail
        self.written |= other.written
        for buffer, views in other.views.items():
            self.views[buffer] |= views
        other.is_open, other.positions = False, {}


def _groups(
    statements: list[Statement], inputs: set[Buffer], backups: dict[Statement, Backup]
) -> list[_Group]:
    """A statement takes in each group that it has to follow, if it can. Otherwise that group ends."""
    groups: list[_Group] = []
    readers: dict[Buffer, list[_Group]] = collections.defaultdict(list)
    writers: dict[Buffer, list[_Group]] = collections.defaultdict(list)
    checking: list[_Group] = []
    for position, statement in enumerate(statements):
        if _needs_checks_done(statement, inputs, backups):
            for group in checking:
                group.is_open = False
            checking.clear()
        earlier = [group for buffer in holders_touched(statement) for group in writers.pop(buffer, ())]
        earlier += [group for buffer in statement.writes for group in readers.pop(buffer.holder, ())]
        length = _length(statement)
        new = (
            _Group(statement, length, position) if isinstance(statement, Map) and length is not None else None
        )
        # In a fixed order, since one that is taken may leave no room for another.
        for group in sorted({g for g in earlier if g.is_open}, key=lambda g: -max(g.positions.values())):
            if new is not None and new.can_take(group):
                new.take(group)
            group.is_open = False
        if new is not None:
            groups.append(new)
            for buffer in new.views:
                (writers if buffer in new.written else readers)[buffer].append(new)
            if new.can_fail:
                checking.append(new)
    return groups


def _needs_checks_done(statement: Statement, inputs: set[Buffer], backups: dict[Statement, Backup]) -> bool:
    """Whether it makes a write that cannot be undone, or may rely on a check of its indices."""
    is_direct = isinstance(statement, Contract) or (isinstance(statement, Map) and not statement.indexes)
    return not is_direct or (statement not in backups and not inputs.isdisjoint(statement.writes))


def _merged(group: _Group, uses: collections.Counter[Buffer]) -> Map:
    """What one member stores, the next takes from a register. Equal expressions are computed once."""
    members, length = group.members, group.length
    stores: dict[View, Expr] = {}
    conditions: dict[Expr, None] = {}
    known: dict[Any, Expr] = {}
    for member in members:
        new: dict[Expr, Expr] = {}
        for expr in member.order:
            args = tuple([new[arg] for arg in expr.args])
            detail = _flat(expr.view, length) if expr.op == "load" else expr.detail
            if expr.op == "load" and isinstance(detail, View) and detail in stores:
                new[expr] = stores[detail].to(detail.dtype)
            else:
                key = expr.op, expr.dtype, args, repr(detail) if expr.op == "constant" else detail
                new[expr] = known.setdefault(key, Expr(expr.op, expr.dtype, args, detail))
        if member.required:
            conditions[new[member.expr]] = None
        else:
            stores[_flat(member.out, length)] = new[member.expr]
    inside = collections.Counter(buffer for member in members for buffer in holders_touched(member))
    kept = [
        (view, expr)
        for view, expr in stores.items()
        if not view.buffer.is_scratch or inside[view.buffer] < uses[view.buffer]
    ]
    if conditions:
        condition = functools.reduce(operator.and_, conditions)
        merged = Map(View(COUNTING, 0, (), ()), condition, required=True, others=tuple(kept))
    else:
        first, *others = kept or stores.items()
        merged = Map(*first, others=tuple(others))
    merged.origin = tuple(dict.fromkeys(node for member in members for node in member.origin))
    return merged
