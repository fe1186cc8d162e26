"""The autograd node that stands for a part at run time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..core.tensor_spec import TensorSpec
from ..host import torch_autograd, torch_private
from .backward import tangent_spec
from .compiled_part import CompiledPart, Plan
from .saved import STALE, SavedTensors
from .tape import Edge, linked


class JitspecFunction(torch.autograd.Function):
    """Gives history to tensors that are already computed. `call` is (the part, those tensors, saved)."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: torch.Tensor) -> Any:
        compiled, outputs, ctx.saved = call
        ctx.compiled = compiled
        ctx.wanted = {}  # by output, the last pass that asked `is_wanted`, and the answer
        ctx.set_materialize_grads(False)
        if compiled.history_outputs:  # the only way to get at an output's history without a cycle
            ctx.save_for_backward(*[outputs[index] for index in compiled.history_outputs])
        return outputs

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(ctx, tangents)
        if torch_autograd.visits_everything() and not torch.is_autocast_enabled("cpu"):
            plan = ctx.compiled.everything
        else:
            plan = _plan(ctx, exact=torch_autograd.is_observed())
        saved = ctx.saved
        return None, *plan.gradients(tangents, saved.use(plan.single_use, plan.checked), saved.variables)


_apply = torch_autograd.direct_apply(JitspecFunction)


def attach(
    compiled: CompiledPart,
    outputs: tuple[torch.Tensor, ...],
    holders: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    histories: Sequence[torch.Tensor],
    late_writes: Sequence[tuple[int, torch.Tensor]] = (),
    variables: Sequence[int] = (),
) -> tuple[torch.Tensor, ...]:
    """Give `outputs` their history. `histories` has a tensor for each of the part's `history_inputs`."""
    saved = save(holders, compiled.single_use, histories, late_writes, variables)
    return _apply((compiled, outputs, saved), *inputs)


def save(
    holders: Sequence[torch.Tensor],
    nodes: frozenset[torch_autograd.Node],
    histories: Sequence[torch.Tensor],
    late_writes: Sequence[tuple[int, torch.Tensor]],
    variables: Sequence[int] = (),
) -> SavedTensors:
    """`late_writes` pairs a holder's position with another input that was written after it was saved."""
    saved = SavedTensors(holders, nodes, histories, variables)
    for index, written in late_writes:
        if torch_autograd.version_counter(written) == torch_autograd.version_counter(holders[index]):
            saved.versions[index] = STALE
    return saved


def placeholder(spec: TensorSpec) -> torch.Tensor:
    """A tensor that only carries a gradient from one node to another, and so needs no data."""
    return torch_private.empty_strided(spec.shape, (0,) * len(spec.shape), spec.dtype)


# Passes for some of the inputs


def _plan(ctx: Any, exact: bool) -> Plan:
    """Unless `exact`, the plan may also compute gradients that nobody wants, which saves asking for each."""
    compiled, edges = ctx.compiled, ctx.next_functions
    if torch_autograd.visits_everything() or (
        not exact and all(is_wanted(*edges[i]) for i in compiled.cover)
    ):
        return compiled.plan(compiled.all_inputs)
    return compiled.plan(frozenset([index for index, edge in enumerate(edges) if is_wanted(*edge)]))


def is_wanted(node: torch_autograd.Node, number: int) -> bool:
    """Whether the running pass needs the gradient that goes to an edge.

    The engine answers for a whole node. For an inner part that is too coarse, so look at what lies
    beneath the one output that leads there.
    """
    path = [(node, number)]
    while (answer := _known(*path[-1])) is None or len(path) > 1:
        if answer is not None:
            path.pop()
            continue
        inner, position = path[-1]
        compiled, edges = inner.compiled, inner.next_functions
        below = [edges[index] for index in compiled.reach[compiled.part.outputs[position].node]]
        answers = [_known(*edge) for edge in below]
        if True in answers or None not in answers:
            inner.wanted[position] = torch_autograd.current_pass(), True in answers
        else:
            path.append(below[answers.index(None)])
    return answer


def _known(node: torch_autograd.Node, number: int) -> bool | None:
    if node is None or not torch_autograd.is_wanted(node):
        return False
    if not isinstance(node, _Node) or not node.compiled.part.is_inner:
        return True
    asked_in, answer = node.wanted.get(number, (None, None))
    return answer if asked_in == torch_autograd.current_pass() else None


_Node = torch_autograd.node_class(JitspecFunction)


# Passes with `create_graph=True`


def _differentiable_gradients(ctx: Any, tangents: Sequence[Any]) -> Sequence[Any]:
    plan = _plan(ctx, exact=True)
    if not ctx.saved.is_shared:
        ctx.compiled.layout.note_second_order(ctx.compiled)
    ctx.saved.is_shared = True
    holders = ctx.saved.use(plan.single_use, plan.checked)
    if torch.is_anomaly_enabled():
        plan.by_torch(tangents, holders, ctx.saved.variables)  # raises at the first NaN
    if all(tangent is None for tangent in tangents):
        return [None] * len(plan.part.inputs)
    with torch_autograd.building_nodes(ctx.saved.histories):
        saved = _saved_with_history(ctx, plan)
    return plan.differentiable_gradients(tangents, saved.__getitem__, ctx.saved.variables)


def _saved_with_history(ctx: Any, plan: Plan) -> dict[int, torch.Tensor]:
    """The saved tensors as eager's nodes would unpack them. Nothing is computed again."""
    compiled, saved, layout = ctx.compiled, ctx.saved, ctx.compiled.layout
    parent = compiled.parent or compiled
    unpack = functools.partial(layout.unpack, saved.holders, variables=saved.variables)
    inputs = [parent.part.inputs[index] for index in parent.history_inputs]
    histories = dict(zip(inputs, saved.histories, strict=False))  # none if all has been freed
    tensors: dict[Edge, torch.Tensor] = {}  # those that have their data too
    if compiled.history_outputs:
        outputs = [compiled.part.outputs[index] for index in compiled.history_outputs]
        tensors.update(zip(outputs, ctx.saved_tensors, strict=True))
    by_edge = {layout.tape.saved[index].edge: index for index in layout.saved_in(plan.part.nodes)}

    def data(edge: Edge) -> torch.Tensor:
        if edge in by_edge:
            return unpack(by_edge[edge]).detach()
        return placeholder(layout.tape.evaluate(tangent_spec(edge), saved.variables))

    for finer in compiled.unfolding(plan):
        sources = [tensors[edge] if edge in tensors else histories[edge] for edge in finer.part.inputs]
        results = _apply((finer, tuple(map(data, finer.part.outputs)), saved), *sources)
        tensors.update(zip(finer.part.outputs, results, strict=True))

    def with_history(index: int) -> torch.Tensor:
        edge = layout.tape.saved[index].edge
        if edge is None or index in layout.originals:
            return unpack(index)
        return tensors[edge] if edge in tensors else linked(unpack(index), histories[edge])

    return {index: with_history(index) for index in layout.saved_in(plan.part.nodes)}
