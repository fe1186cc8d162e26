"""The autograd node that stands for a piece at run time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _autograd, _torch
from .backward import tangent_spec
from .piece import Piece, Plan
from .saved import STALE, Saved
from .tape import Edge, linked


class JitspecFunction(torch.autograd.Function):
    """Gives history to tensors that are already computed. `call` is (piece, those tensors, saved)."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *entries: torch.Tensor) -> Any:
        piece, exits, ctx.saved = call
        ctx.piece = piece
        ctx.set_materialize_grads(False)
        if piece.history_exits:  # the only way to get at an output's history without a cycle
            ctx.save_for_backward(*[exits[index] for index in piece.history_exits])
        return exits

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        piece = ctx.piece
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(ctx, tangents)
        if _autograd.visits_everything() or all(is_wanted(ctx, index) for index in piece.cover):
            plan = piece.everything
        else:
            plan = _plan(ctx)
        return None, *plan.gradients(tangents, ctx.saved.use(plan.single_use, plan.checked))


_apply = _autograd.direct_apply(JitspecFunction)


def attach(
    piece: Piece,
    exits: tuple[torch.Tensor, ...],
    holders: Sequence[torch.Tensor],
    entries: Sequence[torch.Tensor],
    late_writes: Sequence[tuple[int, torch.Tensor]] = (),
) -> tuple[torch.Tensor, ...]:
    """Give `exits` their history. `late_writes` pairs holders with other inputs that were written later."""
    histories = [_autograd.history_of(entries[index]) for index in piece.history_entries]
    saved = Saved(holders, piece.single_use, histories)
    for index, written in late_writes:
        if _autograd.version_counter(written) == _autograd.version_counter(holders[index]):
            saved.versions[index] = STALE
    return _apply((piece, exits, saved), *entries)


def placeholder(edge: Edge) -> tuple[Any, ...]:
    """The arguments of `empty_strided` for a tensor that only carries a gradient, and so needs no data."""
    spec = tangent_spec(edge)
    return spec.shape, (0,) * len(spec.shape), spec.dtype


# Passes for some of the inputs


def _plan(ctx: Any) -> Plan:
    entries = range(len(ctx.piece.part.entries))
    return ctx.piece.plan(frozenset([index for index in entries if is_wanted(ctx, index)]))


def is_wanted(ctx: Any, index: int) -> bool:
    """Whether the pass needs an entry's gradient.

    The engine answers for a whole node. For an inner piece that is too coarse, so look at what lies
    beneath the one exit that leads there.
    """
    pending, seen = [ctx.next_functions[index]], set()
    while pending:
        node, number = edge = pending.pop()
        if node is None or edge in seen or not _autograd.is_wanted(node):
            continue
        if not isinstance(node, _Node) or not node.piece.part.is_inner:
            return True
        seen.add(edge)
        piece, edges = node.piece, node.next_functions
        pending += [edges[entry] for entry in piece.reach[piece.part.exits[number].node]]
    return False


_Node = _autograd.node_class(JitspecFunction)


# Passes with `create_graph=True`


def _differentiable_gradients(ctx: Any, tangents: Sequence[Any]) -> Sequence[Any]:
    plan = ctx.piece.everything if _autograd.visits_everything() else _plan(ctx)
    ctx.saved.is_shared = True
    holders = ctx.saved.use(plan.single_use, plan.checked)
    if torch.is_anomaly_enabled():
        plan.by_torch(tangents, holders)  # raises at the first NaN
    if all(tangent is None for tangent in tangents):
        return [None] * len(plan.part.entries)
    return plan.differentiable_gradients(tangents, _saved_with_history(ctx, plan))


def _saved_with_history(ctx: Any, plan: Plan) -> Callable[[int], torch.Tensor]:
    """The saved tensors as eager's nodes would unpack them. Nothing is computed again."""
    piece, saved, layout = ctx.piece, ctx.saved, ctx.piece.layout
    parent, unpack = piece.parent or piece, functools.partial(layout.unpack, saved.holders)
    entries = [parent.part.entries[index] for index in parent.history_entries]
    histories = dict(zip(entries, saved.histories, strict=False))  # none if all has been freed
    tensors: dict[Edge, torch.Tensor] = {}  # those that have their data too
    if piece.history_exits:
        exits = [piece.part.exits[index] for index in piece.history_exits]
        tensors.update(zip(exits, ctx.saved_tensors, strict=True))
    by_edge = {layout.tape.saved[index].edge: index for index in layout.saved_in(plan.part.nodes)}

    def data(edge: Edge) -> torch.Tensor:
        return unpack(by_edge[edge]).detach() if edge in by_edge else _torch.empty_strided(*placeholder(edge))

    for finer in piece.unfolding(plan):
        inputs = [tensors[edge] if edge in tensors else histories[edge] for edge in finer.part.entries]
        results = _apply((finer, tuple(map(data, finer.part.exits)), saved), *inputs)
        tensors.update(zip(finer.part.exits, results, strict=True))

    def with_history(index: int) -> torch.Tensor:
        edge = layout.tape.saved[index].edge
        if edge is None or index in layout.originals:
            return unpack(index)
        return tensors[edge] if edge in tensors else linked(unpack(index), histories[edge])

    return functools.cache(with_history)
