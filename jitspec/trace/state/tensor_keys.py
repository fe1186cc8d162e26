"""Dicts that have tensors as keys, such as an optimizer's state.

A path that held such a key would keep the tensor alive, and hashing one runs Python. So a key and its item
are fetched by their position in the dict, and a guard says that the key there is the same tensor.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...core import constants, object_guards, paths
from ...core.guards import LENGTH
from ...core.paths import Path
from ...core.tensor_spec import is_tensor
from .outside import Outside

if TYPE_CHECKING:
    from .reads import State


def is_key(state: State, record: Outside, key: Any) -> bool:
    """Whether it is a tensor that this dict finds by its identity."""
    if record.base is not dict or not is_tensor(key):
        return False
    state.note_class(type(key))
    return True


def are_in(record: Outside) -> bool:
    """Whether some keys were tensors before the call, and any others constants."""
    if record.base is not dict:
        return False
    keys = dict.keys(_content(record))
    if len(keys) > object_guards.MAX_SIZE or set(map(type, keys)) <= constants.ATOMS:
        return False
    return any(map(is_tensor, keys)) and all(is_tensor(key) or constants.is_constant(key) for key in keys)


def read_key(state: State, record: Outside, key: Any) -> None:
    """The item under a tensor, or that there is none."""
    if record.rewritten or key in record.keys:
        state.own_writes_met += 1
        return
    if record.positions is None:
        record.positions = {id(known): index for index, known in enumerate(dict.keys(_content(record)))}
    if id(key) in record.positions:
        _read_entry(state, record, key, record.positions[id(key)])
    elif state.find(key) is not None and not record.lacks_other_keys:
        record.lacks_other_keys = True
        state.guard(record.path, LENGTH, len(record.positions))
        for index, known in enumerate(dict.keys(_content(record))):  # tensors are guarded to stay distinct
            state.reach(known, _key_path(record, index))


def read_items(state: State, record: Outside) -> None:
    content = _content(record)
    state.guard(record.path, LENGTH, dict.__len__(content))
    for index, key in enumerate(dict.keys(content)):
        _read_entry(state, record, key, index)


def _content(record: Outside) -> dict[Any, Any]:
    return record.obj if record.before is None else record.before


def _key_path(record: Outside, index: int) -> Path:
    return paths.by_position(record.path, dict.keys, index)


def _read_entry(state: State, record: Outside, key: Any, index: int) -> None:
    state.reach(key, _key_path(record, index))
    item, path = dict.__getitem__(_content(record), key), paths.by_position(record.path, dict.values, index)
    state.reach(item, path)
    state.ints.pin(path)  # going through the dict would hand a varying int out without a copy
