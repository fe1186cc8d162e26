"""Reads a trace's epilogue as data: the objects that it builds, and its writes to those that existed."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..core import object_guards
from ..core.ir import Node, Trace, Value
from ..core.paths import Path
from ..host import torch_private
from ..runtime import deferred, output, write_back
from . import allowed, python_calls
from .errors import ProgramError
from .operands import Made, Record, base_of

# Warnings point into the source, and a loaded program has no gradients to detach from.
_LEFT_OUT = (write_back.warn, torch_private.TensorBase.detach_)
_EFFECTS = {
    output.write: "prints or writes to a file",
    output.flush: "flushes a file",
    output.log: "logs a message",
    output.call_on: "uses a progress bar",
    deferred.enqueue: "calls jitspec.defer",
}
_UNSEEN_STATE = "uses a clock or Python's random numbers, or writes to a NumPy array from outside"


class StateWrite(NamedTuple):
    action: str  # "set", "delete", "replace" or "extend"
    path: Path  # of the item that is set or deleted, or of the container
    value: Any


def check_has_no_effects(trace: Trace) -> None:
    """A saved program runs no Python but jitspec's own, and touches nothing but its state."""
    advice = "which a saved program cannot do. Move that out of the function that you save"
    for node in trace.epilogue:
        if effect := _EFFECTS.get(node.op):
            raise ProgramError(f"it {effect}, {advice}")
    if ordered := [node for node in trace.graph.nodes if node.in_order and not _is_listed(node)]:
        where = next((f" at {node.place}" for node in ordered if node.place), "")
        raise ProgramError(f"it {_UNSEEN_STATE}{where}, {advice}")


def _is_listed(node: Node) -> bool:
    function, _ = python_calls.unwrapped(node)
    return allowed.is_listed(function)


def text_nodes(trace: Trace) -> list[Node]:
    """Those that make text, and the containers that it shows. They are saved as the end of the graph."""
    needed: set[Value] = set()
    found = []
    for node in reversed(trace.epilogue):
        if node.results in needed or (_is_listed(node) and not isinstance(node.op, type)):
            found.append(node)
            needed.update(node.inputs)
    return found[::-1]


def _write(node: Node, sources: dict[Value, Path]) -> StateWrite | None:
    """What an epilogue node does to an object that existed before the call."""
    if not node.args or type(node.args[0]) is not Value or node.args[0] not in sources:
        return None
    obj, *operands = node.args
    path = sources[obj]
    if node.op is write_back.write_field:
        owner, name, value = operands
        return StateWrite("set", path.field(owner, name), value)
    if node.op is write_back.replace_items:
        _, items = operands
        return StateWrite("replace", path, items)
    if node.op is list.extend:
        (items,) = operands
        return StateWrite("extend", path, items)
    if action := {"__setitem__": "set", "pop": "delete"}.get(node.name):
        key, value = operands
        return StateWrite(action, object_guards.item_path(path, dict, key), value)
    return None


def _check_leaves_gradients(trace: Trace) -> None:
    sources, field = trace.sources, (torch_private.TensorBase, "grad")
    replaced = [node.args[0] for node in trace.epilogue if node.op is write_back.set_gradient]
    paths = [sources[value].field(*field) for value in replaced if value in sources]
    paths += [sources[value] for value in trace.graph.at_stake(trace.graph.nodes)[0]]
    for path in paths:
        if path.extra == field:
            raise ProgramError(
                f"it writes {path}, and a saved program has no gradients. Save the forward pass"
            )


def writes_of(trace: Trace) -> list[StateWrite]:
    _check_leaves_gradients(trace)
    return [write for node in trace.epilogue if (write := _write(node, trace.sources))]


def records_of(trace: Trace) -> dict[Value, Record | Made]:
    """The objects that the epilogue builds."""
    records: dict[Value, Any] = {}
    for_text = set(text_nodes(trace))
    for node in [node for node in trace.epilogue if node not in for_text]:
        if node.op is write_back.new_object:
            records[node.results] = Record(*node.args)
        elif node.op is write_back.write_field and node.args[0] in records:
            obj, _, name, value = node.args
            records[obj].attributes += ((name, value),)
        elif node.op is torch.Size or node.op is slice:
            records[node.results] = Made(node.op, node.args if node.op is slice else node.args[0])
        elif isinstance(node.op, type) and (base := base_of(node.op)):
            records[node.results] = Record(node.op, base, *node.args)
        elif node.op not in _LEFT_OUT and _write(node, trace.sources) is None:
            raise ProgramError(f"it ends with a step that cannot be saved ({node.name})")
    return records
