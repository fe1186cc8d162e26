"""Why an entry does not serve a call. This is the slow, plain reading of its assumptions."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch

from ..core import general, ir, object_guards, sizes
from ..core.constants import is_constant, show
from ..core.guards import EQUALS, SAME, TYPE, Guard, Place
from ..core.ir import Assumptions, Graph
from ..core.paths import Path
from ..core.sizes import Condition, Variable
from ..core.tensor_spec import TensorSpec
from ..host import signals
from ..trace.sizes import variation


@dataclasses.dataclass
class Mismatch:
    text: str
    guard: Guard | None = None  # on the object that differs
    found: Any = None  # the key of what the guard saw
    place: Place | None = None  # the line that made the entry depend on it
    is_size: bool = False  # only sizes, strides or an int differ, so that a general entry could serve both
    origin: str | None = None  # of the variable that this would take
    is_in_data: bool = False  # it showed only once the graph was running

    @property
    def difference(self) -> Hashable:
        """Equal for calls that differ in the same way, whichever entry they are compared with."""
        return (self.guard.path, self.found) if self.guard else self.text


def of_guard(guard: Guard, found: dict[Path, Any]) -> Mismatch | None:
    try:
        return None if guard.holds(found) else _describe(guard, found)
    except Exception as error:
        signals.pass_on(error)
        return Mismatch(f"{guard.path} cannot be read: {error!r}", guard, place=guard.place)


def _describe(guard: Guard, found: dict[Path, Any]) -> Mismatch:
    path, obj, before = guard.path, found[guard.path], guard.test.show(guard.expected)
    if guard.test is SAME:
        return Mismatch(f"{path} is no longer {before}", guard, place=guard.place)
    seen = guard.test.observe(obj)
    is_shown_by_value = seen is None or (guard.test is TYPE and is_constant(obj))
    now = show(obj) if is_shown_by_value else guard.test.show(seen)
    mismatch = Mismatch(f"{path} is {now}, was {before}", guard, guard.test.key(seen), guard.place)
    if guard.test is EQUALS and (changed := _changed_ints(path, guard.expected, obj)):
        mismatch.is_size, mismatch.origin = True, str(changed[0])
    elif guard.test is object_guards.TENSOR and _differs_in_sizes(seen, guard.expected):
        dims = [dim for dim, size in enumerate(seen.shape) if size > 1 and size != guard.expected.shape[dim]]
        mismatch.is_size, mismatch.origin = True, variation.size_origin(path, dims[0]) if dims else None
    return mismatch


def _changed_ints(path: Path, before: object, now: object) -> list[Path]:
    old = dict(variation.ints_in(path, before))
    return [at for at, number in variation.ints_in(path, now) if old.get(at, number) != number]


def _differs_in_sizes(seen: TensorSpec | None, expected: TensorSpec) -> bool:
    if seen is None or seen.type is torch.nn.Parameter:
        return False
    key = object_guards.GENERAL_TENSOR.key
    return key(seen) == key(expected)


def of_classes(assumptions: Assumptions) -> Mismatch | None:
    for check in assumptions.classes:
        if not check.holds():
            return Mismatch(f"the class attribute {check.cls.__qualname__}.{check.changed()} has changed")
    return None


def of_identities(assumptions: Assumptions, found: dict[Path, Any]) -> Mismatch | None:
    first_paths: dict[int, Path] = {}
    for path in assumptions.distinct:
        if (first := first_paths.setdefault(id(path.fetch(found)), path)) is not path:
            return Mismatch(f"{path} is the same object as {first}, was another")
    return None


def in_data(graph: Graph) -> Mismatch:
    """For a call that meets an entry's assumptions, but was abandoned."""
    nodes = [node for node in graph.nodes if node.unsure or node.op is ir.expect]
    places = {node.place for node in nodes}
    is_size = any(node.unsure or type(node.args[1]) is int for node in nodes)
    place = places.pop() if len(places) == 1 else None
    return Mismatch("a tensor's value led another way", place=place, is_size=is_size, is_in_data=True)


class SizeGuards:
    """The part of a general entry's assumptions that is about its variables."""

    def __init__(self, assumptions: Assumptions) -> None:
        self._paths, self._check = assumptions.sized, general.guard_check(assumptions)
        sized = set(self._paths.values())
        self._guards = {g.path: g for g in reversed(assumptions.guards) if g.path in sized}  # on their types

    def mismatch(self, found: dict[Path, Any]) -> Mismatch | None:
        for guard in self._guards.values():
            if (mismatch := of_guard(guard, found)) is not None:
                return mismatch
        objects = {value: found[path] for value, path in self._paths.items()}
        values: dict[Variable, int] = {}
        failure = self._check.failure(objects, values)
        if failure is None:
            return None
        if isinstance(failure, Condition):
            return self._of_condition(failure, values, found)
        mismatch = self._about(self._paths[failure.value], found)
        path = self._paths[failure.value]
        origin = variation.size_origin if failure.kind == "size" else variation.stride_origin
        mismatch.origin = str(path) if failure.kind == "int" else origin(path, failure.dim)
        expected = next(size for field, size in self._check.expected if field is failure)
        mismatch.text = f"{mismatch.origin} is {failure.read(objects[failure.value])}, was {expected}"
        if sizes.is_symbolic(expected):
            mismatch.text += f", and {_show_values(expected, values)}"
        return mismatch

    def _of_condition(
        self, condition: Condition, values: dict[Variable, int], found: dict[Path, Any]
    ) -> Mismatch:
        field = dict(self._check.definitions)[sizes.variables_in(condition.size)[0]]
        mismatch = self._about(self._paths[field.value], found)
        mismatch.text = f"{condition} does not hold: {_show_values(condition.size, values)}"
        mismatch.place = condition.place or mismatch.place
        return mismatch

    def _about(self, path: Path, found: dict[Path, Any]) -> Mismatch:
        guard, exact = self._guards[path], object_guards.describe(found[path], path)
        return Mismatch("", guard, exact.key, guard.place, is_size=True)


def _show_values(size: int, values: dict[Variable, int]) -> str:
    return " and ".join(f"{v} = {v.origin} is {values[v]}" for v in sizes.variables_in(size))
