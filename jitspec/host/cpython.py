"""CPython's object layouts and private functions. See also `frames`, `trace_hooks` and `bytecode`.

The offsets follow `Include/cpython/*.h` of 3.11 to 3.15.
"""

from __future__ import annotations

import _signal
import _thread
import _warnings
import ctypes
import functools
import inspect
import logging
import sys
import sysconfig
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic

VERSION = sys.version_info[:2]
WORD = ctypes.sizeof(ctypes.c_void_p)
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
SUPPORTED = (
    sys.implementation.name == "cpython"
    and (3, 11) <= VERSION <= (3, 15)
    and WORD == 8
    and object.__basicsize__ == 16
    and sys.int_info.sizeof_digit == 4
    and not IS_FREE_THREADED
)
IMMORTALS = VERSION >= (3, 12)  # whether some objects have no reference count
LARGEST_DIGIT = (1 << sys.int_info.bits_per_digit) - 1  # of an int

# Byte offsets into objects.
TYPE = 8
SIZE = 16  # items of a tuple, list or dict
TUPLE_ITEMS = 24 if VERSION < (3, 14) else 32  # later ones keep their hash first
LIST_ITEMS = 24  # the pointer to them
SET_SIZE = 24
FLOAT_VALUE = 16
INT_DIGITS = 24  # the lowest comes first
STR_HASH = 24
TYPE_FLAGS = 168
TYPE_MEMBERS = 240  # where a class points to a `PyMemberDef` for each of its own slots, sorted by name
MEMBER_OFFSET = 16  # in that
TYPE_VERSION = 384
# 3.13 writes an attribute without renewing the version of the instance's dict.
DICT_VERSION = 24 if VERSION < (3, 13) else None
DICT_KEYS, DICT_VALUES = 32, 40  # the pointers to them
VALUES_ITEMS = 8 if VERSION >= (3, 13) else 0  # in the struct that `DICT_VALUES` points to
_TYPE_DEALLOC = 48
_TYPE_CALL = 128
_DESCRIPTOR_MEMBER = 40  # where a descriptor points to its `PyMemberDef` or `PyGetSetDef`
_BUILTIN_DEFINITION = 16  # where a builtin points to its `PyMethodDef`
_BUILTIN_SELF = 24

# Flags of a `PyMethodDef`, and of a type.
_METH_NOARGS = 0x4
_METH_FASTCALL = 0x80
_MANAGED_DICT = 1 << 4
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9
DICT_SUBCLASS = 1 << 29

_LARGEST_SMALL_INT = 256 if VERSION < (3, 15) else 1024
_SMALL_INT_FLAG = 1 << 2  # from 3.14, next to an int's sign

count_threads = _thread._count  # those that Python has started and that still run, without the main one
# `signal.getsignal` without its conversion to an enum, which takes twenty times as long.
signal_handler = _signal.getsignal
# What `warnings` calls after each change to its filters, so that a warning may be shown once more.
filters_mutated = getattr(warnings, "_filters_mutated", None)
# From 3.14 that is Python code. It takes a lock, and calls the builtin that `warnings` itself uses.
filters_mutated_builtin = getattr(warnings, "_filters_mutated_lock_held", filters_mutated)
warnings_lock_builtins = list(filter(None, map(vars(_warnings).get, ("_acquire_lock", "_release_lock"))))
# Whether `catch_warnings` keeps its filters in a context variable, and not in `warnings.filters`.
HAS_CONTEXT_FILTERS = bool(getattr(sys.flags, "context_aware_warnings", False))
# What each of a logger's methods calls for a message whose level is enabled.
log_enabled_message = vars(logging.Logger)["_log"]


class DictKeys:
    """A `PyDictKeysObject`, from `Include/internal/pycore_dict.h`."""

    LOG2_SIZE, LOG2_INDEX_BYTES, KIND, INDICES = 8, 9, 10, 32  # byte offsets
    ANY_KEYS, STRING_KEYS, SHARED_KEYS = range(3)  # its kinds


def c_api(name: str, result: Any, *parameters: Any) -> Any:
    """A C API function. Setting `argtypes` on `pythonapi` itself would affect other libraries."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def symbol(name: str) -> int:
    """The address of a C API function."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def is_immortal(obj: object) -> bool:
    return IMMORTALS and ctypes.c_int32.from_address(id(obj)).value < 0


def keep_for_ever(obj: object) -> None:
    """Even while the interpreter shuts down."""
    c_api("Py_IncRef", None, ctypes.py_object)(obj)


def is_small_int(value: object) -> bool:
    """CPython has one object for each of these."""
    return type(value) is int and -5 <= value <= _LARGEST_SMALL_INT


def shared_int(value: Any) -> Any:
    """CPython's one object for a small int, or else `value` itself."""
    return value + 0 if is_small_int(value) else value


def copy_of_int(value: int) -> int:
    """An equal int that is an object of its own, even if it is small."""
    if not is_small_int(value):
        return value + 0
    fresh = c_api("_PyLong_New", ctypes.py_object, ctypes.c_ssize_t)(1)
    ctypes.memmove(id(fresh) + SIZE, id(value) + SIZE, WORD + 4)  # sign, size and one digit
    if VERSION >= (3, 14):
        ctypes.c_int64.from_address(id(fresh) + SIZE).value &= ~_SMALL_INT_FLAG
    return fresh


class _Text(str):
    __slots__ = ()


def copy_of_str(text: str) -> str:
    """An equal string that is an object of its own, even if it has one character. It must not be empty."""
    return str.__str__(_Text(text))


def parameters_of(function: Any) -> list[inspect.Parameter]:
    """Empty where there is no signature, as for many builtins."""
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):  # annotations are evaluated on demand, and may name what is not defined
        import annotationlib

        options["annotation_format"] = annotationlib.Format.STRING
    try:
        return list(inspect.signature(function, **options).parameters.values())
    except (TypeError, ValueError):
        return []


def wrapper_attributes(function: Any) -> dict[str, Any]:
    """What `functools.wraps` copies. From 3.14 that is not enough for an instance to show the annotations."""
    found: dict[str, Any] = {
        name: getattr(function, name) for name in functools.WRAPPER_ASSIGNMENTS if hasattr(function, name)
    }
    if sys.version_info >= (3, 14) and inspect.isroutine(function):
        import annotationlib

        found["__annotations__"] = annotationlib.get_annotations(
            function, format=annotationlib.Format.FORWARDREF
        )
    return found


def is_mutable_class(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


@functools.cache
def _plain_deallocator() -> int:
    return word_at(id(type("Plain", (), {})) + _TYPE_DEALLOC)


@functools.cache
def usual_call_slot() -> int:
    """The C function that looks up `__call__` and calls it."""
    return word_at(id(type("Callable", (), {"__call__": lambda self: None})) + _TYPE_CALL)


def set_call_slot(cls: type, address: int) -> None:
    """Subclasses do not inherit it, and setting `__call__` on the class or a base puts the usual one back."""
    slot = ctypes.c_int64.from_address(id(cls) + _TYPE_CALL)
    if slot.value == usual_call_slot():
        slot.value = address


def slot_offset(cls: type, name: str) -> int:
    return word_at(word_at(id(vars(cls)[name]) + _DESCRIPTOR_MEMBER) + MEMBER_OFFSET)


def first_slot_offset(cls: type) -> int:
    """For a class that has slots of its own."""
    return word_at(word_at(id(cls) + TYPE_MEMBERS) + MEMBER_OFFSET)


def is_python_class(cls: type) -> bool:
    """Whether a `class` statement made it, so that it adds no state hidden in C."""
    if not is_mutable_class(cls) or word_at(id(cls) + _TYPE_DEALLOC) != _plain_deallocator():
        return False
    in_c = (types.MethodDescriptorType, types.WrapperDescriptorType)
    return not any(type(item) in in_c and item.__objclass__ is cls for item in vars(cls).values())


def c_base(cls: type) -> type:
    """The nearest base that is written in C. `Generic` is since Python 3.12, but adds no state."""
    return next(base for base in cls.__mro__ if base is not Generic and not is_python_class(base))


def class_version(cls: type) -> ctypes.c_uint32:
    """A live view of the tag that changes when `cls` or a base is edited. Zero means unknown."""
    return ctypes.c_uint32.from_address(id(cls) + TYPE_VERSION)


def dict_offset(cls: type) -> int | None:
    """Where an instance points to its `__dict__`, once that has been asked for."""
    if cls.__flags__ & _MANAGED_DICT:
        return -3 * WORD
    return cls.__dictoffset__ if cls.__dictoffset__ > 0 else None


def field_offset(cls: type, name: str) -> int | None:
    """Where an instance with slots, a function, a method or a cell keeps the object behind an attribute."""
    if is_python_class(cls) and type(vars(cls).get(name)) is types.MemberDescriptorType:
        return slot_offset(cls, name)
    return _FIELDS.get((cls, name))


_FIELDS = {
    (types.FunctionType, "__globals__"): 16,
    (types.FunctionType, "__code__"): 48,
    (types.FunctionType, "__defaults__"): 56,
    (types.FunctionType, "__kwdefaults__"): 64,
    (types.FunctionType, "__closure__"): 72,
    (types.MethodType, "__func__"): 16,
    (types.MethodType, "__self__"): 24,
    (types.CellType, "cell_contents"): 16,
}


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _method_def(address: int) -> _MethodDef:
    return _MethodDef(b"jitspec_entry", address, _METH_FASTCALL, None)


def builtin(address: int, owner: object) -> Callable[..., Any]:
    """Wrap machine code with the `METH_FASTCALL` signature; it receives `owner` as `self`."""
    new = c_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return new(ctypes.addressof(_method_def(address)), owner, None)


class Accessors(ctypes.Structure):
    """A `PyGetSetDef`. The functions take the object, any new value, and then the closure."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("name", "get", "set", "doc", "closure"))


def accessors(descriptor: Any) -> Accessors | None:
    """The C functions behind an attribute. Unlike the descriptor, they do not check the object's class."""
    if type(descriptor) is not types.GetSetDescriptorType:
        return None
    return Accessors.from_address(word_at(id(descriptor) + _DESCRIPTOR_MEMBER))


def c_entry(function: Any) -> tuple[int, int] | None:
    """The C function and `self` of a builtin that takes no arguments."""
    if type(function) is not types.BuiltinFunctionType:
        return None
    definition = _MethodDef.from_address(word_at(id(function) + _BUILTIN_DEFINITION))
    if definition.flags != _METH_NOARGS:
        return None
    return definition.function, word_at(id(function) + _BUILTIN_SELF)
