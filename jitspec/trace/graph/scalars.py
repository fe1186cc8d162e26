"""Python values that may differ between calls: varying floats, and what `.item()` and the like return.

Each is followed by its identity. While it is only moved about, computed with or returned, the trace
serves every value. Any other use *pins* it to the value that it has now.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ...core import ir
from ...core.ir import Value
from ...core.paths import Path
from ...host import cpython
from ..refusal import Refusal
from .operators import Operators


class Followed(NamedTuple):
    obj: Any  # held so that its id stays taken
    value: Value
    roots: tuple[Path, ...] | None  # the inputs that it derives from, or None if it came from a tensor


class Scalars:
    def __init__(self, operators: Operators, pin_input: Callable[[Path], None]) -> None:
        self._operators, self._pin_input = operators, pin_input
        self._followed: dict[int, Followed] = {}
        self._inputs: dict[int, Path] = {}
        self._constants: set[int] = set()
        self._has_unshared_ints = False

    def __bool__(self) -> bool:
        return bool(self._followed)

    def value(self, obj: Any) -> Value | None:
        followed = self._followed.get(id(obj))
        return followed.value if followed else None

    def input_path(self, number: float) -> Path | None:
        """Where a followed float came from, if it is an input as it stands."""
        return self._inputs.get(id(number)) if id(number) in self._followed else None

    def objects(self) -> dict[Value, Any]:
        return {followed.value: followed.obj for followed in self._followed.values()}

    def follow_input(self, number: float, value: Value, path: Path) -> None:
        self._followed[id(number)] = Followed(number, value, (path,))
        self._inputs[id(number)] = path

    def follow(self, obj: Any, value: Value, operands: tuple[Any, ...] = ()) -> None:
        """Follow a result that was read from a tensor or computed from `operands`."""
        if type(obj) not in (float, int, list, np.ndarray):  # a bool: one entry for each outcome
            self._operators.emit(ir.expect, value, obj, may_fail=True)
            return
        value.is_float = type(obj) is float
        self._has_unshared_ints |= cpython.is_small_int(obj)
        parents = [self._followed[id(x)].roots for x in operands if id(x) in self._followed]
        from_inputs = parents and None not in parents
        roots = (
            tuple(dict.fromkeys(path for paths in parents for path in paths or ())) if from_inputs else None
        )
        self._followed[id(obj)] = Followed(obj, value, roots)

    def pin(self, obj: Any) -> None:
        followed = self._followed.pop(id(obj), None)
        if followed is None:
            return
        if type(obj) is np.ndarray:
            raise Refusal(
                "it computes with an array that came from Tensor.numpy()",
                "Call .numpy() last, on a value that is only returned.",
            )
        self._constants.add(id(obj))
        if followed.roots is None:
            self._operators.emit(ir.expect, followed.value, copy.deepcopy(obj), may_fail=True)
        for path in followed.roots or ():
            self._pin_input(path)

    def pin_all(self, constant: Any) -> None:
        """A followed float that is also part of a constant, as one file's literals are, is ambiguous."""
        if type(constant) is float:
            self.pin(constant)
            self._constants.add(id(constant))
        elif type(constant) in (tuple, frozenset):
            for item in constant:
                self.pin_all(item)

    def share_ints(self, result: Any, written: Iterable[Any]) -> Any:
        """A small int is followed as an object of its own. Give the caller CPython's, as eager would."""
        if not self._has_unshared_ints:
            return result
        seen: set[int] = set()
        for obj in written:
            _share_ints(obj, seen)
        return _share_ints(result, seen)

    def is_new(self, number: float) -> bool:
        return id(number) not in self._followed and id(number) not in self._constants


def _share_ints(obj: Any, seen: set[int]) -> Any:
    if type(obj) is tuple:
        items = tuple(_share_ints(item, seen) for item in obj)
        return obj if all(map(operator.is_, items, obj)) else items
    if type(obj) in (list, dict) and id(obj) not in seen:
        seen.add(id(obj))
        for key, item in list(obj.items() if type(obj) is dict else enumerate(obj)):
            if (shared := _share_ints(item, seen)) is not item:
                obj[key] = shared
    return cpython.shared_int(obj)
