"""Rewrites torch's recurrent layers as scans where their sizes vary, since a tape cannot unroll those."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import torch

from ..core import general, ir, ops, recurrent, sizes
from ..core.ir import Graph, Node, Scan, Value, need
from ..core.recurrent import Cell, State
from ..core.tensor_spec import significant_strides
from ..host import torch_private
from .builder import contiguous, untracked
from .general_recorder import GeneralRecorder


def layers_as_scans(graph: Graph) -> Graph:
    if not graph.is_general:
        return graph
    nodes: list[Node] = []
    with sizes.Conditions(graph.conditions) as found:
        for node in graph.nodes:
            is_layer = node.tracked and torch_private.is_aten(node.op) and ops.of(node.op).gates
            if is_layer and any(map(general.is_sized, node.inputs)):
                need(not graph.autocast, f"{node.name} runs under autocast at sizes that vary")
                nodes += _as_scans(node)
            else:
                nodes.append(node)
    return dataclasses.replace(graph, nodes=nodes, conditions=(*graph.conditions, *found.added))


def _as_scans(layer: Node) -> list[Node]:
    """Nodes that end in the layer's own results."""
    named = torch_private.bind(layer.op, layer.args, layer.kwargs)
    need("batch_first" in named, "its sequences are packed")
    weights, states = named["params"], ir.values_in(named["hx"])
    need(not any(map(general.is_sized, weights)), f"the weights of {layer.name} vary in size")
    work = sizes.hint(states[0].tensor.shape[1]) * math.prod(weights[1].tensor.shape)
    need(work <= recurrent.MAX_STEP_WORK, "its recurrent layer is large")

    recorder = GeneralRecorder()
    recorder.place = layer.place
    run = functools.partial(_direction, recorder, recurrent.CELLS[torch_private.name_of(layer.op)])
    with recorder.installed(grad=True):
        x, first, weights = ir.substitute((named["input"], states, weights), recorder.stand_in)
        x = x.transpose(0, 1) if named["batch_first"] else x
        dropout = named["dropout"] if named["train"] else 0.0
        x, last = recurrent.layers(run, x, first, weights, 1 + named["bidirectional"], dropout)
        results = [x.transpose(0, 1) if named["batch_first"] else x, *last]
        for result, value in zip(results, layer.outputs, strict=True):
            found = recorder.value(result.clone()).tensor
            wanted = significant_strides(found.shape, value.tensor.strides)
            need(
                significant_strides(found.shape, found.strides) == wanted,
                "its results are laid out unusually",
            )
            recorder.nodes[-1].results = value
    return [dataclasses.replace(node, tracked=True) for node in recorder.take()]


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
