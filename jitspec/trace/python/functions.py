"""What a Python function brings to its frame: its code, globals, defaults and closure."""

from __future__ import annotations

from types import FunctionType

from ...core import guards, paths
from ..state import State


def enter(state: State, function: FunctionType) -> None:
    """Guard an outside function, the first time that it is called."""
    record = state.find(function)
    if record is None or record.opened:
        return
    record.opened = True
    is_fixed = record.path.getter is paths.itself  # then so are its globals and cells
    state.read_field(record, FunctionType, "__code__")
    if not is_fixed:
        state.guard(record.path.field(FunctionType, "__globals__"), guards.IS, function.__globals__)
    state.hold(function.__globals__, "")
    if function.__defaults__:
        state.read_field(record, FunctionType, "__defaults__")
    if function.__kwdefaults__:
        state.read_field(record, FunctionType, "__kwdefaults__")
        state.open(function.__kwdefaults__)
    if function.__closure__:
        closure = record.path.field(FunctionType, "__closure__")
        for index, cell in enumerate(function.__closure__):
            name = function.__code__.co_freevars[index]
            path = paths.fixed(cell, name) if is_fixed else closure.then(tuple.__getitem__, index, label=name)
            state.offer_cell(cell, path)
