"""What a shape rule returns, and how it states what it needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class NoRule(Exception):
    """The rules do not cover this use of an operator."""


class Strided(NamedTuple):
    """A result with its strides. A view starts `shift` elements after the tensor that it is a view of."""

    shape: Sequence[int]
    strides: Sequence[int]
    shift: int = 0


class FromData:
    """A size that depends on the values in tensors. Results that share the size share this object."""


def require(condition: object) -> None:
    """State what the operator needs of its operands. Comparing the sizes is what adds the condition."""
    if not condition:
        raise NoRule("its operands do not have the shapes that its rule expects")
