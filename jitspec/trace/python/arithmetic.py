"""Arithmetic on numbers that vary between calls, which goes into the graph instead of specialising it."""

from __future__ import annotations

import operator
from typing import Any

from ...core.ir import Value
from ..state import State
from ..verdict import Verdict
from . import size_arithmetic
from .builtins_table import NEVER_FAIL, ROUNDING


def follow(state: State, function: Any, operands: tuple[Any, ...]) -> Verdict | None:
    """Record `function(*operands)` as a node. None if no operand varies, or if the result's type could."""
    scalars = state.scalars
    if verdict := size_arithmetic.follow(state, function, operands):
        return verdict
    if not any(map(scalars.follows, operands)) or any(
        type(operand) not in (int, float) for operand in operands
    ):
        return None
    if function in (operator.pow, operator.ipow) and not _has_fixed_type(state, *operands):
        return None
    values = [scalars.value(operand) for operand in operands]

    def finish(result: Any) -> None:
        if scalars.follows(result) and function is float:
            return
        scalars.pin(result)  # an operand that came back as it is cannot stand for two values
        args = [value or operand for value, operand in zip(values, operands, strict=True)]
        value = state.operators.emit(function, *args, result=Value(), may_fail=function not in NEVER_FAIL)
        if function in ROUNDING:
            scalars.follow_as_size(result, value, operands)
        else:
            scalars.follow(result, value, operands)

    return Verdict(finish, makes_number=True)


def _has_fixed_type(state: State, base: float, exponent: float) -> bool:
    """A negative exponent makes a float of an int, and a negative base may give a complex number."""
    if (size := state.scalars.size(base)) is not None and type(exponent) is float:
        with state.sizes.conditions:
            return size > 0
    is_whole_power = not state.scalars.follows(exponent) and type(exponent) is int and exponent >= 0
    has_positive_base = not state.scalars.follows(base) and type(base) is float and base > 0
    return is_whole_power or has_positive_base
