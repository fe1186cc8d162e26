"""Why an entry does not serve a call. This is the slow, plain reading of its assumptions."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..core import general, ir, object_guards, sizes
from ..core.constants import is_constant, show
from ..core.guards import EQUALS, IS, SAME, TYPE, Guard, Place
from ..core.ir import Assumptions, Graph
from ..core.paths import ARGS, KWARGS, Path
from ..core.sizes import Condition, Variable
from ..core.tensor_spec import TensorSpec
from ..host import signals
from ..trace import short_place
from ..trace.sizes import variation

MAX_PLACES = 4  # in a message
Found = dict[Path, Any]  # the objects that have been fetched


@dataclasses.dataclass
class Mismatch:
    text: str
    guard: Guard | None = None  # on the object that differs
    found: Any = None  # the key of what the guard saw
    place: Place | None = None  # the line that made the entry depend on it
    depth: int = 0  # how many checks come before the one that failed
    is_size: bool = False  # only sizes, strides or an int differ, so that a general entry could serve both
    origin: str | None = None  # of the variable that this would take
    is_in_data: bool = False  # it showed only once the graph was running
    had_data_variables: bool = False  # so making sizes from data variables has not been enough

    @property
    def difference(self) -> Hashable:
        """Equal for calls that differ in the same way, whichever entry they are compared with.

        It is None if the way is not known: a hit stops at the first value that differs.
        """
        if self.is_in_data:
            return None
        return (self.guard.path, self.found) if self.guard else self.text


HOT_SIZE = Mismatch("its sizes are so common that code of their own pays")


class Checker:
    """Compares calls with the assumptions of one entry."""

    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions = assumptions
        self.size_check = general.guard_check(assumptions)
        sized = set(assumptions.sized.values())
        # Each object with variables has a guard on its type, which makes it safe to read its sizes.
        self._type_guards = {
            g.path: g for g in reversed(assumptions.guards if sized else ()) if g.path in sized
        }
        self._suspect: int | None = None  # the position of the check that failed last
        self.checks_made = 0

    def any_mismatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mismatch | None:
        """An assumption that a call breaks. It is mostly the same one as last time, so start there."""
        suspect = self._suspect
        mismatch = None if suspect is None else self._check(suspect, {ARGS: args, KWARGS: kwargs})
        return mismatch or self.first_mismatch(args, kwargs)

    def first_mismatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mismatch | None:
        found, assumptions = {ARGS: args, KWARGS: kwargs}, self._assumptions
        for position in range(len(assumptions.guards) + 1):
            if (mismatch := self._check(position, found)) is not None:
                self._suspect = position
                return mismatch
        mismatch = _check_classes(assumptions) or _check_identities(assumptions, found)
        return mismatch and dataclasses.replace(mismatch, depth=len(assumptions.guards) + 1)

    def values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Variable, int] | None:
        """What the variables are in a call, unless its sizes break a condition."""
        values: dict[Variable, int] = {}
        return None if self._check_sizes({ARGS: args, KWARGS: kwargs}, values) else values

    def _check(self, position: int, found: Found) -> Mismatch | None:
        """The guard at a position, or the sizes, which come after the last."""
        guards = self._assumptions.guards
        self.checks_made += 1
        is_guard = position < len(guards)
        mismatch = _check_guard(guards[position], found) if is_guard else self._check_sizes(found, {})
        if mismatch is not None:
            mismatch.depth = position
        return mismatch

    def _check_sizes(self, found: Found, values: dict[Variable, int]) -> Mismatch | None:
        for guard in self._type_guards.values():
            if (mismatch := _check_guard(guard, found)) is not None:
                return mismatch
        paths, check = self._assumptions.sized, self.size_check
        objects = {value: found[path] for value, path in paths.items()}
        failure = check.failure(objects, values)
        if failure is None:
            return None
        if isinstance(failure, Condition):
            field = dict(check.definitions)[sizes.variables_in(failure.size)[0]]
            text, origin = f"{failure} does not hold, since {_show_values(failure.size, values)}", None
        else:
            field, origin = failure, _origin(paths[failure.value], failure)
            expected = next(size for other, size in check.expected if other is field)
            text = f"{origin} is {field.read(objects[field.value])}, was {expected}"
            if sizes.is_symbolic(expected):
                text += f", and {_show_values(expected, values)}"
        guard = self._type_guards[paths[field.value]]
        place = (isinstance(failure, Condition) and failure.place) or guard.place
        seen = object_guards.describe(objects[field.value], guard.path).key
        return Mismatch(text, guard, seen, place, is_size=True, origin=origin)


def _origin(path: Path, field: general.Field) -> str:
    if field.kind == "int":
        return str(path)
    return (variation.size_origin if field.kind == "size" else variation.stride_origin)(path, field.dim)


def _show_values(size: int, values: dict[Variable, int]) -> str:
    return " and ".join(f"{v} = {v.origin} is {values[v]}" for v in sizes.variables_in(size))


def _check_guard(guard: Guard, found: Found) -> Mismatch | None:
    try:
        return None if guard.holds(found) else _describe(guard, found)
    except Exception as error:
        signals.pass_on(error)
        return Mismatch(f"{guard.path} cannot be read: {error!r}", guard, place=guard.place)


def _describe(guard: Guard, found: Found) -> Mismatch:
    path, obj, before = guard.path, found[guard.path], guard.test.show(guard.expected)
    if guard.test is SAME:
        return Mismatch(f"{path} is no longer {before}", guard, place=guard.place)
    seen = guard.test.observe(obj)
    is_shown_by_value = seen is None or (guard.test is TYPE and is_constant(obj))
    now = show(obj) if is_shown_by_value else guard.test.show(seen)
    mismatch = Mismatch(f"{path} is {now}, was {before}", guard, guard.test.key(seen), guard.place)
    if guard.test is IS and guard.expected is None and not is_constant(obj):
        mismatch.found = type(obj)  # one entry serves them all, though a gradient is a new object each time
    elif guard.test is EQUALS and (changed := _changed_ints(path, guard.expected, obj)):
        mismatch.is_size, mismatch.origin = True, str(changed[0])
    elif guard.test is object_guards.TENSOR and _differs_in_sizes(seen, guard.expected):
        mismatch.is_size, mismatch.origin = True, _changed_size(path, guard.expected.shape, seen.shape)
    elif guard.test in (object_guards.ARRAY, object_guards.GENERAL_ARRAY) and seen is not None:
        (dtype, shape, _), (old_dtype, old_shape, _) = seen, guard.expected
        if dtype == old_dtype and len(shape) == len(old_shape) and shape != old_shape:
            mismatch.is_size, mismatch.origin = True, _changed_size(path, old_shape, shape)
    return mismatch


def _changed_size(path: Path, before: Sequence[int], now: Sequence[int]) -> str | None:
    dims = [dim for dim, size in enumerate(now) if size > 1 and size != before[dim]]
    return variation.size_origin(path, dims[0]) if dims else None


def _changed_ints(path: Path, before: object, now: object) -> list[Path]:
    old = dict(variation.ints_in(path, before))
    return [at for at, number in variation.ints_in(path, now) if old.get(at, number) != number]


def _differs_in_sizes(seen: TensorSpec | None, expected: TensorSpec) -> bool:
    if seen is None or seen.type is torch.nn.Parameter:
        return False
    key = object_guards.GENERAL_TENSOR.key
    return key(seen) == key(expected)


def _check_classes(assumptions: Assumptions) -> Mismatch | None:
    for check in assumptions.classes:
        if not check.holds():
            return Mismatch(f"the class attribute {check.cls.__qualname__}.{check.changed()} has changed")
    return None


def _check_identities(assumptions: Assumptions, found: Found) -> Mismatch | None:
    first_paths: dict[int, Path] = {}
    for path in assumptions.distinct:
        if (first := first_paths.setdefault(id(path.fetch(found)), path)) is not path:
            return Mismatch(f"{path} is the same object as {first}, was another")
    return None


def in_data(graph: Graph, variables: Sequence[Variable]) -> Mismatch:
    """For a call that meets an entry's assumptions, but was abandoned. Which check failed is not known."""
    nodes = [node for node in graph.nodes if node.unsure or node.op is ir.expect]
    places = list(dict.fromkeys(node.place for node in nodes if node.place))
    is_size = any(node.unsure or type(node.args[1]) is int for node in nodes)
    text = "a branch on a tensor's value, or on a float that varies, went another way"
    if is_size:
        text = "a size, an int or a branch that depends on data came out differently"
    if len(places) > 1:
        rest = ", ..." if len(places) > MAX_PLACES else ""
        text += f" (at one of {', '.join(map(short_place, places[:MAX_PLACES]))}{rest})"
    mismatch = Mismatch(text, place=places[0] if len(places) == 1 else None, is_size=is_size, is_in_data=True)
    mismatch.had_data_variables = any(variable.from_data for variable in variables)
    return mismatch
