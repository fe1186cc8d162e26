"""A scan as one autograd node. Its forward loop stacks what the step's autograd nodes save."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _autograd, _torch
from ..backends.native.builder import need
from ..ir import Graph
from ..training import backward, tape
from ..training.function import is_wanted
from ..training.partition import whole
from ..training.recorder import NO_GRAD
from ..training.saved import Layout, Location, Saved, freed_error
from ..training.sums import merge_product_sums
from .forward import Forward
from .gradients import BackwardLoop
from .steps import Steps
from .unrolled import Pass, Unrolled


def _with_gradients(body: Graph, needs_grad: Sequence[bool]) -> Graph:
    """A copy of the body in which exactly these inputs need a gradient. The step did not look at that."""
    graph = body.copy()
    for value, needed in zip(graph.inputs, needs_grad, strict=True):
        value.spec = value.spec and value.spec._replace(requires_grad=needed)
    for node in graph.nodes:  # the tape asks autograd about operators, and believes this of other calls
        node.tracked |= node.mode.grad and any(value.spec for value in node.inputs)
    return graph


class Differentiable:
    def __init__(self, steps: Steps, needs_grad: tuple[bool, ...]) -> None:
        self.steps, self.needs_grad = steps, needs_grad
        carried, flags, self.min_length = steps.carried, list(needs_grad), 1
        while True:  # a gradient may take several steps to reach every part of the carry
            body = _with_gradients(steps.body, flags)
            step = tape.record(body)
            edges = [step.histories[value].edge for value in step.outputs]
            self.has_history = [edge is not None for edge in edges]
            spread = [old or new for old, new in zip(flags[:carried], self.has_history, strict=False)]
            need(spread == self.has_history[:carried], "part of its carry needs a gradient only at times")
            if spread == flags[:carried]:
                break
            flags[:carried], self.min_length = spread, self.min_length + 1
        part = whole(list(filter(None, edges)), set(step.starts.values()))
        step.check(part.nodes)
        recorded = backward.record(step, part, list(map(backward.tangent_spec, part.exits)))
        need(not recorded.depends_on_values, "it reads values")
        self.single_use = frozenset(filter(_autograd.runs_only_once, part.nodes))

        # Each saved tensor is held by its base. The forward loop stacks the bases that it does not get.
        saved = {index: step.saved[index].value for index in recorded.saved}
        captured = body.inputs[carried + steps.scanned :]
        bases = list(dict.fromkeys(value.base for value in saved.values()))
        bases = [base for base in bases if base not in captured] + [v for v in captured if v in bases]
        stacked = [base for base in bases if base not in body.inputs[carried:]]
        locations = {index: Location(bases.index(v.base), v.offset or 0) for index, v in saved.items()}
        layout = Layout(step, recorded.saved_by, [backward.untracked(b.tensor) for b in bases], locations)
        outputs = step.outputs + stacked
        forward = dataclasses.replace(body, nodes=step.untracked_nodes(), outputs=outputs, mode=NO_GRAD)
        self.forward = Forward(Steps(forward, carried, steps.scanned, steps.reverse))
        self.unrolled = Unrolled(steps, body.inputs, layout, bases)
        # The holders' positions among the arguments and results. Eager would also check the first carry.
        positions = {value: i for i, value in enumerate([*body.inputs, *body.outputs, *stacked])}
        self.holders = [positions[base] for base in bases] + self.unrolled.saved_carry
        self._carry_stacks = [bases.index(body.inputs[i]) for i in self.unrolled.saved_carry]

        graph = merge_product_sums(backward.on_holders(recorded, layout))
        exits = [value for value, edge in zip(body.outputs, edges, strict=True) if edge]
        inputs = {edge: value for value, edge in step.starts.items()}
        given = dict(zip([*exits, *bases], graph.inputs, strict=True))
        found = dict(zip([inputs[part.entries[i]] for i in recorded.entries], graph.outputs, strict=True))
        self.backward = BackwardLoop(steps, body, graph, given, found)

        reaches = [self.backward.reached({i}, len(flags)) for i, has in enumerate(self.has_history) if has]
        carries = [reach.intersection(self.backward.carries) for reach in reaches]
        need(all(a & b for a, b in itertools.combinations(carries, 2)), "its outputs are independent")
        tensors = [i for i, value in enumerate(body.inputs) if value.spec]
        # For each argument that needs a gradient, the number of the node's edge to it.
        self.edges = {position: edge for edge, position in enumerate(tensors) if needs_grad[position]}

    def __call__(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        if length < self.min_length or _torch.saved_tensor_hooks_active():
            return self.steps.replay(length, *args)
        return _apply((self, length, [_autograd.history_of(args[i]) for i in self.edges]), *args)

    def native_gradients(self, length: int, tangents: Sequence[Any], saved: Saved) -> dict[int, Any] | None:
        """None if the native loop would not do what eager does."""
        live = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        if any(t.layout is not torch.strided or _torch.is_wrapper(t) for t in live.values()):
            return None
        reached = self.backward.reached(set(live), length)
        if not reached:
            return {}
        count, first = len(self.unrolled.bases), -1 if self.steps.reverse else 0
        # Eager saves the first carry itself, and so sees a later write through `.data` or NumPy.
        for stack, start in zip(self._carry_stacks, saved.holders[count:], strict=True):
            saved.holders[stack].data[first] = start
        with _torch.without_autocast():
            grads = self.backward(length, tangents, saved.holders[:count])
        # Zeros stood in for the outputs without a gradient. Eager skips them, and 0 * inf would show it.
        if len(live) < sum(self.has_history) and math.isnan(sum(g.sum().item() for g in grads.values())):
            return None
        return {i: grad for i, grad in grads.items() if i in reached}


class ScanFunction(torch.autograd.Function):
    """`call` is (the loop, its length, the histories of the arguments that need a gradient)."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *args: Any) -> Any:
        loop, length, histories = call
        results = loop.forward(length, *args)
        everything = *args, *results
        ctx.loop, ctx.length, ctx.graph = loop, length, None
        ctx.passes = []  # the native ones that eager would have freed a part of the loop in
        ctx.saved = Saved([everything[i] for i in loop.holders], loop.single_use, histories)
        ctx.set_materialize_grads(False)
        if not all(loop.has_history):
            ctx.mark_non_differentiable(
                *[r for r, has in zip(results, loop.has_history, strict=False) if not has]
            )
        return results[: len(loop.has_history)]

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        loop, length, saved = ctx.loop, ctx.length, ctx.saved
        if loop.single_use and not saved.pending:
            raise freed_error()
        wanted = list(loop.edges)
        if not _autograd.visits_everything():
            wanted = [position for position, edge in loop.edges.items() if is_wanted(ctx, edge)]
        this = Pass([i for i, tangent in enumerate(tangents) if tangent is not None], wanted)
        keep, create, grads = _autograd.keeps_graph(), torch.is_grad_enabled(), None
        if not (create or ctx.graph or ctx.passes or _autograd.is_observed() or saved.changed()):
            grads = loop.native_gradients(length, tangents, saved)
        if grads is None:
            if ctx.graph is None:
                histories = dict(zip(loop.edges, saved.histories, strict=True))
                ctx.graph = loop.unrolled.graph(length, saved, histories, ctx.passes)
            grads = ctx.graph.gradients(this, tangents, keep, create)
        elif loop.single_use and not keep and len(wanted) < len(loop.edges):
            ctx.passes.append(this)
        elif loop.single_use and not keep:
            saved.free(loop.single_use)
        if ctx.graph:  # from now on its nodes keep, check and free what was saved
            saved.holders, saved.histories = (), []
        return None, *[grads.get(i) if needed else None for i, needed in enumerate(loop.needs_grad)]


_apply = _autograd.direct_apply(ScanFunction)
