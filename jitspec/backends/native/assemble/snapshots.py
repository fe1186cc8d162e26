"""Finds the guards that a snapshot can stand for, and the words of memory that their outcome depends on.

Most guards look at modules, functions and their dicts, which stay as they are from call to call. A dict's
version covers all its items, so a few words tell that such guards would pass again.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ....core import object_guards, paths
from ....core.guards import EQUALS, IS, KEYS, LENGTH, SAME, TYPE, Guard
from ....core.ir import Assumptions
from ....core.paths import Path
from ....core.tensor_spec import TensorSpec
from ....host import cpython, torch_layout

SIZED = (tuple, list, dict)  # these keep their length at the same offset
# Even as arguments, objects of these classes are most often the same ones as in the last call.
_LASTING = (torch.nn.Module, torch.optim.Optimizer, types.FunctionType, types.ModuleType)


class Word(NamedTuple):
    """At an offset into the object at a path, or into the struct that it points to at `through`."""

    owner: Path
    through: int
    offset: int


def _within(owner: Path, *offsets: int) -> list[Word]:
    return [Word(owner, 0, offset) for offset in offsets]


def _behind(owner: Path, through: int, *offsets: int) -> list[Word]:
    return [*_within(owner, through), *(Word(owner, through, offset) for offset in offsets)]


def field_offset(path: Path) -> int | None:
    return cpython.field_offset(*path.extra) if path.getter is paths.read_field else None


class Plan:
    """Sorts guards into stages, of which every second one can have a snapshot.

    A guard never comes before those on the objects that lead to its own. `written` has what the call changes.
    """

    def __init__(self, assumptions: Assumptions, written: Iterable[Path]) -> None:
        self._grad = assumptions.grad
        self._classes = {guard.path: guard.expected for guard in assumptions.guards if guard.test is TYPE}
        self._lasting = {guard.path for guard in assumptions.guards if guard.test is IS}
        self._lasting |= {path for path, cls in self._classes.items() if issubclass(cls, _LASTING)}
        constant = {guard.path for guard in assumptions.guards if guard.test is EQUALS}
        numbers = [
            path for path, cls in self._classes.items() if cls in (int, float) and path not in constant
        ]
        self._changing = {*written, *(path.parent for path in numbers)}
        # The words that decide each fetch and each guard. What is not in here has to run on every call.
        self.words: dict[Path | Guard, list[Word]] = {}
        self._stage: dict[Path, int] = {}  # after which each path has been fetched and checked
        self.stages: dict[int, list[Guard]] = collections.defaultdict(list)
        for guard in assumptions.guards:
            self._place(guard)

    def _place(self, guard: Guard) -> None:
        for path in guard.paths:
            for step in path.lineage(self._stage):
                self._place_fetch(step)
        if guard.path in self.words and (words := self._guard_words(guard)) is not None:
            self.words[guard] = words
        stage = self._first_stage(guard, max(self._stage[path] for path in guard.paths))
        self._stage[guard.path] = stage
        self.stages[stage].append(guard)

    def _first_stage(self, item: Path | Guard, earliest: int) -> int:
        return earliest if earliest % 2 == (item in self.words) else earliest + 1

    def _place_fetch(self, path: Path) -> None:
        if cpython.DICT_VERSION is not None and (words := self._fetch_words(path)) is not None:
            self.words[path] = words
            self._lasting.add(path)
        if path.getter is paths.call_again:  # it may run the user's code, so it keeps its turn
            earliest = max(self.stages, default=0)
        else:
            earliest = 0 if path.parent is None else self._stage[path.parent]
        self._stage[path] = self._first_stage(path, earliest)

    def _fetch_words(self, path: Path) -> list[Word] | None:
        parent, getter = path.parent, path.getter
        if parent is None:
            return [] if getter is paths.itself else None
        if parent not in self._lasting or parent in self._changing or _is_script_namespace(parent):
            return None
        if getter is dict.get:
            return _within(parent, cpython.DICT_VERSION or 0)
        if getter is tuple.__getitem__:
            return _within(parent, cpython.SIZE, cpython.TUPLE_ITEMS + cpython.WORD * path.extra[0])
        if getter is list.__getitem__:
            return _within(parent, cpython.SIZE) + _behind(
                parent, cpython.LIST_ITEMS, cpython.WORD * path.extra[0]
            )
        if getter is paths.instance_dict and parent in self._classes:
            offset = cpython.dict_offset(self._classes[parent])
            return None if offset is None else _within(parent, cpython.TYPE, offset)
        offset = field_offset(path)
        return None if offset is None else _within(parent, offset)

    def _guard_words(self, guard: Guard) -> list[Word] | None:
        """Which object it is follows from the words of its fetch."""
        path, test, expected = guard.path, guard.test, guard.expected
        cls = self._classes.get(path, object)
        # An object that is known only by its address may have been replaced by another there.
        is_held = path.getter is dict.get or path.getter is paths.itself
        if test is IS or (test is EQUALS and is_held):
            return []
        if test is EQUALS and type(expected) not in (int, str, float):
            return []  # unless Python is asked, it is the very object that the entry holds
        if test is SAME:
            return [] if expected in self.words else None
        if test is TYPE:
            is_fixed = is_held and expected in (*SIZED, collections.OrderedDict)
            return [] if is_fixed else _within(path, cpython.TYPE)
        if test is LENGTH and issubclass(cls, SIZED):
            return _within(path, cpython.SIZE)
        if test is KEYS and cls is dict and expected:
            return _within(path, cpython.DICT_VERSION or 0)
        if test is object_guards.TENSOR and not self._grad:  # a view asks its base for `requires_grad`
            return _tensor_words(path, expected)
        return None


def _tensor_words(path: Path, spec: TensorSpec) -> list[Word] | None:
    rank = len(spec.shape)
    if not spec.is_plain or spec.device.type != "cpu" or rank > torch_layout.INLINE_RANK:
        return None
    at = torch_layout.layout()
    sizes = [at.rank + cpython.WORD * (1 + dim) for dim in range(rank)]
    strides = [size + cpython.WORD * torch_layout.INLINE_RANK for size in sizes]
    return _within(path, cpython.TYPE) + _behind(path, at.impl, at.keys, at.dtype, at.rank, *sizes, *strides)


def _is_script_namespace(path: Path) -> bool:
    """A loop at the top level of a script or a notebook changes its globals at every turn."""
    held = path.extra[0] if path.getter is paths.itself else None
    return type(held) is dict and type(name := held.get("__name__")) is str and name == "__main__"
