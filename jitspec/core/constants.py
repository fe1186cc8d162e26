"""Which Python values are constants, and how they are compared and shown."""

from __future__ import annotations

import enum
import itertools
import math
import re
import reprlib
import struct
import types
from typing import Any

import numpy as np
import torch

from ..host import signals, torch_private, torch_settings
from .sizes import Size

MAX_DEPTH = 128  # of nested arguments, constants and results, which are walked by recursion


class Marker:
    """A named sentinel that survives pickling."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name.lower()

    def __reduce__(self) -> str:
        return self.name


MISSING = Marker("MISSING")


class Permanent:
    """A base for jitspec's own objects that traces may keep and compare by identity."""


_BY_VALUE: set[type] = {int, str, bytes, torch.device, torch.Size, re.Pattern}
_BY_IDENTITY: set[type] = {
    bool,
    type(None),
    type(...),
    type(NotImplemented),
    Marker,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    types.CodeType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.ClassMethodDescriptorType,
}
_SINGLETON_BASES = (
    type,
    types.ModuleType,
    Permanent,
    enum.Enum,
    np.ufunc,
    torch_settings.AttentionBackend,
    *torch_private.OPERATOR_WRAPPERS,
)
_NUMPY_SCALARS = {t for t in np.sctypeDict.values() if issubclass(t, (np.number, np.bool_))}
# A number of one of these types becomes an input if it keeps changing.
INPUT_NUMBERS: frozenset[type] = frozenset(_NUMPY_SCALARS - {np.bool_, np.timedelta64} | {float})
ATOMS: frozenset[type] = frozenset(_BY_VALUE | _BY_IDENTITY | _NUMPY_SCALARS | {float, complex, range})


def is_singleton(value: Any) -> bool:
    """Whether it is compared by identity and may be kept for good."""
    cls = type(value)
    if cls is types.BuiltinFunctionType:
        owner = value.__self__
        return owner is None or isinstance(owner, (type, types.ModuleType)) or "pybind11" in repr(type(owner))
    return cls in _BY_IDENTITY or issubclass(cls, _SINGLETON_BASES)


def is_constant(value: Any, levels: int = MAX_DEPTH) -> bool:
    """Whether it cannot change, refers to nothing that can, and nests at most `levels` deep."""
    cls = type(value)
    if cls is tuple or cls is frozenset:
        return levels > 0 and all(map(is_constant, value, itertools.repeat(levels - 1)))
    if cls is slice:
        return is_constant((value.start, value.stop, value.step), levels)
    return cls in ATOMS or is_singleton(value) or issubclass(cls, np.dtype)


def constant_key(value: Any, levels: int = MAX_DEPTH) -> Any:
    """A hashable that tells 1 from 1.0 from True and 0.0 from -0.0, and equates NaNs."""
    cls = type(value)
    if cls in _BY_VALUE or cls in _BY_IDENTITY or cls is Size:
        return cls, value
    if cls is float:
        return cls, None if math.isnan(value) else struct.pack("d", value)
    if (cls is tuple or cls is frozenset) and levels >= 0:
        return cls, *map(constant_key, value, itertools.repeat(levels - 1))
    if cls is complex:
        return cls, constant_key((value.real, value.imag))
    if cls is slice or cls is range:
        return cls, constant_key((value.start, value.stop, value.step), levels)
    if cls in _NUMPY_SCALARS:
        return cls, value.tobytes()
    return cls, value if issubclass(cls, np.dtype) else id(value)


class _ShortRepr(reprlib.Repr):
    """The base class and a module's `repr` would swallow an exception from a signal handler."""

    def repr_module(self, module: types.ModuleType, level: int) -> str:
        return f"<module {vars(module).get('__name__')!r}>"

    def repr_instance(self, obj: Any, level: int) -> str:
        with signals.suppress(Exception):
            text = repr(obj)
            return text if len(text) <= self.maxother else f"{text[: self.maxother - 3]}..."
        return f"a {type(obj).__qualname__}"


def show(value: Any) -> str:
    if type(value) is Size:
        return str(value)
    if isinstance(value, types.CodeType):
        return f"the code of {value.co_qualname} ({value.co_filename}:{value.co_firstlineno})"
    if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
        return value.__qualname__
    return _ShortRepr().repr(value) if is_constant(value) else f"a {type(value).__qualname__}"
