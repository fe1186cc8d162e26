"""Records a call. The recorded call is the real one, so its result and effects are eager's."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import _cpython, _signals, _torch, guards, ir, spec
from ..guards import Path
from ..invoke import invoke
from ..ir import Assumptions, Trace
from . import ambient
from .calls import Calls
from .operators import Operators
from .outcome import build_trace
from .refusal import Refusal
from .state import State
from .watcher import Watcher

_logger = logging.getLogger("jitspec")
_active: dict[int, Recording] = {}  # by thread
_paused_collector: list[None] = []  # not empty while the collector is off for the sake of recordings


def current() -> Recording | None:
    """The recording that is watching this thread."""
    return _active.get(threading.get_ident())


def interrupt(what: str) -> None:
    """Make the call that is being recorded, if any, run eagerly. The tracer does not watch the cache."""
    if (recording := current()) is not None:
        recording.refuse(Refusal(f"it calls {what}"))


def why_not() -> Refusal | None:
    """What stops any call from being traced just now."""
    if not _cpython.SUPPORTED:
        return Refusal("this Python is not CPython 3.11 to 3.13", "Use a supported Python.")
    if _torch.ABSENT:
        return Refusal(f"this torch has no {_torch.ABSENT[0]}", "Use a supported version of torch.")
    mode = _torch.foreign_mode()
    return Refusal(f"it runs under {mode}", "Call it outside that mode.") if mode else None


def _pause_collector() -> None:
    """Finalizers of unrelated objects must not run in the middle of a trace."""
    if gc.isenabled():
        _paused_collector.append(None)
        gc.disable()


def _resume_collector() -> None:
    if _paused_collector and not _active:
        _paused_collector.clear()
        gc.enable()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    _pause_collector()
    try:
        yield
    finally:
        _resume_collector()


def _forget_other_threads() -> None:
    for thread in _active.keys() - {threading.get_ident()}:
        del _active[thread]
    _resume_collector()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


class Recording:
    """One watched call. After `run`, it has either a `trace` or a `refusal`.

    `assumptions` are those of the trace, or those that led up to the refusal.
    """

    def __init__(self, varying: frozenset[Path] = frozenset()) -> None:
        self.trace: Trace | None = None
        self.refusal: Refusal | None = None
        self.assumptions: Assumptions | None = None
        self.written: frozenset[Path] = frozenset()  # the containers and objects that the call changed
        self.work = 0  # roughly the microseconds that recording took, but the same on every run
        self._watcher = Watcher(self.refuse)
        self.operators = Operators(self._watcher.place, self.refuse)
        self.state = State(self.operators, varying, self._watcher.place)
        self._calls = Calls(self.state)

    def run(
        self, target: Callable[..., Any], args: Any, kwargs: dict[str, Any], parts: Sequence[spec.Part]
    ) -> Any:
        """Make the call, and return its result or let its exception through."""
        modes, arguments = ambient.modes(), spec.ArgumentSpec.from_parts(parts)
        self._attempt(self._prepare, target, parts)
        try:
            result = self._watch(target, args, kwargs)
            if modes != ambient.modes():
                self.refuse(
                    Refusal("it leaves a mode of torch changed", "Restore the mode before returning.")
                )
            self._attempt(self._finish, result, arguments)
            self.assumptions = self.trace.assumptions if self.trace else self.state.assumptions(arguments)
            self.written = frozenset(record.path for record in self.state.written.values())
            return result
        finally:
            self._release()

    def _watch(self, target: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        caching = torch.is_autocast_cache_enabled()
        try:
            self._attempt(self._start)
            return invoke(target, args, kwargs)
        finally:
            if not self._stop():
                self.refuse(Refusal("another tool took over Python's trace hook", "Nothing.", passing=True))
            torch.set_autocast_cache_enabled(caching)

    def _start(self) -> None:
        _active[threading.get_ident()] = self
        _pause_collector()
        torch.set_autocast_cache_enabled(False)  # or casts from before the call would appear in it
        self.operators.install()
        self._watcher.start(self.state, self._calls)

    def _release(self) -> None:
        steps, nodes, checks = self._watcher.step_count, len(self.operators.nodes), len(self.state.guards)
        self.work = 300 + 4 * steps + 40 * nodes + 15 * checks
        # These form cycles, which would keep the caller's tensors alive until the next collection.
        calls, state = self._calls, self.state
        for part in (self._watcher, self.operators, state.scalars, state, calls.special, calls):
            vars(part).clear()
        self.operators.recording = self._watcher.watching = False
        self._watcher.previous = None

    def _attempt(self, step: Callable[..., None], *args: Any) -> None:
        try:
            if self.refusal is None:
                step(*args)
        except Exception as error:
            self.refuse(error)

    def _stop(self) -> bool:
        intact = self._watcher.stop()
        if current() is self:
            del _active[threading.get_ident()]
        self.operators.recording = False
        self.operators.uninstall()
        _resume_collector()
        return intact

    def refuse(self, error: BaseException) -> None:
        if self.refusal is not None:
            return
        if isinstance(error, Refusal):
            self.refusal = Refusal(
                error.reason, error.advice, error.passing
            )  # no traceback, with its tensors
        elif isinstance(error, spec.SpecError):
            self.refusal = Refusal(str(error))
        else:
            _logger.debug("the tracer failed", exc_info=error)
            self.refusal = Refusal(f"the tracer failed with {error!r}", "Please report this.")
        self.refusal.place = self._watcher.place()
        # After a branch on a tensor's value, the guards alone do not lead here.
        self.refusal.passing |= any(node.op is ir.expect or node.unsure for node in self.operators.nodes)
        self._stop()

    def _prepare(self, target: Any, parts: Sequence[spec.Part]) -> None:
        state = self.state
        ambient.guard_modes(state)
        state.take_arguments(parts)
        state.hold(target, "self" if isinstance(target, torch.nn.Module) else guards.show(target))

    def _finish(self, result: Any, arguments: spec.ArgumentSpec) -> None:
        state = self.state
        if any(id(code) in state.codes for code in _signals.handler_codes()):
            raise Refusal("a signal handler ran during the call", "Nothing.", passing=True)
        self.trace = build_trace(state, self._calls.special, result, arguments)
