"""A scan as one autograd node. Its forward loop stacks what the step's autograd nodes save."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...backends import Backend
from ...backends.loop import CompiledLoop
from ...core import passes
from ...core.ir import Graph, Scan, need
from ...host import torch_autograd, torch_private
from .. import backward, tape
from ..function import is_wanted, save
from ..partition import whole
from ..recorder import NO_GRAD
from ..saved import Layout, Location, Saved, freed_error
from ..sums import merge_product_sums
from .gradients import BackwardLoop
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
    def __init__(
        self, scan: Scan, needs_grad: tuple[bool, ...], backend: Backend, replay: Callable[..., Any]
    ) -> None:
        self.scan, self._replay = scan, replay
        carried, flags, self.min_length = scan.carried, list(needs_grad), 1
        while True:  # a gradient may take several steps to reach every part of the carry
            body = _with_gradients(scan.body, flags)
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
        self.single_use = frozenset(filter(torch_autograd.runs_only_once, part.nodes))

        # Each saved tensor is held by its base. The forward loop stacks the bases that it does not get.
        saved = {index: step.saved[index].value for index in recorded.saved}
        captured = body.inputs[scan.first_captured :]
        bases = list(dict.fromkeys(value.base for value in saved.values()))
        bases = [base for base in bases if base not in captured] + [v for v in captured if v in bases]
        stacked = [base for base in bases if base not in body.inputs[carried:]]
        locations = {index: Location(bases.index(v.base), v.offset or 0) for index, v in saved.items()}
        layout = Layout(
            step, backend, recorded.saved_by, [backward.untracked(b.tensor) for b in bases], locations
        )
        outputs = step.outputs + stacked
        forward = dataclasses.replace(body, nodes=step.untracked_nodes(), outputs=outputs, mode=NO_GRAD)
        self.forward = CompiledLoop(dataclasses.replace(scan, body=passes.optimise(forward)), backend)
        self.unrolled = Unrolled(scan, body.inputs, layout, bases)
        # The holders' positions among the arguments and results. Eager would also check the first carry.
        positions = {value: i for i, value in enumerate([*body.inputs, *body.outputs, *stacked])}
        self.holders = [positions[base] for base in bases] + self.unrolled.saved_carry
        saved_whole = {value for value in saved.values() if value in captured}
        self._viewed = [i for i, b in enumerate(bases) if b not in stacked and b not in saved_whole]
        self._carry_stacks = [bases.index(body.inputs[i]) for i in self.unrolled.saved_carry]

        graph = merge_product_sums(backward.on_holders(recorded, layout))
        exits = [value for value, edge in zip(body.outputs, edges, strict=True) if edge]
        inputs = {edge: value for value, edge in step.starts.items()}
        given = dict(zip([*exits, *bases], graph.inputs, strict=True))
        found = dict(zip([inputs[part.entries[i]] for i in recorded.entries], graph.outputs, strict=True))
        self.backward = BackwardLoop(scan, body, graph, given, found, backend)

        reaches = [self.backward.reached({i}, len(flags)) for i, has in enumerate(self.has_history) if has]
        carries = [reach.intersection(self.backward.carries) for reach in reaches]
        need(all(a & b for a, b in itertools.combinations(carries, 2)), "its outputs are independent")
        # A later pass from any result meets what an earlier one freed, if the carry saves anything.
        carry = whole(list(filter(None, edges[:carried])), set(step.starts.values()))
        self._carry_saves = not self.single_use.isdisjoint(carry.nodes)
        # The positions of the arguments and of the results that the autograd node stands between.
        self.entries = [position for position, needed in enumerate(needs_grad) if needed]
        self.exits = [position for position, has in enumerate(self.has_history) if has]

    def __call__(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        if length < self.min_length or torch_private.saved_tensor_hooks_active():
            return self._replay(length, *args)
        with torch.set_grad_enabled(False):
            results = self.forward(length, *args)
        everything = *args, *results
        exits, entries = tuple([results[i] for i in self.exits]), [args[i] for i in self.entries]
        self.attach(length, exits, [everything[i] for i in self.holders], entries)
        return results[: len(self.has_history)]

    def attach(
        self,
        length: int,
        exits: tuple[torch.Tensor, ...],
        holders: Sequence[torch.Tensor],
        entries: Sequence[torch.Tensor],
        late_writes: Sequence[tuple[int, torch.Tensor]] = (),
    ) -> tuple[torch.Tensor, ...]:
        """Give history to `exits`, which the forward loop has computed."""
        holders = list(holders)
        for index in self._viewed:  # eager saves views of these, which outlive a change of the tensor itself
            holders[index] = holders[index].detach()
        saved = save(holders, self.single_use, entries, late_writes)
        return _apply((self, length, exits, saved), *entries)

    def frees_all(self, done: Pass) -> bool:
        """Whether every later pass would raise in eager, or at least have no use for what was saved."""
        return len(done.arguments) == len(self.entries) and (self._carry_saves or done.results == self.exits)

    def native_gradients(self, length: int, tangents: Sequence[Any], saved: Saved) -> dict[int, Any] | None:
        """None if the native loop would not do what eager does."""
        live = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        if any(t.layout is not torch.strided or torch_private.is_wrapper(t) for t in live.values()):
            return None
        reached = self.backward.reached(set(live), length)
        if not reached:
            return {}
        count, first = len(self.unrolled.bases), -1 if self.scan.reverse else 0
        # Eager saves the first carry itself, and so sees a later write through `.data` or NumPy.
        for stack, start in zip(self._carry_stacks, saved.holders[count:], strict=True):
            saved.holders[stack].data[first] = start
        with torch_private.without_autocast():
            grads = self.backward(length, tangents, self.unrolled.in_recorded_layout(saved.holders)[:count])
        # Zeros stood in for the outputs without a gradient. Eager skips them, and 0 * inf would show it.
        if len(live) < sum(self.has_history) and math.isnan(sum(g.sum().item() for g in grads.values())):
            return None
        return {i: grad for i, grad in grads.items() if i in reached}


class ScanFunction(torch.autograd.Function):
    """`call` is (the loop, its length, the results that get history, saved)."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *entries: torch.Tensor) -> Any:
        ctx.loop, ctx.length, exits, ctx.saved = call
        ctx.graph = None  # the unrolled one, once a pass has needed it
        ctx.passes = []  # the native ones that eager would have freed a part of the loop in
        ctx.set_materialize_grads(False)
        return exits

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        loop, length, saved = ctx.loop, ctx.length, ctx.saved
        if loop.single_use and not saved.pending:
            raise freed_error()
        tangents = [None] * len(loop.has_history)
        for position, tangent in zip(loop.exits, given, strict=True):
            tangents[position] = tangent
        wanted = loop.entries
        if not torch_autograd.visits_everything():
            edges = ctx.next_functions
            wanted = [position for edge, position in enumerate(loop.entries) if is_wanted(*edges[edge])]
        this = Pass([i for i, tangent in enumerate(tangents) if tangent is not None], wanted)
        keep, create, grads = torch_autograd.keeps_graph(), torch.is_grad_enabled(), None
        if not (create or ctx.graph or ctx.passes or torch_autograd.is_observed() or saved.changed()):
            grads = loop.native_gradients(length, tangents, saved)
        if grads is None:
            if ctx.graph is None:
                histories = dict(zip(loop.entries, saved.histories, strict=True))
                ctx.graph = loop.unrolled.graph(length, saved, histories, ctx.passes)
            grads = ctx.graph.gradients(this, tangents, keep, create)
        elif loop.single_use and not keep and not loop.frees_all(this):
            ctx.passes.append(this)
        elif loop.single_use and not keep:
            saved.free(loop.single_use)
        if ctx.graph:  # from now on its nodes keep, check and free what was saved
            saved.holders, saved.histories = (), []
        return None, *map(grads.get, loop.entries)


_apply = torch_autograd.direct_apply(ScanFunction)
