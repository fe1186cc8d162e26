"""Watches a call run, one bytecode instruction at a time, and reports what each is about to touch.

It skips the functions of a module that sets `__unwatched__`, but watches whatever they call. Nothing that
such a function reads is guarded, and nothing that it writes is repeated on a hit.
"""

from __future__ import annotations

import os
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

import torch

from ..core.guards import Place
from ..host import bytecode, cpython, frames, signals, torch_private, trace_hooks
from ..host.bytecode import Step
from .python import functions
from .python.calls import Calls
from .python.instructions import Instructions
from .refusal import Disturbance, Refusal, interrupted, raised
from .state import State, races
from .verdict import HIDDEN, PLAIN

__unwatched__ = True

MAX_FRAMES = 400
MAX_STEPS = 5_000_000
SPARE_CALLS = 50  # what the tracer needs of Python's recursion limit
LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))
# Special methods whose result C code converts, so that it loses its identity.
_CONVERTERS = frozenset(
    "__len__ __bool__ __index__ __int__ __float__ __hash__ __contains__ __array__".split()
)


def too_deep() -> Refusal:
    return Refusal("it runs close to Python's recursion limit", "Raise that limit.", passing=True)


class Watcher:
    """Owns the trace hook, and passes every event on to a debugger or coverage tool that had it before."""

    def __init__(self, refuse: Callable[[BaseException], None]) -> None:
        self.refuse = refuse
        self.frames: list[Frame] = []
        self.step_count = 0
        self.watching = False
        self.previous: Any = None
        self.thread = trace_hooks.ThreadState()
        self.state: State
        self.calls: Calls
        self._hook = self._on_call
        self._handler: types.FrameType | None = None  # of a signal, until it is found to have returned

    def start(self, state: State, calls: Calls) -> None:
        self.previous = sys.gettrace()
        self.state, self.calls, self.watching = state, calls, True
        trace_hooks.start_tracing(self._hook)

    def saw_everything(self) -> bool:
        """After the call: whether events came, and kept coming to the end of each frame."""
        return self.step_count > 0 and not self.frames and sys.gettrace() is self._hook

    def stop(self) -> None:
        """Hand the hook back, unless another tool has taken it. Safe to repeat."""
        if self.watching:
            self.reinstate_previous()
            self.watching = False
        for watched in self.frames:
            watched.release()
        self.frames.clear()

    def reinstate_previous(self) -> None:
        """Python removes a hook that raises, and an interruption can come in ours."""
        if sys.gettrace() is None or sys.gettrace() is self._hook:
            sys.settrace(self.previous)

    def frame(self) -> types.FrameType:
        """The innermost frame that is being watched."""
        return self.frames[-1].frame

    def place(self) -> Place | None:
        """The line that is running, in the innermost frame that is not torch's."""
        if not self.frames:
            return None
        frame = self.frames[-1].user_frame or self.frames[-1].frame
        return Place(frame.f_code.co_filename, frame.f_lineno)

    def forward(self, hook: Any, frame: types.FrameType, event: str, arg: Any) -> Any:
        offset = frame.f_lasti
        try:
            local_hook = hook(frame, event, arg)
        except BaseException as error:
            signals.pass_on(error)
            self.previous = None  # as Python does with a hook that raises
            raise
        if frame.f_lasti != offset:
            self.refuse(Disturbance("a debugger jumped to another line"))
        if self.watching and sys.gettrace() is not self._hook:
            self.previous = sys.gettrace()
            trace_hooks.start_tracing(self._hook)
        return local_hook

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        previous = self.previous and self.forward(self.previous, frame, event, arg)
        if not self.watching:
            return previous
        try:
            if self._handler is not None and self._is_in_handler(frame):
                if frame.f_code.co_filename.startswith(LIBRARIES):
                    raise Disturbance("a signal handler used torch during the call")
                return previous
            if "__unwatched__" in frame.f_globals or torch_private.is_device_hook(frame):
                return previous
            if self.thread.calls_left.value < SPARE_CALLS:
                raise too_deep()
            if signals.are_handler_arguments(frames.FrameSlots(frame).arguments(frame.f_code), frame.f_back):
                self._handler = frame  # it is no part of the call, so it runs unwatched
                return previous
            if self.frames and self.frames[-1].verdict.hides(frame):
                return previous
            if len(self.frames) > MAX_FRAMES:
                raise Refusal(f"its calls nest more than {MAX_FRAMES} deep")
            watched = Frame(self, frame, previous)
            self.frames.append(watched)
            watched.enter()
            frame.f_trace, frame.f_trace_lines = watched.on_event, previous is not None
            trace_hooks.opcode_events.start(frame)
            if not self.watching:  # a signal handler has just ended the recording
                watched.release()
        except BaseException as error:
            self.refuse(error)
            signals.pass_on(error)
            return previous
        return frame.f_trace

    def _is_in_handler(self, frame: types.FrameType) -> bool:
        if all(caller is not self._handler for caller, _line in traceback.walk_stack(frame)):
            self._handler = None
        return self._handler is not None


class Frame(Instructions):
    """One running frame, and the trace events that it gets."""

    def __init__(self, watcher: Watcher, frame: types.FrameType, previous: Any) -> None:
        super().__init__(frame, watcher.state, watcher.calls)
        self.watcher, self.previous = watcher, previous
        self.steps = bytecode.steps(frame.f_code)
        self.verdict = PLAIN  # on the instruction that is running
        self.user_frame: types.FrameType | None = frame
        if frame.f_code.co_filename.startswith(LIBRARIES):
            self.user_frame = watcher.frames[-1].user_frame if watcher.frames else None

    def enter(self) -> None:
        code = self.frame.f_code
        module = self.frame.f_globals.get("__name__")
        shows_warning = code.co_name == "_showwarnmsg"  # one from torch's C++
        if shows_warning or torch_private.is_bookkeeping(module, code.co_name):
            self.steps, self.verdict = {}, HIDDEN
            return
        functions.enter(self.state, self.slots.function)
        self.state.codes[id(code)] = code

    def on_event(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        watcher = self.watcher
        if event != "opcode" and self.previous is not None:
            self.previous = watcher.forward(self.previous, frame, event, arg) or self.previous
        if not watcher.watching:
            return None
        try:
            if event == "opcode":
                if self.state.unconfirmed:
                    races.check_latest_reads(self.state)
                step = self.steps.get(frame.f_lasti)
                if step is not None:
                    if self.verdict is not PLAIN:
                        self._finish(step)
                    if step.action is not None:
                        watcher.step_count += 1
                        if watcher.step_count > MAX_STEPS:
                            raise Refusal(f"it runs more than {MAX_STEPS:,} Python instructions")
                        self.verdict = getattr(self, step.action)(step.argument, step.top) or PLAIN
                        if self.state.consumes_lazily:
                            self.verdict, self.state.consumes_lazily = (
                                self.verdict._replace(consumes=True),
                                False,
                            )
            elif event == "return":
                self._leave(arg)
            elif event == "exception":
                self._note_exception(arg[1], arg[2])
        except BaseException as error:
            watcher.refuse(error)
            signals.pass_on(error)
        return None

    def _note_exception(self, error: BaseException, traceback: types.TracebackType) -> None:
        """The call may go on to catch it."""
        verdict, self.verdict = self.verdict, PLAIN if self.steps else self.verdict
        if signals.is_interruption(error.with_traceback(traceback)):
            raise interrupted(error)
        if verdict.after is not None:
            raise raised("a call", error)

    def _finish(self, step: Step) -> None:
        verdict, self.verdict = self.verdict, PLAIN
        if verdict.after is not None:
            result = self.slots[step.top - 1] if verdict.has_result else None
            if cpython.is_small_int(result) and verdict.makes_number:
                result = self.slots.unshare_int(step.top - 1)
            verdict.after(result)

    def _leave(self, result: Any) -> None:
        stack = self.watcher.frames
        if self.slots.were_exposed(self.previous):
            raise Disturbance("a debugger had access to its variables")
        if len(stack) > 1 and (stack[-2].verdict.consumes or self.frame.f_code.co_name in _CONVERTERS):
            self.state.use(result)
            self.state.consumes_lazily = False
        elif id(result) in self.state.known and hasattr(type(result), "__next__"):
            self.state.open(result)  # a loop may draw on an iterator that `__iter__` hands it
        self.release()
        stack.pop()

    def release(self) -> None:
        trace_hooks.opcode_events.stop(self.frame)
        self.frame.f_trace, self.frame.f_trace_lines = self.previous, True
