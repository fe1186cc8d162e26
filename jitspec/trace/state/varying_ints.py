"""Ints in the arguments and in outside objects that differ between calls.

They are followed by identity, but CPython has one object for each small int. So the call gets a copy: in its
arguments, or from the instruction that loads the int. Any other way of getting at one pins it.
"""

from __future__ import annotations

import collections
from typing import Any

from ...core.constants import MISSING
from ...core.ir import Value
from ...core.paths import ARGS, KWARGS, Path
from ..sizes.table import SizeTable
from ..verdict import PLAIN, Verdict
from .scalars import Scalars


class VaryingInts:
    def __init__(self, table: SizeTable, scalars: Scalars) -> None:
        self._table, self._scalars = table, scalars
        self.sizes: dict[Path, int] = {}
        self._by_container: dict[Path | None, list[int]] = collections.defaultdict(list)
        # What the running instruction has read, if it is one that can hand the call a copy.
        self._loaded: list[tuple[int, int]] | None = None

    def add(self, number: int, path: Path, value: Value) -> None:
        size = self._table.new_variable(number, None, str(path))
        self.sizes[path] = self._table.integers[value] = size
        self._by_container[path.parent].append(size)

    def read(self, number: int, path: Path) -> None:
        if self._loaded is None:
            self._table.pin(self.sizes[path])
        else:
            self._loaded.append((number, self.sizes[path]))

    def pin_items(self, container: Path) -> None:
        if container in self._by_container:
            self._table.pin(self._by_container[container])

    def start_load(self) -> None:
        self._loaded = []

    def forget_load(self) -> None:
        """What was read since `start_load` does not reach the call."""
        self._loaded = None

    def finish_load(self) -> Verdict:
        """The verdict on an instruction whose result is what was read since `start_load`."""
        loaded, self._loaded = self._loaded, None
        if not loaded:
            return PLAIN

        def swap(result: Any) -> Any:
            (number, size), *others = loaded
            if result is number and not others:
                return self._scalars.follow_size(number, size)
            self._table.pin([size for _, size in loaded])
            return result

        return Verdict(swap, swaps=True)

    def in_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments, with copies of the ints that they hold directly or in plain tuples."""
        if not self.sizes:
            return args, kwargs
        named = {key: self._copy(item, KWARGS.then(dict.get, key, MISSING)) for key, item in kwargs.items()}
        return tuple(self._copy(item, _item(ARGS, i)) for i, item in enumerate(args)), named

    def _copy(self, obj: Any, path: Path) -> Any:
        if type(obj) is int and path in self.sizes:
            return self._scalars.follow_size(obj, self.sizes[path])
        if type(obj) is not tuple:
            return obj
        items = tuple(self._copy(item, _item(path, i)) for i, item in enumerate(obj))
        if all(new is old for new, old in zip(items, obj, strict=True)):
            return obj
        return self._scalars.stand_in(items, obj)


def _item(container: Path, index: int) -> Path:
    return container.then(tuple.__getitem__, index)
