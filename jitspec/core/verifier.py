"""The rules that every graph obeys. Tests check them after each pass."""

from __future__ import annotations

from ..host import torch_private
from . import general, ir, sizes
from .ir import Graph, Node, Scan, Value
from .tensor_spec import extent


class InvalidGraph(AssertionError):
    """A graph breaks a rule. That is a fault in jitspec."""


def verify(graph: Graph) -> None:
    """Raises `InvalidGraph`, with the rule, the node and the printed graph."""
    defined = set(graph.inputs)
    _require(len(defined) == len(graph.inputs), "an input is listed twice", graph)
    constants = {value for node in graph.nodes if node.op is ir.constant for value in node.outputs}
    conditions = sizes.Conditions(graph.conditions)  # what they do not decide is checked for the hints
    for position, node in enumerate(graph.nodes):
        with conditions:
            problem = _problem(node, defined, constants, graph)
        _require(problem is None, f"node {position}, {node.name}, {problem}", graph)
        defined.update(node.outputs)
    _require(defined.issuperset(graph.outputs), "an output is never defined", graph)
    _require(constants.isdisjoint(value.base for value in graph.outputs), "a constant is returned", graph)
    _require(set(graph.inputs).issuperset(ir.values_in(graph.apart)), "`apart` names no input", graph)


def _require(condition: bool, problem: str, graph: Graph) -> None:
    if not condition:
        raise InvalidGraph(f"{problem}\n{graph}")


def _problem(node: Node, defined: set[Value], constants: set[Value], graph: Graph) -> str | None:
    outputs = node.outputs
    if not defined.issuperset([*node.inputs, *node.writes, *ir.values_in(node.draws)]):
        return "uses a value before it is defined"
    if not defined.isdisjoint(outputs) or len(set(outputs)) < len(outputs):
        return "defines a value a second time"
    if any(value.base in constants for value in node.writes):
        return "writes to a constant"
    for value in outputs:
        if value.base is not value and (problem := _view_problem(value, node, graph)):
            return problem
    if isinstance(node.op, torch_private.Operator):
        return _operator_problem(node)
    return _scan_problem(node, node.op) if type(node.op) is Scan else None


def _view_problem(view: Value, node: Node, graph: Graph) -> str | None:
    base = view.base
    if base not in node.outputs and all(value.base is not base for value in node.inputs):
        return "returns a view of a tensor that it is not given"
    # An input may itself be part of a larger tensor, and `resize_` lets a tensor outgrow its first size.
    if view.offset is None or base in graph.inputs or graph.verbatim or 0 in sizes.hints(view.tensor.shape):
        return None
    size, room = (extent(*sizes.hints((value.tensor.shape, value.tensor.strides))) for value in (view, base))
    room = room * base.tensor.dtype.itemsize // view.tensor.dtype.itemsize
    return (
        None if 0 <= sizes.hint(view.offset) <= room - size else "returns a view that lies outside its base"
    )


def _operator_problem(node: Node) -> str | None:
    known = torch_private.signature(node.op)
    if len(node.args) > len(known.parameters) or not set(node.kwargs) <= set(known.parameters):
        return "has arguments that its operator does not take"
    named = torch_private.bind(node.op, node.args, node.kwargs)
    declared = ir.values_in([named[known.parameters[index]] for index in known.written])
    if "inplace_view" not in known.tags and not {v.base for v in declared} <= {v.base for v in node.writes}:
        return "does not list a write that its operator makes"
    return None


def _scan_problem(node: Node, scan: Scan) -> str | None:
    verify(scan.body)
    (length, *args), body = node.args, scan.body
    if len(args) != len(body.inputs) or len(node.outputs) != len(body.outputs):
        return "does not have the inputs and outputs of its body"
    taken, returned = general.scan_specs(scan, length, [getattr(arg, "spec", None) for arg in args])
    found = [*args[: scan.first_captured], *args[: scan.carried], *node.outputs]
    wanted = [*taken[: scan.first_captured], *returned[: scan.carried], *returned]
    agree = all(spec and value.tensor.shape == spec.shape for value, spec in zip(found, wanted, strict=True))
    return None if agree else "has other shapes than its body"
