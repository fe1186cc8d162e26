"""Follows strings that are made from values that vary, as `Scalars` follows numbers.

Each rule returns None if it does not apply. The general rules then pin the operands. The nodes start in the
graph, and `move_out` takes those that only the epilogue needs out of it, so they do not part its kernels.
"""

from __future__ import annotations

import collections
import json
import math
import operator
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ...core import ir
from ...core.constants import ATOMS, MAX_DEPTH
from ...core.ir import Node, Value
from ...core.tensor_spec import is_tensor
from ...host import cpython, signals
from ..state import State
from ..verdict import PLAIN, Verdict
from .snapshots import Snapshot

CONVERSIONS = (str, repr, ascii)
# Methods of a followed string that give another.
LAYOUT_METHODS = frozenset("ljust rjust center zfill strip lstrip rstrip lower upper replace".split())
# C code prints the items of these, and runs no other code.
_CONTAINERS = (tuple, list, dict, collections.OrderedDict, collections.deque, torch.Size)
_LOOKS_INTO_FIELD = re.compile(r"\{[^{}:!]*[.\[]")  # as "{0.shape}" and "{0[1]}" do
# For each type that is followed, a value that makes formatting raise if any does.
_WORST = {float: math.nan, int: -(1 << 63), str: "?!"}


def converted(obj: Any, convert: Callable[[Any], str], spec: str) -> str:
    """`f"{obj!r:spec}"` and the like."""
    return format(convert(obj), spec)


def concatenate(*parts: str) -> str:
    return "".join(parts)


def interpolate(template: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    return template.format(*args, **keywords)


def as_json(obj: Any, options: dict[str, Any]) -> str:
    return json.dumps(obj, **options)


def is_plain_template(template: str) -> bool:
    return not _LOOKS_INTO_FIELD.search(template)


def field(state: State, obj: Any, convert: Any, spec: Any) -> Verdict | None:
    """One field of an f-string, or a call of `format`, `str`, `repr` or `ascii`."""
    if type(spec) is not str:
        return None
    if not spec and convert is not ascii and _is_shown_in_python(type(obj), convert):
        state.note_class(type(obj))
        return PLAIN  # its frame is watched, and C hands its string on as it is
    state.scalars.pin(spec)
    if type(obj) is str and not spec and convert in (None, str):
        return PLAIN
    if convert is None:
        return _follow(state, format, (obj, spec), can_fail=bool(spec))
    return _follow(state, converted, (obj, convert, spec))


def _is_shown_in_python(cls: Any, convert: Any) -> bool:
    """Each of `object`'s methods leaves the work to the next."""
    names = ("__format__", "__str__", "__repr__")[(None, str, repr).index(convert) :]
    methods = (getattr(cls, name) for name in names if getattr(cls, name) is not getattr(object, name))
    return not issubclass(cls, (torch.Tensor, type)) and type(next(methods, None)) is types.FunctionType


def builtin(state: State, function: Any, args: tuple[Any, ...]) -> Verdict | None:
    if function in CONVERSIONS and len(args) == 1:
        return field(state, args[0], function, "")
    if function is format and len(args) in (1, 2):
        return field(state, args[0], None, args[1] if args[1:] else "")
    return None


def json_dumps(state: State, args: tuple[Any, ...], options: dict[str, Any]) -> Verdict | None:
    if len(args) != 1 or not options.get("allow_nan", True):
        return None
    state.use(options)
    return _follow(state, as_json, (args[0], options))


def build_string(state: State, parts: list[Any]) -> Verdict | None:
    return _follow(state, concatenate, tuple(parts))


def binary(state: State, symbol: str, left: Any, right: Any) -> Verdict | None:
    if type(left) is not str:
        return None
    if symbol in ("+", "+=") and type(right) is str:
        return _follow(state, concatenate, (left, right))
    if symbol in ("%", "%="):
        state.scalars.pin(left)
        if isinstance(right, tuple):  # also a named one, as in its `repr`
            state.open(right)
            right = tuple(tuple.__iter__(right))
        return _follow(state, operator.mod, (left, right), can_fail=True)
    return None


def method(state: State, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict | None:
    """A method of `str`. The receiver is the first of `args`."""
    receiver, *rest = args
    if name == "format" and type(receiver) is str and is_plain_template(receiver):
        state.scalars.pin(receiver)
        return _follow(state, interpolate, (receiver, tuple(rest), kwargs), can_fail=True)
    if name in LAYOUT_METHODS and type(receiver) is str and not kwargs and not _varying(state, tuple(rest)):
        return _follow(state, getattr(str, name), args)
    if name != "join" or len(rest) != 1:
        return None
    if type(rest[0]) is types.GeneratorType and state.find(rest[0]) is None:
        return _join_generator(state, receiver, rest[0].gi_code)
    return _follow(state, str.join, args) if type(rest[0]) in (tuple, list) else None


def is_mapped(function: Any) -> bool:
    """Whether `map(function, items)` only turns each item into text."""
    is_format = type(function) is types.BuiltinFunctionType and function.__name__ == "format"
    return (is_format and type(function.__self__) is str) or any(function is each for each in CONVERSIONS)


def map_for_join(function: Callable[[Any], str], items: Iterable[Any]) -> Iterator[str]:
    """The tracer calls this in the place of `map`, whose calls it could not see."""
    return (function(item) for item in items)


def _join_generator(state: State, separator: str, code: types.CodeType) -> Verdict | None:
    if code.co_name != "<genexpr>":
        return None
    items: list[str] = []

    def take(frame: types.FrameType, item: Any) -> bool:
        """Keep what the generator yields. It ends by returning None."""
        if frame.f_code is code and item is not None:
            items.append(item)
        return frame.f_code is code and type(item) is str

    def finish(result: str) -> str:
        if not _varying(state, (separator, items)):
            state.use((separator, items))
            return result
        return _record(state, str.join, (separator, tuple(items)))(result)

    return Verdict(finish, swaps=True, consumes=True, takes=take)


def _varying(state: State, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Their tensors and followed values. None count if there is more than constants and plain containers."""
    if state.operators.custom_depth:  # each hit runs that code again
        return ()
    pending, seen, found = list(operands), set(), []
    while pending:
        obj = pending.pop()
        cls = type(obj)
        if (
            is_tensor(obj)
            or state.arrays.is_live(obj)
            or (cls in (*_WORST, list) and state.scalars.follows(obj))
        ):
            found.append(obj)
        elif cls in _CONTAINERS and (cls is tuple or id(obj) not in seen):
            seen.add(id(obj))
            state.open(obj)
            pending += [*obj, *obj.values()] if issubclass(cls, dict) else obj
        elif state.scalars.follows(obj) or not (cls in ATOMS or any(obj is each for each in CONVERSIONS)):
            return ()
    return tuple(found)


def _follow(state: State, function: Any, operands: tuple[Any, ...], can_fail: bool = False) -> Verdict | None:
    if not _varying(state, operands):
        return None
    finish = _record(state, function, operands, can_fail)
    return Verdict(finish, hides_frames=True, swaps=True)


def _record(
    state: State, function: Any, operands: tuple[Any, ...], can_fail: bool = False
) -> Callable[[str], str]:
    """Record a call that is about to run. Returns what has to get its result, and gives the one to use."""
    operators, scalars = state.operators, state.scalars
    is_number = function is format and type(operands[0]) is torch.Tensor and not operands[0].dim()
    snapshot = Snapshot(state, values_only=is_number)
    args = list(map(snapshot.operand, operands))
    varying = _varying(state, operands)
    if state.sizes.is_active:
        state.sizes.catch_up()
    operators.uninstall()  # printing a tensor runs operators
    may_fail = can_fail and _fails_for_some(state, function, operands)

    def finish(result: str) -> str:
        operators.install()
        value = Value()
        for node in (*snapshot.nodes, Node(function, tuple(args), results=value)):
            operators.emit(
                node.op, *node.args, result=node.results, may_fail=may_fail and node.results is value
            )
            state.sizes.covered.add(operators.nodes[-1])
            state.text_nodes.add(operators.nodes[-1])
        if not result:  # there is only one empty string, so it cannot be followed
            operators.emit(ir.expect, value, result, may_fail=True)
            return result
        copied = cpython.copy_of_str(result)
        scalars.follow_text(copied, value, varying)
        return copied

    return finish


def _fails_for_some(state: State, function: Any, operands: tuple[Any, ...]) -> bool:
    """Whether other values could make it raise, as NaN does for "%d". It then has to stay in its place."""

    def worst(obj: Any, depth: int) -> Any:
        if is_tensor(obj) and obj.numel() == 1:
            return _worst_tensor(obj)
        if isinstance(obj, (np.inexact, np.ndarray)):
            return obj * math.nan
        if type(obj) in _WORST and state.scalars.follows(obj):
            return _WORST[type(obj)]
        if type(obj) is dict and depth < MAX_DEPTH:
            return {key: worst(item, depth + 1) for key, item in obj.items()}
        return tuple(worst(item, depth + 1) for item in obj) if type(obj) is tuple else obj

    with signals.suppress(Exception):
        function(*worst(operands, 0))
        return False
    return True


def _worst_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.full_like(tensor, math.nan)
    return tensor if tensor.dtype is torch.bool else torch.full_like(tensor, torch.iinfo(tensor.dtype).max)


def move_out(state: State, epilogue: list[Node], returned: Any) -> None:
    """Move the text that the graph does not need to the start of the epilogue. Drop what nothing needs."""
    if not state.text_nodes:
        return
    for_graph: set[Value] = set()
    for_epilogue = set(ir.values_in((returned, *(node.args for node in epilogue))))
    kept, moved = [], []
    for node in reversed(state.operators.nodes):
        if node not in state.text_nodes or node.may_fail or node.results in for_graph:
            kept.append(node)
            for_graph.update(node.inputs)
        elif node.results in for_epilogue:
            moved.append(node)
            for_epilogue.update(node.inputs)
    state.operators.nodes[:] = kept[::-1]
    epilogue[:0] = reversed(moved)
