"""What a Python function brings to its frame: its code, globals, defaults and closure."""

from __future__ import annotations

from types import CellType, FunctionType

from ...core import guards, paths
from ..state import State
from ..verdict import Verdict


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


def pass_through(state: State, wrapper: FunctionType) -> Verdict | None:
    """For one of dynamo's wrappers, of which only the call of the wrapped function is watched."""
    assert wrapper.__closure__ is not None
    cell = wrapper.__closure__[wrapper.__code__.co_freevars.index("fn")]
    wrapped = cell.cell_contents
    # Dynamo calls what is beneath its own wrappers, and no instruction would show a call of C code.
    if type(wrapped) is not FunctionType or "_torchdynamo_orig_callable" in vars(wrapped):
        return None
    if (record := state.find_cell(cell)) is not None:
        state.read_field(record, CellType, "cell_contents")
    return Verdict(hides_frames=True, shows=lambda frame: frame.f_code is wrapped.__code__)
