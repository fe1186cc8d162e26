"""Turns a finished trace into the general one, by what the size table holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from ...core import general, object_guards, sizes
from ...core.guards import EQUALS, Guard
from ...core.ir import Trace, Value
from ...core.sizes import Condition, Variable
from ..graph import padding
from .table import SizeTable


def generalise(trace: Trace, table: SizeTable) -> Trace:
    """The trace's values and nodes are changed."""
    graph, assumptions = trace.graph, trace.assumptions
    if table.is_read_unseen:
        table.pin_all()
    for node in graph.nodes:
        if node not in table.covered or padding.makes_nested([node]):
            table.pin((node.inputs, node.outputs))
    recorded = {value: value.spec for value in trace.sources}
    with table.conditions:
        _put_sizes_in(trace, table)
        conditions = table.conditions.simplified()
    sized = {value: path for value, path in trace.sources.items() if general.is_sized(value)}
    defined = _defined(trace)
    # What a custom function found out about its own results is of no concern, since it runs again.
    conditions = tuple(c for c in conditions if defined.issuperset(sizes.variables_in(c.size)))
    guards = list(assumptions.guards)
    for value, path in sized.items():
        if value.spec is not None:
            conditions += tuple(_free_stride_conditions(value, recorded[value], path, guards, table))
    by_path = {path: value for value, path in sized.items()}
    assumptions = dataclasses.replace(
        assumptions,
        guards=[new for guard in guards if (new := _general_guard(guard, by_path.get(guard.path)))],
        sized=sized,
        conditions=tuple(c for c in conditions if not any(v.from_data for v in sizes.variables_in(c.size))),
        pinned=tuple(_pins(table)),
    )
    inputs = {*graph.inputs, *sized}
    graph.inputs = [value for value in trace.sources if value in inputs]
    graph.is_general, graph.conditions = True, conditions
    trace = dataclasses.replace(trace, assumptions=assumptions)
    return trace if defined else general.specialise(trace, {})


def _put_sizes_in(trace: Trace, table: SizeTable) -> None:
    def resolved(operand: Any) -> Any:
        return sizes.map_sizes(operand, table.conditions.resolve)

    for value, spec in table.specs.items():
        value.spec = value.tensor._replace(shape=resolved(spec.shape), strides=resolved(spec.strides))
    for value, offset in table.offsets.items():
        value.offset = resolved(offset)
    for value, size in table.integers.items():
        value.integer = resolved(size)
    for node in trace.graph.nodes:
        if node in table.operands:
            table.put_operands(node, node)


def _defined(trace: Trace) -> set[Variable]:
    values = [*trace.sources, *(value for node in trace.graph.nodes if node.unsure for value in node.outputs)]
    return set(sizes.variables_in([(value.spec, value.integer) for value in values]))


def _general_guard(guard: Guard, value: Value | None) -> Guard | None:
    if value is None:
        return guard
    if guard.test is object_guards.TENSOR:
        return Guard(guard.path, object_guards.GENERAL_TENSOR, value.spec, guard.place)
    if value.spec is None and not sizes.is_symbolic(value.integer):
        return Guard(guard.path, EQUALS, value.integer, guard.place)
    return None if guard.test in (object_guards.STRIDES, object_guards.STRIDE_ORDER) else guard


def _free_stride_conditions(
    value: Value, recorded: Any, path: Any, guards: list[Guard], table: SizeTable
) -> Iterator[Condition]:
    """What takes the place of the guards on the strides of dimensions of size 1. Each gets a variable."""
    if not recorded.has_free_strides:
        return
    tests = {guard.test for guard in guards if guard.path == path}
    is_exact = object_guards.STRIDES in tests or recorded.has_ambiguous_format
    if not (is_exact or object_guards.STRIDE_ORDER in tests):
        return
    shape, strides = value.tensor.shape, list(value.tensor.strides)
    spans = [n * stride for n, stride in zip(shape, strides, strict=True) if not sizes.same(n, 1)]
    outermost = max(spans, key=sizes.hint, default=2)
    for dim, stride in enumerate(value.tensor.strides):
        if sizes.same(shape[dim], 1):
            strides[dim] = table.new_variable(recorded.strides[dim], None, f"{path}.stride({dim})")
            if is_exact or recorded.strides[dim] < sizes.hint(outermost):
                yield Condition(strides[dim] - stride, "==")
            else:  # as in `Geometry.order_key`
                yield Condition(strides[dim] - outermost, ">=")
    value.spec = value.tensor._replace(strides=tuple(strides))


def _pins(table: SizeTable) -> Iterator[Condition]:
    """Each variable that ended as a constant, with the line that made it one."""
    conditions = table.conditions
    for variable, value in conditions.solved.items():
        if not sizes.is_symbolic(value):
            yield Condition(variable.size - value, "==", conditions.pinned_at.get(variable))
