"""The files, loggers and progress bars that get a call's output, and whether they could tell a hit.

A hit shows its output after the graph has run, and before it writes Python state. That equals eager as long
as the code behind a sink and the call leave each other's state alone.
"""

from __future__ import annotations

import contextvars
import functools
import io
import logging
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core import constants, guards, object_guards, paths
from ...core.constants import MISSING
from ...core.ir import Value
from ...core.paths import Path
from ...core.tensor_spec import is_tensor
from ...host import torch_private
from ..refusal import Refusal
from ..state import Outside, State
from .footprint import CELL, Footprint, is_library

# Python's own files, and the fields that decide whether a write raises.
_DECIDE_ERRORS: dict[type, tuple[str, ...]] = {
    io.TextIOWrapper: ("closed", "encoding"),
    io.StringIO: ("closed",),
}
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
# The attributes by which a sink hands output on, and the methods that tools replace on an instance.
_LOGGER_LINKS = ("parent", "handlers", "filters")
_HANDLER_LINKS = ("filters", "formatter", "stream", "target", "emit")
_FILE_LINKS = ("write", "flush", "fp", "_wrapped", "echo")  # with those of tqdm and ipykernel
_WITH_STATE = (contextvars.ContextVar, np.ndarray)
_CHANGES_LEVELS = frozenset({"setLevel", "disable", "disabled"})
_ADVICE = "Keep the two apart, or hand the output to jitspec.defer."


def _attributes(obj: Any) -> dict[str, Any] | None:
    has_dict = type(obj).__dictoffset__ and not issubclass(type(obj), (type, *_FUNCTIONS))
    return paths.instance_dict(obj) if has_dict else None


def _link_names(obj: Any) -> tuple[str, ...]:
    if issubclass(type(obj), logging.Logger):
        return _LOGGER_LINKS
    return _HANDLER_LINKS if issubclass(type(obj), logging.Handler) else _FILE_LINKS


def _chain(sink: Any) -> list[Any]:
    """A sink, and all that it hands output on to."""
    found, pending = {}, [sink, logging.getLogRecordFactory() if isinstance(sink, logging.Logger) else None]
    while pending:
        obj = pending.pop()
        if obj is not None and id(obj) not in found:
            found[id(obj)] = obj
            if type(obj) is list:
                pending += obj
            elif attributes := _attributes(obj):
                pending += map(attributes.get, _link_names(obj))
    return list(found.values())


def _is_users(obj: Any) -> bool:
    """Whether it brings code that is not a library's."""
    if type(obj) is types.FunctionType:
        return not is_library(obj.__globals__.get("__name__"))
    if type(obj) is types.BuiltinFunctionType:  # such as `lines.append`
        return not constants.is_singleton(obj)
    return type(obj) in _FUNCTIONS or not is_library((obj if isinstance(obj, type) else type(obj)).__module__)


def _may_bring_code(obj: Any) -> bool:
    """Whether it is a callback or an object of the user's, or could make way for one."""
    return obj is None or callable(obj) or _is_users(obj)


def _footprint(obj: Any, is_sink: bool, deep: bool) -> Footprint:
    return Footprint(filter(_is_users, _chain(obj)), (), deep) if is_sink else Footprint((), [obj], deep)


def _objects_behind(obj: Any, is_sink: bool) -> tuple[int, ...]:
    """The addresses of what the user's code can get to from there. They keep nothing alive."""
    objects = _footprint(obj, is_sink, deep=False).objects
    return tuple(sorted(key for key, part in objects.items() if type(part) not in (tuple, logging.LogRecord)))


def _address(obj: Any) -> int:
    return torch_private.storage_id(obj) if is_tensor(obj) else id(obj)


def _is_among(obj: Any, addresses: frozenset[int]) -> bool:
    return _address(obj) in addresses


def _kind(obj: Any) -> Any:
    return "tensor" if is_tensor(obj) else type(obj)


class Sinks:
    def __init__(self, state: State) -> None:
        self.state = state
        # For each sink, and each object that is handed to one: what was called, and whether it is a sink.
        self._uses: dict[Outside, tuple[str, bool]] = {}
        self._classes: dict[type, Outside] = {}

    def add(self, sink: Any, name: str) -> Value:
        if (record := self._record(sink)) is None:
            raise Refusal(f"it calls {name} on a {type(sink).__qualname__} that it made")
        self._uses[record] = name, True
        return self.state.source(record.path)

    def add_arguments(self, objects: list[Any], name: str) -> None:
        """Outside objects that a sink will turn into text, and the classes of the call's own."""
        for obj in objects:
            if (record := self._record(obj)) is not None and (_is_users(obj) or not isinstance(obj, type)):
                self._uses.setdefault(record, (name, False))

    def _record(self, obj: Any) -> Outside | None:
        if isinstance(obj, type):
            return self._classes.setdefault(obj, Outside(obj, paths.fixed(obj, obj.__qualname__)))
        return self.state.find(obj)

    def check(self) -> list[Outside]:
        """Refuse the call if a sink could tell a hit from it, and guard that this stays so.

        Returns the lists that both append to, whose items have to come in turn with the output.
        """
        shared: dict[Outside, None] = {}
        for record, (name, is_sink) in self._uses.items():
            has_code = not is_sink or any(map(_is_users, _chain(record.obj)))
            if id(vars(sys)) in self.state.written and (has_code or type(record.obj) not in _DECIDE_ERRORS):
                raise Refusal(f"it replaces sys.stdout or sys.stderr, and calls {name}")
            footprint = _footprint(record.obj, is_sink, deep=True)
            if is_sink:
                self._check_attributes(record, name)
            self._guard_chain(record.obj, record.path, footprint.names, {})
            if has_code:
                shared |= dict.fromkeys(self._check_code(record, name, is_sink, footprint))
        return list(shared)

    # Library code

    def _check_attributes(self, record: Outside, name: str) -> None:
        """It reads and writes the attributes of its own objects."""
        state, steady = self.state, {"write", "flush", "iterable"}
        if all(effect.name != "tqdm.reset" for effect in state.effects):
            steady.add("total")  # which `if bar:` reads
        for part in _chain(record.obj):
            attributes = _attributes(part)
            if (touched := state.known.get(id(part if attributes is None else attributes))) is None:
                continue
            read = {key for key, item in touched.items_read.items() if item is not MISSING}
            may_change = attributes is not None and not (isinstance(part, logging.Logger) or _is_users(part))
            if id(touched.obj) in state.written or (may_change and (touched.opened or read - steady)):
                kind = type(part).__name__
                raise Refusal(f"it calls {name}, and uses the attributes of that {kind}", _ADVICE)
        state.compared.add(type(record.obj))
        if isinstance(record.obj, logging.Logger):
            factory = paths.Path(
                paths.call_again, None, (logging.getLogRecordFactory, (), ()), "the record factory"
            )
            state.guard(factory, guards.IS, logging.getLogRecordFactory())

    def _guard_chain(self, obj: Any, path: Path, names: set[str], seen: dict[int, Path]) -> None:
        """Guard the classes and functions that the output goes through. The user's code has these `names`."""
        guard, cls = self.state.guard, type(obj)
        if obj is None or obj is MISSING or isinstance(obj, type):
            return guard(path, guards.IS, obj)
        if (first := seen.setdefault(id(obj), path)) is not path:
            return guard(path, guards.SAME, first)
        guard(path, guards.TYPE, cls)
        for name in _DECIDE_ERRORS.get(cls, ()):
            guard(path.field(cls, name), guards.EQUALS, getattr(obj, name))
        if cls is types.FunctionType:
            guard(path.field(cls, "__code__"), guards.IS, obj.__code__)
        elif cls is types.MethodType:
            self._guard_chain(obj.__func__, path.field(cls, "__func__"), names, seen)
        elif cls is list:
            guard(path.then(len, label="the length of {}"), guards.EQUALS, len(obj))
            for index, item in enumerate(obj):
                self._guard_chain(item, object_guards.item_path(path, list, index), names, seen)
        elif (attributes := _attributes(obj)) is not None:
            used = sorted(names.intersection(attributes)) if _is_users(obj) else []
            for name in (*_link_names(obj), *(name for name in used if _may_bring_code(attributes[name]))):
                link = object_guards.item_path(path.then(paths.instance_dict), dict, name)
                self._guard_chain(attributes.get(name, MISSING), link, names, seen)
        return None

    # The user's code

    def _check_code(
        self, record: Outside, name: str, is_sink: bool, footprint: Footprint
    ) -> Iterator[Outside]:
        state = self.state
        behind = f"{name} runs a handler, a file or a __str__ that"
        if footprint.raises and is_sink:
            raise Refusal(f"{behind} may raise half way through the call", _ADVICE)
        if not _CHANGES_LEVELS.isdisjoint(footprint.names):
            raise Refusal(f"{behind} may change the level of a logger", _ADVICE)
        draws = state.draws or any(node.draws for node in state.operators.nodes)
        if draws and any("rand" in word or "seed" in word for word in footprint.names):
            raise Refusal(f"{behind} may draw random numbers, as the call does", _ADVICE)
        for part in footprint.objects.values():
            if isinstance(part, type):
                state.note_class(part)
                if used := footprint.names.intersection(state.class_writes):
                    raise Refusal(
                        f"{behind} may use the class attribute {min(used)}, as the call does", _ADVICE
                    )
        addresses = frozenset([*map(_address, footprint.objects.values()), *footprint.namespaces])
        kinds = {dict, *map(_kind, footprint.objects.values())}
        at_stake = list(self._at_stake(footprint))
        for other in at_stake:
            if not _is_among(other.obj, addresses):
                if other.path.getter is not paths.itself and _kind(other.obj) in kinds:
                    path = other.path.then(_is_among, addresses, label="{} being shared with a handler")
                    state.guard(path, guards.IS, False)
            elif self._is_only_appended(other):
                state.read_address(other)
                yield other
            else:
                raise Refusal(f"{behind} may use {str(other.path) or 'a global'}, as the call does", _ADVICE)
        if at_stake:
            path = record.path.then(_objects_behind, is_sink, label="{}, by the objects that it refers to,")
            state.guard(path, guards.EQUALS, _objects_behind(record.obj, is_sink))

    def _is_only_appended(self, record: Outside) -> bool:
        is_counted = any(g.path == record.path and g.test is guards.LENGTH for g in self.state.log.guards)
        is_appended = type(record.obj) is list and record.before is not None
        return is_appended and not (record.opened or record.rewritten or is_counted)

    def _at_stake(self, footprint: Footprint) -> Iterator[Outside]:
        """What the call uses in such a way that this code must not get to it."""
        state = self.state
        written = {value.base for node in state.operators.nodes for value in node.writes}
        writes_tensors = footprint.stores_items or any(
            name == "data" or (name.endswith("_") and not name.startswith("_")) for name in footprint.names
        )
        namespaces = {id(record.namespace.obj) for record in state.known.values() if record.namespace}
        for record in list(state.known.values()):
            obj, fields = record.obj, {name for _owner, name in record.fields}
            if record.path is paths.KWARGS or record.path.extra == (types.FunctionType, "__kwdefaults__"):
                continue
            if is_tensor(obj):
                is_at_stake = writes_tensors or bool(fields) or state.sources.get(record.path) in written
            elif type(obj) is dict and (id(obj) in namespaces or "__builtins__" in obj or "__spec__" in obj):
                is_at_stake = _shares_names(record, footprint)
            elif type(obj) is types.CellType:
                is_at_stake = bool(fields) or CELL in footprint.stored
            else:
                is_whole = record.base not in (None, tuple) or type(obj) in _WITH_STATE
                is_at_stake = is_whole or not fields.isdisjoint(footprint.names)
            if is_at_stake:
                yield record


def _shares_names(namespace: Outside, footprint: Footprint) -> bool:
    is_whole = footprint.namespaces.get(id(namespace.obj), False)
    is_written = namespace.rewritten or any(is_whole or key in footprint.names for key in namespace.keys)
    read = namespace.obj if namespace.opened else namespace.items_read
    return is_written or not footprint.stored.isdisjoint(read)
