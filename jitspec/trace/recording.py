"""Records a call. The recorded call is the real one, so its result and effects are eager's."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ..core import constants, ir, spec
from ..core.ir import Assumptions, Trace
from ..core.paths import Path
from ..host import collector, signals, support, torch_func, torch_private, trace_hooks
from . import blame
from .graph.operators import Operators
from .invoke import invoke
from .outcome import assumptions_of, build_trace
from .python.calls import Calls
from .refusal import Disturbance, NeedsParts, Refusal, refusal_for
from .sizes.variation import Variation
from .state import State
from .tensors import ambient
from .watcher import SPARE_CALLS, Watcher, too_deep

__unwatched__ = True  # it starts and ends the watch, and watched code asks for `current`

T = TypeVar("T")
_active: dict[int, Recording] = {}  # by thread
# Each running recording and `disable` block. While it is empty, a call need not ask about its own thread.
detours: set[object] = set()
_UNSEEN = "Python's trace hook did not see all of it"


class Counts(NamedTuple):
    """How much a recording saw. The cache estimates times from these, and never from a clock."""

    instructions: int = 0
    operators: int = 0
    guards: int = 0


def current() -> Recording | None:
    """The recording that is watching this thread."""
    return _active.get(threading.get_ident())


def interrupt(what: str) -> None:
    """Make the call that is being recorded, if any, run eagerly. The tracer does not watch the cache."""
    if (recording := current()) is not None:
        recording.refuse(Refusal(f"it calls {what}"))


def why_not() -> Refusal | None:
    """What stops any call from being traced just now."""
    if reason := support.why_no_tracing():
        return Refusal(reason, "Use a supported Python and torch.")
    thread = trace_hooks.ThreadState()
    if thread.suspended.value:
        return Disturbance("it is called from a debugger or a trace function, where it cannot be watched")
    if thread.calls_left.value < SPARE_CALLS:
        return too_deep()
    mode = torch_private.foreign_mode()
    return Refusal(f"it runs under {mode}", "Call it outside that mode.") if mode else None


def _forget_other_threads() -> None:
    for thread in _active.keys() - {threading.get_ident()}:
        detours.discard(_active.pop(thread))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


class Recording:
    """One watched call. After `run`, it has either a `trace` or a `refusal`.

    `assumptions` are those of the trace, or those that led up to the refusal. They are None if the recording
    is of no use to later calls. `operators` and `state` exist only until `run` ends.
    """

    def __init__(self, variation: Variation | None = None, backend_name: str = "auto") -> None:
        self.backend_name = backend_name  # which the scans in the call run on
        self.variation = variation or Variation()
        self.trace: Trace | None = None
        self.refusal: Refusal | None = None
        self.assumptions: Assumptions | None = None
        self.written: frozenset[Path] = frozenset()  # the containers and objects that the call changed
        self.counts = Counts()
        self._was_interrupted = False
        self._watcher = Watcher(self.refuse)
        self.operators = Operators(self._watcher.place, self.refuse)
        self.operators.will_compile = backend_name != "replay"
        self.state = State(self.operators, self.variation, self._watcher.frame, self._watcher.place)
        self._calls = Calls(self.state)
        self._watcher.report_to(self.state, self._calls)

    def run(
        self,
        target: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        parts: Sequence[spec.ArgumentPart],
    ) -> Any:
        """Make the call, and return its result or let its exception through."""
        try:
            return signals.without_losses(lambda: self._record(target, args, kwargs, parts))
        finally:
            self._release()

    def _record(
        self,
        target: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        parts: Sequence[spec.ArgumentPart],
    ) -> Any:
        modes, grad, caching = ambient.modes(), torch.is_grad_enabled(), torch.is_autocast_cache_enabled()

        def restore() -> None:
            self._stop()
            torch.set_autocast_cache_enabled(caching)
            if isinstance(self.refusal, Disturbance):
                self._watcher.reinstate_previous()
            if self._was_interrupted:  # perhaps in the hook, just as the call was leaving a `with` block
                torch.set_grad_enabled(grad)

        self._attempt(self._prepare, target, parts)
        args, kwargs = self.state.ints.in_arguments(args, kwargs)
        result = signals.with_clean_up(lambda: self._watch(target, args, kwargs), restore)
        if modes != ambient.modes():
            self.refuse(Refusal("it leaves a mode of torch changed", "Restore the mode before returning."))
        self._attempt(self._finish, result, parts)
        try:
            written = [record.obj for record in self.state.written.values()]
            result = self.state.scalars.share_ints(result, written)
            if not isinstance(self.refusal, Disturbance):
                self._note_assumptions(parts)
        except Exception as error:  # the call has run, so its result must get out
            signals.pass_on(error)
            self.refuse(error)
        return result

    def _watch(self, target: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        levels = torch_func.Levels.current()
        try:
            self._attempt(self._start)
            result = invoke(target, args, kwargs)
        except BaseException as error:
            self._stop()
            self._pass_on(torch_func.masked_interruption(error) or error, levels)
            raise
        if self.refusal is None and not self._watcher.saw_everything():
            self.refuse(Disturbance(_UNSEEN))
        return result

    def _pass_on(self, error: BaseException, levels: torch_func.Levels) -> None:
        """If the error is an interruption, end the recording with it."""
        if signals.is_interruption(error):
            self.refusal, self._was_interrupted = refusal_for(error), True
            levels.restore(error)
        try:
            signals.pass_on(error)
        finally:
            del error  # as in `signals.pass_on`

    def _start(self) -> None:
        detours.add(self)
        _active[threading.get_ident()] = self
        collector.pause(self)
        torch.set_autocast_cache_enabled(False)  # or casts from before the call would appear in it
        self.operators.is_watched = True
        self.operators.install()
        self._watcher.start()

    def _release(self) -> None:
        self.counts = Counts(self._watcher.step_count, len(self.operators.nodes), len(self.state.log.guards))
        # Its parts refer back to it. The cycles would keep the caller's tensors alive until a collection.
        self._watcher.close()
        self.operators.observers.clear()
        self.operators.on_operator = None
        del self._watcher, self._calls, self.state, self.operators

    def call_paused(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` as if nothing were being recorded. If it raises, the caller has to `refuse`."""
        hook: Any = sys.gettrace()
        sys.settrace(None)
        del _active[threading.get_ident()]
        self.operators.uninstall()
        result = function(*args)
        if self.refusal is None:
            self.operators.install()
            _active[threading.get_ident()] = self
            sys.settrace(hook)
        return result

    def _attempt(self, step: Callable[..., None], *args: Any) -> None:
        """A failure in the tracer ends the recording, but not the call."""
        try:
            if self.refusal is None:
                step(*args)
        except Exception as error:
            signals.pass_on(error)
            self.refuse(error)

    def _stop(self, keep_observers: bool = False) -> None:
        """Safe to repeat, however far `_start` got."""
        self._watcher.stop()
        self.operators.recording = False
        while self.operators.clean_ups:
            self.operators.clean_ups.pop()()
        if not (keep_observers and self.operators.observers):
            self.operators.uninstall()
        if current() is self:
            del _active[threading.get_ident()]
        detours.discard(self)
        collector.resume(self)

    def refuse(self, error: BaseException) -> None:
        """Stop recording, and let the call go on eagerly. The first reason counts."""
        if self.refusal is not None:
            return
        self.refusal = refusal_for(error)
        if current() is self and self._watcher.has_lost_hook() and not isinstance(self.refusal, Disturbance):
            self.refusal = Disturbance(_UNSEEN)  # the rules have missed events, so their reason means nothing
        if self.state.unless_backward and not isinstance(self.refusal, (Disturbance, NeedsParts)):
            self.refusal = self.state.unless_backward  # it came first
        # After a branch on a tensor's value, the guards alone do not lead here.
        self.refusal.passing |= any(node.op is ir.expect or node.unsure for node in self.operators.nodes)
        frames = [watched.frame for watched in self._watcher.frames]
        self._stop(keep_observers=True)
        if self.refusal is not self.state.unless_backward:  # which has the place of its own call
            blame.reword(self.refusal, frames)

    def _prepare(self, target: Any, parts: Sequence[spec.ArgumentPart]) -> None:
        state = self.state
        ambient.guard_modes(state)
        state.take_arguments(parts)
        state.hold(target, "self" if isinstance(target, torch.nn.Module) else constants.show(target))

    def _finish(self, result: Any, parts: Sequence[spec.ArgumentPart]) -> None:
        self.trace = build_trace(
            self.state, self._calls.stateful, result, spec.ArgumentSpec.from_parts(parts)
        )

    def _note_assumptions(self, parts: Sequence[spec.ArgumentPart]) -> None:
        self.written = frozenset(record.path for record in self.state.written.values())
        if self.trace is not None:
            self.assumptions = self.trace.assumptions
        else:
            self.assumptions = assumptions_of(self.state, spec.ArgumentSpec.from_parts(parts))
