"""What Python does with ints that stand for sizes. Arithmetic gives sizes, and a comparison a condition.

Each function returns None if it does not apply. The general rules then pin the sizes.
"""

from __future__ import annotations

import bisect
import math
import operator
import types
from typing import Any

import torch

from ...core import sizes
from ..state import State
from ..verdict import PLAIN, Verdict
from .builtins_table import OPERATORS

# A longer expression, as in a loop that updates a hash, is left to Python. The limit is in characters.
MAX_EXPRESSION = 200
# Beyond this, a shift or a power is left to Python too.
_MAX_EXPONENT = 8

_SEQUENCES = (tuple, list, torch.Size)
_UNKNOWN = object()

# For each function that keeps sizes, what does the same on them.
_ARITHMETIC = {
    OPERATORS[symbol + suffix]: OPERATORS[symbol] for symbol in "+ - * // %".split() for suffix in ("", "=")
}
_WITH_EXPONENT: dict[Any, Any] = {
    **dict.fromkeys((operator.lshift, operator.ilshift), lambda size, bits: size * 2**bits),
    **dict.fromkeys((operator.rshift, operator.irshift), lambda size, bits: size // 2**bits),
    **dict.fromkeys((operator.pow, operator.ipow, pow), operator.pow),
}
_KEEP_AN_INT = {int, round, operator.index, operator.pos, math.ceil, math.floor}
_REDUCTIONS = {min, max, sum, math.prod}
_COMPARISONS = {OPERATORS[symbol] for symbol in "< <= > >= == !=".split()}
_SEARCHES = {operator.contains, bisect.bisect_left, bisect.bisect_right}
_AS_THEY_ARE = {*_REDUCTIONS, *_COMPARISONS, *_SEARCHES, abs, divmod, operator.neg}
_FOLLOWED = {*_ARITHMETIC, *_WITH_EXPONENT, *_KEEP_AN_INT, *_AS_THEY_ARE, bool}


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
    if function in _AS_THEY_ARE:
        return function
    if any(type(operand) in (tuple, list) for operand in operands):
        return None  # on sequences, the rest only move items about
    if function in _KEEP_AN_INT:
        return operator.pos if len(operands) == 1 else None
    if function in _WITH_EXPONENT:
        has_small_exponent = (
            len(operands) == 2 and type(operands[1]) is int and 0 <= operands[1] <= _MAX_EXPONENT
        )
        return _WITH_EXPONENT[function] if has_small_exponent else None
    return bool if function is bool else _ARITHMETIC[function]


def follow(state: State, function: Any, operands: tuple[Any, ...]) -> Verdict | None:
    """`function(*operands)`, for an operator or a builtin."""
    scalars = state.scalars
    if not scalars.has_sizes or function not in _FOLLOWED:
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


def follow_reduction(state: State, function: Any, args: tuple[Any, ...]) -> Verdict | None:
    """A reduction of a generator expression, as in `max(len(x) for x in batch)`."""
    if function not in _REDUCTIONS or len(args) != 1 or type(args[0]) is not types.GeneratorType:
        return None
    code = args[0].gi_code
    if code.co_name != "<genexpr>" or state.find(args[0]) is not None:
        return None
    items: list[Any] = []

    def take(frame: types.FrameType, item: Any) -> bool:
        """Keep what the generator yields. It ends by returning None."""
        if frame.f_code is code and item is not None:
            items.append(item if type(item) is int else _UNKNOWN)
        return frame.f_code is code and type(item) is int

    def finish(result: Any) -> Any:
        verdict = follow(state, function, (tuple(items),))
        if verdict is None or verdict.after is None:
            state.use([item for item in items if item is not _UNKNOWN])
            return result
        return verdict.after(result)

    return Verdict(finish, swaps=True, consumes=True, takes=take)


def _is_never_equal(state: State, left: Any, right: Any) -> bool:
    pairs = (left, right), (right, left)
    return any(state.scalars.size(a) is not None and (b is None or type(b) is str) for a, b in pairs)


def keep_in_slice(state: State, parts: list[Any]) -> None:
    """A slice may hold sizes, since whatever looks into it finds them there."""
    state.use([part for part in parts if state.scalars.size(part) is None])
