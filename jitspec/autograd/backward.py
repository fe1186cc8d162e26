"""Runs the autograd nodes of a part by hand, on real tensors or under the recorder."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core import ir, passes, sizes
from ..core.ir import Graph, Mode, Node, Value, need
from ..core.tensor_spec import TensorSpec, contiguous_strides
from ..host import torch_autograd, torch_private
from ..trace.sizes.shadows import size_of
from . import determinants, products
from .builder import integer_for, untracked
from .general_recorder import on_sizes
from .matmul_sums import merge_matmul_sums
from .obstacles import blamed_on
from .partition import Part
from .recorder import with_hook
from .saved import SavedLayout
from .tape import Edge, Tape

Unpack = Callable[[int], torch.Tensor]  # from the index of a saved tensor on the tape


def tangent_spec(edge: Edge) -> TensorSpec:
    """A contiguous gradient for an edge."""
    expected = torch_autograd.expected_gradients(edge.node)[edge.number]
    shape = _shape(expected)
    with sizes.Conditions():  # a dimension that varies is at least 2, even where that is hard to prove
        strides = contiguous_strides(shape)
    return TensorSpec(torch.Tensor, shape, strides, expected.dtype, expected.device)


def _shape(described: Any) -> tuple[int, ...]:
    return tuple(map(size_of, described.shape))


def run(part: Part, tangents: Sequence[Any], unpack: Unpack) -> list[Any]:
    """The gradients of a part's inputs, exactly as torch's engine would compute them. Any may be None."""
    gradients = dict(zip(part.outputs, tangents, strict=True))

    def visit_all() -> None:
        for node in part.nodes:
            _visit(node, gradients, torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled())

    torch_autograd.in_a_pass_of_its_own(lambda: with_hook(unpack, visit_all), _wanted_nodes(part))
    return [gradients.get(edge) for edge in part.inputs]


def _wanted_nodes(part: Part) -> list[torch_autograd.Node]:
    return [*part.nodes, *(edge.node for edge in part.inputs if edge.node is not None)]


def _visit(
    node: torch_autograd.Node, gradients: dict[Edge, Any], checks_nan: bool, formula: Any = None
) -> None:
    """A `formula` is called in the node's place."""
    count = len(torch_autograd.expected_gradients(node))
    results = (formula or node)(*[gradients.pop(Edge(node, number), None) for number in range(count)])
    results = results if type(results) is tuple else (results,)
    for index, (target, gradient) in enumerate(zip(node.next_functions, results, strict=True)):
        edge = Edge(*target)
        if edge.node is None or gradient is None:
            continue
        expected = torch_autograd.expected_gradients(edge.node)[edge.number]
        # The forward pass may have broadcast it. Ranks come first, or unrelated sizes would be compared.
        if gradient.dim() != len(expected.shape) or _shape(gradient) != _shape(expected):
            gradient = gradient.sum_to_size(expected.shape)
        if gradient.dtype is not expected.dtype:
            gradient = gradient.to(expected.dtype)
        if checks_nan and gradient.isnan().any():
            raise RuntimeError(f"Function '{node.name()}' returned nan values in its {index}th output.")
        earlier = gradients.get(edge)
        gradients[edge] = gradient if earlier is None else _sum(earlier, gradient)


def _sum(earlier: torch.Tensor, later: torch.Tensor) -> torch.Tensor:
    """Torch adds a sparse tensor to a dense one, but not the other way round."""
    return earlier + later if earlier.layout is torch.strided else later + earlier


@dataclasses.dataclass
class BackwardGraph:
    """`graph` takes the tape's variables and floats, the tangents that are given, and the `saved` tensors."""

    graph: Graph
    saved: list[int]  # indices on the tape
    reached: list[int]  # for each gradient that the graph returns, its position among the part's inputs
    saved_by: dict[torch_autograd.Node, list[int]]
    reading_values: list[torch_autograd.Node]  # what these compute is right only for the recorded values

    @property
    def depends_on_values(self) -> bool:
        return bool(self.reading_values)


def record(
    tape: Tape,
    part: Part,
    tangents: Sequence[TensorSpec | None],
    autocast: torch.dtype | None = None,
    create: bool = False,
    unpack: Unpack | None = None,
) -> BackwardGraph:
    """What a part computes from such tangents, in a pass under that `autocast`.

    With `create`, the graph is the one for `create_graph=True`: torch has other formulas for that, which
    autograd can go through. The saved tensors are zeros, unless `unpack` gives real ones.
    """
    with sizes.Conditions(tape.conditions) as found:
        recorded = _record(tape, part, tangents, autocast, create, unpack)
    graph = recorded.graph
    graph.inputs[:0] = [*map(integer_for, tape.variables), *tape.floats.values()]
    if tape.is_general:
        graph.is_general, graph.conditions = True, (*tape.conditions, *found.added)
    return recorded


def _record(
    tape: Tape,
    part: Part,
    tangents: Sequence[TensorSpec | None],
    autocast: torch.dtype | None,
    create: bool,
    unpack: Unpack | None,
) -> BackwardGraph:
    recorder = tape.recorder()
    given = [Value(spec) for spec in tangents if spec]
    saved: dict[int, Value] = {}
    saved_by: dict[torch_autograd.Node, list[int]] = {}
    reading_values: list[torch_autograd.Node] = []
    current: list[int] = []
    alive = []  # or autograd would take one over, unseen by the recorder

    def stand_in(index: int) -> torch.Tensor:
        value = saved.setdefault(index, Value(untracked(tape.saved[index].value.tensor)))
        with recorder.paused():
            tensor = unpack(index).detach() if unpack else None
        alive.append(recorder.stand_in(value) if tensor is None else tensor)
        recorder.bind(alive[-1], value)
        current.append(index)
        return alive[-1]

    gradients: dict[Edge, Any] = {}

    def visit_all() -> None:
        with recorder.installed(grad=create), torch.autocast("cpu", autocast, enabled=autocast is not None):
            edges = [edge for edge, spec in zip(part.outputs, tangents, strict=True) if spec]
            gradients.update(zip(edges, map(recorder.stand_in, given), strict=True))
            for node in part.nodes:
                start, formula = len(recorder.nodes), None
                if is_determinant := create and torch_autograd.is_determinant(node):
                    need(unpack is not None, "the derivative of det depends on which matrices are singular")
                    formula = functools.partial(determinants.record_gradient, recorder, node)
                elif create and torch_autograd.is_product_of_one(node):
                    formula = functools.partial(products.gradient, node)
                with blamed_on(tape.maker(node)), on_sizes(node.name()):
                    _visit(node, gradients, checks_nan=False, formula=formula)
                    recorder.check()
                added = recorder.nodes[start:]
                if is_determinant or any(new.unsure or new.op is ir.expect or new.draws for new in added):
                    reading_values.append(node)
                for index in tape.checked_by.get(node, ()):
                    stand_in(index)
                saved_by[node] = current.copy()
                current.clear()
                alive.clear()

    with torch_autograd.outside_func_transforms():
        torch_autograd.in_a_pass_of_its_own(lambda: with_hook(stand_in, visit_all), _wanted_nodes(part))
    found = {i: recorder.value(gradients[edge]) for i, edge in enumerate(part.inputs) if edge in gradients}
    nodes = recorder.take()
    tape.check_saved(list(saved))
    inputs = [*given, *saved.values()]
    need({v.base for node in nodes for v in node.writes}.isdisjoint(inputs), "it changes a saved tensor")
    graph = Graph(inputs, nodes, list(found.values()), Mode(grad=create, inference=False), autocast=True)
    graph = passes.drop_unused(_without_unpacking(graph, set(saved.values())))
    return BackwardGraph(graph, list(saved), list(found), saved_by, reading_values)


def _without_unpacking(graph: Graph, saved: set[Value]) -> Graph:
    """Unpacking shows as `detach`, which in a second derivative would cut the saved tensor's history."""
    unpacked = {
        node.results: node.args[0]
        for node in graph.nodes
        if node.op is torch.ops.aten.detach.default and node.args[0] in saved
    }
    nodes = []
    for node in graph.nodes:
        args, kwargs = ir.substitute((node.args, node.kwargs), lambda value: unpacked.get(value, value))
        nodes.append(dataclasses.replace(node, args=args, kwargs=kwargs))
    return dataclasses.replace(graph, nodes=nodes, outputs=[unpacked.get(v, v) for v in graph.outputs])


def on_holders(backward: BackwardGraph, layout: SavedLayout) -> Graph:
    """The graph to compile. It takes the tensors that hold what was saved, in place of those saved."""
    graph, holders = backward.graph, [Value(spec) for spec in layout.holders]
    new = {value: value.blank_copy() for value in graph.inputs}
    count, nodes = len(graph.inputs) - len(backward.saved), []
    for index, value in zip(backward.saved, graph.inputs[count:], strict=True):
        holder, offset = layout.locations[index]
        new[value].view_of(holders[holder], offset)
        args = holders[holder], value.tensor.shape, value.tensor.strides, offset
        nodes.append(Node(torch_private.reinterpret, args, results=new[value], mode=graph.mode))
    nodes += [node.copy(new) for node in graph.nodes]
    inputs = [new[value] for value in graph.inputs[:count]] + holders
    graph = dataclasses.replace(graph, inputs=inputs, nodes=nodes, outputs=[new[v] for v in graph.outputs])
    with sizes.Conditions(graph.conditions) as found:
        graph = merge_matmul_sums(graph)
    return dataclasses.replace(graph, conditions=(*graph.conditions, *found.added))
