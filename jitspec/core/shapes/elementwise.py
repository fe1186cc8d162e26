"""Broadcasting, and the operators whose result is shaped like an operand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..tensor_spec import TensorSpec
from .results import FromData, axis, require, require_shape, resized


def broadcast_shapes(*shapes: Sequence[int]) -> list[int]:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            else:
                require(size == 1 or size == result[dim])
    return result


def require_expands(x: TensorSpec | None, shape: Sequence[int | FromData]) -> None:
    """An optional operand broadcasts to `shape`. Only the operator itself can check a size from data."""
    if x is not None:
        require(len(x.shape) <= len(shape))
        for size, target in zip(reversed(x.shape), reversed(shape), strict=False):
            require(size == 1 or type(target) is FromData or size == target)


def broadcast(*args: Any) -> list[int]:
    return broadcast_shapes(*(arg.shape for arg in args if type(arg) is TensorSpec))


def like(x: TensorSpec, *options: Any) -> list[int]:
    return list(x.shape)


def like_twice(x: TensorSpec, *options: Any) -> tuple[list[int], list[int]]:
    return like(x), like(x)


def broadcast_twice(*args: Any) -> tuple[list[int], list[int]]:
    return broadcast(*args), broadcast(*args)


def like_first(x: TensorSpec, *others: Any) -> list[int]:
    """The other tensors broadcast to the first."""
    for other in others:
        if type(other) is TensorSpec:
            require_expands(other, x.shape)
    return like(x)


def like_all(x: TensorSpec, *others: Any) -> list[int]:
    """All tensors have one shape."""
    for other in others:
        if type(other) is TensorSpec:
            require_shape(other, x.shape)
    return like(x)


def glu(x: TensorSpec, dim: int) -> list[int]:
    size = x.shape[axis(dim, len(x.shape))]
    require(size % 2 == 0)
    return resized(x.shape, dim, size // 2)


def glu_backward(grad: TensorSpec, x: TensorSpec, dim: int) -> list[int]:
    require_shape(grad, glu(x, dim))
    return like(x)


def no_tensor(*args: Any) -> tuple[()]:
    """It returns nothing or a Python number, and accepts any size above 1 if it accepts one."""
    return ()


def assert_metadata(x: TensorSpec, shape: Sequence[int] | None, strides: Any, *options: Any) -> tuple[()]:
    require(shape is None or x.shape == tuple(shape))
    require(strides is None or x.strides == tuple(strides))
    return ()
