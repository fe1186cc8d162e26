"""Reads a program's JSON into entries, and checks every part of it. No operator runs on data here."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..core import constants, general, ir, sizes
from ..core.guards import SAME, Guard
from ..core.ir import Graph, Mode, Node, Scan, Value
from ..core.paths import Path
from ..host import torch_private
from . import access, all_sizes, allowed, checks, operands, shapes, variables, weights
from .access import STATE
from .epilogue import StateWrite
from .errors import at, limited, require, typed
from .modes import Modes
from .operands import MAX_NESTING
from .slots import Slot, is_slot_name

# These limits bound the time and memory that a damaged file can cost. Real programs stay far below them.
MAX_ENTRIES = 1024
MAX_PARAMETERS = 4096
MAX_ITEMS = 500_000  # tensors or slots in a program; checks, inputs, nodes or writes in an entry
MAX_LOOP_DEPTH = 8
MAX_RESULT_DEPTH = 2  # an operator returns at most a tuple of lists
_MODE = Mode(grad=False, inference=False)
_ACTIONS = ("set", "delete", "replace", "extend")


@dataclasses.dataclass
class SavedEntry:
    """If `guards` and the size check hold: fetch `inputs`, run `graph`, do `writes`, return `result`."""

    modes: Modes
    distinct: bool  # no tensor may be passed twice, unless a guard says so
    guards: list[Guard]
    inputs: dict[Value, Path]
    written: list[Path]  # the inputs that the graph changes in place
    graph: Graph
    writes: list[StateWrite]
    result: Any

    @functools.cached_property
    def size_checks(self) -> general.GraphChecks:
        return general.checks(self.graph)

    def changes(self) -> list[str]:
        """The names of the arguments and the state that it writes to."""
        changed = [*self.written, *(write.path for write in self.writes)]
        return list(dict.fromkeys(map(str, changed)))

    def paths(self) -> list[Path]:
        """Everything that it reads or writes outside its graph."""
        guarded = [path for guard in self.guards for path in guard.paths]
        return [*self.inputs.values(), *guarded, *(write.path for write in self.writes)]


@dataclasses.dataclass
class Contents:
    document: dict[str, Any]
    blocks: weights.Blocks
    name: str
    parameters: list[str | None]
    slots: list[Slot]
    entries: list[SavedEntry]

    def __reduce__(self) -> tuple[Any, ...]:
        return read, (self.document, self.blocks)


def read(document: dict[str, Any], blocks: weights.Blocks) -> Contents:
    with torch_private.outside_transforms(), torch.no_grad():
        tensors = _each(document, "tensors", MAX_ITEMS, lambda data: weights.view(data, blocks))

        def tensor(index: Any) -> torch.Tensor:
            require(0 <= typed(index, int) < len(tensors), f"there is no tensor {index}")
            return tensors[index]

        parameters = _each(document, "parameters", MAX_PARAMETERS, lambda name: name and typed(name, str))
        slots = _slots(limited(list(typed(document["state"], dict).items()), MAX_ITEMS, "slots"), tensor)
        entries = _each(document, "entries", MAX_ENTRIES, lambda d: _EntryReader(tensor, parameters).entry(d))
        require(entries, "it has no entry")
        _check_state(slots, entries)
    return Contents(document, blocks, typed(document["name"], str), parameters, slots, entries)


def _each(data: Any, key: str, most: int, read_one: Callable[[Any], Any]) -> list[Any]:
    found = []
    for index, item in enumerate(limited(typed(data, dict)[key], most, key)):
        with at(f"{key}[{index}]"):
            found.append(read_one(item))
    return found


def _slots(rows: list[tuple[str, Any]], tensor: Callable[[Any], torch.Tensor]) -> list[Slot]:
    references = {"tensor": tensor, "generator": lambda index: torch.Generator().set_state(tensor(index))}
    names, slots = {name for name, _ in rows}, []
    for name, data in rows:
        with at(f"state[{name!r}]"):
            parts = limited(name.split("."), MAX_NESTING, "parts in its name")
            prefixes = (".".join(parts[:count]) for count in range(len(parts)))
            require(is_slot_name(name) and names.isdisjoint(prefixes), "that name is not available")
            kind, value = data["kind"], operands.realise(operands.decode(data["value"], references))
            require(kind in ("parameter", "buffer", "attribute"), f"{kind!r} is not a kind of state")
            require(kind == "attribute" or value is None or type(value) is torch.Tensor, "it is not a tensor")
            slots.append(Slot(name, kind, value))
    return slots


def _check_state(slots: list[Slot], entries: list[SavedEntry]) -> None:
    """Each slot that an entry uses must exist, and some entry must accept the slots that no call rebinds."""
    state = {slot.name: slot.value for slot in slots}
    for index, entry in enumerate(entries):
        for path in entry.paths():
            name = access.slot_of(path)
            require(name is None or name in state, f"entries[{index}]: there is no {path}")
    live = {access.slot_of(write.path) for entry in entries for write in entry.writes}
    fixed = state.keys() - live
    complaints = [_state_complaint(entry, fixed, {STATE: state}) for entry in entries]
    require(None in complaints, f"the state fits no entry: {complaints[0]}")


def _state_complaint(entry: SavedEntry, names: set[str], found: dict[Path, Any]) -> str | None:
    for guard in entry.guards:
        if access.slot_of(guard.path) in names and guard.test is not SAME and not checks.holds(guard, found):
            return checks.complaint(guard, found)
    return None


class _EntryReader:
    def __init__(
        self,
        tensor: Callable[[Any], torch.Tensor],
        parameters: list[str | None],
        outer: _EntryReader | None = None,
    ) -> None:
        self.parameters = parameters
        self.depth: int = outer.depth + 1 if outer else 0
        self.table: variables.Reader = outer.table if outer else variables.Reader()
        self.values: dict[str, Value] = {}
        self.first_guards: dict[Path, Guard] = {}  # the first on a path says what is there
        self.written: list[Path] = []
        self.tensor = tensor

    def entry(self, data: dict[str, Any]) -> SavedEntry:
        modes = {key: data["modes"][key] for key in ("default_dtype", "autocast")}
        default_dtype = operands.from_torch(modes["default_dtype"], torch.dtype)
        if modes["autocast"] is not None:
            operands.from_torch(modes["autocast"], torch.dtype)
        if "variables" in data:
            _each(data, "variables", variables.MAX_ROWS, self.table.row)
            _each(data, "conditions", variables.MAX_ROWS, self.table.condition)
        guards = _each(data, "checks", MAX_ITEMS, lambda c: checks.decode(c, self.parameters, self.table))
        for guard in guards:
            self.first_guards.setdefault(guard.path, guard)
        inputs = dict(_each(data, "inputs", MAX_ITEMS, self._input))
        nodes = _each(data, "nodes", MAX_ITEMS, self._node)
        writes = _each(data, "writes", MAX_ITEMS, self._write)
        with at("result"):
            result = self._operand(data["result"])
        made = {value for node in nodes for value in node.outputs}
        escaping = _values_in([result, *(write.value for write in writes)])
        outputs = [value for value in escaping if value in made]
        graph = Graph(list(inputs), nodes, list(dict.fromkeys(outputs)), _MODE)
        shapes.derive(graph, default_dtype)
        if self.table.variables:
            all_sizes.derive(graph, self.table.conditions)
        distinct = typed(data["distinct"], bool)
        return SavedEntry(modes, distinct, guards, inputs, self.written, graph, writes, result)

    def _define(self, name: Any, value: Value) -> Value:
        require(typed(name, str) not in self.values, f"{name} is defined twice")
        self.values[name] = value
        return value

    def _operand(self, data: Any) -> Any:
        return operands.decode(data, {"value": self.values.__getitem__})

    def _argument(self, data: Any) -> Any:
        """An operand of a node, which may hold sizes."""
        tags = {"value": self.values.__getitem__, "sum": self.table.sum, "array": operands.decode_array}
        return operands.decode(data, tags)

    def _input(self, data: dict[str, Any]) -> tuple[Value, Path]:
        path = access.decode(data["path"], self.parameters)
        require(path in self.first_guards, f"{path} has no check")
        guard = self.first_guards[path]
        spec = guard.expected if guard.test in checks.LAYOUTS else None
        is_float = guard.test is checks.KIND and guard.expected == "float"
        value = self._define(data["name"], Value(spec, str(path), is_float))
        if "int" in data:
            require(guard.test is checks.KIND and guard.expected == "int", f"{path} is not checked as an int")
            value.integer = self._integer(data["int"])
        if typed(data["written"], bool):
            require(spec, "only a tensor can be written in place")
            self.written.append(path)
        return value, path

    def _results(self, data: Any, depth: int = 0) -> Any:
        require(depth <= MAX_RESULT_DEPTH, "its results are nested too deeply")
        if type(data) is list:
            return tuple(self._results(item, depth + 1) for item in data)
        if data is None:
            return None
        is_tensor = data.keys() not in ({"name"}, {"name", "int"})
        value = self._define(data["name"], Value(self.table.layout(data) if is_tensor else None))
        if not is_tensor and "int" in data:
            require(self.depth == 0, "a loop cannot give a variable its value")
            value.integer = self._integer(data["int"])
        return value

    def _integer(self, data: Any) -> int:
        require(self.table.variables, "only an entry with variables can state an int")
        return self.table.size(data)

    def _node(self, data: dict[str, Any]) -> Node:
        if data["op"] == allowed.SCAN:
            return self._scan(data)
        op = allowed.find(typed(data["op"], str))
        with at(data["op"]):
            if op is ir.literal or op is ir.constant:
                (reference,) = data["args"]
                node = Node(op, (self.tensor(reference["tensor"]),))
            else:
                kwargs = {key: self._argument(arg) for key, arg in typed(data["kwargs"], dict).items()}
                node = Node(op, tuple(self._argument(typed(data["args"], list))), kwargs)
                require(_is_plain((node.args, list(kwargs.values()))), "an operator cannot take an object")
            node.results = self._results(data["results"])
        return node

    def _scan(self, data: dict[str, Any]) -> Node:
        """A loop's body is a scope of its own."""
        require(self.depth < MAX_LOOP_DEPTH, f"its loops nest more than {MAX_LOOP_DEPTH} deep")
        inner, body = _EntryReader(self.tensor, [], self), data["body"]
        length, *args = self._argument(typed(data["args"], list))
        carried, scanned = operands.size(data["carried"]), operands.size(data["scanned"])
        inputs = [typed(value, Value) for value in _each(body, "inputs", MAX_ITEMS, inner._results)]
        nodes = _each(body, "nodes", MAX_ITEMS, inner._node)
        outputs = _each(body, "outputs", MAX_ITEMS, lambda output: typed(inner._operand(output), Value))
        loop = Scan(Graph(inputs, nodes, outputs, _MODE), carried, scanned, typed(data["reverse"], bool))
        results = self._results(typed(data["results"], list))
        operands.size(sizes.hint(length))
        return Node(loop, (length, *args), results=results)

    def _write(self, data: dict[str, Any]) -> StateWrite:
        action, path = data["action"], access.decode(data["path"], self.parameters)
        value = self._operand(data["value"])
        require(action in _ACTIONS, f"{action!r} is not an action")
        is_one_item = action in ("set", "delete")
        container = path.parent if is_one_item else path
        require(container is STATE or container in self.first_guards, f"{path} has no check")
        require(is_one_item or type(value) is tuple, "it needs a tuple of items")
        return StateWrite(action, path, value)


def _is_plain(operand: Any) -> bool:
    if type(operand) in (tuple, list):
        return all(map(_is_plain, operand))
    return type(operand) in (Value, sizes.Size, np.ndarray) or constants.is_constant(operand)


def _values_in(operand: Any) -> list[Value]:
    if type(operand) is operands.Record:
        operand = operand.items, operand.attributes
    elif type(operand) is operands.Made:
        operand = operand.parts
    if type(operand) in (tuple, list):
        return [value for item in operand for value in _values_in(item)]
    return [operand] if type(operand) is Value else []
