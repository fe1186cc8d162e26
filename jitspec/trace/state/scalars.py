"""Python values that may differ between calls: sizes, varying floats, what `.item()` returns, and their text.

Each is followed by its identity. While it is only moved about, computed with or returned, the trace
serves every value. Any other use *pins* it to the value that it has now.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core import constants, ir, sizes
from ...core.ir import Value
from ...core.paths import Path
from ...host import cpython
from ..refusal import Refusal
from ..sizes.table import SizeTable
from ..sizes.variation import MAX_VARYING_INT

MAX_ITEMS = 256  # of a list whose items are followed one by one, at a node each


class Followed(NamedTuple):
    obj: Any  # held so that its id stays taken
    value: Value
    roots: tuple[Path, ...] | None  # the inputs that it derives from, or None if it came from a tensor


class Scalars:
    def __init__(self, table: SizeTable, pin_input: Callable[[Path], None]) -> None:
        self._table, self._operators, self._pin_input = table, table.operators, pin_input
        self._sizes: dict[int, tuple[int, int]] = {}  # by id: an int, and the size that it stands for
        self._originals: dict[int, tuple[Any, Any]] = {}  # by id: a copy, and what eager would have instead
        self._followed: dict[int, Followed] = {}
        self._inputs: dict[int, Path] = {}
        self._constants: set[int] = set()
        self._has_unshared_ints = False
        self._made_of: dict[int, tuple[Any, ...]] = {}  # by the id of a string, if guards can pin all those

    def __bool__(self) -> bool:
        return bool(self._followed or self._sizes)

    @property
    def has_sizes(self) -> bool:
        return bool(self._sizes)

    def follows(self, obj: Any) -> bool:
        return id(obj) in self._followed or id(obj) in self._sizes

    def is_from_data(self, obj: Any) -> bool:
        """Whether it is followed, and came from a tensor, an array or a draw. No guard can pin it."""
        return id(obj) in self._followed and self._followed[id(obj)].roots is None

    def size(self, obj: Any) -> int | None:
        """The size that an int stands for."""
        return self._sizes[id(obj)][1] if id(obj) in self._sizes else None

    def follow_size(self, number: int, size: int) -> int:
        """A copy of the int that stands for the size. The call gets it in the place of the int."""
        assert number == sizes.hint(size)
        number = self.original(number)
        if not sizes.is_symbolic(size):
            return number
        copied = self.stand_in(cpython.copy_of_int(number), number)
        self._sizes[id(copied)] = copied, size
        return copied

    def follow_sizes(self, result: Any, general: Any) -> Any:
        """`follow_size` for an int, or for each in a tuple that has just been made."""
        if type(result) is int:
            return self.follow_size(result, general)
        return type(result)([self.follow_size(*pair) for pair in zip(result, general, strict=True)])

    def stand_in(self, copied: Any, original: Any) -> Any:
        self._originals[id(copied)] = copied, original
        return copied

    def original(self, obj: Any) -> Any:
        """The object that eager would have in the place of `obj`."""
        return self._originals[id(obj)][1] if id(obj) in self._originals else cpython.shared_int(obj)

    def value(self, obj: Any) -> Value | None:
        """What stands for a followed object in the graph. For a size, that is a new node."""
        if id(obj) in self._sizes:
            return self._table.as_int(self._sizes[id(obj)][1])
        followed = self._followed.get(id(obj))
        return followed.value if followed else None

    def is_from_inputs(self, obj: Any) -> bool:
        """Whether it follows from input floats alone, so that a guard could pin it."""
        return id(obj) in self._followed and self._followed[id(obj)].roots is not None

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
        if type(obj) not in (int, list, np.ndarray, *constants.INPUT_NUMBERS):  # a bool: an entry for each
            self._operators.emit(ir.expect, value, obj, may_fail=True)
            return
        value.is_float = type(obj) is float
        self._has_unshared_ints |= cpython.is_small_int(obj)
        parents = [self._followed[id(x)].roots for x in operands if id(x) in self._followed]
        from_inputs = parents and None not in parents and all(id(x) not in self._sizes for x in operands)
        roots = (
            tuple(dict.fromkeys(path for paths in parents for path in paths or ())) if from_inputs else None
        )
        self._followed[id(obj)] = Followed(obj, value, roots)

    def follow_text(self, text: str, value: Value, operands: tuple[Any, ...]) -> None:
        """Follow a string. `operands` are the tensors and followed values that it shows."""
        self._followed[id(text)] = Followed(text, value, None)
        if operands and all(
            id(x) in self._sizes or id(x) in self._made_of or self.is_from_inputs(x) for x in operands
        ):
            self._made_of[id(text)] = operands

    def follow_items(self, obj: Any) -> None:
        """Python is about to take items out of `obj`. If it came from `.tolist()`, follow those instead."""
        if type(obj) is not list or (followed := self._followed.get(id(obj))) is None:
            return
        if (
            self._operators.custom_depth
            or len(obj) > MAX_ITEMS
            or not set(map(type, obj)) <= {int, float, list}
        ):
            return
        del self._followed[id(obj)]
        if self._table.is_active:  # its length must not vary
            self._table.catch_up()
            makers = (node for node in reversed(self._operators.nodes) if followed.value in node.outputs)
            self._table.pin(next(makers).inputs)
        for index, item in enumerate(obj):
            obj[index] = cpython.copy_of_int(item) if type(item) is int else item
            value = self._operators.emit(operator.getitem, followed.value, index, result=Value())
            self.follow(obj[index], value)

    def follow_as_size(self, obj: Any, value: Value, operands: tuple[Any, ...] = ()) -> None:
        """`follow`, for the result of the latest node. Where sizes vary, an int becomes a variable.

        It does not inside a custom function, whose nodes are dropped: nothing would check a condition on it.
        """
        has_variables = self._table.is_active and not self._operators.custom_depth
        if has_variables and type(obj) is int and abs(obj) < MAX_VARYING_INT:
            self._has_unshared_ints = True
            self._sizes[id(obj)] = obj, self._table.define_integer(value, obj + 0)
        else:
            self.follow(obj, value, operands)

    def pin(self, obj: Any) -> None:
        if id(obj) in self._sizes:
            return self._table.pin(self._sizes.pop(id(obj))[1])
        followed = self._followed.pop(id(obj), None)
        if followed is None:
            return
        if type(obj) is np.ndarray:
            raise Refusal(
                "it uses a NumPy array in a way that the tracer does not follow",
                "Do that outside the jitted function, or with tensors.",
            )
        if id(obj) in self._made_of:  # as in `getattr(self, f"layer{index}")`, which may have many outcomes
            for operand in self._made_of.pop(id(obj)):
                self.pin(operand)
            return
        self._constants.add(id(obj))
        if followed.roots is None:
            self._operators.emit(ir.expect, followed.value, copy.deepcopy(obj), may_fail=True)
        for path in followed.roots or ():
            self._pin_input(path)

    def pin_all(self, constant: Any) -> None:
        """A followed float that is also part of a constant, as one file's literals are, is ambiguous."""
        if type(constant) in constants.INPUT_NUMBERS:
            self.pin(constant)
            self._constants.add(id(constant))
        elif type(constant) in (tuple, frozenset):
            for item in constant:
                self.pin_all(item)
        elif type(constant) is slice:  # a constant of the code from Python 3.14
            self.pin_all((constant.start, constant.stop, constant.step))

    def share_ints(self, result: Any, written: Iterable[Any]) -> Any:
        """An int is followed as an object of its own. Give the caller the one that eager would."""
        if not (self._has_unshared_ints or self._originals):
            return result
        seen: set[int] = set()
        for obj in written:
            self._shared(obj, seen)
        return self._shared(result, seen)

    def is_new(self, number: float) -> bool:
        return id(number) not in self._followed and id(number) not in self._constants

    def _shared(self, obj: Any, seen: set[int]) -> Any:
        obj = self.original(obj)
        if type(obj) in (tuple, torch.Size):
            items = tuple(self._shared(item, seen) for item in obj)
            return obj if all(map(operator.is_, items, obj)) else type(obj)(items)
        if type(obj) in (list, dict) and id(obj) not in seen:
            seen.add(id(obj))
            for key, item in list(obj.items() if type(obj) is dict else enumerate(obj)):
                if (shared := self._shared(item, seen)) is not item:
                    obj[key] = shared
        return obj
