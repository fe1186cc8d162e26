"""What the user's code behind a file, a handler or a filter could touch, found without running it.

That code may take another branch on every call, so watching it once would not do. The search starts from
its objects, and follows each attribute and global whose name occurs anywhere in the code that it meets.
A library's code is not read. Its methods may use all that their object holds.
"""

from __future__ import annotations

import dis
import functools
import gc
import io
import logging
import re
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core import guards, paths
from ...core.constants import ATOMS
from . import links
from .links import is_library

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# With these names, code can write, or else read, an attribute that it does not name.
_STORES_ANY = frozenset("vars __dict__ globals setattr __setattr__ delattr __init__".split())
_ANY_NAME = _STORES_ANY | frozenset(
    "getattr attrgetter getmembers asdict astuple copy deepcopy dump dumps save".split()
)
_PRINTS = frozenset({"print", "stdout", "stderr", "tqdm"})
_DOTTED_NAME = re.compile(r"\.(\w+)")  # as in "{0.step}"
_WITHOUT_STATE = ("builtins", "abc", "typing")  # modules whose classes use no attribute of an instance
_LINKED = frozenset("logging io _io tqdm ipykernel IPython _pytest".split())  # `links` knows their objects
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()), types.MappingProxyType)
_CACHED_FUNCTION = type(functools.lru_cache(int))
_CODE = (types.FunctionType, types.ModuleType, type, staticmethod, classmethod, property)
_LEAVES = (logging.LogRecord, torch.Tensor)
_MAX_OBJECTS = 10_000  # beyond these, the items of further containers are left out
_MAX_CALLBACKS = 32  # a longer container is taken for collected output, unless the search is deep
CELL = "cell_contents"  # the name under which a variable of a closure is read and written


class Code(NamedTuple):
    names: frozenset[str]  # of attributes and globals, and any string that could be one
    stored: frozenset[str]
    variables: frozenset[str]  # the globals among the names
    imported: frozenset[str]
    raises: bool
    stores_items: bool  # as `x[0] = 1` and `x += 1` may


def _library_bases(cls: type) -> list[type]:
    """The bases whose code is not read, and may use any attribute of an instance."""
    bases = [base for base in cls.__mro__ if is_library(base.__module__)]
    if any(base.__module__.partition(".")[0] in _LINKED for base in bases):
        return []
    return [base for base in bases if base.__module__ not in _WITHOUT_STATE]


@functools.lru_cache(maxsize=1024)
def _read_code(code: types.CodeType) -> Code:
    names = {*code.co_names, *(constant for constant in code.co_consts if type(constant) is str)}
    names.update(_DOTTED_NAME.findall(" ".join(names)))
    stored, imported = set(names if {"setattr", "__setattr__"} & names else ()), set()
    variables: set[str] = set()
    raises, stores_items = "exit" in code.co_names, False
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if name in ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL"):
            stored.add(instruction.argval)
        elif name == "STORE_DEREF" and instruction.argval in code.co_freevars:
            stored.add(CELL)
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            variables.add(instruction.argval)
        elif name == "IMPORT_NAME":
            imported.add(instruction.argval)
        raises |= name == "RAISE_VARARGS" and instruction.arg != 0
        stores_items |= name in ("STORE_SUBSCR", "STORE_SLICE")
        stores_items |= name == "BINARY_OP" and instruction.argrepr.endswith("=")
    for inner in (_read_code(constant) for constant in code.co_consts if type(constant) is types.CodeType):
        names, stored, raises = names | inner.names, stored | inner.stored, raises or inner.raises
        variables, imported = variables | inner.variables, imported | inner.imported
        stores_items |= inner.stores_items
    sets = frozenset(names), frozenset(stored), frozenset(variables), frozenset(imported)
    return Code(*sets, raises, stores_items)


def _referents(obj: Any) -> list[Any]:
    """The objects that one of a C type stands for."""
    cls = type(obj)
    if issubclass(cls, weakref.ref):
        return [weakref.ref.__call__(obj)]
    if cls in weakref.ProxyTypes:
        try:
            return [obj.__sizeof__.__self__]  # a proxy hands out the referent's bound methods
        except ReferenceError:
            return []
    if cls is _CACHED_FUNCTION:
        return [obj.__wrapped__]
    if cls is np.ndarray:
        return [obj.base]
    return gc.get_referents(obj) if issubclass(cls, _VIEWS) else []


def _items_of(obj: Any) -> list[Any]:
    base: Any = guards.container_base(obj)
    if base is None:
        return []
    return list(dict.values(obj) if issubclass(base, dict) else base.__iter__(obj))


def callbacks_in(obj: Any, names: Set[str]) -> list[Any]:
    """The items of a container that code with these names could call or look into, and has not made."""
    base: Any = guards.container_base(obj)
    if base is None or base.__len__(obj) > _MAX_CALLBACKS:
        return []
    return [item for item in _items_of(obj) if type(item) not in ATOMS and _is_callback(item, names)]


def _is_callback(item: Any, names: Set[str]) -> bool:
    cls = type(item)
    if issubclass(cls, _LEAVES) or cls.__name__ in names:
        return False
    attributes = links.attributes_of(item)
    return callable(item) or (attributes is not None and not names.isdisjoint([*attributes, *vars(cls)]))


class Footprint:
    """Library code may call any method of the `sinks`, and the special methods of the `arguments`.

    Unless the search is `deep`, it leaves out the items of containers that a handler may have collected.
    `names` are those that an earlier search found, and save this one some rounds.
    """

    def __init__(
        self, sinks: Iterable[Any], arguments: Iterable[Any], deep: bool, names: Iterable[str] = ()
    ) -> None:
        self.names: set[str] = {CELL, *names}
        self.stored: set[str] = set()
        self.raises = self.stores_items = False
        self.calls_library = False  # whether it names a method of a library's object
        self._has_blank = False  # a variable that is None, and so may get an object later
        self._deep = deep
        self._sink_classes: set[type] = set()
        starts, count = [*self._users_behind(*sinks), *arguments], 0
        # A new name or class of sinks may lead on from an object that has been passed.
        while count != len(self.names) + len(self._sink_classes):
            count = len(self.names) + len(self._sink_classes)
            self.objects: dict[int, Any] = {}
            self.namespaces: dict[int, bool] = {}  # by id, whether all names count in it
            self._search(list(starts))

    @property
    def stores_any_name(self) -> bool:
        """Whether it may write any attribute of a namespace in which all names count."""
        return self.calls_library or not _STORES_ANY.isdisjoint(self.names)

    @property
    def holds_no_state(self) -> bool:
        """Whether it gets only to code, files and the sinks, like a class that writes to two files."""
        data = [part for part in self.objects.values() if not issubclass(type(part), (*_CODE, io.IOBase))]
        return not self._has_blank and set(map(type, data)) <= {tuple, types.CellType, *self._sink_classes}

    def _users_behind(self, *sinks: Any) -> list[Any]:
        found = [part for sink in sinks for part in links.chain(sink) if links.is_users(part)]
        self._sink_classes.update(map(type, found))
        return found

    @property
    def _takes_any_name(self) -> bool:
        return not _ANY_NAME.isdisjoint(self.names)

    def _search(self, pending: list[Any]) -> None:
        while pending:
            obj = pending.pop()
            if type(obj) not in ATOMS and id(obj) not in self.objects:
                self.objects[id(obj)] = obj
                pending += self._parts(obj)

    def _parts(self, obj: Any) -> list[Any]:
        cls = type(obj)
        if cls is types.FunctionType:
            return self._parts_of_function(obj)
        if cls is types.CellType:
            content = paths.read_field(obj, cls, CELL)
            self._has_blank |= content is None
            return [content]
        if cls is types.MethodType or cls is types.BuiltinFunctionType:
            return [obj.__self__, getattr(obj, "__func__", None)]
        if cls is staticmethod or cls is classmethod:
            return [obj.__func__]
        if cls is property:
            return [obj.fget, obj.fset]
        if cls is functools.partial:
            return [obj.func, *obj.args, *obj.keywords.values()]
        if issubclass(cls, type):
            return self._parts_of_class(obj)
        if issubclass(cls, _LEAVES) and cls not in self._sink_classes:
            return []
        if cls is types.ModuleType:
            return self._parts_of_module(obj)
        if cls is logging.Logger or cls is logging.RootLogger:
            return self._users_behind(obj)
        linked = self._users_behind(obj) if issubclass(cls, (logging.Filterer, io.IOBase)) else []
        return [cls, *linked, *_referents(obj), *self._items(obj), *self._attributes(obj)]

    def _parts_of_module(self, module: types.ModuleType) -> list[Any]:
        if module is logging:
            return [logging.root, *map(logging.root.manager.loggerDict.get, self.names)]
        return [] if is_library(module.__name__) else self._named(vars(module), self._takes_any_name)

    def _parts_of_function(self, function: types.FunctionType) -> list[Any]:
        parts = [*(function.__closure__ or ()), *vars(function).values()]
        if is_library(function.__globals__.get("__name__")):
            return parts
        code = _read_code(function.__code__)
        self.names |= code.names
        self.stored |= code.stored
        self.raises |= code.raises
        self.stores_items |= code.stores_items
        parts += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        parts += map(sys.modules.get, code.imported)
        if not _PRINTS.isdisjoint(code.names):
            parts += self._users_behind(sys.stdout, sys.stderr)
        namespace, is_open = function.__globals__, "globals" in code.names
        self.namespaces[id(namespace)] = is_open or self.namespaces.get(id(namespace), False)
        variables = [
            namespace[name] for name in (code.names if is_open else code.variables) if name in namespace
        ]
        self._has_blank |= any(variable is None for variable in variables)
        return parts + variables

    def _parts_of_class(self, cls: type) -> list[Any]:
        takes_all = cls in self._sink_classes or self._takes_any_name
        return [
            part
            for base in cls.__mro__
            if not is_library(base.__module__)
            for name, part in list(vars(base).items())
            if name not in _CONSTRUCTORS
            and (name in self.names or (callable(part) if name.startswith("__") else takes_all))
        ]

    def _items(self, obj: Any) -> list[Any]:
        if len(self.objects) > _MAX_OBJECTS:
            return []
        return _items_of(obj) if self._deep else callbacks_in(obj, self.names)

    def _attributes(self, obj: Any) -> list[Any]:
        cls = type(obj)
        slots = [
            paths.read_field(obj, base, name)
            for base in cls.__mro__
            if "__slots__" in vars(base)
            for name in self.names.intersection(vars(base))
            if type(vars(base)[name]) is types.MemberDescriptorType
        ]
        if issubclass(cls, threading.local):
            return slots + self._named(paths.thread_dict(obj), self._takes_any_name)
        if not cls.__dictoffset__:
            return slots
        takes_any = self._takes_any_name and not is_library(cls.__module__)
        bases = _library_bases(cls)
        self.calls_library |= any(callable(vars(base).get(name)) for base in bases for name in self.names)
        return slots + self._named(paths.instance_dict(obj), takes_any or bool(bases))

    def _named(self, namespace: dict[str, Any], is_whole: bool) -> list[Any]:
        self.namespaces[id(namespace)] = is_whole
        return [part for name, part in list(namespace.items()) if is_whole or name in self.names]
