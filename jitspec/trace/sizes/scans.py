"""Scans in a general recording. The length is a size like any other, and the body may be a general graph.

A general body stands by itself: it has variables of its own, which its inputs define.
"""

from __future__ import annotations

from typing import Any

from ...core import general, shapes, sizes
from ...core.ir import Graph, Node, Scan, Value
from ...core.sizes import Variable
from ...core.tensor_spec import TensorSpec, significant_strides
from .table import SizeTable


def general_body(table: SizeTable, step: Graph) -> Graph | None:
    """The body for a step that was cut out of the recording. None if it has no sizes, or they are pinned."""
    table.cover(step.nodes)
    values = [*step.inputs, *(value for node in step.nodes for value in node.outputs)]

    def layouts() -> Any:  # not the offsets of the inputs, which a body does not see
        specs = [_spec(table, value) for value in values if value.spec]
        return _resolved(table, (specs, [table.operands.get(node) for node in step.nodes]))

    if any(node.unsure for node in step.nodes):  # a loop defines no variables while it runs
        table.pin(layouts())
    inputs = [_spec(table, value) for value in step.inputs if value.spec]
    shown = {size.variable for size in sizes.sizes_in(inputs)}
    table.pin([variable.size for variable in sizes.variables_in(layouts()) if variable not in shown])
    variables = sizes.variables_in(layouts())
    if not variables:
        return None
    with table.conditions:
        own = {old: _own_variable(old) for old in variables}
        body, _ = general.with_sizes(_with_table(table, step, variables), lambda n: sizes.evaluate(n, own))
    return body


def _spec(table: SizeTable, value: Value) -> TensorSpec:
    """Its general spec, with plain strides in dimensions of size 1. A row's may hold the scan's length."""
    spec = table.spec(value)
    dims = zip(spec.shape, spec.strides, strict=True)
    return spec._replace(strides=tuple(sizes.hint(s) if sizes.same(n, 1) else s for n, s in dims))


def _own_variable(outer: Variable) -> int:
    """An int that has become a tensor's size has the least value of one."""
    low = 2 if sizes.surely_at_most(2, outer.size) else outer.low
    return Variable(outer.name, outer.hint, low).size


def _resolved(table: SizeTable, operand: Any) -> Any:
    with table.conditions:
        return sizes.map_sizes(operand, table.conditions.resolve)


def _with_table(table: SizeTable, step: Graph, variables: list[Variable]) -> Graph:
    graph, new = general.with_sizes(step, lambda size: size)
    for value, copy in new.items():
        copy.spec = value.spec and _spec(table, value)
        copy.offset = _resolved(table, table.offsets.get(value, value.offset))
    for node, copy_of_node in zip(step.nodes, graph.nodes, strict=True):
        table.put_operands(node, copy_of_node)
    conditions = table.conditions.simplified()
    graph.conditions = tuple(c for c in conditions if set(sizes.variables_in(c.size)).issubset(variables))
    graph.is_general = True
    return graph.copy()


def derive_scan(table: SizeTable, node: Node, length: int) -> None:
    """Find the general results of a scan's node. Its operands must go on matching the body's inputs."""
    scan: Scan = node.op
    table.covered.add(node)
    operands = [table.spec(arg) if type(arg) is Value and arg.spec else None for arg in node.args[1:]]
    with table.conditions:
        length = table.conditions.resolve(length)
        if sizes.is_symbolic(length):
            table.operands[node] = (length, *node.args[1:]), {}
        wanted, results = general.scan_specs(scan, shapes.size_of_tensor(length), operands)
        for found, spec in zip(operands, wanted, strict=True):
            if found and spec and _layout(found) != _layout(spec):  # comparing them adds the conditions
                table.pin(found)
        for value, spec in zip(node.outputs, results, strict=True):
            table.set_layout(value, shapes.dense_like(spec.shape, value.tensor), None)


def have_one_layout(table: SizeTable, first: Value, second: Value) -> bool:
    with table.conditions:
        return _layout(table.spec(first)) == _layout(table.spec(second))


def _layout(spec: TensorSpec) -> Any:
    return spec.shape, significant_strides(spec.shape, spec.strides)
