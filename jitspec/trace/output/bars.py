"""tqdm's progress bars. Their methods go by the clock, so each hit calls them again."""

from __future__ import annotations

import sys
import types
from typing import Any

from ...host import bytecode
from ...runtime import output
from ..refusal import Refusal
from ..verdict import Verdict
from .effects import Effects

METHODS = frozenset(
    """update set_postfix set_postfix_str set_description set_description_str refresh reset clear close
    write""".split()
)


def is_tqdm(function: types.FunctionType) -> bool:
    return str(function.__module__).startswith("tqdm.") and "tqdm" in function.__qualname__


def method(
    effects: Effects, function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Verdict:
    state, name = effects.state, f"tqdm.{function.__name__}"
    bar, *rest = args
    if function.__name__ in ("update", "refresh") and not bytecode.discards_result(state.frame()):
        raise Refusal(f"it uses the result of {name}, which depends on the time")
    if function.__name__ == "write":
        _add_file(effects, name, rest[1] if rest[1:] else kwargs.get("file"), "stdout")
    return effects.output(name, output.call_on, bar, function, tuple(rest), tuple(kwargs.items()))


def _add_file(effects: Effects, name: str, file: Any, default: str) -> None:
    if file is None:
        effects.state.read_key(effects.state.hold_dict(vars(sys), "sys"), default)
        file = getattr(sys, default)
    effects.sinks.add(file, name)
