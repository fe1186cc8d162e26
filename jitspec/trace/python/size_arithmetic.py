"""What Python does with ints that stand for sizes. Arithmetic gives sizes, and a comparison a condition.

Each function returns None if it does not apply. The general rules then pin the sizes.
"""

from __future__ import annotations

import bisect
import math
import operator
from typing import Any

import torch

from ...core import sizes
from ..state import State
from ..verdict import PLAIN, Verdict
from .builtins_table import OPERATORS

# A longer expression, as in a loop that updates a hash, is left to Python. The limit is in characters.
MAX_EXPRESSION = 200

_SEQUENCES = (tuple, list, torch.Size)
_PLAIN_FORMS = {
    OPERATORS[symbol + suffix]: OPERATORS[symbol] for symbol in "+ - * // %".split() for suffix in ("", "=")
}
_COMPARISONS = {OPERATORS[symbol] for symbol in "< <= > >= == !=".split()}
_SHIFTS: dict[Any, Any] = {
    **dict.fromkeys((operator.lshift, operator.ilshift), lambda size, bits: size * 2**bits),
    **dict.fromkeys((operator.rshift, operator.irshift), lambda size, bits: size // 2**bits),
    **dict.fromkeys((operator.pow, operator.ipow, pow), operator.pow),
}
_MAX_SHIFT = 8
_OF_ONE_SIZE = dict.fromkeys((int, round, operator.index, operator.pos, math.ceil, math.floor), operator.pos)
_FUNCTIONS: dict[Any, Any] = {
    **{function: function for function in (min, max, sum, abs, divmod, bool, math.prod, operator.neg)},
    **{function: function for function in (bisect.bisect_left, bisect.bisect_right)},
    **_PLAIN_FORMS,
    **{function: function for function in _COMPARISONS},
    operator.contains: operator.contains,
}
_UNKNOWN = object()


def _general(state: State, obj: Any, nested: bool = False) -> Any:
    """An int or a flat sequence of ints, with sizes for those that are followed."""
    if type(obj) in (int, bool):
        size = state.scalars.size(obj)
        return size if size is not None else _UNKNOWN if state.scalars.follows(obj) else obj
    if type(obj) not in _SEQUENCES or nested:
        return _UNKNOWN
    items = [_general(state, item, nested=True) for item in obj]
    if any(item is _UNKNOWN for item in items):
        return _UNKNOWN
    return items if type(obj) is list else tuple(items)


def _general_function(function: Any, operands: list[Any]) -> Any:
    are_ints = not any(type(operand) in (tuple, list) for operand in operands)
    if function in _OF_ONE_SIZE:
        return _OF_ONE_SIZE[function] if are_ints and len(operands) == 1 else None
    if function in _SHIFTS:
        is_small = are_ints and type(operands[-1]) is int and 0 <= operands[-1] <= _MAX_SHIFT
        return _SHIFTS[function] if is_small and len(operands) == 2 else None
    if function is bool or function in _PLAIN_FORMS:  # on sequences, these move items about
        return _FUNCTIONS[function] if are_ints else None
    return _FUNCTIONS.get(function)


def follow(state: State, function: Any, operands: tuple[Any, ...]) -> Verdict | None:
    """`function(*operands)`, for an operator or a builtin."""
    scalars = state.scalars
    if not scalars.has_sizes or not (
        function in _FUNCTIONS or function in _OF_ONE_SIZE or function in _SHIFTS
    ):
        return None
    if function in (operator.eq, operator.ne) and _is_never_equal(state, *operands):
        return PLAIN
    general = [_general(state, operand) for operand in operands]
    if any(operand is _UNKNOWN for operand in general) or not sizes.is_symbolic(general):
        return None
    if (general_function := _general_function(function, general)) is None:
        return None
    for operand in operands:
        if type(operand) in _SEQUENCES:
            state.open(operand)
    try:
        with state.sizes.conditions:
            answer = general_function(*general)
    except (ArithmeticError, TypeError, ValueError):  # the real call will raise it too
        return None
    if type(answer) is bool:
        return PLAIN if not any(type(operand) is bool for operand in operands) else None
    if len(repr(answer)) > MAX_EXPRESSION or type(answer) is list:
        return None
    return Verdict(lambda result: scalars.follow_sizes(result, answer), swaps=True)


def _is_never_equal(state: State, left: Any, right: Any) -> bool:
    pairs = (left, right), (right, left)
    return any(state.scalars.size(a) is not None and (b is None or type(b) is str) for a, b in pairs)


def keep_in_slice(state: State, parts: list[Any]) -> None:
    """A slice may hold sizes, since whatever looks into it finds them there."""
    state.use([part for part in parts if state.scalars.size(part) is None])
