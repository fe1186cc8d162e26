"""Lowers the body of a `scan` into a native loop whose trip count comes with each call."""

from __future__ import annotations

import dataclasses

import torch

from ....core.ir import Graph, Value, need
from ....core.sizes import hint
from ..ir.expressions import load
from ..ir.statements import Contract, Count, Loop, Lowered, Segment, Statement, Window
from ..ir.views import Buffer, InSequence, View
from .builder import Builder
from .lowering import Lowering, allocation
from .storage import laid_out, new_buffer

# Steps are unrolled in blocks, so that `batching` can merge their input matmuls. A larger block reuses
# the weights more, and takes longer to compile.
BLOCK_ROWS = 16  # of a merged matmul: the tallest tile that `tiling` tries
MAX_UNROLLED = 1000  # statements in a block


def lower_loop(body: Graph, carried: int, scanned: int, reverse: bool) -> Lowered:
    """The program takes the length, the body's inputs, and a tensor to fill for each output that is stacked.

    It returns the final carry. A scanned or stacked tensor has one more dimension in front, and its
    rows follow each other in memory.
    """
    need(
        not any(node.writes and node.writes[0].base in body.inputs for node in body.nodes), "it writes inputs"
    )
    length = Value(name="length")
    starts, rows = body.inputs[:carried], body.inputs[carried : carried + scanned]
    captured = body.inputs[carried + scanned :]
    finals = [
        Value(value.tensor._replace(type=torch.Tensor, requires_grad=False), f"final{number}")
        for number, value in enumerate(starts)
    ]
    stacks = [Value(value.tensor, f"stack{number}") for number, value in enumerate(body.outputs[carried:])]
    outer = Lowering(body)
    fixed = {value: _stored(outer, value) for value in captured}
    carry = [_stored(outer, value) for value in finals]
    sequences = [_sequence(value, length, reverse) for value in (*rows, *stacks)]

    def loop(steps: int, count: Count) -> Loop:
        builder, state = Builder(), carry
        for step in range(steps):
            here = [view._replace(offset=step * _step(view, reverse)) for view in sequences]
            inner = Lowering(body, {**dict(zip(starts + rows, state + here[:scanned], strict=True)), **fixed})
            statements = inner.kernels_only()
            results = [_stored(inner, value) for value in body.outputs]  # this may add statements
            builder.statements += statements
            outer.uninitialised |= inner.uninitialised
            for row, result in zip(here[scanned:], results[carried:], strict=True):
                builder.store(row, result)
            # Copies keep the carry's layout, and let it be permuted. Fusion removes those not needed.
            state = [_like(builder, old, new) for old, new in zip(carry, results, strict=False)]
        for view, new in zip(carry, state, strict=True):
            builder.store(view, new)
        windows = [Window(view.buffer, view, steps * _step(view, reverse)) for view in sequences]
        return Loop(count, windows, builder.statements)

    single = loop(1, Count(length, 1, remainder=False))
    builder = Builder()
    for view, value in zip(carry, starts, strict=True):
        builder.store(view, _stored(outer, value))
    steps = _block_steps(single.body, {view.buffer for view in sequences[:scanned]})
    if steps > 1:
        builder.statements.append(loop(steps, Count(length, steps, remainder=False)))
        single.count = Count(length, steps, remainder=True)
    builder.statements.append(single)
    makers = {value: allocation(value, body.mode) for value in finals}
    graph = dataclasses.replace(body, inputs=[length, *body.inputs, *stacks], outputs=finals)
    moving = {value: view.buffer for value, view in zip([*rows, *stacks], sequences, strict=True)}
    return Lowered(
        graph,
        [Segment([], builder.statements)],
        makers,
        outer.buffers | moving,
        uninitialised=outer.uninitialised,
        step=body,
    )


def _sequence(value: Value, length: Value, reverse: bool) -> View:
    spec = value.tensor
    need(spec.device.type == "cpu" and 0 not in spec.shape, "it has an empty or remote sequence")
    buffer = new_buffer(spec)
    buffer.home = InSequence(value, length, reverse)
    return laid_out(buffer, spec)


def _stored(lowering: Lowering, value: Value) -> View:
    is_complex = value.spec is not None and value.spec.dtype.is_complex and not value.spec.trait
    return lowering.storage.stored(value) if is_complex else lowering.view(value)


def _step(view: View, reverse: bool) -> int:
    return -view.buffer.size if reverse else view.buffer.size


def _like(builder: Builder, model: View, content: View) -> View:
    copy = model._replace(buffer=Buffer(model.dtype, model.buffer.size))
    builder.store(copy, load(content))
    return copy


def _block_steps(statements: list[Statement], scanned: set[Buffer]) -> int:
    """How many steps to unroll, so that their matmuls of inputs and weights become one."""
    for statement in statements:
        if isinstance(statement, Contract) and statement.a.buffer in scanned:
            return max(1, min(BLOCK_ROWS // hint(statement.out.shape[0]), MAX_UNROLLED // len(statements)))
    return 1
