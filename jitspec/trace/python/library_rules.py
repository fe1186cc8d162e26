"""Library functions that change a list, or whose insides need not be watched."""

from __future__ import annotations

import bisect
import functools
import heapq
import json
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.backends import opt_einsum

from ...core import constants, guards
from ..output import text
from ..state import State, writes
from ..transforms.calls import pin_sizes
from ..verdict import CONSUMES, HIDDEN, Verdict
from . import callbacks, nodes

_JSON_ATOMS = (str, bytes, int, float, bool, type(None))
_EINSUM_STRATEGIES = ("auto", "greedy", "optimal")  # the ones that torch allows, and none is random


def _change_list(state: State, function: Any, args: tuple[Any, ...], kwargs: Any) -> Verdict | None:
    """It compares the items of its first argument, and moves them about."""
    if not args or guards.container_base(args[0]) is not list:
        return None
    state.use(args)
    state.use(tuple(kwargs.values()), functools.partial(callbacks.check, state))
    if (record := state.find(args[0])) is not None:
        writes.rewrite(state, record)
    return CONSUMES


def _search(state: State, function: Any, args: tuple[Any, ...], kwargs: Any) -> Verdict | None:
    """The place of a float that varies among fixed numbers, such as the edges of buckets."""
    if kwargs or len(args) != 2 or type(args[1]) is not float or not state.scalars.is_from_data(args[1]):
        return None
    edges, number = args
    if type(edges) not in (list, tuple) or not set(map(type, edges)) <= {int, float}:
        return None
    state.use(edges)
    return nodes.follow_call(state, function, (tuple(edges), number), as_size=True)


def _with_callback(state: State, function: Any, args: tuple[Any, ...], kwargs: Any) -> Verdict | None:
    """`filter` and `map` only hand their items on, to a function that is watched."""
    if kwargs or not args or type(args[0]) is not types.FunctionType:
        return None
    for items in args[1:]:
        state.open(items)
    return CONSUMES


def _json(state: State, function: Any, args: tuple[Any, ...], kwargs: Any) -> Verdict | None:
    """With nothing but plain data, no hook of the user's can run."""
    if function is json.dumps and (verdict := text.json_dumps(state, args, kwargs)):
        return verdict
    if not _is_plain_data((args, tuple(kwargs.values())), constants.MAX_DEPTH, set()):
        return None
    state.use((args, tuple(kwargs.values())))
    return HIDDEN


def _is_plain_data(obj: Any, levels: int, seen: set[int]) -> bool:
    if type(obj) not in (dict, list, tuple):
        return type(obj) in _JSON_ATOMS
    if id(obj) in seen:
        return True
    seen.add(id(obj))
    parts = [*obj, *obj.values()] if type(obj) is dict else obj
    return levels > 0 and all(_is_plain_data(part, levels - 1, seen) for part in parts)


def _einsum_path(state: State, function: Any, args: tuple[Any, ...], kwargs: Any) -> Verdict | None:
    """`torch.einsum` asks opt_einsum in which order to contract three or more operands.

    The answer follows from the shapes, and decides the rounding and the strides. So the sizes are pinned.
    """
    strategy = kwargs.get("optimize")
    if len(kwargs) != 1 or type(strategy) is not str or strategy not in _EINSUM_STRATEGIES:
        return None
    if not args or type(args[0]) is not str:
        return None
    equation, *operands = args
    if not all(type(operand) in (torch.Tensor, torch.nn.Parameter) for operand in operands):
        return None
    state.use((equation, strategy))
    pin_sizes(state, operands, [])
    return HIDDEN


_HEAP_FUNCTIONS = [
    function for function in vars(heapq).values() if getattr(function, "__module__", None) == "_heapq"
]
# Each gets the function and its arguments, and returns None to leave them to the general rules.
RULES: dict[Any, Callable[..., Verdict | None]] = {
    **dict.fromkeys((*_HEAP_FUNCTIONS, bisect.insort_left, bisect.insort_right), _change_list),
    **dict.fromkeys((bisect.bisect_left, bisect.bisect_right), _search),
    **dict.fromkeys((filter, map), _with_callback),
    **dict.fromkeys((json.dumps, json.loads), _json),
}
if opt_einsum.is_available():
    RULES[opt_einsum.get_opt_einsum().contract_path] = _einsum_path
PYTHON_FUNCTIONS = {function for function in RULES if type(function) is types.FunctionType}


def call(state: State, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict | None:
    is_plain = type(function) in (types.FunctionType, type) or (
        type(function) is types.BuiltinFunctionType and constants.is_singleton(function)
    )
    return RULES[function](state, function, args, kwargs) if is_plain and function in RULES else None
