"""Runs Python code before each full collection, without losing an interruption.

Python drops an exception that leaves a callback of the collector, and a signal handler may raise one on the
first instruction of any function. So the callbacks here are all C functions. They resume a generator that
waits inside its `try`, and have Python raise what it caught once the collection is over.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import logging
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..host import signals

__unwatched__ = True  # another thread may turn the collector on during a recording

_OLDEST = 2  # the generation of a full collection
_logger = logging.getLogger("jitspec")
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_set_async_exception = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


class _Raiser:
    """A pending call has to be a C function that returns -1, as `PyObject_IsTrue` does for this object."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []

    def __bool__(self) -> bool:
        raise self.errors.pop()


class Hook:
    def __init__(self, work: Callable[[], object]) -> None:
        self._work, self._raiser = work, _Raiser()
        self._details: dict[str, Any] = {}  # by phase
        self._deferred: dict[str, Callable[[], object]] = {}  # by phase
        starts = self._starts()
        next(starts)
        take_deferred = functools.partial(self._deferred.pop, "stop", bool)  # `bool()` does nothing
        stops = map(operator.call, iter(take_deferred, None))

        class Phases:
            """Getting the attribute for a phase advances its iterator."""

            start = property(functools.partial(next, starts))
            stop = property(functools.partial(next, stops))

        # Each is called with the phase and its details, which `getattr` takes for a default.
        self._callbacks: list[Any] = [self._details.__setitem__, functools.partial(getattr, Phases())]

    def install(self) -> None:
        if self._callbacks[0] not in gc.callbacks:
            gc.callbacks.extend(self._callbacks)

    def _starts(self) -> Iterator[None]:
        while True:
            try:
                while True:  # a handler may also run at the jump back
                    yield
                    if self._details["start"]["generation"] == _OLDEST:
                        signals.without_losses(self._work)
            except GeneratorExit:
                return
            except BaseException as error:
                self._defer(error)

    def _defer(self, error: BaseException) -> None:
        if not signals.is_interruption(error):
            _logger.info("the work before a collection failed: %s", repr(error))
        elif (thread := threading.get_ident()) == threading.main_thread().ident:
            self._raiser.errors.append(error)
            is_true = ctypes.pythonapi.PyObject_IsTrue
            self._deferred["stop"] = functools.partial(_add_pending_call, is_true, self._raiser)
        else:  # signal handlers run only on the main thread, so this was an asynchronous exception
            self._deferred["stop"] = functools.partial(_set_async_exception, thread, type(error))
