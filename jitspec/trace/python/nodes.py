"""Turns a call of a Python function into a node, which makes the call again on each hit."""

from __future__ import annotations

from typing import Any

from ...core.ir import Value
from ..refusal import Refusal
from ..state import State
from ..verdict import Verdict


def follow_call(
    state: State, function: Any, operands: tuple[Any, ...], as_size: bool = False, **facts: Any
) -> Verdict:
    """`function(*operands)` is about to run. Record it, with `facts` as in `ir.Node`, and follow its result.

    Each operand is a constant or is followed. With `as_size`, an int becomes a variable where sizes vary.
    """
    scalars = state.scalars
    args = [scalars.value(operand) or operand for operand in operands]

    def finish(result: Any) -> None:
        if scalars.follows(result) and function is float:
            return
        scalars.pin(result)  # an operand that came back as it is cannot stand for two values
        value = state.operators.emit(function, *args, result=Value(), **facts)
        (scalars.follow_as_size if as_size else scalars.follow)(result, value, operands)

    return Verdict(finish, makes_number=True)


def read_clock(state: State, clock: Any) -> Verdict:
    """A hit reads it between the same operators as the call did."""
    if state.operators.custom_depth:
        raise Refusal(f"a custom operator or an autograd.Function calls time.{clock.__name__}")
    return follow_call(state, clock, (), in_order=True)
