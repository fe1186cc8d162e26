"""tqdm's progress bars. They go by the clock, so each hit calls their methods again.

This module is watched, for the sake of `_items`.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.ir import Value
from ...host import bytecode
from ...runtime import output
from ..refusal import Refusal
from ..state import State
from ..verdict import Verdict
from .effects import Effects

METHODS = frozenset(
    """update set_postfix set_postfix_str set_description set_description_str refresh reset clear close
    write""".split()
)


def is_tqdm(obj: type | types.FunctionType) -> bool:
    """Whether it is one of the package's classes of bars, or a method of one."""
    return str(obj.__module__).startswith("tqdm.") and "tqdm" in obj.__qualname__


def method(
    effects: Effects, function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Verdict:
    state, name = effects.state, f"tqdm.{function.__name__}"
    bar, *rest = args
    if function.__name__ in ("update", "refresh") and not bytecode.discards_result(state.frame()):
        raise Refusal(f"it uses the result of {name}, which depends on the time")
    if function.__name__ == "write":
        effects.sinks.add_file(rest[1] if rest[1:] else kwargs.get("file"), "stdout", name)
    target = state.opaque_value(bar) or bar
    return effects.output(name, output.call_on, target, function, tuple(rest), tuple(kwargs.items()))


# Bars that the call makes


def create(effects: Effects, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
    """A hit's bar gets as many items, but not the same: the graph has dealt with those."""
    state, options = effects.state, dict(kwargs)
    items = args[0] if args else options.pop("iterable", None)
    if type(items) not in (range, list, tuple, type(None)) or len(args) > 3:
        raise Refusal(
            f"it makes a progress bar for a {type(items).__qualname__}", "Give it a range or a list."
        )
    state.open(items)
    if type(items) is list:
        effects.fixed_lengths.append((items, len(items)))
    effects.sinks.add_file(options.get("file"), "stderr", "tqdm")
    operands = (None if items is None else range(len(items)), *args[1:])
    return effects.output(
        "tqdm", output.call_on, cls, type.__call__, operands, tuple(options.items()), then=_keep(state)
    )


def _keep(state: State) -> Any:
    def keep(obj: Any, value: Value) -> None:
        state.opaque[id(obj)] = weakref.ref(obj), value  # a bar closes when it is freed

    return keep


def iterable(state: State, obj: Any) -> Any:
    """What to go through in the place of `obj`."""
    if state.opaque_value(obj) is None or obj.iterable is None:
        return obj
    return _items(obj, obj.iterable)


def _items(bar: Any, items: Sequence[Any]) -> Iterator[Any]:
    """The bar's own iterator, unwatched, keeps step with one that is watched."""
    steps = output.start_steps(bar)
    try:
        for item in items:
            output.take_step(steps)
            yield item
        output.take_step(steps)
    finally:
        output.close(steps)


def _start_steps(effects: Effects, bar: Any) -> Verdict:
    state = effects.state
    return effects.output("tqdm", output.start_steps, state.opaque_value(bar), then=_keep(state))


def _step(function: Any, effects: Effects, steps: Any) -> Verdict:
    return effects.output("tqdm", function, effects.state.opaque_value(steps))


RULES: dict[Any, Any] = {
    output.start_steps: _start_steps,
    output.take_step: functools.partial(_step, output.take_step),
    output.close: functools.partial(_step, output.close),
}
