"""Watches a call run, one bytecode instruction at a time, and reports what each is about to touch.

The marker `__unwatched__ = True` exempts a module's own functions, but not those that they call. Nothing
that they read is guarded, and nothing that they write is repeated on a hit. Only the module's globals
count, not its name. It is for jitspec's own bookkeeping, where that runs while events are being sent:

- starting and ending a recording, and the way into the dispatch mode;
- the cache, when the recorded call makes, calls or asks about another jitted function;
- what `scan` and the precision policy do to the recording.

The rules need no marker. They run inside the trace hook or under `call_untraced`, where no events come.
"""

from __future__ import annotations

import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from ..core.guards import Place
from ..host import bytecode, cpython, signals, torch_private, trace_hooks
from ..host.frames import FrameSlots, hides_from_dynamo, is_bookkeeping, slots_of
from .blame import LIBRARIES
from .python import functions
from .python.calls import Calls
from .python.instructions import Instructions
from .refusal import Disturbance, Refusal, interrupted, raised
from .state import State, races
from .verdict import HIDDEN, PLAIN

__unwatched__ = True  # it is still watching when the recording comes to stop it

# A call beyond these limits runs eagerly. They are round numbers that bound a recording's cost.
MAX_FRAMES = 400
MAX_STEPS = 5_000_000  # instructions that have a rule, at some microseconds each
SPARE_CALLS = 50  # of Python's recursion limit, kept free for the tracer's own frames
# Special methods whose result C code converts, so that it loses its identity.
_CONVERTERS = frozenset(
    "__len__ __bool__ __index__ __int__ __float__ __hash__ __contains__ __array__".split()
)


def too_deep() -> Refusal:
    return Refusal("it runs close to Python's recursion limit", "Raise that limit.", passing=True)


class Watcher:
    """Owns the trace hook, and passes every event on to a debugger or coverage tool that had it before."""

    state: State
    calls: Calls

    def __init__(self, refuse: Callable[[BaseException], None]) -> None:
        self.refuse = refuse
        self.frames: list[WatchedFrame] = []
        self.step_count = 0
        self.watching = False
        self.previous: Any = None  # the hook of a debugger or coverage tool
        self.thread = trace_hooks.ThreadState()
        self._hook: Any = self._on_call  # one object, to tell whether it is still installed
        self._handler: types.FrameType | None = None  # of a signal, until it is found to have returned

    def report_to(self, state: State, calls: Calls) -> None:
        self.state, self.calls = state, calls

    def start(self) -> None:
        self.previous = sys.gettrace()
        self.watching = True
        sys.settrace(self._hook)

    def saw_everything(self) -> bool:
        """After the call: whether events came, and kept coming to the end of each frame."""
        return self.step_count > 0 and not self.frames and sys.gettrace() is self._hook

    def has_lost_hook(self) -> bool:
        """As when an interruption came in the hook. From 3.12, running frames still get events."""
        return self.watching and sys.gettrace() is not self._hook

    def stop(self) -> None:
        """Hand the hook back, unless another tool has taken it. Safe to repeat."""
        if self.watching:
            self.reinstate_previous()
            self.watching = False
        for watched in self.frames:
            watched.release()
        self.frames.clear()

    def close(self) -> None:
        """Let go of the recording, which refers back to this watcher."""
        self.watching = False
        self.previous = self._hook = self._handler = None
        del self.state, self.calls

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
        """Pass an event on to another tool's hook, which may jump, or replace ours."""
        offset = frame.f_lasti
        try:
            local_hook = hook(frame, event, arg)
        except BaseException as error:
            signals.pass_on(error)
            self.previous = None  # as Python does with a hook that raises
            raise
        if frame.f_lasti != offset:
            self.refuse(Disturbance("a debugger jumped to another line"))
        if self.has_lost_hook():
            self.previous = sys.gettrace()
            sys.settrace(self._hook)
        return local_hook

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        previous = self.previous and self.forward(self.previous, frame, event, arg)
        if not self.watching:
            return previous
        try:
            slots = self._slots_if_watched(frame)
            if slots is None:
                return previous
            watched = WatchedFrame(self, frame, slots, previous)
            self.frames.append(watched)
            watched.enter()
            if not self.watching:  # a signal handler has just ended the recording
                watched.release()
        except BaseException as error:
            self.refuse(error)
            signals.pass_on(error)
            return previous
        return frame.f_trace

    def _slots_if_watched(self, frame: types.FrameType) -> FrameSlots | None:
        """The slots of a frame that has just started, unless it is no part of the call."""
        if self._handler is not None and self._is_in_handler(frame):
            if frame.f_code.co_filename.startswith(LIBRARIES):
                raise Disturbance("a signal handler used torch during the call")
            return None
        if "__unwatched__" in frame.f_globals or torch_private.is_device_hook(frame):
            return None
        if self.thread.calls_left.value < SPARE_CALLS:
            raise too_deep()
        verdict = self.frames[-1].verdict if self.frames else PLAIN  # on the instruction that calls it
        if verdict is HIDDEN and is_bookkeeping(frame):  # a short cut for several frames of each operator
            return None
        slots = slots_of(frame)
        if signals.are_handler_arguments(slots.arguments(frame.f_code), frame.f_back):
            self._handler = frame
            return None
        if verdict.hides(frame):
            return None
        if len(self.frames) > MAX_FRAMES:
            raise Refusal(f"its calls nest more than {MAX_FRAMES} deep")
        return slots

    def _is_in_handler(self, frame: types.FrameType) -> bool:
        if all(caller is not self._handler for caller, _line in traceback.walk_stack(frame)):
            self._handler = None
        return self._handler is not None


class WatchedFrame(Instructions):
    """One running frame, and the trace events that it gets."""

    def __init__(self, watcher: Watcher, frame: types.FrameType, slots: FrameSlots, previous: Any) -> None:
        super().__init__(frame, slots, watcher.state, watcher.calls)
        self.watcher, self.previous = watcher, previous
        self.instructions: dict[int, bytecode.Decoded] = {}  # stays empty for torch's bookkeeping
        self.verdict = PLAIN  # on the instruction that is running
        self.user_frame: types.FrameType | None = frame  # the innermost that is not torch's or jitspec's
        if frame.f_code.co_filename.startswith(LIBRARIES):
            self.user_frame = watcher.frames[-1].user_frame if watcher.frames else None

    def enter(self) -> None:
        frame, code = self.frame, self.frame.f_code
        frame.f_trace, frame.f_trace_lines = self.on_event, self.previous is not None
        if is_bookkeeping(frame):
            self.verdict = HIDDEN  # until it returns
            return
        functions.enter(self.state, self.slots.function)
        if hides_from_dynamo(frame) and (verdict := functions.pass_through(self.state, self.slots.function)):
            self.verdict = verdict
            return
        self.state.codes[id(code)] = code
        self.instructions = bytecode.decode(code)
        trace_hooks.opcode_events.start(frame)

    def on_event(self, frame: types.FrameType, event: str, arg: Any) -> None:
        """Runs before every instruction, so it makes no call that it can avoid."""
        watcher, state = self.watcher, self.state
        if self.previous is not None and event != "opcode":
            self.previous = watcher.forward(self.previous, frame, event, arg) or self.previous
        if not watcher.watching:
            return
        try:
            if event == "opcode":
                if state.unconfirmed:
                    races.check_latest_reads(state)
                instruction = self.instructions.get(frame.f_lasti)
                if instruction is None:
                    return
                action, argument, top = instruction
                if self.verdict is not PLAIN:
                    self._finish_previous(top)
                if action is None:
                    return
                watcher.step_count += 1
                if watcher.step_count > MAX_STEPS:
                    raise Refusal(f"it runs more than {MAX_STEPS:,} Python instructions")
                self.verdict = getattr(self, action)(argument, top) or PLAIN
                if state.consumes_lazily:
                    self.verdict = self.verdict._replace(consumes=True)
                    state.consumes_lazily = False
            elif event == "return":
                self._leave(arg)
            elif event == "exception":
                self._note_exception(*arg)
        except BaseException as error:
            watcher.refuse(error)
            signals.pass_on(error)

    def _finish_previous(self, top: int) -> None:
        """The previous instruction has run, and its result is on top of the stack."""
        verdict, self.verdict = self.verdict, PLAIN
        if verdict.after is not None:
            result: Any = self.slots[top - 1] if verdict.has_result else None
            if verdict.makes_number and cpython.is_small_int(result):
                result = cpython.copy_of_int(result)
                self.slots.replace(top - 1, result)
            swapped = verdict.after(result)
            if verdict.swaps and swapped is not result:
                self.slots.replace(top - 1, swapped)

    def _note_exception(self, kind: type, error: BaseException, traceback: types.TracebackType) -> None:
        """The call may go on to catch it."""
        verdict = self.verdict
        if self.instructions:
            self.verdict = PLAIN
        if signals.is_interruption(error.with_traceback(traceback)):
            raise interrupted(error)
        if verdict.after is not None:
            raise raised("a call", error)

    def _leave(self, result: Any) -> None:
        stack = self.watcher.frames
        if self.slots.were_exposed(self.previous):
            raise Disturbance("a debugger had access to its variables")
        if len(stack) > 1 and (stack[-2].verdict.consumes or self.frame.f_code.co_name in _CONVERTERS):
            takes = stack[-2].verdict.takes
            if takes is None or not takes(self.frame, result):
                self.state.use(result)
            self.state.consumes_lazily = False
        elif id(result) in self.state.known and hasattr(type(result), "__next__"):
            self.state.open(result)  # a loop may go through the iterator that `__iter__` hands it
        self.release()
        stack.pop()

    def release(self) -> None:
        trace_hooks.opcode_events.stop(self.frame)
        self.frame.f_trace, self.frame.f_trace_lines = self.previous, True
