"""Operators that make a tensor from numbers alone, and random operators."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .. import sizes
from ..tensor_spec import TensorSpec
from .elementwise import broadcast
from .results import Strided, require, resized, steps_in

_EXACT_IN_DOUBLE = 2**52  # so is the difference of two such numbers


def of_shape(shape: Sequence[int], *options: Any) -> list[int]:
    return list(shape)


def new(x: TensorSpec, shape: Sequence[int], *options: Any) -> list[int]:
    return list(shape)


def scalar(*args: Any) -> list[int]:
    return []


def vector(length: int, *options: Any) -> list[int]:
    return [length]


def empty_strided(shape: Sequence[int], strides: Sequence[int], *options: Any) -> Strided:
    require(all(stride >= 0 for stride in strides))
    return Strided(shape, strides)


def new_empty_strided(x: TensorSpec, *layout: Any) -> Strided:
    return empty_strided(*layout)


def arange(*args: Any) -> list[int]:
    *numbers, dtype, _layout, _device, _pin_memory = args
    if len(numbers) == 1:
        return [_steps(0, *numbers, 1)]
    start, end, step = numbers if len(numbers) == 3 else (*numbers, 1)
    counts_in_int64 = dtype is torch.int64 or (dtype is None and float not in map(type, numbers))
    if not counts_in_int64 or sizes.is_symbolic(step):
        # Otherwise torch's count is rounded, as a double, or overflows.
        require(all(-_EXACT_IN_DOUBLE <= size <= _EXACT_IN_DOUBLE for size in sizes.sizes_in(numbers)))
    elif any(variable.low is None for variable in sizes.variables_in(end)):
        require(end < 1 << 63)  # a kernel gets only the start and the count, so nothing else checks it
    return [_steps(start, end, step)]


def _steps(*bounds: Any) -> int:
    start, end, step = (int(n) if type(n) is float and n.is_integer() else n for n in bounds)
    if float in map(type, (start, end, step)):
        return math.ceil((float(end) - float(start)) / float(step))
    distance, step = (end - start, step) if step > 0 else (start - end, -step)
    require(distance >= 0 and step > 0)
    return steps_in(distance, step)


def eye(rows: int, *options: Any) -> list[int]:
    return [rows, options[0] if len(options) > 4 else rows]


def linspace(start: Any, end: Any, steps: int, *options: Any) -> list[int]:
    return [steps]


def rfftfreq(length: int, *options: Any) -> list[int]:
    require(length >= 1)
    return [length // 2 + 1]


def randint(*args: Any) -> list[int]:
    position = next(index for index, arg in enumerate(args) if isinstance(arg, (list, tuple)))
    low, high = (0, *args[:position])[-2:]
    dtype = args[-4]
    if dtype not in (None, torch.int64):
        low, high = operator.index(low), operator.index(high)  # torch checks them against the dtype
    require(low < high)
    return list(args[position])


def random_like(x: TensorSpec, *options: Any) -> list[int]:
    """Its integer bounds are pinned, since torch checks them against each other and the dtype."""
    for size in sizes.sizes_in([option for option in options if type(option) is not TensorSpec]):
        operator.index(size)
    return list(x.shape)


def normal(*args: Any) -> list[int]:
    return list(args[2]) if isinstance(args[2], (list, tuple)) else broadcast(*args)


def multinomial(weights: TensorSpec, samples: int, replacement: bool, *options: Any) -> list[int]:
    classes = weights.shape[-1]
    require(classes <= 2**24)  # the integers that a float32 holds
    require(replacement or samples <= classes)
    return resized(weights.shape, -1, samples)
