"""The calls that `jitspec.defer` holds back until the outermost jitted call ends.

Nothing is noted when a jitted call starts, so that those which defer nothing pay nothing. `enqueue` finds
the outermost one on the stack.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ..core import trees
from ..core.constants import ATOMS

__unwatched__ = True  # a jitted call inside a recording asks whether it has deferred anything

Function = TypeVar("Function", bound=Callable[..., Any])
Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

waiting: dict[types.FrameType, list[Call]] = {}  # by the frame of the jitted call
_jitted_calls: set[int] = set()  # ids of code objects


def jitted_call(function: Function) -> Function:
    """Mark the function that serves jitted calls. It has to end with `if waiting: finish()`."""
    _jitted_calls.add(id(function.__code__))
    return function


def enqueue(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (frame := _outermost_call()) is None:
        function(*args, **kwargs)
    else:
        waiting.setdefault(frame, []).append((function, args, kwargs))


def _outermost_call() -> types.FrameType | None:
    frame: Any = sys._getframe()
    outermost = None
    while frame is not None and frame.f_code is not finish.__code__:  # beyond that, the call has ended
        # `scan` keeps its steps in caches, but is no jitted call.
        caller = frame.f_back
        is_scan = caller is not None and caller.f_globals.get("__package__") == "jitspec.loops"
        if id(frame.f_code) in _jitted_calls and not is_scan:
            outermost = frame
        frame = caller
    return outermost


def finish() -> None:
    """Make the calls that wait for the caller's frame. If some raise, the rest still run."""
    first_error = None
    for function, args, kwargs in waiting.pop(sys._getframe(1), ()):
        try:
            function(*args, **kwargs)
        except Exception as error:
            first_error = first_error or error
    if first_error is not None:
        try:
            raise first_error
        finally:
            first_error = None  # or its traceback would hold it through this frame


def holds_tensor(obj: Any) -> bool:
    """Whether it is a tensor, or a container with one at any depth."""
    return any(isinstance(part, torch.Tensor) for part in parts_of(obj))


def contains_itself(container: Any) -> bool:
    _keys, _context, children = trees.container_kind(type(container)).split(container)
    return any(part is container for part in parts_of(list(children)))


def parts_of(obj: Any, is_leaf: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """An object and all that it contains. Containers may form cycles."""
    pending, seen = [obj], {}
    while pending:
        part = pending.pop()
        if type(part) in ATOMS or id(part) in seen:
            continue
        seen[id(part)] = part
        yield part
        if not (is_leaf and is_leaf(part)) and (kind := trees.kind_of(type(part))):
            _keys, _context, children = kind.split(part)
            pending += children
