"""What an entry calls in order to compute with NumPy."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..core.ir import Diverged, end_of

MAX_EXACT = 1 << 53  # a float holds each int up to this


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
