"""Arithmetic on numbers that vary between calls, which goes into the graph instead of specialising it."""

from __future__ import annotations

import operator
from typing import Any

from ...core.ir import Value
from ..state import State
from ..verdict import Verdict
from .builtins_table import NEVER_FAIL


def follow(state: State, function: Any, operands: tuple[Any, ...]) -> Verdict | None:
    """Record `function(*operands)` as a node. None if no operand varies, or if the result's type could."""
    scalars = state.scalars
    values = [scalars.value(operand) for operand in operands]
    if not any(values) or any(type(operand) not in (int, float) for operand in operands):
        return None
    if function in (operator.pow, operator.ipow) and not _has_fixed_type(state, *operands):
        return None

    def finish(result: Any) -> None:
        if scalars.value(result) is not None and function is float:
            return
        scalars.pin(result)  # an operand that came back as it is cannot stand for two values
        args = [value or operand for value, operand in zip(values, operands, strict=True)]
        value = state.operators.emit(function, *args, result=Value(), may_fail=function not in NEVER_FAIL)
        scalars.follow(result, value, operands)

    return Verdict(finish, makes_number=True)


def _has_fixed_type(state: State, base: float, exponent: float) -> bool:
    """A negative exponent makes a float of an int, and a negative base may give a complex number."""
    is_whole_power = state.scalars.value(exponent) is None and type(exponent) is int and exponent >= 0
    has_positive_base = state.scalars.value(base) is None and type(base) is float and base > 0
    return is_whole_power or has_positive_base
