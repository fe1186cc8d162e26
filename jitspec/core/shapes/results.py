"""What a shape rule returns, and how it states what it needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import sizes
from ..tensor_spec import TensorSpec


class NoRule(Exception):
    """The rules do not cover this use of an operator."""


class Strided(NamedTuple):
    """A result with its strides. A view starts `shift` elements after the tensor that it is a view of."""

    shape: Sequence[int]
    strides: Sequence[int]
    shift: int = 0
    from_storage: bool = False  # `shift` counts from the start of the storage instead


class FromData:
    """A size that depends on the values in tensors. Results that share the size share this object."""


def require(condition: object) -> None:
    """State what the operator needs of its operands. Comparing the sizes is what adds the condition."""
    if not condition:
        raise NoRule("its operands do not have the shapes that its rule expects")


def keep(answer: object) -> None:
    """The operator behaves differently if this answer changes. Asking is what adds the condition."""
    bool(answer)


def smaller(left: int, right: int) -> int:
    """`min`. Either answer is right where the two are equal, so its condition includes that case."""
    least, most = (left, right) if sizes.hint(left) <= sizes.hint(right) else (right, left)
    require(least <= most)
    return least


def larger(left: int, right: int) -> int:
    return -smaller(-left, -right)


def steps_in(distance: int, step: int) -> int:
    """`len(range(0, distance, step))`, for a distance that is not negative and a positive step."""
    exact = sizes.exact_quotient(distance, step)
    return (distance + step - 1) // step if exact is None else exact


def size_of_tensor(size: int) -> int:
    """Sizes 0 and 1 broadcast and lay out differently from all others, so they are constants."""
    return size if size >= 2 else int(size)


def axis(dim: int, rank: int) -> int:
    """A dimension's position from the front. Torch treats a scalar as having one dimension."""
    return int(dim) % max(rank, 1)


def resized(shape: Sequence[Any], dim: int, size: int | FromData) -> list[Any]:
    dim = axis(dim, len(shape))
    return [size if position == dim else old for position, old in enumerate(shape)]


def require_shape(x: TensorSpec | None, shape: Sequence[int]) -> None:
    """An optional operand has this shape, if it is given."""
    require(x is None or x.shape == tuple(shape))


def require_count(x: TensorSpec | None, count: int) -> None:
    """An optional operand has this many elements, if it is given."""
    require(x is None or math.prod(x.shape) == count)
