"""Gets backward graphs by recording torch's own autograd, on tensors of zeros."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch, effects, ir, passes
from ..backends.native.builder import need
from ..guards import Place
from ..ir import Graph, Mode, Node, Value
from ..spec import TensorSpec, contiguous_strides, extent, significant_strides
from ..trace.operators import Operators
from .pieces import NONE, Label, Pieces, Walk, is_view, run, tracked_writes
from .sums import merge_product_sums

MAX_BYTES = 256 << 20  # of all tensors; beyond it torch's overhead no longer matters
MAX_NODES = 30_000
MAX_RECURRENT_STEPS = 256  # torch's recurrent layers are recorded step by step
NO_GRAD = Mode(grad=False, inference=False)


@dataclasses.dataclass
class Backward:
    """One piece. `graph` takes the gradients of `exits`, then `saved`, to the gradients of `entries`."""

    label: Label
    exits: list[Value]  # roots of the original graph
    entries: list[Value]
    saved: list[Value]  # values of the forward graph
    graph: Graph


@dataclasses.dataclass
class Joint:
    pieces: Pieces
    forward: list[Node]  # untracked; it has the original graph's inputs
    backwards: list[Backward]
    renamed: dict[Value, Value]  # the forward value for each original output and exit
    differentiable: set[Value]  # original roots


def _check(pieces: Pieces) -> None:
    graph = pieces.graph
    need(not graph.verbatim and graph.mode == Mode(True, False), "it is not a plain graph under grad mode")
    specs = [
        v.spec for v in (*graph.inputs, *(v for n in graph.nodes for v in n.outputs if v.base is v)) if v.spec
    ]
    need(all(spec.device.type == "cpu" for spec in specs), "it does not run on the CPU")
    need(sum(spec.nbytes for spec in specs) <= MAX_BYTES and len(graph.nodes) <= MAX_NODES, "it is large")
    written = {value.base for node in graph.nodes for value in node.writes}.intersection(graph.inputs)
    for node in graph.nodes:
        need(not node.mode.inference, "part of it runs in inference mode")
        need(all(v.offset is not None for v in node.outputs), f"where {node.name} looks depends on data")
        reads = written.intersection(v.base for v in node.inputs).difference(v.base for v in node.writes)
        need(not reads or is_view(node), "it reads an input that it also changes")
        if pieces.labels.get(node):
            is_aten = isinstance(node.op, _torch.Operator) and _torch.signature(node.op).is_aten
            need(is_aten, f"{node.name} has a backward pass of its own")
            need(not node.unsure, f"the shape of {node.name} may depend on values")
            need(all(v.spec for v in node.inputs), f"{node.name} takes a float that varies")
            if _torch.signature(node.op).name in _torch.RECURRENT:
                named = _torch.bind(node.op, node.args, node.kwargs)
                steps = named["input"].spec.shape[named["batch_first"]] * named["num_layers"]
                need(steps * (1 + named["bidirectional"]) <= MAX_RECURRENT_STEPS, "its sequence is long")


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Leave no mark on the random stream."""
    restore = effects.checkpoint((), (torch.default_generator,))
    try:
        with _torch.outside_transforms(), torch.enable_grad():
            yield
    finally:
        restore()


class _Recorder:
    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self.operators = Operators(lambda: self.place, self.errors.append)
        self.place: Place | None = None

    def stand_in(self, value: Value) -> Any:
        if value.spec is None:
            return value
        spec, self.operators.recording = value.spec, False
        tensor = torch.zeros(extent(spec.shape, spec.strides), dtype=spec.dtype, device="cpu")
        tensor = _torch.reinterpret(tensor, spec.shape, spec.strides, 0).requires_grad_(spec.requires_grad)
        self.operators.recording = True
        self.operators.bind(tensor, value)
        return tensor

    def value(self, obj: Any) -> Value:
        return obj if type(obj) is Value else self.operators.value(obj)

    def run(self, node: Node, fetch: Callable[[Value], Any]) -> Any:
        self.place = node.place
        if node.op is ir.data_of:  # the dispatcher would take it for `detach`
            source, self.operators.recording = fetch(node.args[0]), False
            result, self.operators.recording = source.data, True
            self.operators.nodes.append(node.copy({node.args[0]: self.value(source)}))
            self.operators.bind(result, self.operators.nodes[-1].results)
            return result
        had_mkldnn = torch.backends.mkldnn.enabled
        try:
            if node.op is torch.ops.aten.lstm.input:  # oneDNN would make it one opaque operator
                _torch.set_mkldnn_enabled(False)
            result = run(node, fetch)
        finally:
            _torch.set_mkldnn_enabled(had_mkldnn)
        for value, tensor in ir.pair_results(node.results, result):
            strides = (significant_strides(tensor.shape, s) for s in (tensor.stride(), value.tensor.strides))
            need(next(strides) == next(strides), f"{node.name} lays out its result in more than one way")
        return result

    def copy(self, node: Node, fetch: Callable[[Value], Any]) -> Any:
        """Take a node that autograd does not see as it is, without running it."""
        self.place = node.place
        copy = node.copy({value: self.value(fetch(value)) for value in node.inputs})
        self.operators.nodes.append(copy)
        # So that autograd objects, as it would in eager, if it has saved one of them.
        _torch.increment_version([fetch(value) for value in tracked_writes(node)])
        return ir.substitute(copy.results, self.stand_in)

    def take(self) -> list[Node]:
        if self.errors:
            raise self.errors[0]
        nodes = [dataclasses.replace(node, mode=NO_GRAD, tracked=False) for node in self.operators.nodes]
        self.operators.nodes.clear()
        need(not self.operators.verbatim, "it has sparse tensors, or reshapes tensors in place")
        need(len(nodes) <= MAX_NODES, "it is large")
        return nodes


def _leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_()


def record(graph: Graph, whole: bool = False) -> Joint:
    pieces, recorder = Pieces(graph, whole), _Recorder()
    _check(pieces)
    with _unobserved():
        recorder.operators.install()
        try:
            inputs = [recorder.stand_in(value) for value in graph.inputs]
            walk = Walk(pieces, inputs, _leaf, recorder.run, recorder.copy)
            exits = {label: walk.exits(label) for label in walk.order()}
            wanted = [*graph.outputs, *(value for values in exits.values() for value in values)]
            renamed = {value: recorder.value(walk.fetch(value, NONE)) for value in wanted}
            forward, recorder.place = recorder.take(), None
            checks = sum(node.op is ir.expect for node in forward)
            need(
                checks == sum(node.op is ir.expect for node in graph.nodes), "an operator reads tensor values"
            )
            backwards = [
                _backward(recorder, walk, label, values) for label, values in exits.items() if values
            ]
        finally:
            recorder.operators.uninstall()
    differentiable = {
        value for value, tensor in walk.roots.items() if getattr(tensor, "requires_grad", False)
    }
    return Joint(pieces, forward, backwards, renamed, differentiable)


def gradient_spec(spec: TensorSpec) -> TensorSpec:
    return spec._replace(type=torch.Tensor, strides=contiguous_strides(spec.shape), requires_grad=False)


def _backward(recorder: _Recorder, walk: Walk, label: Label, exits: list[Value]) -> Backward:
    tangents = [Value(gradient_spec(value.tensor)) for value in exits]
    entries = walk.entries[label]
    found = _torch.gradients(
        [walk.roots[v] for v in exits], list(entries.values()), list(map(recorder.stand_in, tangents))
    )
    outputs = {
        value: recorder.value(grad) for value, grad in zip(entries, found, strict=True) if grad is not None
    }
    need(outputs, "an output has no gradient")
    graph = passes.drop_unused(Graph([], recorder.take(), list(outputs.values()), NO_GRAD, autocast=True))
    need(
        not any(node.unsure or node.op is ir.expect or node.draws for node in graph.nodes), "it reads values"
    )
    graph = merge_product_sums(graph)
    made = {*tangents, *(value for node in graph.nodes for value in node.outputs)}
    used = [*(value for node in graph.nodes for value in node.inputs), *graph.outputs]
    saved = [value for value in dict.fromkeys(used) if value not in made]
    need(made.issuperset(v.base for node in graph.nodes for v in node.writes), "it changes a saved tensor")
    graph.inputs = tangents + saved
    return Backward(label, exits, list(outputs), saved, graph)


def rebased(graph: Graph, kept: int, holders: dict[Value, tuple[Value, int]]) -> Graph:
    """A copy of a backward graph that takes its saved values as views of other tensors.

    The first `kept` inputs stay. `holders` gives each later one the tensor that holds it, and where.
    """
    inputs = {holder: Value(holder.spec) for holder, _ in holders.values()}
    new = {value: Value(value.spec) for value in graph.inputs}
    nodes = []
    for value, (holder, offset) in holders.items():
        new[value].view_of(inputs[holder], offset)
        args = inputs[holder], value.tensor.shape, value.tensor.strides, offset
        nodes.append(Node(_torch.reinterpret, args, results=new[value], mode=NO_GRAD))
    nodes += [node.copy(new) for node in graph.nodes]
    inputs_in_order = [*(new[value] for value in graph.inputs[:kept]), *inputs.values()]
    return dataclasses.replace(
        graph, inputs=inputs_in_order, nodes=nodes, outputs=[new[v] for v in graph.outputs]
    )
