"""`ArgumentSpec`, the cache's key: what a call's arguments look like, without their data."""

from __future__ import annotations

import itertools
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from . import constants, guards, paths, trees
from .constants import MAX_DEPTH, MISSING
from .guards import EQUALS, IS, KEYS, LENGTH, SAME, TYPE, Guard
from .object_guards import (
    ARRAY,
    MAX_SIZE,
    TENSOR,
    Children,
    SpecError,
    attribute_path,
    contents,
    describe,
    slot_owner,
)
from .paths import ARGS, KWARGS, Path
from .tensor_spec import TensorSpec

Key = tuple[Any, ...]  # a spec in flat form: see key.py


def field_names(cls: type, open_registered: bool = True) -> list[str]:
    """The attributes of a record that belong to the spec. Other objects have none.

    Records are dataclasses and classes registered with torch's pytree. A hit must run none of the user's
    code, so the latter are described by all that they store, and not by their flatten function.
    """
    kind = trees.kind_of(cls)
    if kind is trees.REGISTERED and trees.unregistered_kind_of(cls) is not trees.DATACLASS:
        return _stored_names(cls) if open_registered and not issubclass(cls, torch.nn.Module) else []
    return [] if kind is None else trees.field_names(cls)


def _stored_names(cls: type) -> list[str]:
    members = [
        name
        for base in cls.__mro__[:-1]  # `object` has none
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and slot_owner(cls, name) is base
    ]
    return [*members, "__dict__"] if cls.__dictoffset__ and "__dict__" not in members else members


def _field_path(obj: Any, path: Path, name: str) -> Path:
    return path.then(paths.instance_dict) if name == "__dict__" else attribute_path(obj, path, name)


def stored_value(obj: Any, name: str) -> Any:
    """A record's field, read without its attribute hooks. An unset one is `MISSING`."""
    if name == "__dict__":
        return paths.instance_dict(obj)
    if (owner := slot_owner(type(obj), name)) is not None:
        return paths.read_field(obj, owner, name)
    return dict.get(paths.instance_dict(obj), name, MISSING)


class ArgumentPart(NamedTuple):
    """One object in the arguments. `layout` guards its length or keys, if it is a container."""

    guard: Guard
    layout: Guard | None
    obj: Any


def flatten(args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str] = ()) -> list[ArgumentPart]:
    """Every object in a call's arguments, parents first. `names` label the positional ones.

    A registered class may store more than it would flatten, such as a link to its parent. If the arguments
    have no spec for that reason, such objects count by their type alone.
    """
    try:
        return _flatten(args, kwargs, names, open_registered=True)
    except SpecError:
        return _flatten(args, kwargs, names, open_registered=False)


def _flatten(
    args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str], open_registered: bool
) -> list[ArgumentPart]:
    parts: list[ArgumentPart] = []
    ancestors: list[int] = []
    pending: list[tuple[Path, Any, int]] = [(KWARGS, kwargs, 0), (ARGS, args, 0)]
    while pending:
        path, obj, depth = pending.pop()
        del ancestors[depth:]
        guard, layout = describe(obj, path), None
        children: Children = []
        if guard.test is TYPE:
            if id(obj) in ancestors:
                raise SpecError(f"{path} contains itself")
            if depth > MAX_DEPTH + 1:
                raise SpecError(f"an argument is nested more than {MAX_DEPTH} levels deep")
            ancestors.append(id(obj))
            if (base := guards.container_base(obj)) is not None:
                layout, children = contents(obj, base, path)
            else:
                fields = field_names(type(obj), open_registered)
                children = [(_field_path(obj, path, name), stored_value(obj, name)) for name in fields]
        if path is ARGS:
            for (child, _), name in zip(children, names, strict=False):
                child.label = name
        parts.append(ArgumentPart(guard, layout, obj))
        pending += [(child, item, depth + 1) for child, item in reversed(children)]
        if len(parts) + len(pending) > MAX_SIZE:
            raise SpecError(f"the arguments hold more than {MAX_SIZE:,} objects")
    return parts


def _class_with_identity(guard: Guard) -> type | None:
    """The class of the argument that `guard` describes, unless it is a constant or a plain tuple."""
    if guard.test is TENSOR:
        return guard.expected.type
    if guard.test is ARRAY:
        return np.ndarray
    is_root = guard.path.parent is None
    return guard.expected if guard.test is TYPE and guard.expected is not tuple and not is_root else None


def tensor_item(tensor: TensorSpec) -> tuple[Any, ...]:
    """A tensor's item in the flat key.

    It lacks the trait, which would double the time to read it. Calls on tensors that have one run eagerly,
    and guards tell them from the others.
    """
    key = tensor.key()
    return key.type, key.shape, key.strides, key.dtype, key.device, key.requires_grad


def alias_item(position: int) -> tuple[str, int]:
    """The item in the flat key for an object that is also the one whose items begin at `position`."""
    return "same as", position


def _flat_key(checks: Sequence[Guard]) -> Key:
    items: list[Any] = []
    positions: dict[Path, int] = {}
    for guard in checks:
        positions.setdefault(guard.path, len(items))
        if guard.test is TENSOR:
            items.append(tensor_item(guard.expected))
        elif guard.test is SAME:
            items.append(alias_item(positions[guard.expected]))
        elif guard.test is IS:
            items.append(constants.constant_key(guard.expected))
        else:
            items.append(guard.expected if guard.test is TYPE else guard.key)
    return tuple(items)


class ArgumentSpec:
    """The nesting of a call's arguments, a `TensorSpec` per tensor, each other leaf, and which are aliases.

    Numbers, strings and other constants are kept by value, and any other object by its type.
    `guards` says this in the form that a hit checks, and `key` in the form that the cache looks up.
    """

    __slots__ = ("guards", "key")
    guards: tuple[Guard, ...]
    key: Key

    def __init__(self, checks: Iterable[Guard]) -> None:
        object.__setattr__(self, "guards", tuple(checks))
        object.__setattr__(self, "key", _flat_key(self.guards))

    @classmethod
    def of(cls, /, *args: Any, **kwargs: Any) -> ArgumentSpec:
        """Describe a call. Raises `ValueError` for cyclic arguments and those past the limits."""
        return cls.from_parts(flatten(args, kwargs))

    @classmethod
    def from_parts(cls, parts: Iterable[ArgumentPart]) -> ArgumentSpec:
        checks: list[Guard] = []
        first_paths: dict[int, Path] = {}  # by id
        for guard, layout, obj in parts:
            checks += [guard] if layout is None else [guard, layout]
            if _class_with_identity(guard) is not None:
                first = first_paths.setdefault(id(obj), guard.path)
                if first is not guard.path:
                    checks.append(Guard(guard.path, SAME, first))
        return cls(checks)

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(guard.expected for guard in self.guards if guard.test is TENSOR)

    @property
    def distinct(self) -> list[Path]:
        """The arguments that are different objects, where another call could pass one object for two."""
        aliases = {guard.path for guard in self.guards if guard.test is SAME}
        by_class: dict[type, list[Path]] = defaultdict(list)
        for guard in self.guards:
            if (cls := _class_with_identity(guard)) is not None and guard.path not in aliases:
                by_class[cls].append(guard.path)
        return [path for group in by_class.values() if len(group) > 1 for path in group]

    def diff(self, other: ArgumentSpec) -> list[str]:
        """One line for each difference, as in `args[1][0]: f32[8,32] -> f32[16,32]`."""
        theirs = other._by_path()
        lines = []
        for path, mine in self._by_path().items():
            for before, after in itertools.zip_longest(mine, theirs.get(path, mine)):
                if before != after:
                    lines.append(f"{path}: {_show(before)} -> {_show(after)}")
                    break
        return lines

    def rebuild(self, leaves: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments again, given their tensors and other non-constant leaves in order."""
        builder = _Builder(self._by_path(), iter(leaves))
        return builder.next_object(), builder.next_object()

    def _by_path(self) -> dict[Path, list[Guard]]:
        grouped: dict[Path, list[Guard]] = {}
        for guard in self.guards:
            grouped.setdefault(guard.path, []).append(guard)
        return grouped

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArgumentSpec) and self.guards == other.guards

    def __hash__(self) -> int:
        return hash(self.key)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("an ArgumentSpec is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return ArgumentSpec, (self.guards,)

    def __str__(self) -> str:
        return self.show({})

    def show(self, general: Mapping[Path, object]) -> str:
        """`general` has what to print for the arguments whose sizes or values are variables."""
        grouped = self._by_path()
        parents = {path.parent for path in grouped} | {ARGS, KWARGS}
        shown = []
        for path, group in grouped.items():
            if group[-1].test is SAME:
                shown.append(group[-1])
            elif path not in parents:
                shown.append(group[0])
        return ", ".join(f"{guard.path}: {general.get(guard.path, _show(guard))}" for guard in shown)

    def __repr__(self) -> str:
        return f"ArgumentSpec({self})"


def _show(guard: Guard | None) -> str:
    """None stands for the alias guard that one of two specs lacks."""
    return "an object of its own" if guard is None else guard.test.show(guard.expected)


class _Builder:
    """Makes arguments from the guards on each path, parents first."""

    def __init__(self, by_path: dict[Path, list[Guard]], leaves: Iterator[Any]) -> None:
        self._groups, self._leaves = iter(by_path.values()), leaves
        self._opened = {ancestor for path in by_path for ancestor in path.lineage()[:-1]}
        self._built: dict[Path, Any] = {}

    def next_object(self) -> Any:
        guard, *others = next(self._groups)
        by_test = {other.test: other.expected for other in others}
        if guard.test is IS or guard.test is EQUALS:
            obj = guard.expected
        elif LENGTH in by_test or KEYS in by_test:
            obj = self._container(guard.expected, by_test.get(KEYS) or range(by_test[LENGTH]))
        elif guard.path in self._opened:
            obj = self._record(guard.expected)
        else:
            obj = next(self._leaves)
        self._built[guard.path] = self._built[by_test[SAME]] if SAME in by_test else obj
        return self._built[guard.path]

    def _container(self, cls: Any, keys: Sequence[Any]) -> Any:
        if issubclass(cls, set):
            return cls(keys)
        children = [self.next_object() for _ in keys]
        if issubclass(cls, dict):
            mapping = cls.__new__(cls)  # a subclass's constructor may take anything
            base = OrderedDict if issubclass(cls, OrderedDict) else dict
            base.update(mapping, zip(keys, children, strict=True))
            return mapping
        kind = trees.unregistered_kind_of(cls)
        assert kind is not None
        return kind.build(cls, None, None, children)

    def _record(self, cls: type) -> Any:
        fields = {name: self.next_object() for name in field_names(cls)}
        stored = {name: value for name, value in fields.items() if value is not MISSING}
        return trees.DATACLASS.build(cls, tuple(stored), None, list(stored.values()))
