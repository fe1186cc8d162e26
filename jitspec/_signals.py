"""Tells an exception that a signal handler raised from a failure of the code that it interrupted."""

from __future__ import annotations

import signal
import traceback
import types

from . import _cpython

_SIGNALS = tuple(signal.valid_signals())


def handler_codes() -> list[types.CodeType]:
    """The code of the handlers, which Python may run between any two instructions of the main thread."""
    handlers = map(_cpython.signal_handler, _SIGNALS)
    return [handler.__code__ for handler in handlers if hasattr(handler, "__code__")]


def is_interruption(error: BaseException) -> bool:
    """Whether an exception has to reach the caller, wherever jitspec caught it."""
    if not isinstance(error, Exception):
        return True
    codes = handler_codes()
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
