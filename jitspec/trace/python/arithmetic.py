"""Arithmetic on numbers that vary between calls, which goes into the graph instead of specialising it."""

from __future__ import annotations

import math
import operator
from typing import Any

from ...core import sizes
from ...core.ir import Value
from ..state import State
from ..verdict import PLAIN, Verdict
from . import nodes, size_arithmetic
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
    if function in (min, max):
        return _extremum(state, function, operands)
    if function in (operator.pow, operator.ipow, pow):
        function = _power(state, *operands)
    if function is None:
        return None
    is_division = function in (operator.truediv, operator.itruediv)
    is_safe = function in NEVER_FAIL or (is_division and _is_never_zero(state, operands[1]))
    return nodes.follow_call(state, function, operands, function in ROUNDING, may_fail=not is_safe)


def _is_never_zero(state: State, divisor: float) -> bool:
    """If it is zero now, the call raises."""
    if (size := state.scalars.size(divisor)) is not None and divisor > 0:
        with state.sizes.conditions:
            return sizes.surely_at_most(1, size)
    return not state.scalars.follows(divisor)


def rounding(state: State, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict | None:
    """`round`, `int` and the like of a float."""
    scalars, operands = state.scalars, (*args, *kwargs.values())
    if not args or type(args[0]) is not float or not scalars.follows(args[0]) or kwargs.keys() - {"ndigits"}:
        return None
    if len(operands) == 1:
        # An input may have few values, and kernels do more with a constant than with an int that varies.
        return None if scalars.is_from_inputs(args[0]) else follow(state, function, args)
    if function is not round or len(operands) != 2 or type(operands[1]) is not int:
        return None
    scalars.pin(operands[1])
    verdict = nodes.follow_call(state, round, operands, may_fail=operands[1] < 0)

    def finish(result: float) -> float:
        assert verdict.after is not None
        verdict.after(copied := result * 1.0)  # `round` may return its operand
        return copied

    return Verdict(finish, swaps=True)


def _extremum(state: State, function: Any, operands: tuple[Any, ...]) -> Verdict:
    """`min` or `max` of two numbers, which returns one of them."""
    scalars, emit = state.scalars, state.operators.emit
    first, second = args = [scalars.value(operand) or operand for operand in operands]
    if any(type(operand) is int for operand in operands):  # the type depends on which: one entry for each
        compare = operator.lt if function is min else operator.gt
        scalars.follow(compare(*reversed(operands)), emit(compare, second, first, result=Value()))
        return PLAIN

    def finish(result: float) -> float:
        copied = scalars.stand_in(result * 1.0, scalars.original(result))
        scalars.follow(copied, emit(function, *args, result=Value()), operands)
        return copied

    return Verdict(finish, swaps=True)


def _power(state: State, base: float, exponent: float) -> Any:
    """A function that gives `base ** exponent`, or raises where that would have another type than now."""
    if _has_fixed_type(state, base, exponent):
        return operator.pow
    # `math.pow` gives the same floats, and raises in the place of a complex number.
    return math.pow if float in (type(base), type(exponent)) and (base >= 0 or exponent % 1 == 0) else None


def _has_fixed_type(state: State, base: float, exponent: float) -> bool:
    """A negative exponent makes a float of an int, and a negative base may give a complex number."""
    if (size := state.scalars.size(base)) is not None and type(exponent) is float:
        with state.sizes.conditions:
            return size > 0
    is_whole_power = not state.scalars.follows(exponent) and type(exponent) is int and exponent >= 0
    has_positive_base = not state.scalars.follows(base) and type(base) is float and base > 0
    return is_whole_power or has_positive_base
