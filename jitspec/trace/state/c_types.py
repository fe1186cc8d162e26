"""Which types keep state in C, where the tracer cannot see it being read."""

from __future__ import annotations

import contextvars
import functools
import gc
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch

from ...core import guards, tensor_spec
from ...core.constants import ATOMS
from ...host import cpython

# C types whose whole state can be seen through their attributes or items.
TRANSPARENT = {
    object,
    *guards.CONTAINERS,
    *ATOMS,
    types.SimpleNamespace,
    types.FunctionType,
    types.MethodType,
    types.CellType,
    types.ModuleType,
    functools.partial,
    torch.finfo,
    torch.iinfo,
    threading.local,
    property,
    staticmethod,
    classmethod,
    type,
}
# C types that refer to no state of their own, or whose every use is looked at separately.
INERT = {contextvars.ContextVar, weakref.ref, types.BuiltinFunctionType, types.MethodWrapperType}
# C types that hold a value, which an instance of a subclass keeps where no attribute shows it.
VALUES = (str, bytes, int, float, complex, np.generic, torch.finfo, torch.iinfo)
# Special methods through which C code reaches an object's state.
_ACCESS_HOOKS = frozenset(
    """__getattr__ __getattribute__ __setattr__ __delattr__ __getitem__ __setitem__ __delitem__ __iter__
    __next__ __len__ __bool__ __contains__ __missing__ __get__ __set__""".split()
)
_ATTRIBUTES_AS_KEYS = {
    "__getattr__": (dict.__getitem__, dict.get),
    "__setattr__": (dict.__setitem__,),
    "__delattr__": (dict.__delitem__,),
}
_INEXACT = frozenset(cls for cls in ATOMS if issubclass(cls, (float, complex, np.inexact)))


def is_nan(obj: Any) -> bool:
    return type(obj) in _INEXACT and obj != obj


def holds_nan(constant: Any) -> bool:
    """Whether a container finds this constant only by its identity, or by that of a part."""
    return any(map(holds_nan, constant)) if type(constant) in (tuple, frozenset) else is_nan(constant)


def items_of(obj: Any, base: Any) -> list[Any]:
    """What a builtin container, slice, view or iterator holds. `base` is its nearest C type."""
    if base is slice:
        return [obj.start, obj.stop, obj.step]
    if issubclass(base, dict):
        return [*dict.keys(obj), *dict.values(obj)]
    if issubclass(base, (*guards.CONTAINERS, frozenset)):
        return list(base.__iter__(obj))
    is_lazy = hasattr(base, "__iter__") and base.__module__ in ("builtins", "itertools")
    if is_lazy and base is not types.GeneratorType:  # iterating would use it up, so look at its source
        return [part for part in gc.get_referents(obj) if not callable(part) or tensor_spec.is_tensor(part)]
    return []


def borrowed_hook(cls: type) -> str | None:
    """A special method that is some other builtin, as in `__getitem__ = object.__getattribute__`."""
    for base in filter(cpython.is_mutable_class, cls.__mro__):
        for name in _ACCESS_HOOKS.intersection(vars(base)):
            hook = vars(base)[name]
            if hook is None or type(hook) is types.FunctionType or getattr(hook, "__name__", "") == name:
                continue
            if hook not in _ATTRIBUTES_AS_KEYS.get(name, ()):
                return name
    return None


def looks_into_items(iterator: Any) -> bool:
    """Whether it is a builtin such as `filter`, which examines what it takes from another iterator."""
    cls = type(iterator)
    if cls is zip or cls is enumerate:
        parts = gc.get_referents(iterator)
        parts += [item for part in parts if type(part) is tuple for item in part]
        return any(map(looks_into_items, parts))
    return cls is map or cls is filter or cls.__module__ == "itertools"
