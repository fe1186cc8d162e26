"""A scan as one autograd node. Its forward loop stacks what the step's autograd nodes save."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...backends import Backend
from ...backends.loop import CompiledLoop
from ...core import general, ir, passes
from ...core.ir import Graph, Scan, need
from ...host import torch_autograd, torch_private
from .. import backward
from ..backward import BackwardGraph
from ..function import is_wanted, save
from ..partition import Part, whole
from ..recorder import NO_GRAD
from ..saved import SavedTensors, freed_error
from ..tape import Tape, linked, record
from .gradients import BackwardLoop, StepGradients
from .holders import LoopHolders
from .unrolled import BackwardPass, Unroller


def _with_gradients(body: Graph, needs_grad: Sequence[bool]) -> Graph:
    """A copy of the body in which exactly these inputs need a gradient. The step did not look at that."""
    graph = body.copy()
    for value, needed in zip(graph.inputs, needs_grad, strict=True):
        value.spec = value.spec and value.spec._replace(requires_grad=needed)
    for node in graph.nodes:  # the tape asks autograd about operators, and believes this of other calls
        node.tracked |= node.mode.grad and any(value.spec for value in node.inputs)
    return graph


def _settled(scan: Scan, needs_grad: Sequence[bool]) -> tuple[Scan, Tape, int]:
    """The scan and its step's tape once the need for gradients has spread through the carry.

    Also returns how many steps that takes.
    """
    carry, others = list(needs_grad[: scan.carried]), needs_grad[scan.carried :]
    for steps in itertools.count(1):
        body = _with_gradients(scan.body, [*carry, *others])
        tape = record(body)
        new = [edge is not None for edge in tape.output_edges[: scan.carried]]
        keeps_all = all(now or not before for before, now in zip(carry, new, strict=True))
        need(keeps_all, "part of its carry needs a gradient only at times")
        if new == carry:
            return dataclasses.replace(scan, body=body), tape, steps
        carry = new
    raise AssertionError  # each round adds to the carry


class DifferentiableLoop:
    """`inputs` and `outputs` are the positions of the arguments and results that have gradients."""

    def __init__(
        self, scan: Scan, needs_grad: tuple[bool, ...], backend: Backend, replay: Callable[..., Any]
    ) -> None:
        self._replay = replay
        scan, tape, self.min_length = _settled(scan, needs_grad)
        need(
            len(tape.conditions) == len(scan.body.conditions), "autograd handles its step differently by size"
        )
        need(not tape.floats, "its step takes a float that varies")
        self._fields = [(position, field) for _, position, field in general.scan_fields(scan)]
        edges, starts = tape.output_edges, set(tape.starts.values())
        self.inputs = [position for position, needed in enumerate(needs_grad) if needed]
        self.outputs = [position for position, edge in enumerate(edges) if edge]
        self._result_count = len(edges)

        part = whole(list(filter(None, edges)), starts)
        tape.check(part.nodes)
        tangents = list(map(backward.tangent_spec, part.outputs))
        # The step's backward graph, for the dtype of the autocast that a pass runs under, or for None.
        self._record = functools.cache(functools.partial(backward.record, tape, part, tangents))
        recorded = self._record(None)
        need(not recorded.depends_on_values, "it reads values")
        self.single_use = frozenset(filter(torch_autograd.runs_only_once, part.nodes))
        carry = whole(list(filter(None, edges[: scan.carried])), starts)
        self._carry_saves = not self.single_use.isdisjoint(carry.nodes)

        self.holders = LoopHolders(scan, tape, recorded, backend)
        results = tape.outputs + self.holders.stacked
        body = dataclasses.replace(scan.body, nodes=tape.untracked_nodes(), outputs=results, mode=NO_GRAD)
        self.forward = CompiledLoop(dataclasses.replace(scan, body=passes.optimise(body)), backend)
        self.backward = BackwardLoop(scan, self._step_gradients(scan, tape, part, recorded), backend)
        self.unroller = Unroller(scan, self.holders)
        reached = [self.backward.reached(frozenset([i]), len(needs_grad)) for i in self.outputs]
        self._require_one_carry(reached)
        # Indices into `inputs`, of those that some output does not depend on, such as a readout's weights.
        self._partly_used = [n for n, i in enumerate(self.inputs) if not all(i in each for each in reached)]

    def _step_gradients(self, scan: Scan, tape: Tape, part: Part, recorded: BackwardGraph) -> StepGradients:
        graph = backward.on_holders(recorded, self.holders.layout)
        tensors = graph.inputs[len(tape.variables) :]
        tangents, saved = tensors[: len(self.outputs)], tensors[len(self.outputs) :]
        position = {edge: scan.body.inputs.index(value) for value, edge in tape.starts.items()}
        reached = [position[part.inputs[index]] for index in recorded.reached]
        return StepGradients(
            graph,
            tangents=dict(zip(self.outputs, tangents, strict=True)),
            saved_rows=saved[: self.holders.row_count],
            saved_whole=saved[self.holders.row_count :],
            gradients=dict(zip(reached, graph.outputs, strict=True)),
        )

    def _require_one_carry(self, reached: list[frozenset[int]]) -> None:
        """One node makes each result depend on every argument, which two separate recurrences do not."""
        carries = [inputs.intersection(self.backward.carry) for inputs in reached]
        need(all(a & b for a, b in itertools.combinations(carries, 2)), "its outputs are independent")

    def __call__(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        if length < self.min_length or torch_private.saved_tensor_hooks_active():
            return self._replay(length, *args)
        with torch.set_grad_enabled(False):
            results = self.forward(length, *args)
        everything = *args, *results
        holders = [everything[position] for position in self.holders.positions]
        outputs, inputs = tuple([results[i] for i in self.outputs]), [args[i] for i in self.inputs]
        variables = [field.read(args[position]) for position, field in self._fields]
        histories = list(map(torch_autograd.history_of, inputs))
        self.attach(length, outputs, holders, inputs, histories, (), variables)
        return results[: self._result_count]

    def attach(
        self,
        length: int,
        outputs: tuple[torch.Tensor, ...],
        holders: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        histories: Sequence[torch.Tensor],
        late_writes: Sequence[tuple[int, torch.Tensor]],
        variables: Sequence[int],
    ) -> tuple[torch.Tensor, ...]:
        """Give history to `outputs`, which the forward loop has computed."""
        saved = save(self.holders.kept(holders), self.single_use, histories, late_writes, variables)
        for index in self._partly_used:
            if torch_autograd.has_hooks(inputs[index]):
                return self._attach_steps(length, outputs, saved)
        return _apply((self, length, outputs, saved), *inputs)

    def _attach_steps(
        self, length: int, outputs: tuple[torch.Tensor, ...], saved: SavedTensors
    ) -> tuple[torch.Tensor, ...]:
        """Behind one node, the hooks of an input that a pass does not reach would be called with None."""
        histories = dict(zip(self.inputs, saved.histories, strict=True))
        results = self.unroller.unroll(length, saved, histories, []).results
        return tuple([linked(output, results[i]) for i, output in zip(self.outputs, outputs, strict=True)])

    def frees_all(self, done: BackwardPass) -> bool:
        """Whether in eager every later pass would raise, or have no use for what was saved."""
        wants_all, has_all = len(done.wanted) == len(self.inputs), len(done.given) == len(self.outputs)
        return wants_all and (has_all or self._carry_saves)

    def compiled_gradients(
        self, length: int, tangents: dict[int, torch.Tensor], saved: SavedTensors
    ) -> dict[int, torch.Tensor] | None:
        """None if the compiled loop would not do what eager does."""
        if any(map(torch_private.is_wrapper, tangents.values())):
            return None
        autocast = torch_autograd.autocast_dtype()
        if autocast and len(self._record(autocast).graph.nodes) != len(self._record(None).graph.nodes):
            return None  # it adds casts
        reached = self.backward.reached(frozenset(tangents), length)
        if not reached:
            return {}
        try:
            with torch_private.without_autocast():
                gradients = self.backward(length, tangents, self.holders.for_loop(saved), saved.variables)
        except ir.Diverged:  # its conditions on sizes do not hold
            return None
        # Zeros stood in for the missing tangents. Eager skips those, and 0 * inf would show it.
        if len(tangents) < len(self.outputs) and math.isnan(sum(g.sum().item() for g in gradients.values())):
            return None
        return {position: gradient for position, gradient in gradients.items() if position in reached}


class ScanFunction(torch.autograd.Function):
    """`call` is (the loop, its length, the results that get history, the saved tensors)."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: torch.Tensor) -> Any:
        ctx.loop, ctx.length, outputs, ctx.saved = call
        ctx.unrolled = None  # an autograd node for each step, once a pass has needed that
        ctx.partial_passes = []  # the compiled ones, in which eager would have freed a part of the loop
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        loop = ctx.loop
        if loop.single_use and not ctx.saved.pending:
            raise freed_error()
        tangents = {i: tangent for i, tangent in zip(loop.outputs, given, strict=True) if tangent is not None}
        wanted = loop.inputs
        if not torch_autograd.visits_everything():
            wanted = [i for i, edge in zip(loop.inputs, ctx.next_functions, strict=True) if is_wanted(*edge)]
        this = BackwardPass(list(tangents), wanted)
        gradients = _compiled_pass(ctx, this, tangents)
        if gradients is None:
            gradients = _unrolled_pass(ctx, this, tangents)
        return None, *map(gradients.get, loop.inputs)


_apply = torch_autograd.direct_apply(ScanFunction)


def _compiled_pass(ctx: Any, this: BackwardPass, tangents: dict[int, Any]) -> dict[int, Any] | None:
    loop, saved = ctx.loop, ctx.saved
    is_intact = not (ctx.unrolled or ctx.partial_passes or saved.changed())
    if not is_intact or torch.is_grad_enabled() or torch_autograd.is_observed():
        return None
    gradients = loop.compiled_gradients(ctx.length, tangents, saved)
    if gradients is not None and loop.single_use and not torch_autograd.keeps_graph():
        if loop.frees_all(this):
            saved.free(loop.single_use)
        else:
            ctx.partial_passes.append(this)
    return gradients


def _unrolled_pass(ctx: Any, this: BackwardPass, tangents: dict[int, Any]) -> dict[int, Any]:
    loop, saved = ctx.loop, ctx.saved
    if ctx.unrolled is None:
        histories = dict(zip(loop.inputs, saved.histories, strict=True))
        ctx.unrolled = loop.unroller.unroll(ctx.length, saved, histories, ctx.partial_passes)
        saved.holders, saved.histories = (), []  # from now on its nodes keep, check and free them
    return ctx.unrolled.gradients(this, tangents, torch_autograd.keeps_graph(), torch.is_grad_enabled())
