"""Extends what `shapes` has checked for the examples of an entry's variables to all their values.

The shape rules and the preconditions run on the stated sizes. Each comparison that the file's conditions do
not settle becomes one more condition. So a false statement can only make an entry accept fewer calls.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ..core import general, ir, shapes, sizes
from ..core.ir import Graph, Node, Scan, Value
from ..core.sizes import Conditions, Variable
from ..core.tensor_spec import TensorSpec, extent, significant_strides
from ..host import torch_private
from . import preconditions
from .errors import at, require
from .operands import MAX_TENSOR_BYTES

LIMIT = "the limit on a tensor's bytes"  # the `place` of the conditions that come from it


def derive(graph: Graph, conditions: Conditions) -> None:
    """Gives the graph its conditions, and each variable its origin."""
    checker = _Checker()
    with conditions:
        for value in graph.inputs:
            checker.define(value)
        checker.require_defined([(value.spec, value.integer) for value in graph.inputs])
        checker.run(graph.nodes)
        checker.require_defined([condition.size for condition in conditions.added])
        stated = len(conditions.added)
        # The largest comes first, since its condition implies those of its like.
        for count in sorted(checker.bytes.values(), key=sizes.hint, reverse=True):
            require(count <= MAX_TENSOR_BYTES, f"a tensor has more than {MAX_TENSOR_BYTES:,} bytes")
    limits = [condition._replace(place=LIMIT) for condition in conditions.added[stated:]]
    graph.is_general, graph.conditions = True, (*conditions.added[:stated], *limits)
    _name_origins(graph)


def _name_origins(graph: Graph) -> None:
    checks = general.checks(graph)
    for variable, field in checks.inputs.definitions:
        suffix = {"size": f".shape[{field.dim}]", "stride": f".stride({field.dim})", "int": ""}[field.kind]
        variable.origin = field.value.name + suffix
    for node, check in checks.nodes.items():
        for variable, _ in check.definitions:
            variable.origin, variable.from_data = f"given by {node.name}", True


class _Checker:
    def __init__(self) -> None:
        self.defined: set[Variable] = set()
        self.bytes: dict[Any, int] = {}  # what the tensors take, by the terms of that size
        self._layouts: set[Any] = set()

    def define(self, value: Value) -> None:
        numbers = (value.integer,) if value.spec is None else (*value.spec.shape, *value.spec.strides)
        self.defined.update(size.variable for size in sizes.sizes_in(numbers) if size.variable)
        self._measure(value)

    def _measure(self, value: Value) -> None:
        if value.spec is None or not general.is_sized(value):
            return
        shape, strides, itemsize = value.spec.shape, value.spec.strides, value.spec.dtype.itemsize
        key = tuple(map(sizes.key, (*shape, *strides, itemsize)))
        if key in self._layouts:
            return
        self._layouts.add(key)
        is_valid = all(size >= 2 for size in sizes.sizes_in(shape)) and all(step >= 0 for step in strides)
        require(is_valid, "a size that varies is below 2")
        for elements in (math.prod(filter(None, shape)), extent(shape, strides)):
            self.bytes[sizes.key(elements * itemsize)] = elements * itemsize

    def require_defined(self, operand: Any) -> None:
        for variable in sizes.variables_in(operand):
            require(variable in self.defined, f"nothing has given {variable} a value")

    def run(self, nodes: list[Node], may_define: bool = True) -> None:
        for position, node in enumerate(nodes):
            with at(f"nodes[{position}]: {node.name}"):
                self.require_defined((node.args, node.kwargs))
                self._node(node)
                for value in node.outputs:
                    if may_define and (node.unsure or value.spec is None) and node.op is not ir.integer:
                        self.define(value)
                    else:
                        self._measure(value)
                self.require_defined([(value.spec, value.integer) for value in node.outputs])

    def _node(self, node: Node) -> None:
        has_sizes = sizes.is_symbolic((node.args, node.kwargs))
        if type(node.op) is Scan:
            self._scan(node, node.op)
        elif not has_sizes and not any(map(general.is_sized, (*node.inputs, *node.outputs))):
            return
        elif isinstance(node.op, torch_private.Operator):
            _operator(node)
        elif node.op is ir.data_of:
            _require_shapes(node.outputs, [node.args[0].tensor.shape])
        else:
            require(node.op is ir.integer or not has_sizes, "it cannot take a size")
            require(node.unsure or not any(value.spec for value in node.outputs), "its result cannot vary")

    def _scan(self, node: Node, scan: Scan) -> None:
        (length, *args), body = node.args, scan.body
        require(length > 0 and not sizes.is_symbolic(args), "its body takes other arguments")
        for position, (value, given) in enumerate(zip(body.inputs, args, strict=True)):
            self.require_defined(value.spec)
            spec = given.spec if type(given) is Value else None
            require(bool(spec) == bool(value.spec), "its body takes other arguments")
            if spec is not None:
                rows = (length,) if scan.carried <= position < scan.first_captured else ()
                _require_shapes([given], [(*rows, *value.tensor.shape)])
        self.run(body.nodes, may_define=False)
        carry = [value.tensor.shape for value in body.inputs[: scan.carried]]
        _require_shapes(body.outputs[: scan.carried], carry)
        stacks = [(length, *value.tensor.shape) for value in body.outputs[scan.carried :]]
        _require_shapes(node.results, carry + stacks)


def _require_shapes(values: Any, wanted: list[tuple[int, ...]]) -> None:
    for value, shape in zip(values, wanted, strict=True):
        if value is not None and value.tensor.shape != shape:
            require(False, f"a tensor has the shape {shape}, and is stated as {value.spec}")


def _operator(node: Node) -> None:
    """Where no rule gives its results, the loaded program checks them as it runs."""
    schema = torch_private.signature(node.op)
    args, kwargs = ir.substitute((node.args, node.kwargs), lambda value: value.spec or 1.0)
    preconditions.check(schema.name, torch_private.bind(node.op, args, kwargs), node)
    has_tensors = any(value.spec for value in node.outputs)
    if has_tensors and not node.unsure and _follows_rule(node, args, kwargs):
        return
    if (schema.is_view and has_tensors) or "inplace_view" in schema.tags:
        for size in sizes.sizes_in((args, kwargs)):
            int(size)  # only for the examples is it known to lie within its storage
    if schema.written and not schema.name.endswith("_"):  # `out=` may resize
        operands = list(torch_private.bind(node.op, node.args, node.kwargs).values())
        node.writes = tuple(ir.values_in([operands[position] for position in schema.written]))
    node.unsure |= has_tensors or bool(node.writes)


def _follows_rule(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    stated = list(_specs(node.results))
    try:
        layouts = shapes.infer(node.op, args, kwargs, sizes.hints(stated), _from_data)
    except shapes.NoRule:
        return False
    is_view = torch_private.signature(node.op).is_view
    for spec, layout in zip(stated, layouts, strict=True):
        if spec is None or layout is None:
            continue
        if spec.shape != tuple(layout.shape):
            return False
        if is_view and 0 not in spec.shape:
            found = significant_strides(spec.shape, layout.strides)
            if found != significant_strides(spec.shape, spec.strides):
                return False
    return True


def _from_data(hint: int) -> int:
    raise shapes.NoRule("the size of its result depends on data")


def _specs(results: Any) -> Iterator[TensorSpec | None]:
    if type(results) is tuple:
        for item in results:
            yield from _specs(item)
    else:
        yield None if results is None else results.spec
