"""Guards on which objects are the same object, which guards on their values and types leave open."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...core import constants, guards, spec, tensor_spec
from ...core.guards import IS, SAME
from ...core.paths import Path
from . import c_types
from .outside import Outside
from .reads import State


def compare_constants(state: State, left: Any, right: Any) -> None:
    """Guard the answer of `left is right` for two equal constants."""
    found = {}
    for path, obj in state.log.seen.items():
        if id(obj) in state.known:  # its items have paths of their own
            is_involved = obj is left or obj is right
        else:
            is_involved = _holds(obj, left) or _holds(obj, right)
        if is_involved:
            found[path] = obj
    is_literal = any(_holds(code.co_consts, left) for code in state.codes.values())
    if left is right and not is_literal and all(obj is left for obj in found.values()):
        # One object that came by several paths may be any other, as long as they all lead to it.
        routes = list(found)
        for path in routes[1:]:
            state.guard(path, SAME, routes[0])
    else:
        for path, obj in found.items():
            state.guard(path, IS, obj)


def _holds(constant: Any, obj: Any) -> bool:
    """Whether `obj` is this constant or a part of it."""
    if type(constant) in (tuple, frozenset) and constant is not obj:
        return constants.is_constant(constant) and any(_holds(item, obj) for item in constant)
    return constant is obj


def distinct_paths(state: State, arguments: spec.ArgumentSpec) -> list[Path]:
    """The objects that were distinct and must stay so, because the call could tell if two were one."""
    kinds = state.compared | {type(record.obj) for record in state.written.values()}
    apart = {id(state.log.seen.get(path)) for path in arguments.distinct}  # aliased, they have another spec
    indifferent = _indifferent_dicts(state) if dict in kinds and dict not in state.compared else set()
    distinct = [
        record.path
        for record in state.known.values()
        if (type(record.obj) in kinds and record not in indifferent)
        or tensor_spec.is_tensor(record.obj)
        or id(record.obj) in apart
    ]
    return distinct + _tie_nans(state) if float in state.compared else distinct


def _indifferent_dicts(state: State) -> set[Outside]:
    """Those that could be one of the written dicts, since the call read only names that it wrote nowhere.

    They are the globals and instance dicts of all the code that ran, so they are most of a call's objects.
    """
    written = [record for record in state.written.values() if type(record.obj) is dict]
    names = {key for record in written for key in record.keys}
    if any(record.rewritten for record in written) or any(type(name) is not str for name in names):
        return set()
    counted = {guard.path for guard in state.log.guards if guard.test is guards.LENGTH}
    return {
        record
        for record in state.known.values()
        if type(record.obj) is dict
        and not (record.opened or record.path in counted or id(record.obj) in state.written)
        and names.isdisjoint(record.items_read)
    }


def _tie_nans(state: State) -> list[Path]:
    """Guard which NaNs are one object, and return a path to each. A container finds a NaN by identity."""
    firsts: dict[int, Path] = {}
    for path, nan in list(_nans_read(state)):
        if (first := firsts.setdefault(id(nan), path)) is not path:
            state.guard(path, SAME, first)
    return list(firsts.values())


def _nans_read(state: State) -> Iterator[tuple[Path, Any]]:
    for path, obj in state.log.seen.items():
        if id(obj) not in state.known:  # or its items have paths of their own
            yield from _nans_in(obj, path)
    for guard in state.log.guards:
        if guard.test is guards.KEYS:
            yield from _nans_in(guard.expected, guard.path.then(guards.raw_keys, label="{}.keys()"))


def _nans_in(constant: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if not (constants.is_constant(constant) and c_types.holds_nan(constant)):
        return
    if type(constant) is frozenset:
        yield from _nans_in(tuple(constant), path.then(tuple))
    elif type(constant) is tuple:
        for index, item in enumerate(constant):
            yield from _nans_in(item, path.then(tuple.__getitem__, index, label=f"{{}}[{index}]"))
    else:
        yield path, constant
