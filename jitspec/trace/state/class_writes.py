"""Class attributes that a call changes and then restores, as a library's `with settings.flag():` does.

A hit has nothing to repeat. The guard on the class holds the value from before the call, and the call itself
made those in between.
"""

from __future__ import annotations

from typing import Any

from ...core import constants
from ...core.constants import MISSING
from ..refusal import Refusal
from .reads import State

_ADVICE = "Keep that state on an instance."


def note(state: State, cls: type, name: str, item: Any) -> None:
    """`cls.name = item` is about to run, or with `None`, `del cls.name`."""
    before = [vars(base).get(name, MISSING) for base in (*cls.__mro__, *type(cls).__mro__)]
    # What a class holds counts as an outside object, and a descriptor or a special method changes the rules.
    is_plain = all(old is MISSING or constants.is_constant(old) for old in (*before, item))
    if not is_plain or name.startswith("__"):
        raise Refusal(f"it sets the class attribute {cls.__qualname__}.{name}", _ADVICE)
    state.use(item)
    state.note_class(cls, name)
    state.class_writes.setdefault(name, []).append((cls, before[0]))
    state.own_writes_met += 1


def check_restored(state: State) -> None:
    for name, writes in state.class_writes.items():
        for cls, original in dict(reversed(writes)).items():
            if vars(cls).get(name, MISSING) is not original:
                raise Refusal(f"it leaves the class attribute {cls.__qualname__}.{name} changed", _ADVICE)
