"""Ints in the arguments and in outside objects that differ between calls.

They are followed by identity, but CPython has one object for each small int. So the call gets a copy: in its
arguments, or from the instruction that loads the int. A tuple that holds such ints is copied with them. Any
other way of getting at one pins it.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch

from ...core.constants import MISSING
from ...core.ir import Value
from ...core.paths import ARGS, KWARGS, Path
from ...host import cpython
from ..sizes.table import SizeTable
from ..verdict import PLAIN, Verdict
from .scalars import Scalars


class VaryingInts:
    def __init__(self, table: SizeTable, scalars: Scalars) -> None:
        self._table, self._scalars = table, scalars
        self.sizes: dict[Path, int] = {}
        self.copied_from: dict[int, Path] = {}  # by the id of a tuple's copy
        # By a container's path, the ints that it holds, directly or in tuples.
        self._held: dict[Path, list[int]] = collections.defaultdict(list)
        # What the running instruction has read, if it is one that can hand the call a copy.
        self._loaded: list[tuple[Any, Path]] | None = None

    def add(self, number: int, path: Path, value: Value) -> None:
        size = self._table.new_variable(number, None, str(path))
        self.sizes[path] = self._table.integers[value] = size
        while path.parent is not None:
            self._held[path.parent].append(size)
            if path.getter is not tuple.__getitem__:
                break
            path = path.parent

    def may_be_in(self, obj: Any) -> bool:
        """Whether each read of this object has to be reported, and not only the first."""
        return bool(self.sizes) and issubclass(type(obj), (int, tuple))

    def read(self, obj: Any, path: Path) -> None:
        """The call reads an int or a tuple, which may have nothing that varies."""
        if path not in self.sizes and path not in self._held:
            return
        if self._loaded is None:
            self._pin(path)
        else:
            self._loaded.append((obj, path))

    def _pin(self, path: Path) -> None:
        self._table.pin(self.sizes[path] if path in self.sizes else self._held[path])

    def pin(self, path: Path) -> None:
        """Whatever varies in the int or the tuple at a path."""
        if path in self.sizes or path in self._held:
            self._pin(path)

    def holds(self, container: Path) -> bool:
        return container in self._held

    def pin_items(self, container: Path) -> None:
        if container in self._held:
            self._pin(container)

    def unseen(self, read: Callable[[], None]) -> None:
        """Run `read`, whose findings do not reach the call."""
        loaded, self._loaded = self._loaded, []
        read()
        self._loaded = loaded

    def start_load(self) -> None:
        self._loaded = []

    def finish_load(self) -> Verdict:
        """The verdict on an instruction whose result is what was read since `start_load`."""
        loaded, self._loaded = self._loaded, None
        if not loaded:
            return PLAIN

        def swap(result: Any) -> Any:
            (obj, path), *others = loaded
            if result is obj and not others:
                return self._copy(obj, path)
            for _, path in loaded:
                self._pin(path)
            return result

        return Verdict(swap, swaps=True)

    def in_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if not self.sizes:
            return args, kwargs
        named = {key: self._copy(item, KWARGS.then(dict.get, key, MISSING)) for key, item in kwargs.items()}
        return self._copy(args, ARGS), named

    def _copy(self, obj: Any, path: Path) -> Any:
        if path in self.sizes:
            return self._scalars.follow_size(obj, self.sizes[path])
        if path not in self._held or not isinstance(obj, tuple):
            return obj
        cls = type(obj)
        items = [
            self._copy(item, path.then(tuple.__getitem__, i)) for i, item in enumerate(tuple.__iter__(obj))
        ]
        is_named = cls is not tuple and cpython.c_base(cls) is tuple and not cls.__dictoffset__
        if not (is_named or cls is tuple or cls is torch.Size):
            self._pin(path)
            return obj
        copied = self._scalars.stand_in(tuple.__new__(cls, items) if is_named else cls(items), obj)
        self.copied_from[id(copied)] = path
        return copied
