"""Reads a trace's epilogue as data: the objects that it builds, and its writes to those that existed."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..core import spec
from ..core.ir import Node, Trace, Value
from ..core.paths import Path
from ..host import torch_private
from ..runtime import write_back
from . import operands
from .errors import ProgramError
from .operands import Record


class StateWrite(NamedTuple):
    action: str  # "set", "delete", "replace" or "extend"
    path: Path  # of the item that is set or deleted, or of the container
    value: Any


def _write(node: Node, sources: dict[Value, Path]) -> StateWrite | None:
    """What an epilogue node does to an object that existed before the call."""
    if not node.args or type(node.args[0]) is not Value or node.args[0] not in sources:
        return None
    path, *rest = sources[node.args[0]], *node.args[1:]
    if node.op is write_back.write_field:
        return StateWrite("set", path.field(rest[0], rest[1]), rest[2])
    if node.op is write_back.replace_items or node.op is list.extend:
        return StateWrite("extend" if node.op is list.extend else "replace", path, rest[-1])
    action = {"__setitem__": "set", "pop": "delete"}.get(node.name)
    return StateWrite(action, spec.item_path(path, dict, rest[0]), rest[1]) if action else None


def writes_of(trace: Trace) -> list[StateWrite]:
    return [write for node in trace.epilogue if (write := _write(node, trace.sources))]


def records_of(trace: Trace) -> dict[Value, Record]:
    """The objects that the epilogue builds.

    Warnings are left out, as they point into the source, and so is `detach_`, as there are no gradients.
    """
    records: dict[Value, Record] = {}
    for node in trace.epilogue:
        if node.op is write_back.new_object:
            records[node.results] = Record(*node.args)
        elif node.op is write_back.write_field and node.args[0] in records:
            records[node.args[0]].attributes += (node.args[2:],)
        elif isinstance(node.op, type) and (base := operands.base_of(node.op)):
            records[node.results] = Record(node.op, base, *node.args)
        elif node.op not in (write_back.warn, torch_private.TensorBase.detach_) and not _write(
            node, trace.sources
        ):
            raise ProgramError(f"it ends with a step that cannot be saved ({node.name})")
    return records
