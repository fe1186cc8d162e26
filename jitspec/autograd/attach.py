"""Rewrites a trace so that autograd does not see its graph, and its epilogue gives the results history."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from ..backends import Backend, CompiledProgram
from ..core import ir, passes, sizes
from ..core.ir import Graph, Node, Trace, Value, need
from ..core.tensor_spec import TensorSpec
from ..host import torch_autograd, torch_private
from . import backward, function
from .backward import BackwardGraph
from .compiled_part import CompiledPart
from .concrete import ConcreteTapes
from .holders import Holders, Keeping
from .partition import Part, edges_from, partition
from .recorder import NO_GRAD
from .saved import NotePass, SavedLayout
from .tangents import without_gaps
from .tape import Edge, FindLoop, LoopCall, Tape, record


def differentiable(
    trace: Trace, backend: Backend, find_loop: FindLoop, note_second_order: NotePass
) -> tuple[Trace, list[CompiledProgram]]:
    """The new trace, and the backward program of each autograd node that it attaches."""
    tape = record(trace.graph, find_loop)
    with sizes.Conditions(tape.conditions) as found:
        forward, programs = _differentiable(trace, tape, backend, find_loop, note_second_order)
    if tape.is_general:
        # A call whose backward pass could not be native is better off replayed from the start.
        loops = [
            call.loop.backward.loop.program for call in tape.loops.values()
        ]  # with variables of their own
        own = [program for program in programs if not any(program is loop for loop in loops)]
        needed = [c for program in own for c in (*program.graph.conditions, *program.conditions)]
        forward.graph.conditions = tuple(dict.fromkeys((*tape.conditions, *found.added, *needed)))
    return forward, programs


def _differentiable(
    trace: Trace, tape: Tape, backend: Backend, find_loop: FindLoop, note_second_order: NotePass
) -> tuple[Trace, list[CompiledProgram]]:
    graph = trace.graph
    concrete = ConcreteTapes(graph, tape, find_loop) if tape.is_symbolic else None
    results = _Results(tape, graph.inputs)
    starts = {*tape.starts.values(), *results.views}
    parts = _oldest_first(partition(results.ends, starts, tape.layers, tape.loops), results)
    tape.check([node for part in parts for node in part.nodes])
    need(all(part.inputs for part in parts), "a result's only history is a view taken under no_grad")
    recordings = _record_all(tape, [part for part in parts if part.nodes[0] not in tape.loops])
    saved = [recorded.saved for _, recorded in recordings.values()]
    holders = Holders(tape, graph.inputs, results.computed, saved)
    epilogue, programs = _Epilogue(tape, results, parts), []
    epilogue.nodes += [Node(torch_private.TensorBase.detach_, (value,)) for value in graph.detached]
    epilogue.nodes += [Node(torch_private.TensorBase.requires_grad_, (value,)) for value in graph.flagged]
    for part in parts:
        if call := tape.loops.get(part.nodes[0]):
            tape.check_saved(call.saved)
            layout = SavedLayout(tape, backend, {})
            epilogue.attach_loop(part, call, layout, holders.place(part, call.saved, layout))
            programs.append(call.loop.backward.loop.program)
        else:
            tangents, recorded = recordings[part]
            layout = SavedLayout(tape, backend, recorded.saved_by, concrete=concrete)
            layout.note_second_order = note_second_order
            kept = holders.place(part, recorded.saved, layout)
            compiled = CompiledPart(part, layout)
            programs.append(compiled.everything.compile(tangents, recorded))
            epilogue.attach_part(compiled, kept)
    epilogue.take_views()
    final = {old: epilogue.final(new) for old, new in zip(graph.outputs, tape.outputs, strict=True)}
    for node in trace.epilogue:
        args, kwargs = ir.substitute((node.args, node.kwargs), lambda value: final.get(value, value))
        epilogue.nodes.append(dataclasses.replace(node, args=args, kwargs=kwargs))
    nodes = [
        *_sibling_checks(graph, results),
        *tape.untracked_nodes(),
        *holders.packing(),
        *epilogue.integers.values(),
    ]
    numbers = [*(node.results for node in epilogue.integers.values()), *tape.floats.values()]
    outputs = list(
        dict.fromkeys([*holders.outputs, *(value for value in numbers if value not in graph.inputs)])
    )
    forward = dataclasses.replace(
        graph, nodes=nodes, outputs=outputs, verbatim=False, detached=(), flagged=()
    )
    forward = passes.drop_unused(forward)
    result = ir.substitute(trace.result, lambda value: final.get(value, value))
    return dataclasses.replace(trace, graph=forward, epilogue=epilogue.nodes, result=result), programs


def _sibling_checks(graph: Graph, results: _Results) -> list[Node]:
    """A write into one view gives history to all the views of its base, which the tape could not know of."""
    others = [value for value in graph.inputs if value.spec and not value.spec.requires_grad]
    pairs = [(value, [other for other in others if other is not value]) for value in results.changed_inputs]
    return [Node(ir.expect_no_sibling, pair, mode=graph.mode, may_fail=True) for pair in pairs if pair[1]]


def _oldest_first(parts: list[Part], results: _Results) -> list[Part]:
    """The engine runs the newest node first, and a sum of gradients is laid out like its first term."""
    orders: dict[Edge, int] = {}
    for part in parts:
        sources = [results.bases.get(edge, edge) for edge in part.inputs]
        order = max([_newest(part), *(orders.get(edge, 0) for edge in sources)])
        orders.update(dict.fromkeys(part.outputs, order))
    return sorted(parts, key=lambda part: orders[part.outputs[0]])


def _creation_order(edge: Edge) -> int:
    return torch_autograd.creation_order(edge.node)


def _newest(part: Part) -> int:
    return max(map(torch_autograd.creation_order, part.nodes))


def _record_all(tape: Tape, parts: list[Part]) -> dict[Part, tuple[list[TensorSpec], BackwardGraph]]:
    """Each part's likeliest tangents and its graph for them: contiguous, or as the next part makes them."""
    made: dict[Edge, TensorSpec] = {}
    found = {}
    for part in reversed(parts):
        known = made if part.is_inner else {}
        tangents = [_likeliest(tape, edge, known.get(edge)) for edge in part.outputs]
        recorded = backward.record(tape, part, tangents)
        for index, gradient in zip(recorded.reached, recorded.graph.outputs, strict=True):
            made.setdefault(part.inputs[index], gradient.tensor)
        found[part] = tangents, recorded
    return found


def _likeliest(tape: Tape, edge: Edge, made: TensorSpec | None) -> TensorSpec:
    if made is None:
        return backward.tangent_spec(edge)
    return without_gaps(made, backward.tangent_spec(edge)) if tape.is_general else made


class _Results:
    """The tensors that the caller can see, by how each gets its history.

    `ends` get it from a part. `views` are taken again from those or from inputs, so that autograd knows
    them as views. `computed` are all that the forward graph has to return.
    """

    def __init__(self, tape: Tape, inputs: list[Value]) -> None:
        self.ends: dict[Edge, Value] = {}
        self.views: dict[Edge, Value] = {}
        self.bases: dict[Edge, Any] = {}  # the edge of each view's base
        self.computed: list[Value] = []
        sharers = collections.Counter(value.base for value in (*inputs, *tape.outputs))
        for value in tape.outputs:
            history, needed = tape.histories.get(value), value
            if history and history.edge and history.view_of and sharers[value.base] > 1:
                needed = history.view_of
                self.views[history.edge] = value
                self.bases[history.edge] = tape.histories[needed].edge
            if needed not in inputs:
                self.computed.append(needed)
        for value in (*self.computed, *inputs):
            history = tape.histories.get(value)
            if history and history.edge and history.edge != tape.starts.get(value):
                self.ends[history.edge] = value
        self.changed_inputs = [value for value in inputs if value in self.ends.values()]


class _Epilogue:
    def __init__(self, tape: Tape, results: _Results, parts: list[Part]) -> None:
        self.tape, self.results = tape, results
        self.nodes: list[Node] = []
        self.integers: dict[int, Node] = {}  # of the forward graph, for each size that these nodes take
        self._variables = (*(variable.size for variable in tape.variables), *tape.floats.values())
        self._tensors: dict[Edge, Value] = {edge: value for value, edge in tape.starts.items()}
        self._histories: dict[Edge, Value] = {}
        self._final: dict[Value, Value] = {}  # the tensor with history for a value of the forward graph
        self._makers = {value: node for node in tape.nodes for value in node.outputs}
        self._views_to_take = sorted(results.views, key=_creation_order, reverse=True)  # the oldest last
        self._keep_replaced_histories(parts)

    def _keep_replaced_histories(self, parts: list[Part]) -> None:
        """A part may need the history that an input had before an earlier part gave it a new one."""
        tape = self.tape
        replaced: set[Edge] = set()
        for part in parts:
            for edge in replaced.intersection(part.inputs):
                self._tensors[edge] = self._history(edge)
            replaced.difference_update(part.inputs)
            changed = [v for v in self.results.changed_inputs if tape.histories[v].edge in part.outputs]
            replaced.update(tape.starts[value] for value in changed if value in tape.starts)

    def _emit(self, op: Any, *args: Any, spec: TensorSpec | None = None) -> Value:
        self._append(Node(op, args, results=Value(spec)))
        return self.nodes[-1].results

    def _append(self, node: Node) -> None:
        if self._variables:
            node.args, node.kwargs = sizes.map_sizes((node.args, node.kwargs), self._integer)
        self.nodes.append(node)

    def _integer(self, size: int) -> Value:
        if size not in self.integers:
            self.integers[size] = Node(ir.integer, (size,), results=Value(), mode=NO_GRAD)
        return self.integers[size].results

    def attach_part(self, compiled: CompiledPart, kept: list[Keeping]) -> None:
        part = compiled.part
        self.take_views(_newest(part))
        late_writes = [(index, value) for index, k in enumerate(kept) for value in k.late_writes]
        holders, inputs = self._holders(kept), tuple(map(self._input, part.inputs))
        histories = tuple(self._history(part.inputs[index]) for index in compiled.history_inputs)
        kept_by_call = holders, inputs, histories, tuple(late_writes), self._variables
        self._attach(function.attach, compiled, part.outputs, *kept_by_call)

    def attach_loop(self, part: Part, call: LoopCall, layout: SavedLayout, kept: list[Keeping]) -> None:
        (node,) = part.nodes
        self.take_views(_newest(part))
        holders = self._holders(kept)
        unpacked = tuple(self._emit(layout.unpack, holders, index, self._variables) for index in call.saved)
        own = [kept[layout.locations[index].holder] for index in call.saved]
        late_writes = [(index, value) for index, k in enumerate(own) for value in k.late_writes]
        outputs = [Edge(node, number) for number in range(len(call.loop.outputs))]
        inputs, histories = (tuple(map(get, edges_from(node))) for get in (self._input, self._history))
        kept_by_call = unpacked, inputs, histories, tuple(late_writes), call.variables
        self._attach(call.loop.attach, call.length, outputs, *kept_by_call)

    def _input(self, edge: Edge) -> Value:
        return self._tensors.get(edge) or self.final(self.results.views[edge])

    def _history(self, edge: Edge) -> Value:
        """A tensor that keeps an edge for a second derivative, whatever the caller does in the meantime."""
        if edge not in self._histories:
            self._histories[edge] = self._emit(torch_autograd.history_of, self._input(edge))
        return self._histories[edge]

    def _holders(self, kept: list[Keeping]) -> tuple[Value, ...]:
        return tuple(self._emit(k.how, k.value) if k.how else self.final(k.value) for k in kept)

    def _attach(self, attach: Callable[..., Any], first: object, outputs: list[Edge], *rest: Any) -> None:
        """Call `attach(first, the tensors for the outputs, *rest)`."""
        attached = tuple(Value(backward.tangent_spec(edge)) for edge in outputs)
        self._append(Node(attach, (first, tuple(map(self._output, outputs)), *rest), {}, attached))
        for edge, tensor in zip(outputs, attached, strict=True):
            value = self.results.ends.get(edge)
            if value in self.results.changed_inputs:
                self._emit(_take_history, value, tensor)
                tensor = value
            elif value is not None:
                self._final[value] = tensor
            else:  # a placeholder has no data, and the caller cannot reach it
                self._histories[edge] = tensor
            self._tensors[edge] = tensor

    def take_views(self, before: float = math.inf) -> None:
        """Take the views that eager had taken by then, in its order."""
        waiting = self._views_to_take
        while waiting and _creation_order(waiting[-1]) < before:
            if self.results.bases[waiting[-1]] not in self._tensors:
                return
            self.final(self.results.views[waiting.pop()])

    def _output(self, edge: Edge) -> Value:
        value = self.results.ends.get(edge)
        if value is None:
            spec = backward.tangent_spec(edge)  # as `function.placeholder` does, without its Python frame
            return self._emit(torch_private.empty_strided, spec.shape, (0,) * len(spec.shape), spec.dtype)
        # The result of an autograd.Function must be neither an input nor a view, or it cannot be written.
        is_alias = value in self.results.changed_inputs or self.tape.histories[value].view_of
        return self._emit(torch.Tensor.detach, value) if is_alias else value

    def final(self, value: Value) -> Value:
        """The tensor that the caller gets for a value."""
        history = self.tape.histories.get(value)
        if history and history.view_of and history.edge in self.results.views:
            self._take_view(value, history.view_of)
        return self._final.get(value, value)

    def _take_view(self, value: Value, base: Value) -> None:
        if value is base or value in self._final:
            return
        history, spec = self.tape.histories.get(value), value.tensor
        if history and history.is_rebased:  # its gradient then goes straight to the base
            is_alike = spec.dtype is base.tensor.dtype and spec.trait == base.tensor.trait
            need(is_alike, "it returns a complex tensor's view after a write to that tensor")
            offset = (value.offset or 0) - (base.offset or 0)
            args = self.final(base), spec.shape, spec.strides, offset
            self._final[value] = self._emit(_strided_view, *args, spec=spec)
            return
        node = self._makers[value]
        need(node.mode.grad, "it returns a view that was taken under no_grad")
        self._take_view(node.args[0], base)
        self._final.update({output: Value(output.spec) for output in node.outputs})
        args, results = ir.substitute((node.args, node.results), lambda v: self._final.get(v, v))
        self._append(dataclasses.replace(node, args=args, results=results))


def _strided_view(base: torch.Tensor, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _take_history(target: torch.Tensor, source: torch.Tensor) -> None:
    """Tell autograd of a write that kernels have made. The two are the same memory, so nothing is copied."""
    torch_private.set_version(target, (torch_private.version(target) or 1) - 1)  # the write has been counted
    target.copy_(source)
