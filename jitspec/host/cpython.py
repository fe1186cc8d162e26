"""Everything tied to a CPython version: bytecode, frames and object layouts.

The tracer sees bytecode only as `Step`s, and reads their operands from the frame's value stack.
Layouts follow `Include/internal/pycore_frame.h` and `Include/cpython/*.h` of 3.11 to 3.13.
"""

from __future__ import annotations

import _signal
import _thread
import ctypes
import functools
import inspect
import os
import sys
import sysconfig
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic

__unwatched__ = True

VERSION = sys.version_info[:2]
WORD = ctypes.sizeof(ctypes.c_void_p)
SUPPORTED = (
    sys.implementation.name == "cpython"
    and (3, 11) <= VERSION <= (3, 13)
    and WORD == 8
    and object.__basicsize__ == 16
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)

# Byte offsets into objects.
TYPE = 8
SIZE = 16  # items of a tuple, list or dict
ITEMS = 24  # a tuple's items, or the pointer to a list's
FLOAT_VALUE = 16
TYPE_VERSION = 384
# 3.13 writes an attribute without renewing the version of the instance's dict.
DICT_VERSION = 24 if VERSION < (3, 13) else None
IMMORTALS = VERSION >= (3, 12)
_METH_NOARGS, METH_FASTCALL = 0x4, 0x80

_FRAME_DATA = 24
_FRAME_FUNCTION = 0 if VERSION == (3, 11) else 16
_FRAME_LOCALS_DICT = 24 if VERSION == (3, 11) else 40
_FRAME_LOCALS = 72
_THREAD_CALLS_LEFT = {(3, 11): 32, (3, 12): 28}.get(VERSION, 44)
_THREAD_TRACING = 44 if VERSION < (3, 13) else 60
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

count_threads = _thread._count  # those that Python has started and that still run, without the main one


def _api(name: str, result: Any, *parameters: Any) -> Any:
    # A private prototype: setting `argtypes` on `pythonapi` would change it for other libraries.
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def symbol(name: str) -> int:
    """The address of a C API function."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def is_small_int(value: object) -> bool:
    """CPython has one object for each of these."""
    return type(value) is int and -5 <= value <= 256


def shared_int(value: Any) -> Any:
    """CPython's one object for a small int, or else `value` itself."""
    return value + 0 if is_small_int(value) else value


def is_mutable_class(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


@functools.cache
def _plain_deallocator() -> int:
    return word_at(id(type("Plain", (), {})) + 48)  # tp_dealloc


def is_python_class(cls: type) -> bool:
    """Whether a `class` statement made it, so that it adds no state hidden in C."""
    if not is_mutable_class(cls) or word_at(id(cls) + 48) != _plain_deallocator():
        return False
    in_c = (types.MethodDescriptorType, types.WrapperDescriptorType)
    return not any(type(item) in in_c and item.__objclass__ is cls for item in vars(cls).values())


def c_base(cls: type) -> type:
    """The nearest base that is written in C. `Generic` is since Python 3.12, but adds no state."""
    return next(base for base in cls.__mro__ if base is not Generic and not is_python_class(base))


def class_version(cls: type) -> ctypes.c_uint32:
    """A live view of the tag that changes when `cls` or a base is edited. Zero means unknown."""
    return ctypes.c_uint32.from_address(id(cls) + TYPE_VERSION)


def field_offset(cls: type, name: str) -> int | None:
    """Where an instance with slots, a function, a method or a cell keeps the object behind an attribute."""
    if is_python_class(cls) and type(slot := vars(cls).get(name)) is types.MemberDescriptorType:
        return word_at(word_at(id(slot) + 40) + 16)  # d_member->offset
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
    return _MethodDef(b"jitspec_entry", address, METH_FASTCALL, None)


def builtin(address: int, owner: object) -> Callable[..., Any]:
    """Wrap machine code with the `METH_FASTCALL` signature; it receives `owner` as `self`."""
    new = _api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return new(ctypes.addressof(_method_def(address)), owner, None)


def c_entry(function: Any) -> tuple[int, int] | None:
    """The C function and `self` of a builtin that takes no arguments."""
    if type(function) is not types.BuiltinFunctionType:
        return None
    definition = _MethodDef.from_address(word_at(id(function) + 16))
    return (definition.function, word_at(id(function) + 24)) if definition.flags == _METH_NOARGS else None


@functools.cache
def _thread_functions() -> tuple[Callable[[], int], Callable[[int], None], Callable[[int], None]]:
    suspend, resume = (_api(f"PyThreadState_{n}Tracing", None, ctypes.c_void_p) for n in ("Enter", "Leave"))
    return _api("PyThreadState_Get", ctypes.c_void_p), suspend, resume


class ThreadState:
    """A live view of the interpreter's state for the thread that makes it."""

    def __init__(self) -> None:
        get_state, self._suspend, self._resume = _thread_functions()
        self._address = get_state()
        # What remains of the recursion limit.
        self.calls_left = ctypes.c_int.from_address(self._address + _THREAD_CALLS_LEFT)
        # Nonzero while no trace events are sent, as inside a trace or profile function.
        self.suspended = ctypes.c_int.from_address(self._address + _THREAD_TRACING)

    def call_untraced(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call with trace events suspended. `call_tracing` restores them in C, where nothing interrupts."""
        if self.suspended.value:
            return function(*args)
        return sys.call_tracing(self._suspend_and_call, (function, args))

    def _suspend_and_call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            self._suspend(self._address)
            return function(*args)
        finally:
            if self.suspended.value:  # a tool that saw this frame start must see it return
                self._resume(self._address)


# `signal.getsignal` without its conversion to an enum, which takes twenty times as long.
signal_handler = _signal.getsignal
# What `warnings` calls after each change to its filters, so that a warning may be shown once more.
filters_mutated = getattr(warnings, "_filters_mutated", None)


def start_tracing(hook: Callable[..., Any]) -> None:
    if VERSION == (3, 12):
        # It sends opcode events only if some frame asked before `settrace`. A running frame must not be
        # the one to ask: on a thread without a hook, that crashes while any other thread has one.
        idle: Any = (None for _ in ())
        idle.gi_frame.f_trace_opcodes = True
    sys.settrace(hook)


class _FlaggedOpcodes:
    """Has the hook in a frame's `f_trace` called before each instruction."""

    def start(self, frame: types.FrameType) -> None:
        frame.f_trace_opcodes = True

    def stop(self, frame: types.FrameType) -> None:
        frame.f_trace_opcodes = False


class _MonitoredOpcodes(_FlaggedOpcodes):
    """The same through `sys.monitoring`.

    From 3.13 the flag acts on the code object, so a recursive call or another thread that runs the
    same function would silently turn the events off.
    """

    def __init__(self) -> None:
        self._monitoring: Any = vars(sys)["monitoring"]
        self._tool: int | None = None
        self._hooks: dict[types.FrameType, Any] = {}
        self._codes: dict[int, types.CodeType] = {}  # those that send events
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            release = self._lock.release
            os.register_at_fork(before=self._lock.acquire, after_in_parent=release, after_in_child=release)

    def _on_instruction(self, code: types.CodeType, offset: int) -> None:
        frame = sys._getframe(1)
        if (hook := self._hooks.get(frame)) is not None:
            hook(frame, "opcode", None)

    def start(self, frame: types.FrameType) -> None:
        monitoring, code = self._monitoring, frame.f_code
        with self._lock:
            if self._tool is None:
                self._tool = next(tool for tool in (4, 3, 5, 2) if monitoring.get_tool(tool) is None)
                monitoring.use_tool_id(self._tool, "jitspec")
                monitoring.register_callback(self._tool, monitoring.events.INSTRUCTION, self._on_instruction)
            self._hooks[frame] = frame.f_trace
            if id(code) not in self._codes:
                self._codes[id(code)] = code
                monitoring.set_local_events(self._tool, code, monitoring.events.INSTRUCTION)

    def stop(self, frame: types.FrameType) -> None:
        with self._lock:
            self._hooks.pop(frame, None)
            self._silence_if_idle()

    def _silence_if_idle(self) -> None:
        # Not inline: on 3.13 an interruption at the end of a `while` loop skips the `with` block's exit.
        while self._codes and not self._hooks:
            self._monitoring.set_local_events(self._tool, self._codes.popitem()[1], 0)


opcode_events = _MonitoredOpcodes() if SUPPORTED and VERSION >= (3, 13) else _FlaggedOpcodes()


# Frames

NULL = object()  # an empty slot of the value stack


class Slots:
    """The locals, cells and value stack of a frame that is stopped in a trace event."""

    __slots__ = ("_address", "_objects", "function")

    def __init__(self, frame: types.FrameType) -> None:
        data = word_at(id(frame) + _FRAME_DATA)
        self.function: Any = _Objects.from_address(data + _FRAME_FUNCTION)[0]
        self._address = data + _FRAME_LOCALS
        self._objects = _Objects.from_address(self._address)

    def __getitem__(self, index: int) -> Any:
        try:
            return self._objects[index]
        except ValueError:
            return NULL

    def arguments(self, code: types.CodeType) -> list[Any]:
        """The positional arguments of a frame that has just started."""
        if code.co_flags & _RESUMABLE:  # it may have started long ago, and deleted some
            return []
        found: Any = self._objects[: code.co_argcount]
        if code.co_flags & inspect.CO_VARARGS:
            found.append(self._objects[code.co_argcount + code.co_kwonlyargcount])
        if code.co_cellvars:
            found = [_content(item) if type(item) is types.CellType else item for item in found]
        if code.co_flags & inspect.CO_VARARGS:
            found += found.pop()
        return found

    def were_exposed(self, hook: Any) -> bool:
        """Whether a debugger got at the locals, and may have changed them. `hook` also traced the frame."""
        if VERSION < (3, 13):  # the dict is made when `f_locals` is first read
            return word_at(self._address - _FRAME_LOCALS + _FRAME_LOCALS_DICT) != 0
        is_debugger = hasattr(getattr(hook, "__self__", None), "set_step")  # as in `bdb`
        return is_debugger or (hasattr(hook, "__code__") and "f_locals" in hook.__code__.co_names)

    def unshare_int(self, index: int) -> int:
        """Swap a small int for an equal one that is no singleton, so that it can be followed by id."""
        value = self[index]
        fresh = _api("_PyLong_New", ctypes.py_object, ctypes.c_ssize_t)(1)
        ctypes.memmove(id(fresh) + SIZE, id(value) + SIZE, WORD + 4)  # sign, size and one digit
        self._replace(index, fresh)
        return fresh

    def share_int(self, index: int) -> None:
        """The inverse of `unshare_int`. Any other int stays as it is."""
        self._replace(index, shared_int(self[index]))

    def _replace(self, index: int, new: Any) -> None:
        old = self[index]
        _api("Py_IncRef", None, ctypes.py_object)(new)
        ctypes.c_void_p.from_address(self._address + index * WORD).value = id(new)
        _api("Py_DecRef", None, ctypes.py_object)(old)


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return NULL


_Objects = ctypes.py_object * (1 << 24)
