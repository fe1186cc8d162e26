"""Describes a target's traces and state as JSON."""

from __future__ import annotations

import inspect
import json
from collections.abc import Container, Iterator
from typing import Any

import torch

from ..core import constants, guards, ir, object_guards, paths, tensor_spec
from ..core.constants import MISSING
from ..core.guards import Guard
from ..core.ir import Graph, Node, Scan, Trace, Value
from ..core.paths import ARGS, KWARGS, Path
from ..frontend.wrappers import caches_of
from ..host import torch_private, torch_settings
from ..trace.sites import CallFrom
from . import access, allowed, checks, folder, formats, modes, operands
from .epilogue import StateWrite, records_of, writes_of
from .errors import ProgramError, at, require
from .operands import Record
from .selection import current_traces
from .slots import Slot, TargetState, kind_at
from .target import SaveTarget
from .weights import Blocks, Collector

_ONLY_TENSORS = "and a saved program carries only tensors between calls"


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
    """One entry for each spec and branch. What was recorded without autograd is preferred."""
    entries: dict[str, dict[str, Any]] = {}
    failures = []
    traces = [*sorted(recorded, key=lambda trace: trace.graph.tracked), *rehearsed]
    for trace in sorted(traces, key=modes.saw_argument_with_grad):
        try:
            entry = _Exporter(trace, target, state, tensors).entry()
        except ProgramError as error:
            if not trace.graph.tracked and trace in recorded:
                raise
            advice = ". That call was recorded with gradients: try it under torch.no_grad()"
            failures.append(f"{error}{advice}" if trace in recorded else str(error))
            continue
        assumed = sorted(map(json.dumps, entry["checks"]))
        entries.setdefault(repr((entry["modes"], assumed, _branch(trace.graph))), entry)
    if not entries:
        raise ProgramError(failures[0])
    return _merge_grad_modes(list(entries.values()))


def _branch(graph: Graph) -> list[Any]:
    """What the recorded call's data decided: the values that Python read, and data-dependent shapes."""
    branch = []
    for node in graph.nodes:
        if node.op is ir.expect:
            _, expected = node.args
            branch.append(expected)
        elif node.unsure:
            branch += [value.spec.shape for value in node.outputs if value.spec]
    return branch


def _merge_grad_modes(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Two entries that differ only in the grad mode that they check become one that checks none."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        others = [check for check in entry["checks"] if check["path"] != ["settings", "is_grad_enabled"]]
        groups.setdefault(json.dumps({**entry, "checks": others}), []).append(entry)
    return [group[0] if len(group) == 1 else json.loads(text) for text, group in groups.items()]


def _function(node: Node) -> Any:
    """Without the wrapper that attributes warnings to the user's line: a saved program has no source."""
    return node.op.function if type(node.op) is CallFrom else node.op


class _Exporter:
    """Describes one trace."""

    def __init__(self, trace: Trace, target: SaveTarget, state: TargetState, tensors: Collector) -> None:
        self.trace, self.target, self.state, self.tensors = trace, target, state, tensors
        self.records = records_of(trace)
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
        nodes = self._nodes(trace.graph)
        writes = [self._write(write) for write in writes_of(trace) if self._is_saved(write)]
        result = self._operand(trace.result)
        written, _ = trace.graph.at_stake(trace.graph.nodes)
        return {
            "modes": modes.recorded(trace),
            # Containers count as distinct only where the call could tell objects apart.
            "distinct": KWARGS in trace.assumptions.distinct,
            "checks": [*self._signature_checks(), *self._setting_checks(), *self._other_checks()],
            "inputs": [
                {
                    "name": self.names[value],
                    "path": access.encode(self._path(path)),
                    "written": value in written,
                }
                for value, path in self.inputs.items()
            ],
            "nodes": nodes,
            "writes": writes,
            "result": result,
        }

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
                    check = checks.encode(Guard(self._path(guard.path), guard.test, expected))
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
