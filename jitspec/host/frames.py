"""Reads the locals and the value stack of a running frame.

The offsets follow `pycore_frame.h`, `pycore_interpframe_structs.h` and `pycore_stackref.h` in
`Include/internal` of CPython 3.11 to 3.15.
"""

from __future__ import annotations

import ctypes
import inspect
import types
from typing import Any

from .cpython import VERSION, WORD, c_api, is_immortal, word_at

_FRAME_DATA = 24  # where a frame object points to its `_PyInterpreterFrame`, which the others are in
_FRAME_FUNCTION = 0 if VERSION == (3, 11) else 16
_FRAME_LOCALS_DICT = 24 if VERSION == (3, 11) else 40
_FRAME_LOCALS = 72 if VERSION < (3, 14) else 80
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_Objects = ctypes.py_object * (1 << 24)  # only laid over existing memory, so any large length will do
_Words = ctypes.c_int64 * (1 << 24)
# From 3.14 a slot's low bits are a tag. Without one, the slot owns a reference.
_TAG_BITS = 3
_BORROWED = 1  # also of immortal objects, and of the null pointer
_BARE_INT = 3  # no object, but the interpreter's own number, such as a loop's position in a list

# By their qualified names, the modules of the functions that `torch.compiler.disable` and its kind return.
_DYNAMO_WRAPPERS = {
    "_disable_dynamo.<locals>.inner": "torch._compile",
    "DisableContext.__call__.<locals>._fn": "torch._dynamo.eval_frame",
}

NULL = object()  # an empty slot of the value stack


class FrameSlots:
    """The locals, cells and value stack of a frame that is stopped in a trace event."""

    __slots__ = ("_address", "_objects")

    def __init__(self, frame: types.FrameType) -> None:
        self._address = word_at(id(frame) + _FRAME_DATA) + _FRAME_LOCALS
        self._objects: Any = _Objects.from_address(self._address)

    @property
    def function(self) -> Any:
        return ctypes.py_object.from_address(self._address - _FRAME_LOCALS + _FRAME_FUNCTION).value

    def __getitem__(self, index: int) -> Any:
        try:
            return self._objects[index]
        except ValueError:
            return NULL

    def below(self, top: int, count: int) -> list[Any]:
        """The last `count` slots before `top`."""
        return [self[index] for index in range(top - count, top)]

    def arguments(self, code: types.CodeType) -> list[Any]:
        """The positional arguments of a frame that has just started."""
        if code.co_flags & _RESUMABLE:  # it may have started long ago, and deleted some
            return []
        has_varargs = code.co_flags & inspect.CO_VARARGS
        found = self.below(code.co_argcount, code.co_argcount)
        if has_varargs:
            found.append(self[code.co_argcount + code.co_kwonlyargcount])
        if code.co_cellvars:  # an argument that a closure captures is already in its cell
            found = [_content(item) if type(item) is types.CellType else item for item in found]
        if has_varargs:
            *named, varargs = found
            return [*named, *varargs]
        return found

    def were_exposed(self, hook: Any) -> bool:
        """Whether a debugger got at the locals, and may have changed them. `hook` also traced the frame."""
        if VERSION < (3, 13):  # the dict is made when `f_locals` is first read
            return word_at(self._address - _FRAME_LOCALS + _FRAME_LOCALS_DICT) != 0
        is_debugger = hasattr(getattr(hook, "__self__", None), "set_step")  # as in `bdb`
        return is_debugger or (hasattr(hook, "__code__") and "f_locals" in hook.__code__.co_names)

    def replace(self, index: int, new: Any) -> None:
        old = self[index]
        c_api("Py_IncRef", None, ctypes.py_object)(new)
        ctypes.c_void_p.from_address(self._address + index * WORD).value = id(new)
        c_api("Py_DecRef", None, ctypes.py_object)(old)


class _TaggedSlots(FrameSlots):
    """The same where each slot is a `_PyStackRef`."""

    __slots__ = ()

    def __init__(self, frame: types.FrameType) -> None:
        self._address = word_at(id(frame) + _FRAME_DATA) + _FRAME_LOCALS
        self._objects = _Words.from_address(self._address)

    @property
    def function(self) -> Any:
        return _untagged(word_at(self._address - _FRAME_LOCALS + _FRAME_FUNCTION))

    def __getitem__(self, index: int) -> Any:
        return _untagged(self._objects[index])

    def replace(self, index: int, new: Any) -> None:
        """Only on the value stack, because other slots may have borrowed from a local."""
        old, was_owned = self[index], not self._objects[index] & _TAG_BITS
        c_api("Py_IncRef", None, ctypes.py_object)(new)
        # The interpreter tells None, True and False by the whole word, with its tag.
        self._objects[index] = id(new) | (_BORROWED if is_immortal(new) else 0)
        if was_owned:
            c_api("Py_DecRef", None, ctypes.py_object)(old)


slots_of = FrameSlots if VERSION < (3, 14) else _TaggedSlots


def _untagged(word: int) -> Any:
    if word <= _BORROWED or word & _TAG_BITS == _BARE_INT:
        return NULL
    return ctypes.py_object.from_buffer(ctypes.c_int64(word & ~_TAG_BITS)).value


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return NULL


def package_of(frame: types.FrameType) -> str:
    """The top-level package whose code a frame runs, such as "torch"."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def hides_from_dynamo(frame: types.FrameType) -> bool:
    """Whether all that a frame does is to call the `fn` of its closure, out of torch.compile's sight."""
    code = frame.f_code
    return _DYNAMO_WRAPPERS.get(code.co_qualname, NULL) == frame.f_globals.get("__name__") and (
        "fn" in code.co_freevars
    )


def is_bookkeeping(frame: types.FrameType) -> bool:
    """Whether a frame, with all that it calls, is torch's housekeeping and no part of what a call does."""
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_qualname
    # Torch calls these on its way to a dispatch mode, and would not without one.
    if module in ("torch._ops", "torch._library.simple_registry"):
        return True
    # Once torch.compile has been used, it notes each new module, such as a slice of a ModuleList, and
    # forgets it when it is freed.
    if module == "torch._dynamo.mutation_guard":
        return function.endswith(".tag")
    if module == "torch._dynamo.utils":
        return function.startswith("ExactWeakKeyDictionary.")
    if module == "torch._dynamo.compiled_autograd":  # `torch.func` turns it off around each backward pass
        return function == "_disable"
    if module == "torch.autograd.profiler":  # a range's name changes no result
        return function in (
            "record_function.__init__",
            "record_function.__enter__",
            "record_function.__exit__",
        )
    return function == "_showwarnmsg"  # it shows a warning from torch's C++
