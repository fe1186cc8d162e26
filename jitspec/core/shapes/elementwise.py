"""Broadcasting, and the operators whose result is shaped like an operand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..tensor_spec import TensorSpec
from .results import require


def broadcast_shapes(*shapes: Sequence[int]) -> list[int]:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            else:
                require(size == 1 or size == result[dim])
    return result


def broadcast(*args: Any) -> list[int]:
    return broadcast_shapes(*(arg.shape for arg in args if type(arg) is TensorSpec))


def like(x: TensorSpec, *options: Any) -> list[int]:
    return list(x.shape)
