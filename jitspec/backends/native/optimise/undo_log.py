"""Makes the writes of kernels safe to abandon: checks go first, or else the old elements are saved."""

from __future__ import annotations

import itertools
from collections.abc import Set

import torch

from ....core.ir import Node
from ....core.sizes import same
from ....host import torch_private
from ..ir.expressions import COUNTING, Expr, in_order, load, rewrite_loads
from ..ir.statements import Backup, Loop, Lowered, Map, Routine, Segment, Statement, can_fail, holders_touched
from ..ir.views import Buffer, FloatBuffer, View, same_elements
from ..lower.builder import Builder


def uncertain_steps(segments: list[Segment]) -> list[Node | Statement]:
    """The calls and statements up to the last that can fail."""
    steps: list[Node | Statement] = [s for segment in segments for s in (*segment.calls, *segment.statements)]
    while steps and not _can_fail(steps[-1]):
        steps.pop()
    return steps


def _can_fail(step: Node | Statement) -> bool:
    return step.may_fail if isinstance(step, Node) else can_fail(step)


def protect_inputs(lowered: Lowered) -> None:
    """Add statements that save what a write to an input destroys, if a later step can fail."""
    inputs, backups = set(lowered.input_buffers.values()), lowered.backups
    for segment in lowered.segments:
        segment.statements = _checks_first(segment.statements, inputs)
    # A check may depend on a step counter, which is cheap to save. It still goes ahead of the other writes.
    _postpone_writes(lowered, {buffer for buffer in inputs if not same(buffer.size, 1)})
    regions: set[View] = set()
    unchanged = _unchanged_inputs(lowered)
    for step in uncertain_steps(lowered.segments):
        if not isinstance(step, Node) and not inputs.isdisjoint(step.writes):
            backups[step] = _backup(step, inputs, regions, unchanged)
    for segment in lowered.segments:
        statements = []
        for statement in segment.statements:
            if statement in backups:
                statements += backups[statement].save
            statements.append(statement)
        segment.statements = statements


def _unchanged_inputs(lowered: Lowered) -> set[Buffer]:
    """Those that no kernel writes, if there is no call between the kernels that could."""
    if any(segment.calls for segment in lowered.segments[1:]):
        return set()
    return {COUNTING, *lowered.input_buffers.values()} - {b for s in lowered.statements for b in s.writes}


def _holders(buffers: list[Buffer]) -> set[Buffer]:
    return {buffer.holder for buffer in buffers}


def _postpone_writes(lowered: Lowered, inputs: set[Buffer]) -> None:
    """Move writes to these inputs behind the checks of later segments too, past brief calls."""
    segments, uncertain = lowered.segments, set(uncertain_steps(lowered.segments))
    for segment, following in itertools.zip_longest(segments, segments[1:]):
        if not any(s in uncertain and not inputs.isdisjoint(s.writes) for s in segment.statements):
            continue
        calls = following.calls if following and not uncertain.isdisjoint(following.calls) else []
        values = [value for call in calls for value in call.inputs]
        needed = _holders([lowered.buffers[value.base] for value in values if value.base in lowered.buffers])
        statements = segment.statements = _checks_first(segment.statements, inputs, needed)
        if not calls or not all(map(_is_brief, calls)):
            continue
        end = len(statements)
        while end and not can_fail(last := statements[end - 1]) and needed.isdisjoint(holders_touched(last)):
            end -= 1
        while end < len(statements) and not _rewrites(statements[end], inputs):
            end += 1
        segment.statements, following.statements = statements[:end], statements[end:] + following.statements


def _is_brief(call: Node) -> bool:
    """Whether it is a random draw, `.item()` or Python's arithmetic. Those touch only their operands."""
    is_draw = bool(call.draws) and torch_private.is_aten(call.op)
    is_python = not any(value.spec for value in (*call.inputs, *call.outputs))
    is_item = call.op is torch.ops.aten._local_scalar_dense.default
    return is_draw or is_item or (is_python and not call.in_order)


def _rewrites(statement: Statement, inputs: set[Buffer]) -> bool:
    """Whether it writes all of an input. To save a part is cheaper than to keep its operands for longer."""
    if not isinstance(statement, Map) or not statement.is_pointwise:
        return False
    return statement.out.buffer in inputs and statement.out.covers_buffer()


def _checks_first(
    statements: list[Statement], inputs: set[Buffer], needed: Set[Buffer] = frozenset()
) -> list[Statement]:
    """Move checks, with what they need, ahead of the writes to inputs that they do not depend on.

    So too what touches the `needed` buffers, and Python floats, which share a kernel with their checks.
    """
    read: set[Buffer] = set()
    written: set[Buffer] = set()

    def conflicts(statement: Statement) -> bool:
        writes = _holders(statement.writes)
        return not (written.isdisjoint(_holders(statement.reads) | writes) and read.isdisjoint(writes))

    def note(statement: Statement) -> None:
        read.update(_holders(statement.reads))
        written.update(_holders(statement.writes))

    start = next((i for i, s in enumerate(statements) if not inputs.isdisjoint(s.writes)), len(statements))
    movable = []
    for statement in statements[start:]:
        if conflicts(statement) or not inputs.isdisjoint(statement.writes):
            note(statement)
        else:
            movable.append(statement)
    read.clear()
    written.clear()
    written.update(needed)
    early: dict[Statement, None] = {}
    for statement in reversed(movable):
        is_float = any(type(buffer) is FloatBuffer for buffer in statement.writes)
        if can_fail(statement) or is_float or conflicts(statement):
            note(statement)
            early[statement] = None
    return [*statements[:start], *reversed(early), *(s for s in statements[start:] if s not in early)]


def _unbroadcast(expr: Expr) -> Expr:
    return rewrite_loads(in_order([expr]), lambda e: load(e.view.own(), *e.args))[expr]


def _mask(statement: Map) -> Expr | None:
    """Where a statement of the form `out = where(mask, value, out)` writes."""
    expr = statement.expr
    while expr.op == "round_to":
        expr = expr.args[0]
    if not statement.is_pointwise or expr.op != "where":
        return None
    mask, _, other = expr.args
    keeps_old = other.op == "load" and not other.args and same_elements(other.view, statement.out)
    return mask if keeps_old else None


def _backup(statement: Statement, inputs: set[Buffer], regions: set[View], unchanged: set[Buffer]) -> Backup:
    """`regions` are the views that have been saved whole, and so need not be again."""
    save, restore = Builder(), Builder()
    if isinstance(statement, Loop | Routine):
        targets = [_whole(buffer) for buffer in dict.fromkeys(statement.writes) if buffer in inputs]
    elif isinstance(statement, Map) and statement.at is not None:
        out, targets = statement.out, []
        offset = _unbroadcast(statement.at)
        if any(e.view.buffer not in unchanged for e in in_order([offset]) if e.op == "load"):
            offset = load(save.compute(offset))
        restore.store(out, save.compute(load(out, offset), out.dtype), at=offset)
    elif isinstance(statement, Map) and (mask := _mask(statement)) is not None:
        out, targets = statement.out, []
        chosen, old = save.compute(_unbroadcast(mask)), save.contiguous(out)
        restore.store(out, Expr("where", load(out).dtype, (load(chosen), load(old), load(out))))
    else:
        targets = [statement.out.own()]
    for target in targets:
        if target not in regions and _whole(target.buffer) not in regions:
            regions.add(_whole(target.buffer) if target.covers_buffer() else target)
            restore.store(target, save.contiguous(target))
    return Backup(save.statements, restore.statements)


def _whole(buffer: Buffer) -> View:
    return View(buffer, 0, (buffer.size,), (1,))
