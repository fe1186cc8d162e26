"""Prepares each `Convolve` for its kernel: no padded copy before it, planes as its input, and a workspace."""

from __future__ import annotations

import collections

import torch

from ....core.sizes import hint, is_symbolic, same
from ..codegen import target
from ..codegen.convolution.base import pitch
from ..codegen.convolution.plan import ITEM, plan
from ..ir.convolve import Convolve
from ..ir.expressions import load
from ..ir.statements import Loop, Lowered, Map, Statement, blocks, flattened
from ..ir.views import Buffer, View, same_elements

PARALLEL_WORK = 1 << 20  # multiplications that outweigh waking the threads
DEPTHWISE_WEIGHT = 4  # a multiplication takes that many times longer if nothing reuses its operands
# The number of threads may rise later, so a kernel has workspaces for up to this many, in this much memory.
SPARE_WORKERS, SPARE_BYTES = 8, 2 << 20


def plan_convolutions(lowered: Lowered) -> None:
    statements = flattened(lowered.statements)
    if not any(isinstance(statement, Convolve) for statement in statements):
        return
    users: dict[Buffer, list[Statement]] = collections.defaultdict(list)
    for statement in [*statements, *(s for s in lowered.statements if isinstance(s, Loop))]:
        for buffer in dict.fromkeys([*statement.reads, *statement.writes]):
            users[buffer].append(statement)
    for block in blocks(lowered.segments):
        dropped: set[Statement] = set()
        copies: dict[Statement, list[Statement]] = {}
        for previous, statement in zip([None, *block], block, strict=False):
            if isinstance(statement, Convolve) and statement.is_filterwise:
                give_workspace(statement, lowered.threads)
            elif isinstance(statement, Convolve):
                dropped.update(_absorb_padding(statement, previous, users))
                if not _has_rows(statement.x) and not _lay_out_as_planes(statement.x, users):
                    copies[statement] = [_copy_to_planes(statement)]
                give_workspace(statement, lowered.threads)
        block[:] = [new for old in block if old not in dropped for new in (*copies.get(old, ()), old)]


def _absorb_padding(
    statement: Convolve, previous: Statement | None, users: dict[Buffer, list[Statement]]
) -> list[Statement]:
    """If the input was padded as `F.pad` does, leave that to the kernel. Returns what is no longer needed."""
    x = statement.x
    if not x.buffer.is_scratch or not x.covers_buffer() or len(users[x.buffer]) != 3:
        return []
    fill, inside, reader = users[x.buffer]
    if reader is not statement or not (isinstance(fill, Map) and isinstance(inside, Map)):
        return []
    if statement.filters and statement.filters.buffer is x.buffer:
        return []
    if not (fill.is_pointwise and inside.is_pointwise) or x.buffer in inside.reads:
        return []
    is_filled = fill.expr.op == "constant" and repr(fill.expr.detail) == repr(statement.fill)
    if not is_filled or fill.out.buffer is not x.buffer or not fill.out.covers_buffer():
        return []
    part = inside.out.unsqueeze(2) if inside.out.rank == 3 and x.shape[2] == 1 else inside.out
    if part.buffer is not x.buffer or part.rank != 4 or is_symbolic((part.offset, part.shape[1:])):
        return []
    if not same(part.shape[:2], x.shape[:2]) or not same_elements(part, x._replace(offset=part.offset)):
        return []
    (height, width), (row_step, step) = x.shape[2:], x.strides[2:]
    top, rest = divmod(part.offset, row_step) if height > 1 else (0, part.offset)
    left, rest = divmod(rest, step) if width > 1 else (0, rest)
    if rest or top + part.shape[2] > height or left + part.shape[3] > width:
        return []
    down, across = statement.axes
    statement.axes = down._replace(padding=down.padding + top), across._replace(padding=across.padding + left)
    if inside is previous and inside.expr.op == "load" and not inside.indexes:
        source = inside.expr.view.with_unit_dims(part.shape)
        if source.dtype is x.dtype and not is_symbolic(source.strides[1:]):
            statement.x = source
            users[source.buffer] = [statement if user is inside else user for user in users[source.buffer]]
            return [fill, inside]
    statement.x = View.new(part.shape, x.dtype)
    inside.out = statement.x.with_unit_dims(inside.out.shape)
    users[statement.x.buffer] = [inside, statement]
    return [fill]


def _has_rows(x: View) -> bool:
    return x.shape[3] == 1 or x.strides[3] == 1


def _lay_out_as_planes(x: View, users: dict[Buffer, list[Statement]]) -> bool:
    """Change the layout of an intermediate, such as one with its channels last, if all its users allow."""
    if not x.buffer.is_scratch or not x.covers_buffer() or is_symbolic(x.strides):
        return False
    planes = View.new(x.shape, x.dtype).strides
    dims = {
        old: (size, new)
        for size, old, new in zip(x.shape, x.strides, planes, strict=True)
        if not same(size, 1)
    }

    def fits(view: View) -> bool:
        moving = [(size, stride) for size, stride in view.wide_dims() if not same(stride, 0)]
        is_apart = len({stride for _, stride in moving}) == len(moving)
        return same(view.offset, 0) and is_apart and all(s in dims and same(n, dims[s][0]) for n, s in moving)

    def moved(view: View) -> View:
        if view.buffer is not x.buffer:
            return view
        return view._replace(strides=tuple(dims[s][1] if s in dims else 0 for s in view.strides))

    statements = []
    for user in users[x.buffer]:
        is_map = isinstance(user, Map) and not user.indexes
        is_reader = isinstance(user, Convolve) and [v for v in user.views if v.buffer is x.buffer] == [user.x]
        if not isinstance(user, Map | Convolve) or not (is_map or is_reader):
            return False
        if not all(fits(view) for view in user.views if view.buffer is x.buffer):
            return False
        if isinstance(user, Convolve) and (user.x != x or user.is_filterwise):
            return False
        statements.append(user)
    for statement in statements:
        if isinstance(statement, Map):
            statement.change_views(moved)
        else:
            statement.x = moved(statement.x)
    return True


def _copy_to_planes(statement: Convolve) -> Map:
    copy = Map(View.new(statement.x.shape, statement.x.dtype), load(statement.x))
    copy.origin, statement.x = statement.origin, copy.out
    return copy


def give_workspace(statement: Convolve, threads: int) -> None:
    size = pitch(plan(statement, target.host()).workspace)
    affordable = min(SPARE_WORKERS, SPARE_BYTES // max(size * ITEM, 1))
    is_shared = hint(statement.work) * (DEPTHWISE_WEIGHT if statement.is_depthwise else 1) >= PARALLEL_WORK
    statement.workers = threads * max(affordable // threads, 1) if is_shared else 0
    statement.workspace = View.new([max(statement.workers, 1) * size], torch.float32) if size else None
