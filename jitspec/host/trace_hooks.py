"""Getting a trace event before each instruction, and suspending the events, on CPython 3.11 to 3.15."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from .cpython import SUPPORTED, VERSION, c_api
from .lock import Lock

__unwatched__ = True  # `call_untraced` is entered while events are still being sent

# Byte offsets into `PyThreadState`, from `Include/cpython/pystate.h`.
_THREAD_CALLS_LEFT = {(3, 11): 32, (3, 12): 28, (3, 13): 44, (3, 14): 48}.get(VERSION, 52)
_THREAD_TRACING = {(3, 11): 44, (3, 12): 44, (3, 13): 60, (3, 14): 60}.get(VERSION, 64)
# Ids for `sys.monitoring`: the two that are unassigned, then those for an optimiser and a profiler.
_TOOL_IDS = (4, 3, 5, 2)


@functools.cache
def _thread_functions() -> tuple[Callable[[], int], Callable[[int], None], Callable[[int], None]]:
    suspend = c_api("PyThreadState_EnterTracing", None, ctypes.c_void_p)
    resume = c_api("PyThreadState_LeaveTracing", None, ctypes.c_void_p)
    return c_api("PyThreadState_Get", ctypes.c_void_p), suspend, resume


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


class _FlaggedOpcodes:
    """Has the hook in a frame's `f_trace` called before each instruction."""

    def start(self, frame: types.FrameType) -> None:
        frame.f_trace_opcodes = True

    def stop(self, frame: types.FrameType) -> None:
        frame.f_trace_opcodes = False


class _MonitoredOpcodes(_FlaggedOpcodes):
    """The same through `sys.monitoring`.

    From 3.13 the flag acts on the code object, so a recursive call or another thread that runs the
    same function would silently turn the events off. On 3.12 so would starting a profiler, for all code
    that has been traced before.
    """

    def __init__(self) -> None:
        self._monitoring: Any = vars(sys)["monitoring"]
        self._tool: int | None = None
        self._hooks: dict[types.FrameType, Any] = {}
        self._codes: dict[int, types.CodeType] = {}  # those that send events
        self._lock = Lock()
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
                self._tool = next(tool for tool in _TOOL_IDS if monitoring.get_tool(tool) is None)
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


opcode_events = _MonitoredOpcodes() if SUPPORTED and VERSION >= (3, 12) else _FlaggedOpcodes()
