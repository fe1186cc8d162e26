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

import torch

from ...core import constants, guards, paths
from ...core.ir import Value
from ...core.tensor_spec import is_tensor
from ...host import torch_private
from ..refusal import Refusal
from ..state import Outside, State
from .footprint import CELL, Footprint, is_library

_FILES = (io.TextIOWrapper, io.StringIO)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
# The attributes by which a library's sink hands output on, and the methods that get replaced on instances.
_LINKS = frozenset(
    "parent handlers filters formatter stream target fp _wrapped echo write flush emit".split()
)
_ADVICE = "Keep the two apart, or hand the output to jitspec.defer."
_UNSHARED = "whether {} is shared with a sink"


def _chain(sink: Any) -> list[Any]:
    """A sink, and all that it hands output on to."""
    found, pending = {}, [sink, logging.getLogRecordFactory() if isinstance(sink, logging.Logger) else None]
    while pending:
        obj = pending.pop()
        if obj is None or id(obj) in found:
            continue
        found[id(obj)] = obj
        if type(obj) is list:
            pending += obj
        elif type(obj).__dictoffset__ and not isinstance(obj, type):
            attributes = paths.instance_dict(obj)
            pending += [attributes[name] for name in _LINKS.intersection(attributes)]
    return list(found.values())


def _is_users(obj: Any) -> bool:
    """Whether it brings code that is not a library's."""
    if type(obj) is types.FunctionType:
        return not is_library(obj.__module__)
    if type(obj) is types.BuiltinFunctionType:  # such as `lines.append`
        return not constants.is_singleton(obj)
    return type(obj) in _FUNCTIONS or not is_library((obj if isinstance(obj, type) else type(obj)).__module__)


def _footprint(obj: Any, is_sink: bool, deep: bool) -> Footprint:
    return Footprint(filter(_is_users, _chain(obj)), (), deep) if is_sink else Footprint((), [obj], deep)


def _code_behind(sink: Any) -> tuple[Any, ...]:
    """The classes and functions of the user's that a sink runs."""
    parts = [
        getattr(part, "__func__", part) if type(part) is types.MethodType else part
        for part in _chain(sink)
        if _is_users(part)
    ]
    return tuple([part.__code__ if type(part) is types.FunctionType else type(part) for part in parts])


def _objects_behind(obj: Any, is_sink: bool) -> tuple[int, ...]:
    """The addresses of what that code can get to. They keep nothing alive."""
    objects = _footprint(obj, is_sink, deep=False).objects
    return tuple(sorted(key for key, part in objects.items() if type(part) not in (tuple, logging.LogRecord)))


def _address(obj: Any) -> int:
    return torch_private.storage_id(obj) if is_tensor(obj) else id(obj)


def _is_among(obj: Any, addresses: frozenset[int]) -> bool:
    return _address(obj) in addresses


class Sinks:
    def __init__(self, state: State) -> None:
        self.state = state
        # For each sink, and each object that is handed to one: what was called, and whether it is a sink.
        self._uses: dict[Outside, tuple[str, bool]] = {}

    def add(self, sink: Any, name: str) -> Value:
        if isinstance(sink, type):
            self.state.hold(sink, sink.__qualname__)
        record = self._record(sink)
        if record is None:
            raise Refusal(f"it calls {name} on a {type(sink).__qualname__} that it made")
        self._uses[record] = name, True
        return self.state.source(record.path)

    def add_arguments(self, objects: list[Outside | type], name: str) -> None:
        """Objects that a sink will turn into text, and the classes of such."""
        for obj in objects:
            if (record := obj if type(obj) is Outside else self._record(obj)) and _is_printed_by_code(
                record.obj
            ):
                self._uses.setdefault(record, (name, False))

    def _record(self, obj: Any) -> Outside | None:
        if isinstance(obj, type):
            return Outside(obj, paths.fixed(obj, obj.__qualname__))
        return self.state.find(obj)

    def check(self) -> list[Outside]:
        """Refuse the call if a sink could tell a hit from it, and guard that this stays so.

        Returns the lists that both append to, whose items have to come in turn with the output.
        """
        shared: dict[Outside, None] = {}
        for record, (name, is_sink) in self._uses.items():
            if is_sink and type(record.obj) in _FILES:
                self.state.guard(record.path.field(type(record.obj), "closed"), guards.IS, False)
                continue
            if id(vars(sys)) in self.state.written:
                raise Refusal(f"it replaces sys.stdout or sys.stderr, and calls {name}")
            if is_sink:
                self._check_chain(record, name)
            if not is_sink or _code_behind(record.obj):
                shared |= dict.fromkeys(self._check_code(record, name, is_sink))
        return list(shared)

    def _check_chain(self, record: Outside, name: str) -> None:
        """Library code reads and writes the attributes of its own objects."""
        state = self.state
        for part in _chain(record.obj):
            has_dict = type(part).__dictoffset__ and not isinstance(part, type)
            touched = state.known.get(id(paths.instance_dict(part) if has_dict else part))
            if touched is None:
                continue
            is_read = touched.opened or any(
                item is not constants.MISSING for item in touched.items_read.values()
            )
            changes_itself = has_dict and not isinstance(part, (logging.Logger, *_FUNCTIONS))
            if id(touched.obj) in state.written or (is_read and changes_itself and not _is_users(part)):
                raise Refusal(
                    f"it calls {name}, and uses the attributes of that {type(part).__name__}", _ADVICE
                )
        state.compared.add(type(record.obj))
        path = record.path.then(_code_behind, label="the code behind {}")
        state.guard(path, guards.EQUALS, _code_behind(record.obj))

    def _check_code(self, record: Outside, name: str, is_sink: bool) -> Iterator[Outside]:
        state, footprint = self.state, _footprint(record.obj, is_sink, deep=True)
        behind = f"{name} runs code of the user's that"
        if footprint.raises and is_sink:
            raise Refusal(f"{behind} may raise half way through the call", _ADVICE)
        if any(node.draws for node in state.operators.nodes) and any("rand" in n for n in footprint.names):
            raise Refusal(f"{behind} may draw random numbers, as the call does", _ADVICE)
        for part in footprint.objects.values():
            if isinstance(part, type):
                state.note_class(part)
        addresses = frozenset([*map(_address, footprint.objects.values()), *footprint.namespaces])
        at_stake = list(self._at_stake(footprint))
        for other in at_stake:
            if not _is_among(other.obj, addresses):
                if other.path.getter is not paths.itself:
                    state.guard(other.path.then(_is_among, addresses, label=_UNSHARED), guards.IS, False)
            elif self._is_only_appended(other):
                state.read_address(other)
                yield other
            else:
                raise Refusal(f"{behind} may use {other.path or 'a global'}, as the call does", _ADVICE)
        if at_stake:
            path = record.path.then(_objects_behind, is_sink, label="the objects behind {}")
            state.guard(path, guards.EQUALS, _objects_behind(record.obj, is_sink))

    def _is_only_appended(self, record: Outside) -> bool:
        is_counted = any(g.path == record.path and g.test is guards.LENGTH for g in self.state.log.guards)
        is_appended = type(record.obj) is list and record.before is not None
        return is_appended and not (record.opened or record.rewritten or is_counted)

    def _at_stake(self, footprint: Footprint) -> Iterator[Outside]:
        """What the call uses in such a way that this code must not get to it."""
        state = self.state
        written = {value.base for node in state.operators.nodes for value in node.writes}
        writes_tensors = "data" in footprint.names or any(n[-1:] == "_" != n[:1] for n in footprint.names)
        namespaces = {id(record.namespace.obj) for record in state.known.values() if record.namespace}
        for record in list(state.known.values()):
            obj, fields = record.obj, {name for _owner, name in record.fields}
            if record.path is paths.KWARGS or record.path.extra == (types.FunctionType, "__kwdefaults__"):
                continue
            if is_tensor(obj):
                is_at_stake = writes_tensors or bool(fields) or state.sources.get(record.path) in written
            elif type(obj) is dict and (id(obj) in namespaces or "__builtins__" in obj or obj is _BUILTINS):
                is_at_stake = _shares_names(record, footprint)
            elif type(obj) is types.CellType:
                is_at_stake = bool(fields) or CELL in footprint.stored
            else:
                is_container = record.base not in (None, tuple) or type(obj) is contextvars.ContextVar
                is_at_stake = is_container or not fields.isdisjoint(footprint.names)
            if is_at_stake:
                yield record


_BUILTINS = vars(sys.modules["builtins"])


def _shares_names(namespace: Outside, footprint: Footprint) -> bool:
    is_whole = footprint.namespaces.get(id(namespace.obj), False)
    is_written = namespace.rewritten or any(is_whole or key in footprint.names for key in namespace.keys)
    read = namespace.obj if namespace.opened else namespace.items_read
    return is_written or not footprint.stored.isdisjoint(read)


def _is_printed_by_code(obj: Any) -> bool:
    """Whether its text comes from the user's code, or from attributes that may change."""
    return _is_users(obj) or not (isinstance(obj, (type, torch.Tensor)) or type(obj) in guards.CONTAINERS)
