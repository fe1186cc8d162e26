"""Interruptions: exceptions that come from a signal handler or another thread, not from the running code.

Python raises them between any two instructions. Each has to reach the caller, so every `except` that could
catch one asks `is_interruption`, and every change to the process's state is undone through `with_clean_up`.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import inspect
import itertools
import operator
import signal
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from . import bytecode, cpython
from .lock import Lock

__unwatched__ = True  # a recording judges an exception before its watch ends

T = TypeVar("T")
_SIGNALS = tuple(map(int, signal.valid_signals()))
# What C code raises without a message.
_BARE_ERRORS = (StopIteration, StopAsyncIteration, MemoryError)
_handler_codes: weakref.WeakSet[types.CodeType] = weakref.WeakSet()


def _code_of(handler: Any) -> types.CodeType | None:
    """The code that a call of `handler` starts in, if that is Python."""
    if isinstance(handler, functools.partial):
        return _code_of(handler.func)
    if isinstance(handler, types.MethodType):
        return _code_of(handler.__func__)
    function = handler if isinstance(handler, types.FunctionType) else type(handler).__call__
    return function.__code__ if isinstance(function, types.FunctionType) else None


def _note_handlers() -> None:
    """Remember the installed handlers, because a handler may put another in its place before it raises."""
    handlers = filter(callable, map(cpython.signal_handler, _SIGNALS))
    _handler_codes.update(filter(None, map(_code_of, handlers)))


def are_handler_arguments(arguments: list[Any], caller: types.FrameType | None) -> bool:
    """Python passes a handler the signal's number and the frame that it interrupts."""
    if types.FrameType not in map(type, arguments):
        return False
    return any(frame is caller and type(number) is int for number, frame in itertools.pairwise(arguments))


def _is_handler(frame: types.FrameType, caller: types.FrameType) -> bool:
    if frame.f_code in _handler_codes:
        return True
    if frame.f_back is not caller:  # the exception was raised a second time
        return False
    names, varargs, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if varargs is not None and type(values.get(varargs)) is tuple:
        arguments += values[varargs]
    return are_handler_arguments(arguments, caller)


def is_interruption(error: BaseException) -> bool:
    """Whether an exception has to reach the caller, wherever jitspec caught it."""
    if not isinstance(error, Exception):
        return not isinstance(error, GeneratorExit)
    entry = error.__traceback__
    if entry is None:
        return False
    _note_handlers()
    # The first frame is a handler's own if native code ran the handler and caught the exception.
    if entry.tb_frame.f_code in _handler_codes:
        return True
    while entry.tb_next is not None:
        caller, entry = entry.tb_frame, entry.tb_next
        if _is_handler(entry.tb_frame, caller):
            _handler_codes.add(entry.tb_frame.f_code)  # its arguments may be gone when it is asked again
            return True
    # `PyThreadState_SetAsyncExc` takes a class, so its exception has no message and no `raise` statement.
    is_bare = not error.args and not isinstance(error, _BARE_ERRORS)
    return is_bare and not bytecode.is_raise(entry.tb_frame.f_code, entry.tb_lasti)


def pass_on(error: BaseException) -> None:
    """The first line of an `except` block that is meant for failures only."""
    if is_interruption(error):
        try:
            raise error
        finally:
            del error  # its traceback holds this frame, and the cycle would keep the caller's tensors alive


@contextlib.contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress` for failures only. A handler's `TimeoutError` is an `OSError` too."""
    try:
        yield
    except kinds as error:
        pass_on(error)


def with_clean_up(work: Callable[[], T], clean_up: Callable[[], object]) -> T:
    """`try: work() finally: clean_up()`, which holds even if the interruption comes during the clean-up.

    `clean_up` must be right however far `work` got, and when it runs twice.
    """
    try:
        try:
            return work()
        finally:
            clean_up()
    except BaseException:
        clean_up()
        raise


def without_losses(work: Callable[[], T]) -> T:
    """Call `work`, and then raise any interruption that Python dropped because it came in a finalizer."""
    if threading.get_ident() != threading.main_thread().ident:  # handlers run only there
        return work()
    previous = sys.unraisablehook
    dropped: list[BaseException] = []

    def hook(report: Any) -> None:
        if report.exc_value is not None and is_interruption(report.exc_value):
            dropped.append(report.exc_value)
        else:
            previous(report)

    def hooked() -> T:
        _note_handlers()
        sys.unraisablehook = hook
        return work()

    def unhook() -> None:
        if sys.unraisablehook is hook:
            sys.unraisablehook = previous
        if dropped:
            raise dropped.pop()

    return with_clean_up(hooked, unhook)


def uninterrupted(work: Callable[[], T]) -> T:
    """Wait for `work` on a thread of its own, where no handler runs. For code that must not stop half way."""
    if sys.is_finalizing():  # a thread would start, but never run
        return work()
    results: list[T] = []
    errors: list[BaseException] = []
    running, finished = Lock(), threading.Lock()
    is_wanted = True

    def run() -> None:
        with running:
            try:
                if is_wanted:
                    results.append(work())
            except BaseException as error:
                errors.append(error)

    def start_and_wait() -> None:
        finished.acquire()
        # With no bytecode after the release, the thread keeps the GIL until it no longer counts as running.
        steps = map(operator.call, (run, finished.release))
        try:
            _thread.start_new_thread(list, (steps,))  # `Thread.start` can deadlock if it is interrupted
        except RuntimeError as error:  # at exit, or at the system's limit on threads
            pass_on(error)
            list(steps)
        finished.acquire()

    def cancel_or_wait() -> None:
        nonlocal is_wanted
        with running:
            is_wanted = False

    with_clean_up(start_and_wait, cancel_or_wait)
    if errors:
        raise errors.pop()
    return results.pop()
