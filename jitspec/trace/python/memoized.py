"""`functools.lru_cache`, whose table only the garbage collector can see."""

from __future__ import annotations

import gc
import types
from collections.abc import Iterator
from typing import Any

from ...core import constants, guards, paths
from ...core.tensor_spec import is_tensor
from ..refusal import Refusal
from ..state import State
from ..verdict import Verdict


def call(state: State, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
    """Guard that the result is in the table, and then fetch it by making the call again.

    A guard must not compute it, as the modes and the state are not yet those in the middle of the call.
    """
    state.use((*args, *kwargs.values()))
    arguments = list(_opened(state, (*args, *kwargs.values())))
    outside = [state.find(obj) for obj in arguments if not constants.is_constant(obj)]
    if None in outside or any(map(is_tensor, arguments)) or function.cache_info().maxsize == 0:
        raise Refusal(f"it calls the cached {function.__name__} with an object made during the call")
    for record in (state.find(function), *outside):
        if record is not None and record.path.getter is not paths.itself:
            state.guard(record.path, guards.IS, record.obj)
    state.operators.uninstall()

    def finish(result: Any) -> None:
        state.operators.install()
        label = f"{function.__name__}(...)"
        table, key = _table_and_key(function, args, kwargs)
        if key not in table:
            raise Refusal(f"the cached {function.__name__} did not keep its result", passing=True)
        is_kept = paths.Path(dict.__contains__, paths.fixed(table, label), (key,), f"whether {label} is kept")
        state.guard(is_kept, guards.IS, True)
        state.reach(
            result, paths.Path(paths.call_again, None, (function, args, tuple(kwargs.items())), label)
        )

    return Verdict(finish, hides_frames=True)


def _opened(state: State, items: tuple[Any, ...]) -> Iterator[Any]:
    """A tuple that the call made, as in `Union[A, B]`, is the same key whenever its items are the same."""
    for item in items:
        if type(item) is tuple and state.find(item) is None:
            yield from _opened(state, item)
        elif type(item) is types.GenericAlias:  # as is `Sequence[A]`
            yield from _opened(state, (item.__origin__, *item.__args__))
        else:
            yield item


def _table_and_key(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """This follows `lru_cache_tp_traverse` and `lru_cache_make_key` in CPython's `_functoolsmodule.c`."""
    *_, table, _wrapped, keyword_mark, _link_type, _info_type, _attributes = gc.get_referents(function)
    key = args
    if kwargs:
        key += (keyword_mark, *(part for item in kwargs.items() for part in item))
    if function.cache_parameters()["typed"]:
        key += tuple(map(type, (*args, *kwargs.values())))
    is_own_key = len(key) == 1 and type(key[0]) in (int, str)
    return table, key[0] if is_own_key else key
