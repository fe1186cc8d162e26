"""Turns an error in building a graph, replay code or native code into a reason to do without it."""

from __future__ import annotations

import contextlib
import logging
import traceback
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from . import collector, signals, torch_private

T = TypeVar("T")
_preserve_dispatch_keys = torch_private._private("_C._PreserveDispatchKeyGuard")
_BACKOFF_FACTOR = 16  # a larger one loses fewer calls to timeouts, and stays longer on replay
_logger = logging.getLogger("jitspec")


class Failure(NamedTuple):
    """Text only, because an exception would keep the tensors in its traceback alive."""

    reason: str


class Backoff:
    """Spaces out the attempts at a compile. Otherwise a timeout that is too short for it stops every call."""

    def __init__(self) -> None:
        self.until = 0  # the count of calls at which the next try is due
        self._wait = 1

    def begin(self, calls: int) -> None:
        """A try starts, and may be interrupted. The first to be interrupted is repeated at once."""
        self.until = calls + self._wait - 1
        self._wait *= _BACKOFF_FACTOR


def _free_locals(error: BaseException) -> None:
    """A context manager that missed its exit acts when it is freed, which must not be at some later time."""
    _catcher, *frames = [frame for frame, _line in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        with contextlib.suppress(RuntimeError):  # it is still running
            frame.clear()
            _ = frame.f_locals  # refreshes the copy that Python keeps once they have been read


def attempt(what: str, build: Callable[[], T]) -> T | Failure:
    """What `build` returns, or why it failed. Only an interruption is raised.

    Torch's modes are as before afterwards, even if a `with` block inside was interrupted on its way out.
    """
    owner, grad, depth = object(), torch.is_grad_enabled(), torch_private.dispatch_depth()

    def run() -> T:
        collector.pause(owner)
        with _preserve_dispatch_keys(), torch_private.without_function_modes():
            try:
                return build()
            except BaseException as error:
                if signals.is_interruption(error):
                    _free_locals(error)
                raise

    def restore() -> None:
        while torch_private.dispatch_depth() > depth:
            torch_private._pop_dispatch_mode(None)
        torch.set_grad_enabled(grad)
        collector.resume(owner)

    try:
        return signals.without_losses(lambda: signals.with_clean_up(run, restore))
    except Exception as error:
        signals.pass_on(error)
        _logger.info("%s failed", what, exc_info=error)
        return Failure(f"{type(error).__name__}: {error}")
