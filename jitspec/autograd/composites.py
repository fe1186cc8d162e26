"""Opens the composite operators whose C++ cannot show autograd sizes that vary."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..core import general, ir, ops, recurrent, sizes
from ..core.ir import Graph, Node, Scan, Value, need
from ..core.recurrent import Cell, State
from ..core.tensor_spec import significant_strides
from ..host import torch_private
from .builder import contiguous, untracked
from .general_recorder import GeneralRecorder, on_sizes
from .obstacles import blamed_on
from .recorder import Recorder
from .tape import layer_operands, lstm_saves_output, saved_by_layer


def open_composites(graph: Graph) -> Graph:
    if not graph.is_general:
        return graph
    nodes: list[Node] = []
    with sizes.Conditions(graph.conditions) as found:
        for node in graph.nodes:
            with blamed_on(node):
                nodes += _in_place_of(node, graph)
    return dataclasses.replace(graph, nodes=nodes, conditions=(*graph.conditions, *found.added))


def _in_place_of(node: Node, graph: Graph) -> list[Node]:
    is_sized = node.tracked and any(map(general.is_sized, node.inputs))
    if is_sized and torch_private.is_aten(node.op) and ops.of(node.op).gates:
        need(not graph.autocast, f"{node.name} runs under autocast at sizes that vary")
        return [*_opened(node, _recurrent_layer), *_output_check(node, graph)]
    if is_sized and node.op is torch.ops.aten.max_pool1d.default:
        return _opened(node, _max_pool1d)
    return [node]


def _output_check(layer: Node, graph: Graph) -> list[Node]:
    """A scan has no use for its output, but eager's LSTM may have saved it, and raises if it is written."""
    output, recorder = layer.outputs[0], Recorder()
    exposed = (*graph.outputs, *(value for node in graph.nodes for value in node.writes))
    if layer.op is not torch.ops.aten.lstm.input or all(value.base is not output for value in exposed):
        return []
    with torch_private.outside_transforms(), torch.enable_grad():
        operands = ir.substitute((layer.args, layer.kwargs), lambda v: recorder.zeros(v).requires_grad_())
        is_saved = lstm_saves_output(*operands)
    return [Node(saved_by_layer, (output, layer.outputs), mode=layer.mode)] if is_saved else []


def _opened(node: Node, compute: Callable[[GeneralRecorder, Node], list[torch.Tensor]]) -> list[Node]:
    """What `compute` does in the node's place. It ends in the node's own results."""
    recorder = GeneralRecorder()
    recorder.place = node.place
    with recorder.installed(grad=True), on_sizes(node.name):
        for result, value in zip(compute(recorder, node), node.outputs, strict=True):
            found = recorder.value(result.clone()).tensor
            wanted = significant_strides(found.shape, value.tensor.strides)
            is_alike = significant_strides(found.shape, found.strides) == wanted
            need(is_alike, f"{node.name} lays out its result in more than one way")
            recorder.nodes[-1].results = value
    return [dataclasses.replace(part, tracked=True) for part in recorder.take()]


def _max_pool1d(recorder: GeneralRecorder, node: Node) -> list[torch.Tensor]:
    """As `max_pool1d_with_indices` in torch's `Pooling.cpp`."""
    need(not sizes.is_symbolic(node.args), f"the window of {node.name} varies")
    x, kernel, stride, padding, dilation, ceil = torch_private.bind(node.op, node.args, node.kwargs).values()

    def pair(across: int, along: Any) -> tuple[int, int]:
        return across, along if type(along) is int else along[0]

    rows = recorder.stand_in(x).unsqueeze(-2)
    window = pair(1, kernel), pair(1, stride or kernel), pair(0, padding), pair(1, dilation)
    return [torch.max_pool2d(rows, *window, ceil).squeeze(-2)]


def _recurrent_layer(recorder: GeneralRecorder, node: Node) -> list[torch.Tensor]:
    """A scan for each layer and direction, since a tape cannot unroll a length that varies."""
    named = layer_operands(node)
    weights, states = named["params"], ir.values_in(named["hx"])
    need(not any(map(general.is_sized, weights)), f"the weights of {node.name} vary in size")
    work = sizes.hint(states[0].tensor.shape[1]) * math.prod(weights[1].tensor.shape)
    need(work <= recurrent.MAX_STEP_WORK, "its recurrent layer is large")
    run = functools.partial(_direction, recorder, recurrent.CELLS[torch_private.name_of(node.op)])
    x, first, weights = ir.substitute((named["input"], states, weights), recorder.stand_in)
    if node.op is torch.ops.aten.lstm.input:
        x, first = recurrent.lstm_operands(x, first, named["batch_first"])
    x = x.transpose(0, 1) if named["batch_first"] else x
    dropout = named["dropout"] if named["train"] else 0.0
    x, last = recurrent.layers(run, x, first, weights, 1 + named["bidirectional"], dropout)
    return [x.transpose(0, 1) if named["batch_first"] else x, *last]


def _direction(
    recorder: GeneralRecorder, cell: Cell, weights: list[Any], state: State, x: torch.Tensor, reverse: bool
) -> tuple[State, torch.Tensor]:
    length, batch, _ = recorder.value(x).tensor.shape
    if sizes.same(length, 1):
        state, output = recurrent.step_with(cell, weights)(state, x[0])
        return state, torch.stack([output])
    operands = [recorder.value(tensor.contiguous()) for tensor in (*state, x, *weights)]
    recorder.uninstall()
    scan = Scan(_body(cell, operands, len(state), batch), len(state), 1, reverse)
    recorder.install()
    _, specs = general.scan_specs(scan, length, [value.spec for value in operands])
    results = recorder.emit(scan, length, *operands, result=tuple(Value(untracked(spec)) for spec in specs))
    *final, outputs = map(recorder.stand_in, results)
    return tuple(final), outputs


def _body(cell: Cell, operands: list[Value], carried: int, batch: int) -> Graph:
    """One step. If the batch varies, it has a variable of its own for that."""
    is_general = sizes.is_symbolic(batch)
    rows = sizes.Variable("batch", sizes.hint(batch)).size if is_general else batch
    batched, weights = operands[: carried + 1], operands[carried + 1 :]
    inputs = [Value(contiguous(value.tensor, (rows, int(value.tensor.shape[-1])))) for value in batched]
    inputs += [Value(contiguous(value.tensor)) for value in weights]
    recorder = GeneralRecorder()
    with sizes.Conditions() as found, recorder.installed(grad=True):
        tensors = list(map(recorder.stand_in, inputs))
        step = recurrent.step_with(cell, tensors[carried + 1 :])
        state, output = step(tuple(tensors[:carried]), tensors[carried])
        # As copies, so that the gradient of one does not pass through another.
        outputs = [recorder.value(tensor.clone()) for tensor in (*state, output)]
    mode = ir.Mode(grad=True, inference=False)
    return Graph(inputs, recorder.take(), outputs, mode, is_general=is_general, conditions=tuple(found.added))
