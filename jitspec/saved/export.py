"""Describes a target's traces and state as JSON."""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import torch

from ..core import constants, general, guards, ir, object_guards, paths, sizes, tensor_spec
from ..core.constants import MISSING
from ..core.guards import Guard
from ..core.ir import Graph, Node, Scan, Trace, Value
from ..core.paths import ARGS, KWARGS, Path
from ..frontend.wrappers import caches_of
from ..host import torch_private, torch_settings
from ..trace.sites import CallFrom
from . import access, allowed, checks, folder, formats, modes, operands, python_calls, variables
from .epilogue import StateWrite, records_of, text_nodes, writes_of
from .errors import ProgramError, at, require
from .operands import Record
from .selection import branch, current_traces
from .slots import Slot, TargetState, kind_at
from .target import SaveTarget
from .weights import Blocks, Collector

_ONLY_TENSORS = "and a saved program carries only tensors and varying numbers between calls"


def export(jitted: Any) -> tuple[dict[str, Any], Blocks]:
    name = getattr(jitted, "__qualname__", type(jitted).__qualname__)
    caches_of(jitted)  # raises TypeError for what is not jitted
    with at(f"cannot save {name}"), torch_private.outside_transforms(), torch.no_grad():
        target = SaveTarget.of(jitted)
        owner = getattr(inspect.unwrap(jitted), "__self__", getattr(jitted, "__self__", jitted))
        state, tensors = TargetState(target.bound, owner), Collector()
        entries = _entries(*current_traces(target, state), target, state, tensors)
        slots = {slot.name: _encode_slot(slot, tensors) for slot in state.slots.values()}
        views, blocks = tensors.finish()
    document = {
        "producer": folder.PRODUCER,
        "format": formats.oldest_for(entries),
        "torch": str(torch.__version__),
        "name": name,
        "weights": "",  # `folder.write` names the file
        "parameters": target.parameters,
        "tensors": views,
        "state": slots,
        "entries": entries,
    }
    return document, blocks


def _encode_slot(slot: Slot, tensors: Collector) -> dict[str, Any]:
    def reference(obj: Any) -> dict[str, int] | None:
        if isinstance(obj, torch.Generator):
            return {"generator": tensors.add(obj.get_state(), slot.name)}
        return {"tensor": tensors.add(obj, slot.name)} if tensor_spec.is_tensor(obj) else None

    with at(slot.name):
        value = operands.encode(slot.value, reference)
    fits_its_kind = tensor_spec.is_tensor(slot.value) or slot.value is None
    return {"kind": slot.kind if fits_its_kind else "attribute", "value": value}


def _entries(
    recorded: list[Trace], rehearsed: list[Trace], target: SaveTarget, state: TargetState, tensors: Collector
) -> list[dict[str, Any]]:
    """One entry for each spec and branch. General ones come first, then those recorded without autograd."""
    entries: dict[str, dict[str, Any]] = {}
    failures = []
    traces = [*sorted(recorded, key=lambda trace: trace.graph.tracked), *rehearsed]
    for trace in sorted(traces, key=lambda t: (modes.saw_argument_with_grad(t), not t.graph.is_general)):
        try:
            entry = _Exporter(trace, target, state, tensors).entry()
        except ProgramError as error:
            if not trace.graph.tracked and trace in recorded:
                raise
            advice = ". That call was recorded with gradients: try it under torch.no_grad()"
            failures.append(f"{error}{advice}" if trace in recorded else str(error))
            continue
        assumed = sorted(map(json.dumps, entry["checks"] + entry.get("conditions", [])))
        assumed += [json.dumps(row) for row in entry.get("variables", ()) if "op" in row]
        assumed += [json.dumps([each["path"], each["int"]]) for each in entry["inputs"] if "int" in each]
        entries.setdefault(repr((entry["modes"], assumed, branch(trace))), entry)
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


def _without_free_strides(trace: Trace) -> Callable[[Any], Any]:
    """What takes the variables for the strides of dimensions of size 1 out of an operand.

    Only operators depend on those, and the loaded program runs them again. Each has one condition.
    """
    definitions = general.guard_check(trace.assumptions).definitions
    strides = [(variable, field) for variable, field in definitions if field.kind == "stride"]
    free = {variable for variable, field in strides if sizes.same(field.value.tensor.shape[field.dim], 1)}
    values = {
        variable: variable.size - condition.size
        for condition in trace.assumptions.conditions
        for variable in free.intersection(sizes.variables_in(condition.size))
    }
    return lambda operand: _evaluated(operand, values, trace.graph) if values else operand


def _evaluated(operand: Any, values: dict[sizes.Variable, int], graph: Graph) -> Any:
    with sizes.Conditions(graph.conditions):
        return sizes.map_sizes(operand, lambda size: sizes.evaluate(size, values))


def _function(node: Node) -> Any:
    """Without the wrapper that attributes warnings to the user's line: a saved program has no source."""
    return node.op.function if type(node.op) is CallFrom else node.op


class _Exporter:
    """Describes one trace."""

    def __init__(self, trace: Trace, target: SaveTarget, state: TargetState, tensors: Collector) -> None:
        self.trace, self.target, self.state, self.tensors = trace, target, state, tensors
        self.records, self._text_nodes = records_of(trace), text_nodes(trace)
        self.table, self.simplify = variables.Writer(), _without_free_strides(trace)
        self.names: dict[Value, str] = {}
        self.inputs: dict[Value, Path] = {}
        top = {g.path: g.expected for g in trace.assumptions.guards if g.path in (ARGS, KWARGS)}
        self.count = top[ARGS] - len(target.bound)  # of positional arguments
        self.keywords = list(top[KWARGS] or ())  # without any, the guard is on a length of 0
        self.positions: dict[str | None, int] = {}  # `f(x=x)` is saved as `f(x)`
        for keyword in target.parameters[self.count :]:
            if keyword not in self.keywords:
                break
            self.keywords.remove(keyword)
            self.positions[keyword] = self.count
            self.count += 1

    def entry(self) -> dict[str, Any]:
        trace = self.trace
        # Each is an input, used or not, and in this order each variable is first seen where it is defined.
        for value in trace.assumptions.sized:
            if sizes.is_symbolic(numbers := self.simplify((value.spec, value.integer))):
                self._name(value)
                for size in sizes.sizes_in(numbers):
                    self.table.size(size)
        nodes = self._nodes(dataclasses.replace(trace.graph, nodes=trace.graph.nodes + self._text_nodes))
        writes = [self._write(write) for write in writes_of(trace) if self._is_saved(write)]
        result = self._operand(trace.result)
        written, _ = trace.graph.at_stake(trace.graph.nodes)
        return {
            "modes": modes.recorded(trace),
            # Containers count as distinct only where the call could tell objects apart.
            "distinct": KWARGS in trace.assumptions.distinct,
            **self._sizes(),
            "checks": [*self._signature_checks(), *self._setting_checks(), *self._other_checks()],
            "inputs": [
                {
                    "name": self.names[value],
                    "path": access.encode(self._path(path)),
                    "written": value in written,
                    **({"int": self.table.size(value.integer)} if type(value.integer) is sizes.Size else {}),
                }
                for value, path in self.inputs.items()
            ],
            "nodes": nodes,
            "writes": writes,
            "result": result,
        }

    def _sizes(self) -> dict[str, Any]:
        conditions = [c for c in self.simplify(self.trace.graph.conditions) if sizes.is_symbolic(c.size)]
        encoded = list(map(self.table.condition, conditions))
        return {"variables": self.table.rows, "conditions": encoded} if self.table.rows else {}

    def _path(self, path: Path) -> Path:
        return self.state.saved_path(path, self.positions)

    def _signature_checks(self) -> list[dict[str, Any]]:
        any_order = self.target.keywords.issuperset(self.keywords)
        count = Guard(ARGS, guards.LENGTH, self.count)
        keywords = Guard(KWARGS, checks.KEYWORDS if any_order else guards.KEYS, tuple(self.keywords))
        return [checks.encode(count), checks.encode(keywords)]

    def _setting_checks(self) -> Iterator[dict[str, Any]]:
        for guard in modes.settings_read(self.trace):
            if (name := guard.path.getter.__name__) in torch_settings.SAVED:
                yield checks.encode(Guard(access.setting(name), guards.EQUALS, guard.expected))

    def _other_checks(self) -> Iterator[dict[str, Any]]:
        inputs = set(self.inputs.values())
        for guard in self.trace.assumptions.guards:
            if (tensor := modes.requires_grad_read(guard)) is not None and self.state.is_argument(tensor):
                yield checks.encode(Guard(self._path(tensor), checks.REQUIRES_GRAD, guard.expected))
            if self._needs_check(guard, inputs):
                with at(str(guard.path)):
                    expected = self._path(guard.expected) if guard.test is guards.SAME else guard.expected
                    if guard.test is object_guards.GENERAL_TENSOR:
                        expected = self.simplify(expected)
                    check = checks.encode(Guard(self._path(guard.path), guard.test, expected), self.table)
                yield check

    def _needs_check(self, guard: Guard, inputs: set[Path]) -> bool:
        """Whether it guards an input, or something else that may differ between calls of the program."""
        if guard.path in (ARGS, KWARGS) or modes.is_about_modes(guard):
            return False
        if guard.path.getter is paths.instance_dict and guard in self.trace.assumptions.spec.guards:
            return False  # of a registered pytree class. The program checks each attribute instead.
        if guard.test in (object_guards.STRIDES, object_guards.STRIDE_ORDER) and guard.place is None:
            return False  # only operators depend on these, and the loaded program runs those again
        if guard.test is guards.SAME:  # a tied weight keeps both its names
            is_input = guard.expected in inputs and kind_at(guard.path) != "attribute"
        else:
            is_input = guard.path in inputs
        return is_input or any(map(self.state.varies, guard.paths))

    def _name(self, value: Value) -> str:
        if value in self.trace.sources:
            self.inputs[value] = self.trace.sources[value]
        return self.names.setdefault(value, f"v{len(self.names)}")

    def _reference(self, obj: Any) -> Any:
        if type(obj) is sizes.Size:
            return self.table.size(obj)
        if type(obj) is np.ndarray:
            return {"array": operands.encode_array(obj)}
        if type(obj) is Value:
            return self._operand(self.records[obj]) if obj in self.records else {"value": self._name(obj)}
        return {"tensor": self.tensors.add(obj, "constant")} if tensor_spec.is_tensor(obj) else None

    def _operand(self, operand: Any) -> Any:
        return operands.encode(operand, self._reference)

    def _results(self, results: Any, used: Container[Value]) -> Any:
        if results is None:
            return None
        if type(results) is not Value:
            return [self._results(item, used) for item in results]
        if results.integer is not None:
            return {"name": self._name(results), "int": self.table.size(results.integer)}
        if results not in used:  # such as the statistics of a batch norm, whose shapes torch does not promise
            return None
        layout = operands.encode_layout(results.spec, self.table.size) if results.spec else {}
        return {"name": self._name(results), **layout}

    def _nodes(self, graph: Graph) -> list[dict[str, Any]]:
        used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
        used.update(value for node in self._text_nodes for value in node.outputs)
        return [self._node(node, node.outputs if node.unsure else used) for node in graph.nodes]

    def _node(self, node: Node, used: Container[Value]) -> dict[str, Any]:
        function, args = python_calls.unwrapped(node)
        node = dataclasses.replace(node, op=function, args=args)
        with at(str(node.place or node.name)):
            return {
                "op": self._operator_name(node),
                "args": self._operand(list(node.args)),
                "kwargs": {key: self._operand(arg) for key, arg in node.kwargs.items()},
                "results": self._results(node.results, used),
                **(self._loop(node) if type(node.op) is Scan else {}),
            }

    def _operator_name(self, node: Node) -> str:
        try:
            return allowed.SCAN if type(node.op) is Scan else allowed.name_of(_function(node))
        except ProgramError as error:
            if (
                self.trace.graph.is_general
                and node.unsure
                and not isinstance(node.op, torch_private.Operator)
            ):
                advice = "With dynamic=False, each size is recorded by itself, and may need only its parts"
                raise ProgramError(f"{error}. {advice}") from None
            raise

    def _loop(self, node: Node) -> dict[str, Any]:
        scan, (_, *args) = node.op, node.args
        graph = scan.body.copy()  # two nodes may share a body, and each name is defined once
        if graph.is_general:  # in the file, it has the entry's variables instead of its own
            values = {}
            for variable, position, field in general.scan_fields(scan):
                spec = args[position].tensor
                values[variable] = (spec.shape if field.kind == "size" else spec.strides)[field.dim]
            with sizes.Conditions(self.trace.graph.conditions):
                graph, _ = general.with_sizes(graph, lambda size: sizes.evaluate(size, values))
        body = {
            "inputs": self._results(graph.inputs, graph.inputs),
            "nodes": self._nodes(graph),
            "outputs": self._operand(graph.outputs),
        }
        return {"carried": scan.carried, "scanned": scan.scanned, "reverse": scan.reverse, "body": body}

    def _is_saved(self, write: StateWrite) -> bool:
        """Whether the program has to make a write. Raises if it has to and cannot."""
        if write.action == "extend":
            if not write.value:
                return False
            if not self.state.is_argument(write.path):
                raise ProgramError(f"it appends to {write.path}, {_ONLY_TENSORS}")
        if self.state.varies(write.path):
            return True
        require(self._changes_nothing(write), f"it changes {write.path}, {_ONLY_TENSORS}")
        return False

    def _changes_nothing(self, write: StateWrite) -> bool:
        before = self.state.fetch(write.path)
        if write.action == "replace":
            before = Record.of(before).items
        after = ir.substitute(write.value, lambda value: self.state.fetch(self.trace.sources[value]))
        if write.action == "delete":
            after = MISSING
        return constants.constant_key(before) == constants.constant_key(after)

    def _write(self, write: StateWrite) -> dict[str, Any]:
        path = access.encode(self._path(write.path))
        return {"action": write.action, "path": path, "value": self._operand(write.value)}
