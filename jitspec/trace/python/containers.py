"""Which part of a builtin container an operation reads or writes."""

from __future__ import annotations

import collections
import math
import types
from typing import Any

import numpy as np

from ...core import guards
from ..refusal import Refusal
from ..state import Outside, State, writes

# Methods that go through the items, and those that also look into them.
_SHALLOW_READS = set("items keys values copy __iter__ __reversed__ __add__ __mul__".split())
_DEEP_READS = set(
    """index count __contains__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __repr__ __hash__ union intersection
    difference symmetric_difference issubset issuperset isdisjoint __or__ __and__ __sub__""".split()
)
# Changes that move items about without looking into them.
_MOVES = set("append appendleft insert pop popleft popitem clear reverse rotate move_to_end".split())
_MAX_MILESTONES = 64  # each becomes a condition that every hit checks
_EMPTY_FACTORIES = (dict, list, set, int, float)


def length(state: State, obj: Any) -> None:
    """`len(obj)` or its truth."""
    state.note_class(type(obj))
    if type(obj) is types.MappingProxyType:
        obj = state.behind_proxy(obj)
    record = state.find(obj)
    if record is not None and record.base is not None:
        state.read_length(record)
    elif record is not None and type(obj) is not np.ndarray:
        state.use(obj)


def load_item(state: State, obj: Any, key: Any) -> None:
    state.note_class(type(obj))
    if type(obj) is types.MappingProxyType:
        obj = state.behind_proxy(obj)
    record = state.find(obj)
    if record is not None and isinstance(obj, dict):
        state.read_key(record, key)
        if isinstance(obj, collections.defaultdict) and not dict.__contains__(obj, key):
            _add_default(state, record, key)
    elif record is not None and record.base is not None and type(key) is int:
        state.scalars.pin(key)
        state.read_index(record, key)
    elif _is_in_c(type(obj), "__getitem__"):
        state.open(obj)
        state.use(key)


def _add_default(state: State, record: Outside, key: Any) -> None:
    """A `defaultdict` lacks the key."""
    state.read_hidden_fields(record.obj)
    if type(record.obj) is not collections.defaultdict or record.obj.default_factory not in _EMPTY_FACTORIES:
        raise Refusal(f"it adds a default to {record.path}")
    writes.set_key(state, record, key)


def _is_name(state: State, item: Any) -> bool:
    """A string or a class, as registries hold. Others may be added to one without causing a miss."""
    cls: Any = type(item)
    if not issubclass(cls, type):
        return cls is str
    state.note_class(cls)
    return cls.__hash__ is object.__hash__ and cls.__eq__ is object.__eq__


def contains(state: State, obj: Any, item: Any) -> None:
    state.note_class(type(obj))
    if type(obj) is types.MappingProxyType:
        obj = state.behind_proxy(obj)
    if isinstance(obj, dict):
        if not _lacks_varying_int(state, obj, item):
            _look_up(state, state.find(obj), item)
    elif type(obj) is set and _is_name(state, item) and (record := state.find(obj)) and record.before is None:
        state.read_membership(record, item)
    elif type(obj) is frozenset and (record := state.find(obj)) and all(map(_is_equal_only_to_itself, obj)):
        state.guard(record.path, guards.IS, obj)
        state.use(item, by_address=True)
    elif _is_in_c(type(obj), "__contains__"):
        if type(item) is float and math.isnan(item):  # which is found only by its identity
            raise Refusal("it looks for NaN in a container", "Use math.isnan.")
        state.use(item if _is_local_set(state, obj) else [obj, item])


def _lacks_varying_int(state: State, mapping: dict[Any, Any], key: Any) -> bool:
    """Let an entry serve every step count that is not among a schedule's milestones."""
    size = state.scalars.size(key)
    if size is None or dict.__len__(mapping) > _MAX_MILESTONES or not _is_in_c(type(mapping), "__contains__"):
        return False
    milestones = list(dict.keys(mapping))
    if any(type(milestone) is not int for milestone in milestones) or key in milestones:
        return False
    state.open(mapping)
    with state.sizes.conditions:
        return size not in milestones


def _is_equal_only_to_itself(obj: Any) -> bool:
    return type(obj) in (type, types.FunctionType)


def _is_local_set(state: State, obj: Any) -> bool:
    """Its members were looked into when they went in. Doing so for each lookup would take quadratic time."""
    return type(obj) is set and state.find(obj) is None


def _look_up(state: State, record: Outside | None, key: Any) -> None:
    """A key in a dict, which is local if it has no record."""
    if record is None:
        state.use(key)
    else:
        state.read_key(record, key)


def store_item(state: State, obj: Any, key: Any, delete: bool = False, raw: bool = False) -> None:
    state.note_class(type(obj))
    if not raw and not _is_in_c(type(obj), "__delitem__" if delete else "__setitem__"):
        return
    state.use(key)
    record = state.find(obj)
    if record is not None and isinstance(obj, dict):
        writes.set_key(state, record, key, delete)
    elif record is not None and record.base is not None:
        writes.rewrite(state, record)
    elif record is not None:
        raise Refusal(f"it writes into {record.path}, a {type(obj).__qualname__}")


def merge(state: State, source: Any) -> None:
    """`source` is a mapping, or a sequence of pairs, that goes into a dict."""
    if isinstance(source, dict):
        state.open(source)
    else:
        state.use(source)
        state.consumes_lazily = True


def _is_in_c(cls: type, name: str) -> bool:
    return type(getattr(cls, name, None)) is not types.FunctionType


def method(state: State, obj: Any, name: str, args: tuple[Any, ...]) -> bool:
    """Account for a method call. Returns whether it also looks into its receiver and arguments."""
    record, is_dict = state.find(obj), isinstance(obj, dict)
    if name == "__len__":
        length(state, obj)
    elif name in ("__setitem__", "__delitem__"):
        store_item(state, obj, args[0], delete=name == "__delitem__", raw=True)
        if type(args[0]) is slice and len(args) == 2:
            state.open(args[1])
    elif isinstance(obj, collections.defaultdict) and name in ("__getitem__", "__missing__") and record:
        if name == "__missing__":
            raise Refusal(f"it adds a default to {record.path}")
        load_item(state, obj, args[0])
    elif is_dict and name in ("get", "__getitem__", "__contains__", "pop", "setdefault") and args:
        key = args[0]
        _look_up(state, record, key)
        if record and name == "pop" and dict.__contains__(obj, key):
            writes.set_key(state, record, key, delete=True)
        elif record and name == "setdefault" and not dict.__contains__(obj, key):
            writes.set_key(state, record, key)
    elif name == "__getitem__":
        state.open(obj)
        state.use(args)
    elif name in _SHALLOW_READS:
        for item in (obj, *args):
            state.open(item)
    elif name == "add" and _is_local_set(state, obj):
        state.use(args)
    elif name in _DEEP_READS:
        return True
    elif type(obj) is list and name in ("append", "extend", "__iadd__"):
        if name != "append":
            state.open(args[0])
        if record is not None:
            writes.append(state, record)
    else:
        if record is not None and guards.container_base(obj) is not tuple:
            writes.rewrite(state, record)
        if is_dict and name in ("update", "__init__"):
            for source in args:
                merge(state, source)
        elif name in _MOVES:
            if not name.startswith("append"):
                state.use(args[:1])  # an index, a count or a key
        else:
            return True
    return False
