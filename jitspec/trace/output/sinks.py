"""The files, loggers and progress bars that get a call's output, and whether they could tell a hit.

A hit shows its output after the graph has run, and before it writes Python state. That equals eager as long
as the code behind a sink and the call leave each other's state alone.
"""

from __future__ import annotations

import contextvars
import io
import logging
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...core import guards, object_guards, paths
from ...core.constants import MISSING
from ...core.ir import Value
from ...core.paths import Path
from ...core.tensor_spec import is_tensor
from ...host import bytecode, torch_private
from ..invoke import user_frames
from ..refusal import Refusal
from ..state import Outside, State
from . import links
from .footprint import CELL, Footprint, callbacks_in
from .links import attributes_of, chain, is_users

# Python's own files, and the fields that decide whether a write raises.
_DECIDE_ERRORS: dict[type, tuple[str, ...]] = {
    io.TextIOWrapper: ("closed", "encoding"),
    io.StringIO: ("closed",),
}
_WITH_STATE = (contextvars.ContextVar, np.ndarray)
_CHANGES_LEVELS = frozenset({"setLevel", "disable", "disabled"})
_READS_MODES = frozenset({"is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled"})
_ADVICE = "Keep the two apart, or hand the output to jitspec.defer."


def _is_link(obj: Any) -> bool:
    """Whether an attribute of the user's sink may bring code or raise, or could make way for such a one."""
    if type(obj) in (list, tuple):
        return bool(obj) and all(issubclass(type(item), io.IOBase) for item in obj)
    return obj is None or callable(obj) or is_users(obj) or issubclass(type(obj), io.IOBase)


def _footprint(obj: Any, is_sink: bool, deep: bool, names: Iterable[str] = ()) -> Footprint:
    return Footprint([obj], (), deep, names) if is_sink else Footprint((), [obj], deep, names)


def _objects_behind(obj: Any, is_sink: bool, names: frozenset[str]) -> tuple[int, ...]:
    """The addresses of what the user's code can get to from there. They keep nothing alive."""
    objects = _footprint(obj, is_sink, False, names).objects
    return tuple(sorted(key for key, part in objects.items() if type(part) not in (tuple, logging.LogRecord)))


def _callback_code(container: Any, names: frozenset[str]) -> tuple[int, ...]:
    """The addresses of the code, or else the class, of each callback in a container."""
    items = callbacks_in(container, names)
    plain = [item.__func__ if type(item) is types.MethodType else item for item in items]
    return tuple([id(item.__code__ if type(item) is types.FunctionType else type(item)) for item in plain])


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
        self._in_try: set[Outside] = set()  # the sinks whose errors the call might catch
        self._classes: dict[type, Outside] = {}

    def add(self, sink: Any, name: str) -> Value:
        if (record := self._record(sink)) is None:
            raise Refusal(f"it calls {name} on a {type(sink).__qualname__} that it made")
        self._uses[record] = name, True
        if any(bytecode.may_catch(frame) for frame in user_frames(self.state.frame())):
            self._in_try.add(record)
        return self.state.source(record.path)

    def add_file(self, file: Any, default: str, name: str) -> None:
        """A file that library code writes to. None stands for the standard stream named `default`."""
        if file is None:
            self.state.read_key(self.state.hold_dict(vars(sys), "sys"), default)
            file = getattr(sys, default)
        self.add(file, name)

    def add_arguments(self, objects: list[Any], name: str) -> None:
        """Outside objects that a sink will turn into text, and the classes of the call's own."""
        for obj in objects:
            if (record := self._record(obj)) is not None and (is_users(obj) or not isinstance(obj, type)):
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
            has_code = not is_sink or any(map(is_users, chain(record.obj)))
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
        for part in chain(record.obj):
            attributes = attributes_of(part)
            if (touched := state.known.get(id(part if attributes is None else attributes))) is None:
                continue
            read = {key for key, item in touched.items_read.items() if item is not MISSING}
            may_change = attributes is not None and not (isinstance(part, logging.Logger) or is_users(part))
            if id(touched.obj) in state.written or (may_change and (touched.opened or read - steady)):
                kind = type(part).__name__
                raise Refusal(f"it calls {name}, and uses the attributes of that {kind}", _ADVICE)
        state.compared.add(type(record.obj))
        if isinstance(record.obj, logging.Logger):
            if id(vars(threading.current_thread())) in state.written:  # a record has the thread's name
                raise Refusal(f"it calls {name}, and changes the attributes of its thread", _ADVICE)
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
        if field := links.FIELDS.get(cls):
            self._guard_chain(getattr(obj, field), path.field(cls, field), names, seen)
        if cls is types.FunctionType:
            guard(path.field(cls, "__code__"), guards.IS, obj.__code__)
        elif cls is types.MethodType:
            self._guard_chain(obj.__func__, path.field(cls, "__func__"), names, seen)
        elif cls is list or cls is tuple:
            guard(path.then(len, label="the length of {}"), guards.EQUALS, len(obj))
            for index, item in enumerate(obj):
                self._guard_chain(item, object_guards.item_path(path, cls, index), names, seen)
        elif (attributes := attributes_of(obj)) is not None:
            used = sorted(names.intersection(attributes)) if is_users(obj) else []
            linked = [*links.names_of(obj), *(name for name in used if _is_link(attributes[name]))]
            for name in dict.fromkeys([*linked, *used]):
                link = object_guards.item_path(path.then(paths.instance_dict), dict, name)
                if name in linked:
                    self._guard_chain(attributes.get(name, MISSING), link, names, seen)
                elif type(attributes[name]) in guards.CONTAINERS:
                    code = link.then(_callback_code, frozenset(names), label="{}, by its callbacks,")
                    guard(code, guards.EQUALS, _callback_code(attributes[name], frozenset(names)))
        return None

    # The user's code

    def _check_code(
        self, record: Outside, name: str, is_sink: bool, footprint: Footprint
    ) -> Iterator[Outside]:
        state = self.state
        behind = f"{name} runs a handler, a file or a __str__ that"
        if is_sink and (footprint.raises or record in self._in_try):
            raise Refusal(f"{behind} may raise half way through the call", _ADVICE)
        if not _CHANGES_LEVELS.isdisjoint(footprint.names):
            raise Refusal(f"{behind} may change the level of a logger", _ADVICE)
        if "defer" in footprint.names:  # a native hit may have no frame for that to wait on
            raise Refusal(f"{behind} calls jitspec.defer", "Call it from the jitted function.")
        if not _READS_MODES.isdisjoint(footprint.names):
            raise Refusal(f"{behind} may read one of torch's modes", _ADVICE)
        draws = state.draws or any(node.draws for node in state.operators.nodes)
        if draws and any("rand" in word or "seed" in word for word in footprint.names):
            raise Refusal(f"{behind} may draw random numbers, as the call does", _ADVICE)
        if used := self._shared_class_attributes(footprint):
            raise Refusal(f"{behind} may use the class attribute {min(used)}, as the call does", _ADVICE)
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
            extra = is_sink, frozenset(footprint.names)
            path = record.path.then(_objects_behind, *extra, label="{}, by the objects that it refers to,")
            state.guard(path, guards.EQUALS, _objects_behind(record.obj, *extra))

    def _shared_class_attributes(self, footprint: Footprint) -> set[str]:
        state = self.state
        classes = [part for part in footprint.objects.values() if issubclass(type(part), type)]
        shared = footprint.names.intersection(state.class_writes) if classes else set()
        for cls in classes:
            state.note_class(cls)
        for guard in state.log.classes.values():
            for base in guard.cls.__mro__:
                if id(base) in footprint.objects:
                    shared |= footprint.stored.intersection(guard.names, vars(base))
        return shared

    def _is_only_appended(self, record: Outside) -> bool:
        is_counted = any(g.path == record.path and g.test is guards.LENGTH for g in self.state.log.guards)
        is_appended = type(record.obj) is list and record.before is not None
        return is_appended and not (record.opened or record.rewritten or is_counted)

    def _at_stake(self, footprint: Footprint) -> Iterator[Outside]:
        """What the call uses in such a way that this code must not get to it."""
        state = self.state
        written = {value.base for node in state.operators.nodes for value in node.writes}
        in_place = [name for name in footprint.names if name.endswith("_") and not name.startswith("_")]
        sets_field = "data" in footprint.names or not footprint.stored.isdisjoint({"grad", "requires_grad"})
        writes_tensors = bool(in_place) or sets_field or footprint.stores_items or footprint.calls_library
        namespaces = {id(record.namespace.obj) for record in state.known.values() if record.namespace}
        holds_no_state = footprint.holds_no_state
        for record in list(state.known.values()):
            obj, fields = record.obj, {name for _owner, name in record.fields}
            if record.path is paths.KWARGS or record.path.extra == (types.FunctionType, "__kwdefaults__"):
                continue
            if type(obj) is dict and (id(obj) in namespaces or "__builtins__" in obj or "__spec__" in obj):
                is_at_stake = _shares_names(record, footprint)
            elif holds_no_state and id(obj) not in footprint.objects and id(obj) not in footprint.namespaces:
                is_at_stake = False  # the guards on the chain keep it so, and cost a hit far less
            elif is_tensor(obj):
                is_at_stake = writes_tensors or bool(fields) or state.sources.get(record.path) in written
            elif type(obj) is types.CellType:
                is_at_stake = bool(fields) or CELL in footprint.stored
            else:
                is_whole = record.base not in (None, tuple) or type(obj) in _WITH_STATE
                is_at_stake = is_whole or _shares_slots(type(obj), fields, footprint)
            if is_at_stake:
                yield record


def _shares_names(namespace: Outside, footprint: Footprint) -> bool:
    # Another call may bring, in the place of this one, any namespace that the code gets to.
    is_whole = footprint.namespaces.get(id(namespace.obj), any(footprint.namespaces.values()))
    is_written = namespace.rewritten or any(is_whole or key in footprint.names for key in namespace.keys)
    read = namespace.obj if namespace.opened else namespace.items_read
    is_stored = (is_whole and footprint.stores_any_name) or not footprint.stored.isdisjoint(read)
    return is_written or is_stored


def _shares_slots(cls: type, written: set[str], footprint: Footprint) -> bool:
    stored = (vars(base).get(name) for base in cls.__mro__ for name in footprint.stored)
    return not written.isdisjoint(footprint.names) or types.MemberDescriptorType in map(type, stored)
