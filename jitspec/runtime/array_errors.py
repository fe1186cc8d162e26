"""NumPy's error state, which says what a floating-point error does: nothing, warn or raise."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

IS_NUMPY_1 = np.__version__.startswith("1.")
IGNORED_BY_DEFAULT = "under"
_ERRORS = ("divide", "over", "under", "invalid")
_numpy_1: Any = np  # each thread has a list, of the buffer size, a mask of the modes and a callback


def _state_reader() -> Callable[[], Any]:
    """What gives an object that changes with the state. NumPy 2 keeps one in a context variable."""
    if IS_NUMPY_1:
        return lambda: _numpy_1.geterrobj()[1]
    context = contextvars.Context()
    context.run(lambda: np.seterr(**np.geterr()))
    return functools.partial(next(iter(context), contextvars.ContextVar("unused")).get, None)


_read_state = _state_reader()
_latest: list[tuple[Any, str]] = [(object(), "")]  # a state, and the answer for it


def ignored_errors() -> str:
    """The floating-point errors that NumPy lets pass in silence just now. Each hit asks, so it is cached."""
    state, names = _latest[0]
    if _read_state() != state:
        names = " ".join(name for name, mode in np.geterr().items() if mode == "ignore")
        _latest[0] = _read_state(), names
    return names


def strictly(function: Callable[..., Any], name: str, ignored: str) -> Callable[..., Any]:
    """`function`, but it raises where it would warn. That abandons the hit, and the eager call warns."""
    modes = {error: "ignore" if error in ignored.split() else "raise" for error in _ERRORS}
    call = (_in_thread_state if IS_NUMPY_1 else _in_context)(function, modes)
    call.__name__ = call.__qualname__ = name
    call.lenient = function  # type: ignore[attr-defined]
    return call


def _in_context(function: Callable[..., Any], modes: Any) -> Callable[..., Any]:
    context = contextvars.Context()
    context.run(np.seterr, **modes)
    fresh = context.copy  # only one thread at a time may enter a context
    return lambda *args, **kwargs: fresh().run(function, *args, **kwargs)


def _in_thread_state(function: Callable[..., Any], modes: Any) -> Callable[..., Any]:
    with np.errstate(**modes):
        mask = _read_state()

    def call(*args: Any, **kwargs: Any) -> Any:
        before = _numpy_1.geterrobj()
        try:  # an interruption could cut `np.errstate` short, as that is written in Python
            _numpy_1.seterrobj([before[0], mask, None])
            return function(*args, **kwargs)
        finally:
            _numpy_1.seterrobj(before)

    return call
