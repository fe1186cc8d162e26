"""Merges the matmuls of an unrolled loop that share weights and do not depend on each other."""

from __future__ import annotations

from collections.abc import Hashable

from ....core.sizes import hint, same, surely_at_most
from ..ir.expressions import load
from ..ir.statements import Contract, Lowered, Map, Statement, blocks
from ..ir.views import Buffer, View

# Merging reads the weights once instead of at each step, but adds copies and holds all the results at once.
# Both limits bound that cost. No measurement of them is on record.
MIN_GROUP = 3
MAX_ELEMENTS = 1 << 20  # of a merged result


def batch_matmuls(lowered: Lowered) -> None:
    for block in blocks(lowered.segments):
        block[:] = _batched(block)


def _batched(statements: list[Statement]) -> list[Statement]:
    last_write: dict[Buffer, int] = {}
    open_groups: dict[Hashable, list[int]] = {}
    groups = []  # each holds the positions of matmuls whose operands are all ready before the first
    for position, statement in enumerate(statements):
        if isinstance(statement, Contract):
            a, out = statement.a, statement.out
            key = statement.b, statement.init, a.dtype, a.shape, a.strides, out.dtype, out.strides
            group = open_groups.get(key)
            is_ready = group and all(last_write.get(buffer, -1) < group[0] for buffer in statement.reads)
            if group and is_ready and (len(group) + 1) * hint(out.own().numel) <= MAX_ELEMENTS:
                group.append(position)
            else:
                open_groups[key] = [position]
                groups.append(open_groups[key])
        last_write.update(dict.fromkeys(statement.writes, position))
    replaced: dict[int, list[Statement]] = {}
    for group in groups:
        if len(group) >= MIN_GROUP:
            members = [member for i in group if isinstance(member := statements[i], Contract)]
            replaced.update(zip(group, _merge(members), strict=True))
    return [new for position, old in enumerate(statements) for new in replaced.get(position, [old])]


def _merge(members: list[Contract]) -> list[list[Statement]]:
    """What takes the place of each member: a copy from the merged matmul, which the first one computes."""
    first, count = members[0], len(members)
    shape, step = (count, *first.out.shape), members[1].a.offset - first.a.offset
    gathering: list[Statement] = []
    places = tuple((first.a.buffer, first.a.offset + i * step) for i in range(count))
    is_evenly_spaced = surely_at_most(1, step) and same(places, tuple(member.a.start for member in members))
    if is_evenly_spaced:  # one view has them all
        a = View(first.a.buffer, first.a.offset, shape, (step, *first.a.strides))
    else:
        a = View.new((count, *first.a.own().shape), first.a.dtype)
        gathering += [Map(a.select(0, i), load(member.a.own())) for i, member in enumerate(members)]
    out = View.new((count, *first.out.own().shape), first.out.dtype)
    init, origin = first.init and first.init.expand(shape), tuple(n for m in members for n in m.origin)
    merged = Contract(out.expand(shape), a.expand(shape), first.b.expand(shape), init, origin)
    own, *others = [Map(member.out.own(), load(out.select(0, i))) for i, member in enumerate(members)]
    rest: list[list[Statement]] = [[copy] for copy in others]
    return [[*gathering, merged, own], *rest]
