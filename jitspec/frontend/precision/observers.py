"""Calls a function after each operator: through the recording in progress, or else through a dispatch mode.

Nothing can be traced or hit under a dispatch mode. So `scan` suspends it, and resumes it around its step.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ... import trace
from ...host import signals, torch_private

__unwatched__ = True  # the policy calls it during a recorded call, for bookkeeping that no hit repeats

T = TypeVar("T")
Observer = Callable[[torch_private.Operator, tuple[Any, ...], dict[str, Any]], None]


class _Mode(torch_private.DispatchMode):
    def __init__(self, observers: Sequence[Observer]) -> None:
        super().__init__()
        self.observers = observers

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = torch_private.below_mode(op)(*args, **kwargs)
        for observer in self.observers:
            observer(op, args, kwargs)
        return result


class _Thread(threading.local):
    mode: _Mode | None = None  # the innermost one that is installed
    suspended: Sequence[Observer] = ()


_thread = _Thread()


def observed(observers: Sequence[Observer], function: Callable[..., T], *args: Any) -> T:
    """Call `function`, and each observer after each operator that it runs."""
    recording = trace.current()
    outer_mode, outer_suspended = _thread.mode, _thread.suspended
    if recording is None:
        mode, present = _Mode(observers), []
    else:
        mode, present = None, recording.operators.observers
    before = list(present)

    def call() -> T:
        _thread.suspended = ()
        if mode is None:
            present.extend([observer for observer in observers if observer not in before])
        else:
            _thread.mode = mode
            mode.install()
        return function(*args)

    def restore() -> None:
        _thread.mode, _thread.suspended = outer_mode, outer_suspended
        present[:] = before
        if mode is not None:
            mode.uninstall()

    return signals.with_clean_up(call, restore)


def suspended(function: Callable[..., T], *args: Any) -> T:
    """Call a function that writes to no tensor of the caller's, except in calls through `resumed`."""
    if torch_private.dispatch_depth() != 1:  # there is no observer, or another mode rules out tracing anyway
        return function(*args)
    recording, mode, outer_suspended = trace.current(), _thread.mode, _thread.suspended

    def call() -> T:
        if recording is not None:  # a step is also recorded by itself, which these would not see
            _thread.suspended = tuple(recording.operators.observers)
        elif mode is not None:
            _thread.mode, _thread.suspended = None, mode.observers
            mode.uninstall()
        return function(*args)

    def restore() -> None:
        _thread.mode, _thread.suspended = mode, outer_suspended
        if recording is None and mode is not None and not torch_private.dispatch_depth():
            mode.install()

    return signals.with_clean_up(call, restore)


def resumed(function: Callable[..., T], *args: Any) -> T:
    """Call `function` with the observers that `suspended` has set aside, if any."""
    observers = _thread.suspended
    return observed(observers, function, *args) if observers else function(*args)
