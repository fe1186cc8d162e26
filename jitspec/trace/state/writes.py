"""Notes a write to an outside object just before it happens, so that the epilogue can repeat it."""

from __future__ import annotations

from typing import Any

from ...core import constants, paths
from ..refusal import Refusal
from . import c_types, tensor_keys
from .outside import Outside
from .reads import State


def set_key(state: State, record: Outside, key: Any, delete: bool = False) -> None:
    state.use(key)
    if not (constants.is_constant(key) or tensor_keys.is_key(state, record, key)):
        raise Refusal(f"it stores under a key in {record.path} that is not a constant")
    if c_types.holds_nan(key):  # each NaN object is a key of its own
        raise Refusal(f"it stores under a key in {record.path} that is NaN")
    if delete:
        state.read_key(record, key)
    _note_container(state, record)
    was_deleted = record.keys.get(key, False)
    if delete or not dict.__contains__(record.obj, key):
        record.keys.pop(key, None)  # it moves to the end, as it does in the dict
    record.keys[key] = delete or was_deleted


def set_field(state: State, record: Outside, owner: type, name: str) -> None:
    _note(state, record)
    record.fields.setdefault((owner, name), paths.read_field(record.obj, owner, name))


def append(state: State, record: Outside) -> None:
    """Items go onto the end of a list, which needs no guard on what it holds."""
    _note_container(state, record)


def rewrite(state: State, record: Outside) -> None:
    """Any other change to a container. The old content is guarded, and the epilogue replaces all of it."""
    state.read_items(record)
    state.read_hidden_fields(record.obj)
    _note_container(state, record)
    record.rewritten = True


def _note(state: State, record: Outside) -> None:
    state.own_writes_met += 1
    state.written[id(record.obj)] = record


def _note_container(state: State, record: Outside) -> None:
    _note(state, record)
    base = record.base
    if record.before is None and base is not None:
        items = base.items(record.obj) if issubclass(base, dict) else base.__iter__(record.obj)
        record.before = base(items)
