"""What an entry calls in order to compute with NumPy."""

from __future__ import annotations

import contextvars
import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..core.ir import Diverged, end_of

MAX_EXACT = 1 << 53  # a float holds each int up to this
IGNORED_BY_DEFAULT = "under"
_ERRORS = ("divide", "over", "under", "invalid")


def _error_state() -> contextvars.ContextVar[Any]:
    """The variable in which NumPy 2 keeps an object for its error state, which it replaces on each change."""
    context = contextvars.Context()
    context.run(lambda: np.seterr(**np.geterr()))
    return next(iter(context), contextvars.ContextVar("unused"))


_ERROR_STATE = _error_state()
_latest: list[tuple[Any, str]] = [(object(), "")]  # an error state, and the answer for it


def ignored_errors() -> str:
    """The floating-point errors that NumPy lets pass in silence just now. Each hit asks, so it is cached."""
    error_state, names = _latest[0]
    if _ERROR_STATE.get(None) is not error_state:
        names = " ".join(name for name, mode in np.geterr().items() if mode == "ignore")
        _latest[0] = _ERROR_STATE.get(None), names
    return names


def strictly(function: Callable[..., Any], name: str, ignored: str) -> Callable[..., Any]:
    """`function`, but it raises where it would warn. That abandons the hit, and the eager call warns."""
    context = contextvars.Context()
    modes: Any = {error: "ignore" if error in ignored.split() else "raise" for error in _ERRORS}
    context.run(np.seterr, **modes)
    fresh = context.copy  # only one thread at a time may enter a context

    def call(*args: Any, **kwargs: Any) -> Any:
        return fresh().run(function, *args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.lenient = function  # type: ignore[attr-defined]
    return call


def view_of(owner: np.ndarray, shape: Any, dtype: np.dtype[Any], offset: int, strides: Any) -> np.ndarray:
    """NumPy checks the bounds. The arguments may come from a saved file, which must not forge pointers."""
    if type(owner) is not np.ndarray or owner.dtype.hasobject or np.dtype(dtype).hasobject:
        raise TypeError("only an array of numbers can be viewed")
    return np.ndarray(shape, dtype, owner, offset, strides)


def exact_float(number: int) -> float:
    if not -MAX_EXACT <= number <= MAX_EXACT:
        raise Diverged
    return float(number)


def expect_kind(result: Any, is_array: bool, dtype: np.dtype[Any], rank: int) -> None:
    cls = np.ndarray if is_array else dtype.type
    if type(result) is not cls or result.dtype != dtype or result.ndim != rank:
        raise Diverged


def expect_layout(array: np.ndarray, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    if array.shape != shape or array.strides != strides:
        raise Diverged


def expect_sizes_from(array: np.ndarray, least: tuple[int, ...]) -> None:
    if any(map(operator.lt, array.shape, least)):
        raise Diverged


def meets(bounds: tuple[int, int], tensors: tuple[torch.Tensor, ...], lengths: tuple[int, ...]) -> bool:
    """Whether one of the tensors, which span these numbers of bytes, reaches in between two addresses."""
    low, high = bounds
    starts = map(torch.Tensor.data_ptr, tensors)
    return any([start < high and low < start + length for start, length in zip(starts, lengths, strict=True)])


def expect_apart(borrowed: torch.Tensor, tensors: tuple[torch.Tensor, ...], lengths: tuple[int, ...]) -> None:
    if meets((borrowed.data_ptr(), end_of(borrowed)), tensors, lengths):
        raise Diverged


def save_elements(array: np.ndarray, key: Any) -> Callable[[], object]:
    """What puts `array[key]` back. The call may go on to change an index, so that is copied too."""
    if not array.flags.writeable:
        raise Diverged
    return functools.partial(
        operator.setitem, array, key if key is ... else copy.deepcopy(key), array[key].copy()
    )
