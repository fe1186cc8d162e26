"""What the user's code behind a file, a handler or a filter could touch, found without running it.

That code may take another branch on every call, so watching it once would not do. The search starts from
its objects, and follows each attribute and global whose name occurs anywhere in the code that it meets.
"""

from __future__ import annotations

import argparse
import dis
import functools
import logging
import sys
import threading
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ...core import guards, paths
from ...core.constants import ATOMS

# Their code touches only the objects that it is given.
_LIBRARIES = frozenset(
    {*sys.stdlib_module_names, *"torch numpy tqdm ipykernel IPython _pytest jitspec".split()}
)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_ANY_NAME = frozenset({"getattr", "vars", "__dict__", "globals", "attrgetter", "asdict"})
_READ_WHOLE = (torch.nn.Module, torch.optim.Optimizer, types.SimpleNamespace, argparse.Namespace)
_LEAVES = (logging.LogRecord, logging.Logger, torch.Tensor)
_MAX_OBJECTS = 10_000  # beyond these, the items of further containers are left out
CELL = "cell_contents"  # the name under which a variable of a closure is read and written


class Code(NamedTuple):
    names: frozenset[str]  # of attributes and globals, and any string that could be one
    stored: frozenset[str]
    raises: bool
    stores_items: bool  # as `x[0] = 1` and `x += 1` may


def is_library(module: object) -> bool:
    return type(module) is str and module.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _read_code(code: types.CodeType) -> Code:
    names = {*code.co_names, *(constant for constant in code.co_consts if type(constant) is str)}
    stored, raises, stores_items = set(names if {"setattr", "__setattr__"} & names else ()), False, False
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if name in ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL"):
            stored.add(instruction.argval)
        elif name == "STORE_DEREF" and instruction.argval in code.co_freevars:
            stored.add(CELL)
        raises |= name == "RAISE_VARARGS" and instruction.arg != 0
        stores_items |= name in ("STORE_SUBSCR", "STORE_SLICE")
        stores_items |= name == "BINARY_OP" and instruction.argrepr.endswith("=")
    for inner in (_read_code(constant) for constant in code.co_consts if type(constant) is types.CodeType):
        names, stored, raises = names | inner.names, stored | inner.stored, raises or inner.raises
        stores_items |= inner.stores_items
    return Code(frozenset(names), frozenset(stored), raises, stores_items)


class Footprint:
    """Library code may call any method of the `sinks`, and the special methods of the `arguments`.

    Unless the search is `deep`, it does not look at the items of containers, which a handler may collect.
    """

    def __init__(self, sinks: Iterable[Any], arguments: Iterable[Any], deep: bool) -> None:
        self.names: set[str] = {CELL}
        self.stored: set[str] = set()
        self.raises = self.stores_items = False
        self._deep, sinks = deep, list(sinks)
        self._sink_classes = set(map(type, sinks))
        starts, count = [*sinks, *arguments], 0
        while count != len(self.names):  # a new name may lead on from an object that has been passed
            count = len(self.names)
            self.objects: dict[int, Any] = {}
            self.namespaces: dict[int, bool] = {}  # by id, whether all names count in it
            self._search(list(starts))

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
            return [paths.read_field(obj, cls, CELL)]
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
            return [] if is_library(obj.__name__) else self._named(vars(obj), self._takes_any_name)
        return [cls, *self._items(obj), *self._attributes(obj)]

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
        is_open = "globals" in code.names
        self.namespaces[id(function.__globals__)] = is_open or self.namespaces.get(
            id(function.__globals__), False
        )
        return parts + [function.__globals__.get(name) for name in code.names]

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
        base: Any = guards.container_base(obj)
        if base is None or not self._deep or len(self.objects) > _MAX_OBJECTS:
            return []
        return list(dict.values(obj) if issubclass(base, dict) else base.__iter__(obj))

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
        is_whole = takes_any or issubclass(cls, _READ_WHOLE)
        return slots + self._named(paths.instance_dict(obj), is_whole)

    def _named(self, namespace: dict[str, Any], is_whole: bool) -> list[Any]:
        self.namespaces[id(namespace)] = is_whole
        return [part for name, part in list(namespace.items()) if is_whole or name in self.names]
