"""Rewrites from graph to graph that every back end profits from. Any of them can be left out.

None compares sizes, so a general graph keeps exactly its conditions.
"""

from __future__ import annotations

import dataclasses
import math
import types
from collections.abc import Iterator
from typing import Any

from ..host import torch_private
from . import evaluator, general, ir, ops, sizes
from .constants import constant_key
from .ir import Graph, Mode, Node, Value

MAX_FOLDED = 1 << 16  # elements. An entry holds each folded tensor for as long as it lives.


def stages(graph: Graph) -> Iterator[tuple[str, Graph]]:
    """The graph as it is given, and after each pass."""
    yield "recorded", graph
    for step in () if graph.verbatim else PASSES:
        graph = step(graph)
        yield step.__name__, graph


def optimise(graph: Graph) -> Graph:
    *_, (_, optimised) = stages(graph)
    return optimised


def drop_unused(graph: Graph) -> Graph:
    """Remove work that nothing needs. Whatever writes, uses the RNG or can raise stays."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.has_effect or _defines_variable(node) or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return dataclasses.replace(graph, nodes=kept[::-1])


def _defines_variable(node: Node) -> bool:
    """Whether it returns a Python int that sizes refer to. They do so without naming its value."""
    return node.op is not ir.integer and any(value.integer is not None for value in node.outputs)


def _is_functional(node: Node) -> bool:
    """Whether equal arguments give equal results, with no effect."""
    if node.writes or node.draws or node.unsure or node.tracked or _defines_variable(node):
        return False
    return torch_private.is_aten(node.op) and not ops.of(node.op).uninitialised


def _is_arithmetic(node: Node) -> bool:
    """Whether Python computes a float from floats, as an optimizer does anew for each parameter."""
    is_builtin = type(node.op) is types.BuiltinFunctionType and node.op.__module__ in ("_operator", "math")
    return is_builtin and bool(node.outputs) and all(value.is_float for value in node.inputs + node.outputs)


def _written(graph: Graph) -> set[Value]:
    """Bases whose content may change. Inputs may overlap, so a write to one counts for all."""
    written = {value.base for node in graph.nodes for value in node.writes}
    return written if written.isdisjoint(graph.inputs) else written.union(graph.inputs)


def _escaping(graph: Graph) -> set[Value]:
    """Bases that the caller, or Python code that might keep them, gets to see."""
    foreign = [v for n in graph.nodes if not isinstance(n.op, torch_private.Operator) for v in n.inputs]
    return {value.base for value in graph.outputs + foreign}


def _operand_key(operand: Any) -> Any:
    if type(operand) in (tuple, list):
        return tuple(map(_operand_key, operand))
    if type(operand) is sizes.Size:
        return frozenset(operand.terms.items())
    return operand if type(operand) is Value else constant_key(operand)


def _with_renamed_inputs(node: Node, renamed: dict[Value, Value]) -> Node:
    """The node with its inputs renamed. Its views of a renamed base are renamed too, to new values."""
    for value in node.outputs:
        if value.base in renamed:
            view = renamed[value] = Value(value.spec)
            view.view_of(renamed[value.base], value.offset)
            view.versioned = value.versioned
    args, kwargs, results = ir.substitute((node.args, node.kwargs, node.results), lambda v: renamed.get(v, v))
    return dataclasses.replace(node, args=args, kwargs=kwargs, results=results)


def merge_duplicates(graph: Graph) -> Graph:
    """Compute once what was computed several times."""
    written, escaping, returned = _written(graph), _escaping(graph), set(graph.outputs)
    first: dict[Any, Node] = {}
    renamed: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        outputs = node.outputs
        if node.in_order:
            first.clear()
        if not renamed.keys().isdisjoint(node.inputs):
            node = _with_renamed_inputs(node, renamed)
        made = [value.base for value in node.outputs]
        if (_is_arithmetic(node) and returned.isdisjoint(made)) or (
            _is_functional(node)
            and escaping.isdisjoint(made)
            and written.isdisjoint(made + [v.base for v in node.inputs])
        ):
            key = node.op, _operand_key((node.args, *node.kwargs.items())), node.mode
            if (original := first.setdefault(key, node)) is not node:
                renamed.update(zip(outputs, original.outputs, strict=True))
                continue
        nodes.append(node)
    return dataclasses.replace(graph, nodes=nodes)


def fold_constants(graph: Graph) -> Graph:
    """Compute ahead of time what depends on no input. Weights are inputs, so they are never folded."""
    excluded = _written(graph) | _escaping(graph)

    def fold(node: Node, known: evaluator.Known) -> Any:
        if graph.is_general and _has_sizes(node):
            return evaluator.UNKNOWN
        is_small = all(
            v.spec and math.prod(v.spec.shape) <= MAX_FOLDED and v.base not in excluded for v in node.outputs
        )
        is_known = node.op is ir.literal or (_is_functional(node) and all(v in known for v in node.inputs))
        if not (node.outputs and is_small and is_known):
            return evaluator.UNKNOWN
        plain = dataclasses.replace(node, mode=Mode(grad=False, inference=False))
        with torch_private.outside_transforms():
            return evaluator.run_node(plain, known)

    known: evaluator.Known = {}
    evaluator.run_nodes(graph.nodes, known, fold)
    nodes = []
    for node in graph.nodes:
        outputs = node.outputs
        if outputs and outputs[0] in known and not _is_cheaper_than_a_load(node):
            nodes += [Node(ir.constant, (known[v],), {}, v, graph.mode, node.place) for v in outputs]
        else:
            nodes.append(node)
    return dataclasses.replace(graph, nodes=nodes)


def _has_sizes(node: Node) -> bool:
    return sizes.is_symbolic((node.args, node.kwargs)) or any(map(general.is_sized, node.outputs))


def _is_cheaper_than_a_load(node: Node) -> bool:
    is_view = any(value.base is not value for value in node.outputs)
    return is_view or ops.of(node.op).is_fill


PASSES = (drop_unused, merge_duplicates, fold_constants, drop_unused)
