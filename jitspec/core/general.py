"""General graphs, whose specs and operands hold sizes: where variables get their values, and what is checked.

A variable is *defined* by the first value that shows it on its own: as a size or a stride of a tensor, or as
a Python int. Every other use of it is computed, and is checked wherever it meets the outside.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from . import ir, object_guards, sizes
from .guards import EQUALS, Guard
from .ir import Assumptions, Graph, Node, Scan, Trace, Value
from .sizes import Condition, Size, Variable
from .tensor_spec import TensorSpec


class Field(NamedTuple):
    """A number that is read from a value: `shape[dim]`, `stride(dim)`, or a Python int itself."""

    value: Value
    kind: Literal["size", "stride", "int"]
    dim: int = 0

    def read(self, obj: Any) -> int:
        if self.kind == "int":
            return obj
        return obj.shape[self.dim] if self.kind == "size" else obj.stride(self.dim)


class SizeCheck(NamedTuple):
    """Read `definitions`, check `conditions` in their order, then compare each of `expected` with its field.

    The values' types and ranks are checked beforehand.
    """

    definitions: list[tuple[Variable, Field]]
    conditions: list[Condition]
    expected: list[tuple[Field, int]]

    def failure(self, objects: Mapping[Value, Any], found: dict[Variable, int]) -> Field | Condition | None:
        """The plain meaning of the check: what fails first. `found` gains the variables that it defines."""
        found.update({variable: field.read(objects[field.value]) for variable, field in self.definitions})
        for condition in self.conditions:
            if not condition.holds(found):
                return condition
        for field, size in self.expected:
            if field.read(objects[field.value]) != sizes.evaluate(size, found):
                return field
        return None


def _fields(value: Value) -> Iterator[tuple[Field, int, bool]]:
    """Each number that describes a value, and whether it matters: a dimension of size 1 has a free stride."""
    if value.spec is None:
        if value.integer is not None:
            yield Field(value, "int"), value.integer, True
        return
    shape = value.spec.shape
    for dim, size in enumerate(shape):
        yield Field(value, "size", dim), size, True
    for dim, stride in enumerate(value.spec.strides):
        yield Field(value, "stride", dim), stride, not sizes.same(shape[dim], 1)


def _check(values: Iterable[Value], defined: set[Variable], waiting: list[Condition]) -> SizeCheck:
    """`defined` gains the new variables, and `waiting` loses the conditions that can now be checked."""
    check = SizeCheck([], [], [])
    for value in values:
        for field, size, matters in _fields(value):
            variable = size.variable if type(size) is Size else None
            if variable is not None and variable not in defined:
                defined.add(variable)
                check.definitions.append((variable, field))
                if variable.low is not None:
                    check.conditions.append(Condition(variable.size - variable.low, ">="))
            elif matters:
                check.expected.append((field, size))
    later: list[Condition] = []
    for condition in waiting:
        is_ready = defined.issuperset(sizes.variables_in(condition.size))
        (check.conditions if is_ready else later).append(condition)
    waiting[:] = later
    return check


def layout_check(value: Value) -> SizeCheck:
    """For a tensor without variables."""
    return _check([value], set(), [])


def is_sized(value: Value) -> bool:
    """Whether its spec has variables, or it is an int that sizes refer to."""
    if value.spec is None:
        return value.integer is not None
    return sizes.is_symbolic((value.spec.shape, value.spec.strides))


def guard_check(assumptions: Assumptions) -> SizeCheck:
    """What follows the guards. It defines each variable that does not come from data."""
    return _check(assumptions.sized, set(), list(assumptions.conditions))


class GraphChecks(NamedTuple):
    """`inputs` is the same as a trace's `guard_check`. A hit that fails one of `nodes` is abandoned.

    A node's check runs right after it, and takes the place of the layout check of an `unsure` node.
    """

    inputs: SizeCheck
    nodes: dict[Node, SizeCheck]


def _has_sizes(node: Node) -> bool:
    return any(map(is_sized, (*node.inputs, *node.outputs))) or sizes.is_symbolic((node.args, node.kwargs))


def checks(graph: Graph) -> GraphChecks:
    if not graph.is_general:
        return GraphChecks(SizeCheck([], [], []), {})
    defined: set[Variable] = set()
    waiting = list(graph.conditions)
    found = GraphChecks(_check(filter(is_sized, graph.inputs), defined, waiting), {})
    for node in graph.nodes:
        outputs = node.outputs
        gives_int = node.op is not ir.integer and any(value.integer is not None for value in outputs)
        if gives_int or (node.unsure and _has_sizes(node)):
            found.nodes[node] = _check(outputs, defined, waiting)
    assert not waiting, f"nothing defines the variables of {waiting[0]}"
    return found


def scan_fields(scan: Scan) -> list[tuple[Variable, int, Field]]:
    """Where each variable of a scan's body gets its value: the position of an operand, and a field of it."""
    found = []
    for variable, field in checks(scan.body).inputs.definitions:
        position = scan.body.inputs.index(field.value)
        is_row = scan.carried <= position < scan.first_captured
        found.append((variable, position, field._replace(dim=field.dim + is_row)))
    return found


def scan_variables(scan: Scan, operands: Sequence[Any]) -> dict[Variable, int]:
    """The variables of a scan's body, in the sizes of its operands' specs."""
    return {
        variable: (operands[at].shape if field.kind == "size" else operands[at].strides)[field.dim]
        for variable, at, field in scan_fields(scan)
    }


def scan_specs(
    scan: Scan, length: int, operands: Sequence[Any]
) -> tuple[list[TensorSpec | None], list[TensorSpec]]:
    """The specs that a scan takes after its length, and those it returns, in the sizes of `operands`."""
    values = scan_variables(scan, operands)
    taken = [value.spec for value in scan.body.inputs]
    rows = scan.body.inputs[scan.carried : scan.first_captured]
    with sizes.Conditions(scan.body.conditions):
        taken[scan.carried : scan.first_captured] = [row.tensor.stacked(length) for row in rows]
        returned = [value.tensor for value in scan.body.outputs[: scan.carried]] + scan.stack_specs(length)
    return sizes.map_sizes((taken, returned), lambda size: sizes.evaluate(size, values))


def with_sizes(graph: Graph, change: Callable[[Size], int]) -> tuple[Graph, dict[Value, Value]]:
    """A copy of the graph with each size changed, and the copy of each value."""
    new: dict[Value, Value] = {}
    for value in (*graph.inputs, *(value for node in graph.nodes for value in node.outputs)):
        copy = new[value] = Value(sizes.map_sizes(value.spec, change), value.name, value.is_float)
        if value.base is not value:
            copy.view_of(new.get(value.base, value.base), 0)
        copy.offset, copy.integer = sizes.map_sizes((value.offset, value.integer), change)
        copy.versioned = value.versioned

    def copied(operand: Any) -> Any:
        return sizes.map_sizes(ir.substitute(operand, new.__getitem__), change)

    parts = ("args", "kwargs", "results", "writes", "draws")
    nodes = [
        dataclasses.replace(n, **{part: copied(getattr(n, part)) for part in parts}) for n in graph.nodes
    ]
    fields = ("inputs", "outputs", "detached", "flagged", "apart", "conditions")
    return dataclasses.replace(graph, nodes=nodes, **{p: copied(getattr(graph, p)) for p in fields}), new


def specialise(trace: Trace, values: Mapping[Variable, int]) -> Trace:
    """The trace for one value of each variable. The values must meet its conditions."""
    graph, new = with_sizes(trace.graph, lambda size: sizes.evaluate(size, values))
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        for value in node.outputs:
            if value.integer is not None and node.op is not ir.integer:
                check = Node(
                    ir.expect, (value, value.integer), mode=node.mode, place=node.place, may_fail=True
                )
                nodes.append(check)
    exact = {path: new[value] for value, path in trace.assumptions.sized.items()}
    guards = [_exact_guard(guard, exact.get(guard.path)) for guard in trace.assumptions.guards]
    for value in _with_free_stride_variables(trace.assumptions):
        geometry = object_guards.Geometry(new[value].tensor.shape, new[value].tensor.strides)
        guards.append(Guard(trace.assumptions.sized[value], object_guards.STRIDES, geometry))
    for value in new.values():
        value.integer = None

    def copied(operand: Any) -> Any:
        return ir.substitute(operand, lambda value: new.get(value, value))

    return Trace(
        dataclasses.replace(trace.assumptions, guards=guards, sized={}, conditions=()),
        {copied(value): path for value, path in trace.sources.items()},
        dataclasses.replace(graph, nodes=nodes, conditions=(), is_general=False),
        [dataclasses.replace(n, args=copied(n.args), kwargs=copied(n.kwargs)) for n in trace.epilogue],
        copied(trace.result),
        trace.dropped,
    )


def _with_free_stride_variables(assumptions: Assumptions) -> Iterable[Value]:
    """The tensors for which the stride of a dimension of size 1 matters. `TENSOR` does not check that."""
    strides = [field for _, field in guard_check(assumptions).definitions if field.kind == "stride"]
    return dict.fromkeys(f.value for f in strides if sizes.same(f.value.tensor.shape[f.dim], 1))


def _exact_guard(guard: Guard, value: Value | None) -> Guard:
    if value is None:
        return guard
    if value.spec is None:
        return Guard(guard.path, EQUALS, value.integer, guard.place)
    is_general = guard.test is object_guards.GENERAL_TENSOR
    return Guard(guard.path, object_guards.TENSOR, value.spec, guard.place) if is_general else guard
