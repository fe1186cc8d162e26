"""Finds the rule for a call that shows or defers something."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from ...runtime import deferred
from ..verdict import HIDDEN, Verdict
from . import bars, logs, printing
from .effects import Effects

# Each gets the `Effects`, and the function's own arguments.
_RULES: dict[Any, Callable[..., Verdict | None]] = {
    **bars.RULES,
    **logs.RULES,
    **printing.RULES,
    deferred.enqueue: Effects.defer,
    deferred.holds_tensor: Effects.holds_tensor,
    deferred.contains_itself: lambda *_: HIDDEN,  # `defer` goes on to read the container, which guards it
}
# Only a Python function with one of these names can have a rule.
NAMES = frozenset({*(function.__name__ for function in _RULES), *printing.METHODS, *bars.METHODS})


def judge(
    effects: Effects, function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Verdict | None:
    """For a Python function. None means that it is watched like any other."""
    name = function.__name__
    if function in _RULES:
        return _RULES[function](effects, *args, **kwargs)
    if name in bars.METHODS and args and bars.is_tqdm(function):
        return bars.method(effects, function, args, kwargs)
    return printing.function(effects, function, args, kwargs) if name in printing.METHODS else None
