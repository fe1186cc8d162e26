"""How a logger, a handler or a file hands output on to the next, and which of those are the user's."""

from __future__ import annotations

import functools
import io
import logging
import sys
import types
from typing import Any

from ...core import constants, paths

# Their code touches only the objects that it is given, and what those hold.
_LIBRARIES = frozenset(
    {*sys.stdlib_module_names, *"torch numpy tqdm ipykernel IPython _pytest jitspec".split()}
)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
# The attributes by which a sink hands output on, and the methods that tools replace on an instance.
_LOGGER_LINKS = ("parent", "handlers", "filters")
_HANDLER_LINKS = ("filters", "formatter", "stream", "target", "emit")
_FILE_LINKS = ("write", "flush", "fp", "_wrapped", "echo")  # with those of tqdm and ipykernel
FIELDS: dict[type, str] = {io.TextIOWrapper: "buffer", io.BufferedWriter: "raw"}  # the same, for C types


def is_library(module: object) -> bool:
    return type(module) is str and module.partition(".")[0] in _LIBRARIES


def is_users(obj: Any) -> bool:
    """Whether it brings code that is not a library's."""
    if type(obj) is types.FunctionType:
        return not is_library(obj.__globals__.get("__name__"))
    if type(obj) is types.BuiltinFunctionType:  # such as `lines.append`
        return not constants.is_singleton(obj)
    cls = obj if issubclass(type(obj), type) else type(obj)
    return type(obj) in _FUNCTIONS or not is_library(cls.__module__)


def attributes_of(obj: Any) -> dict[str, Any] | None:
    has_dict = type(obj).__dictoffset__ and not issubclass(type(obj), (type, *_FUNCTIONS))
    return paths.instance_dict(obj) if has_dict else None


def names_of(obj: Any) -> tuple[str, ...]:
    if issubclass(type(obj), logging.Logger):
        return _LOGGER_LINKS
    return _HANDLER_LINKS if issubclass(type(obj), logging.Handler) else _FILE_LINKS


def chain(sink: Any) -> list[Any]:
    """A sink, and all that it hands output on to."""
    found, pending = {}, [sink]
    if issubclass(type(sink), logging.Logger):
        pending.append(logging.getLogRecordFactory())
    while pending:
        obj = pending.pop()
        if obj is not None and id(obj) not in found:
            found[id(obj)] = obj
            if type(obj) is list:
                pending += obj
            elif attributes := attributes_of(obj):
                pending += map(attributes.get, names_of(obj))
            if type(obj) in FIELDS:
                pending.append(getattr(obj, FIELDS[type(obj)]))
    return list(found.values())
