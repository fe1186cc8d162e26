"""Describes a target's traces and state as JSON."""

from __future__ import annotations

import inspect
import json
import types
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from ..core import constants, guards, ir, paths, spec, tensor_spec
from ..core.constants import MISSING
from ..core.guards import Guard
from ..core.ir import Graph, Node, Scan, Trace, Value
from ..core.paths import ARGS, KWARGS, Path
from ..frontend.wrappers import caches_of
from ..host import torch_private, torch_settings
from ..trace.python.sites import CallFrom
from . import allowed, checks, folder, formats, operands
from .checks import Attribute, Route
from .epilogue import Write, records_of, writes_of
from .errors import ProgramError, at, need
from .operands import Record
from .selection import (
    Target,
    asked_for_grad,
    current_traces,
    is_about_modes,
    paths_of,
    questions,
    saw_argument_with_grad,
)
from .slots import Slots, kind_at
from .weights import Blocks, Collector


def export(jitted: Any) -> tuple[dict[str, Any], Blocks]:
    name = getattr(jitted, "__qualname__", type(jitted).__qualname__)
    caches_of(jitted)  # raises TypeError for what is not jitted
    with at(f"cannot save {name}"), torch_private.outside_transforms(), torch.no_grad():
        target = Target.of(jitted)
        owner = getattr(inspect.unwrap(jitted), "__self__", getattr(jitted, "__self__", jitted))
        slots, tensors = Slots(target.bound, owner), Collector()
        entries = _entries(*current_traces(target, slots), target, slots, tensors)
        state = {}
        for slot in slots.slots.values():
            with at(slot.name):
                value = operands.encode(slot.value, lambda obj, n=slot.name: _stored(obj, n, tensors))  # type: ignore[misc]
            is_tensor = tensor_spec.is_tensor(slot.value) or slot.value is None
            state[slot.name] = {"kind": slot.kind if is_tensor else "attribute", "value": value}
        views, blocks = tensors.finish()
    version = formats.oldest_for(entries)
    header = {"producer": folder.PRODUCER, "format": version, "torch": str(torch.__version__)}
    body = {"parameters": target.parameters, "tensors": views, "state": state, "entries": entries}
    return {**header, "name": name, "weights": "", **body}, blocks


def _stored(obj: Any, name: str, tensors: Collector) -> Any:
    if isinstance(obj, torch.Generator):
        return {"generator": tensors.add(obj.get_state(), name)}
    return {"tensor": tensors.add(obj, name)} if tensor_spec.is_tensor(obj) else None


def _entries(
    recorded: list[Trace], rehearsed: list[Trace], target: Target, slots: Slots, tensors: Collector
) -> list[dict[str, Any]]:
    """One entry for each spec and outcome. What was recorded without autograd is preferred."""
    entries: dict[str, dict[str, Any]] = {}
    failures = []
    traces = [*sorted(recorded, key=lambda trace: trace.graph.tracked), *rehearsed]
    for trace in sorted(traces, key=saw_argument_with_grad):
        try:
            entry = _Exporter(trace, target, slots, tensors).entry()
        except ProgramError as error:
            if not trace.graph.tracked and trace in recorded:
                raise
            advice = ". That call was recorded with gradients: try it under torch.no_grad()"
            failures.append(f"{error}{advice if trace in recorded else ''}")
            continue
        outcomes = [node.args[1] for node in trace.graph.nodes if node.op is ir.expect]
        shapes = [v.spec.shape for node in trace.graph.nodes if node.unsure for v in node.outputs if v.spec]
        assumed = sorted(map(json.dumps, entry["checks"]))
        entries.setdefault(repr((entry["modes"], assumed, outcomes, shapes)), entry)
    if not entries:
        raise ProgramError(failures[0])
    return _merge_grad_modes(list(entries.values()))


def _merge_grad_modes(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Two entries that differ only in the grad mode that they check become one that checks none."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        others = [check for check in entry["checks"] if check["path"] != ["settings", "is_grad_enabled"]]
        groups.setdefault(json.dumps({**entry, "checks": others}), []).append(entry)
    return [group[0] if len(group) == 1 else json.loads(text) for text, group in groups.items()]


def _modes(trace: Trace) -> dict[str, str | None]:
    settings = {guard.path: guard.expected for guard in trace.assumptions.guards}
    return checks.modes(lambda getter, *args: settings.get(paths.query(getter, *args)))


def _function(node: Node) -> Any:
    """A saved program has no line of source to book a warning on."""
    return node.op.function if type(node.op) is CallFrom else node.op


class _Exporter:
    """Describes one trace."""

    def __init__(self, trace: Trace, target: Target, slots: Slots, tensors: Collector) -> None:
        self.trace, self.target, self.slots, self.tensors = trace, target, slots, tensors
        self.records = records_of(trace)
        self.names: dict[Value, str] = {}
        self.inputs: dict[Value, Path] = {}
        layout = {g.path: g.expected for g in trace.assumptions.guards if g.path in (ARGS, KWARGS)}
        self.count, self.keywords = layout[ARGS] - len(target.bound), list(layout[KWARGS] or ())
        self.positions: dict[str | None, int] = {}  # `f(x=x)` is saved as `f(x)`
        for keyword in target.parameters[self.count :]:
            if keyword not in self.keywords:
                break
            self.keywords.remove(keyword)
            self.positions[keyword] = self.count
            self.count += 1

    def entry(self) -> dict[str, Any]:
        trace = self.trace
        nodes = self._nodes(trace.graph)
        writes = [self._write(write) for write in writes_of(trace) if self._matters(write)]
        result = self._operand(trace.result)
        written, _ = trace.graph.at_stake(trace.graph.nodes)
        return {
            "modes": _modes(trace),
            # Containers count as distinct only where the call could tell objects apart.
            "distinct": KWARGS in trace.assumptions.distinct,
            "checks": self._checks(),
            "inputs": [
                {"name": self.names[value], "path": self._route(path), "written": value in written}
                for value, path in self.inputs.items()
            ],
            "nodes": nodes,
            "writes": writes,
            "result": result,
        }

    def _route(self, path: Path) -> list[Any]:
        route: Route = self.slots.route(path)
        if route[0] == "kwargs" and route[1:] and route[1] in self.positions:
            route = ("args", self.positions[route[1]], *route[2:])
        return operands.encode(list(route), lambda s: {"attribute": s.name} if type(s) is Attribute else None)

    def _checks(self) -> list[dict[str, Any]]:
        any_order = self.target.keywords.issuperset(self.keywords)
        keywords = sorted(self.keywords) if any_order else self._operand(tuple(self.keywords))
        found = [
            {"path": ["args"], "test": "length", "expected": self.count},
            {"path": ["kwargs"], "test": "keywords" if any_order else "keys", "expected": keywords},
        ]
        for guard in questions(self.trace):
            if (name := guard.path.getter.__name__) in torch_settings.SAVED:
                found.append({"path": ["settings", name], "test": "equals", "expected": guard.expected})
        inputs = set(self.inputs.values())
        for guard in self.trace.assumptions.guards:
            if (tensor := asked_for_grad(guard)) is not None and self.slots.is_argument(tensor):
                found.append(
                    {"path": self._route(tensor), "test": "requires_grad", "expected": guard.expected}
                )
            if guard.path in (ARGS, KWARGS) or is_about_modes(guard):
                continue
            if guard.test in (spec.STRIDES, spec.STRIDE_ORDER) and guard.place is None:
                continue  # only operators depend on them, and the loaded program runs those again
            is_input = guard.path in inputs
            if guard.test is guards.SAME:  # a tied weight keeps both its names
                is_input = guard.expected in inputs and kind_at(guard.path) != "attribute"
            if is_input or any(map(self.slots.varies, paths_of(guard))):
                with at(str(guard.path)):
                    test, expected = self._test(guard)
                    found.append({"path": self._route(guard.path), "test": test, "expected": expected})
        return found

    def _test(self, guard: Guard) -> tuple[str, Any]:
        test, expected = guard.test, guard.expected
        if test is spec.TENSOR:
            return "tensor", operands.encode_layout(expected)
        if test is spec.STRIDES:
            return "strides", list(expected.strides)
        if test is spec.ARRAY:
            return "array", {"dtype": expected[0], "shape": list(expected[1]), "strides": list(expected[2])}
        if test is guards.TYPE:
            is_code = issubclass(expected, types.FunctionType | types.MethodType | nn.Module)
            need(not is_code, f"a {expected.__qualname__} cannot be an argument of a saved program")
            return "kind", checks.kind_of(expected)
        if test is guards.SAME:
            return "same", self._route(expected)
        if test is guards.LENGTH:
            return "length", expected
        need(test in (guards.IS, guards.EQUALS, guards.KEYS), f"a saved program cannot check that {guard}")
        need(constants.is_constant(expected), f"{constants.show(expected)} cannot be saved")
        return "keys" if test is guards.KEYS else "equals", self._operand(expected)

    def _name(self, value: Value) -> str:
        if value in self.trace.sources:
            self.inputs[value] = self.trace.sources[value]
        return self.names.setdefault(value, f"v{len(self.names)}")

    def _reference(self, obj: Any) -> Any:
        if type(obj) is Value:
            return self._operand(self.records[obj]) if obj in self.records else {"value": self._name(obj)}
        return {"tensor": self.tensors.add(obj, "constant")} if tensor_spec.is_tensor(obj) else None

    def _operand(self, operand: Any) -> Any:
        return operands.encode(operand, self._reference)

    def _results(self, results: Any, used: Container[Value]) -> Any:
        if type(results) is not Value:
            return None if results is None else [self._results(item, used) for item in results]
        if results not in used:  # such as the statistics of a batch norm, whose shapes torch does not promise
            return None
        return {"name": self._name(results), **(operands.encode_layout(results.spec) if results.spec else {})}

    def _nodes(self, graph: Graph) -> list[dict[str, Any]]:
        used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
        return [self._node(node, node.outputs if node.unsure else used) for node in graph.nodes]

    def _node(self, node: Node, used: Container[Value]) -> dict[str, Any]:
        with at(str(node.place or node.name)):
            return {
                "op": allowed.SCAN if type(node.op) is Scan else allowed.name_of(_function(node)),
                "args": self._operand(list(node.args)),
                "kwargs": {key: self._operand(arg) for key, arg in node.kwargs.items()},
                "results": self._results(node.results, used),
                **(self._loop(node.op) if type(node.op) is Scan else {}),
            }

    def _loop(self, scan: Scan) -> dict[str, Any]:
        graph = scan.body.copy()  # two nodes may share a body, and each name is defined once
        body = {
            "inputs": self._results(graph.inputs, graph.inputs),
            "nodes": self._nodes(graph),
            "outputs": self._operand(graph.outputs),
        }
        return {"carried": scan.carried, "scanned": scan.scanned, "reverse": scan.reverse, "body": body}

    def _matters(self, write: Write) -> bool:
        """Whether a write has to be carried. One that leaves fixed state as it is now does not."""
        if write.action == "extend" and not write.value:
            return False
        if write.action != "extend" or self.slots.is_argument(write.path):
            if self.slots.varies(write.path):
                return True
            now = self.slots.fetch(write.path)
            now = Record.of(now).items if write.action == "replace" else now
            value = ir.substitute(write.value, lambda v: self.slots.fetch(self.trace.sources[v]))
            if constants.constant_key(now) == constants.constant_key(
                MISSING if write.action == "delete" else value
            ):
                return False
        verb = "appends to" if write.action == "extend" else "changes"
        raise ProgramError(f"it {verb} {write.path}, and a saved program carries only tensors between calls")

    def _write(self, write: Write) -> dict[str, Any]:
        return {"action": write.action, "path": self._route(write.path), "value": self._operand(write.value)}
