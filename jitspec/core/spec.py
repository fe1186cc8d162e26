"""The cache key: what a call's arguments look like, without their data."""

from __future__ import annotations

import dataclasses
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..host import torch_private
from . import constants, guards, paths
from .constants import MAX_DEPTH, MISSING
from .guards import EQUALS, IS, KEYS, LENGTH, TYPE, Guard, define_test
from .paths import ARGS, KWARGS, Path
from .tensor_spec import TensorSpec, is_tensor

MAX_SIZE = 100_000


class SpecError(ValueError):
    """The arguments are cyclic, too deep or too many to serve as a key."""


def _array_key(array: Any) -> Any:
    return (array.dtype.str, array.shape, array.strides) if type(array) is np.ndarray else None


def _observe_tensor(obj: Any) -> TensorSpec | None:
    return TensorSpec.of(obj) if is_tensor(obj) else None


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        return Geometry(tensor.shape, tensor.stride())

    def order_key(self) -> tuple[int, ...]:
        """Equal for tensors whose views agree in memory format: strides beyond the data count as one."""
        pairs = zip(self.shape, self.strides, strict=True)
        outermost = max((size * stride for size, stride in pairs if size != 1), default=2)
        return tuple([min(stride, outermost) for stride in self.strides])

    def __str__(self) -> str:
        return f"strided {self.strides}"


TENSOR = define_test("TENSOR", _observe_tensor, lambda spec: spec and spec.key(), str)
# These follow `TENSOR` where a call depends on the strides that it leaves free.
STRIDES = define_test("STRIDES", Geometry.of, paths.itself, str)
STRIDE_ORDER = define_test("STRIDE_ORDER", Geometry.of, Geometry.order_key, str)
ARRAY = define_test(
    "ARRAY", _array_key, paths.itself, lambda key: f"an array {np.dtype(key[0])}{list(key[1])}"
)


def describe(obj: Any, path: Path, place: guards.Place | None = None) -> Guard:
    """The guard for one object, leaving aside what it contains."""
    cls = type(obj)
    if is_tensor(obj):
        test = TENSOR
    elif constants.is_singleton(obj):
        test = IS
    elif cls is not tuple and constants.is_constant(obj):
        test = EQUALS
    else:
        test = ARRAY if cls is np.ndarray else TYPE
    return Guard(path, test, test.observe(obj), place)


def item_path(parent: Path, base: Any, key: Any) -> Path:
    if not issubclass(base, dict):
        return Path(base.__getitem__, parent, (key,), f"{{}}[{key}]")
    if parent.getter in (paths.instance_dict, paths.thread_dict):
        label = f"{{}}.{key}"
    elif type(key) is not str:
        label = f"{{}}[{constants.show(key)}]"
    elif key.isidentifier() and (parent is KWARGS or not parent.label):
        label = key  # a keyword argument or a global
    else:
        label = f"{{}}[{key!r:.60}]"
    return Path(dict.get, parent, (key, MISSING), label)


def attribute_path(obj: Any, path: Path, name: str) -> Path:
    """Where an instance stores an attribute: in a slot or in its dict."""
    owner = next((cls for cls in type(obj).__mro__ if name in vars(cls)), None)
    is_maxlen = owner is deque and name == "maxlen"
    if owner is not None and (is_maxlen or type(vars(owner)[name]) is types.MemberDescriptorType):
        return path.field(owner, name)
    return item_path(path.then(paths.instance_dict), dict, name)


Children = list[tuple[Path, Any]]


def contents(obj: Any, base: Any, path: Path) -> tuple[Guard, Children]:
    """The guard on a builtin container's length or keys, and its items."""
    count = base.__len__(obj)
    if count > MAX_SIZE:
        raise SpecError(f"{path} has more than {MAX_SIZE:,} items")
    if count == 0 or not issubclass(base, (dict, set)):
        items = enumerate(base.__iter__(obj))
        return Guard(path, LENGTH, count), [(item_path(path, base, i), item) for i, item in items]
    keys = guards.raw_keys(obj)
    if not constants.is_constant(keys):
        raise SpecError(f"{path} has keys that are not constants")
    children = [] if base is set else [(item_path(path, base, key), dict.get(obj, key)) for key in keys]
    return Guard(path, KEYS, keys), children


def _field_names(cls: type) -> list[str]:
    is_record = dataclasses.is_dataclass(cls) and not issubclass(cls, torch.nn.Module)
    return [field.name for field in dataclasses.fields(cls)] if is_record else []


def _pytree_parts(obj: Any) -> tuple[tuple[Any, ...], Any]:
    children, context = torch_private.PYTREE_NODES[type(obj)].flatten_fn(obj)
    return tuple(children), context


def _is_pytree(cls: type) -> bool:
    return (
        cls in torch_private.PYTREE_NODES and not issubclass(cls, guards.CONTAINERS) and not _field_names(cls)
    )


class Part(NamedTuple):
    """One object in the arguments. `layout` guards its length or keys, if it is a container."""

    guard: Guard
    layout: Guard | None
    obj: Any


def flatten(
    args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str] = (), pytrees: bool = True
) -> list[Part]:
    """Every object in a call's arguments, parents first. `names` label the positional ones."""
    parts: list[Part] = []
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
            elif pytrees and _is_pytree(type(obj)):
                children = [(path.then(_pytree_parts), _pytree_parts(obj))]
            elif fields := _field_names(type(obj)):
                places = [attribute_path(obj, path, name) for name in fields]
                children = [(child, child.fetch({path: obj})) for child in places]
        if path is ARGS:
            for (child, _), name in zip(children, names, strict=False):
                child.label = name
        parts.append(Part(guard, layout, obj))
        pending += [(child, item, depth + 1) for child, item in reversed(children)]
        if len(parts) + len(pending) > MAX_SIZE:
            raise SpecError(f"the arguments hold more than {MAX_SIZE:,} objects")
    return parts


class ArgumentSpec:
    """The nesting of a call's arguments, a `TensorSpec` per tensor, and each other leaf.

    Numbers, strings and other constants are kept by value, and any other object by its type.
    It is a sequence of the same guards that a cache hit checks.
    """

    __slots__ = ("guards",)
    guards: tuple[Guard, ...]

    def __init__(self, checks: Iterable[Guard]) -> None:
        object.__setattr__(self, "guards", tuple(checks))

    @classmethod
    def of(cls, /, *args: Any, **kwargs: Any) -> ArgumentSpec:
        """Describe a call. Raises `ValueError` for cyclic arguments and those past the limits."""
        return cls.from_parts(flatten(args, kwargs))

    @classmethod
    def from_parts(cls, parts: Iterable[Part]) -> ArgumentSpec:
        return cls(guard for part in parts for guard in part[:2] if guard is not None)

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(guard.expected for guard in self.guards if guard.test is TENSOR)

    def diff(self, other: ArgumentSpec) -> list[str]:
        """One line for each difference, as in `args[1][0]: f32[8,32] -> f32[16,32]`."""
        mine, theirs = self._by_path(), other._by_path()
        lines = []
        for path in {**mine, **theirs}:
            before, after = mine.get(path), theirs.get(path)
            if before and after and before != after:
                first = 0 if before[0] != after[0] else -1
                old, new = (g[first].test.show(g[first].expected) for g in (before, after))
                lines.append(f"{path}: {old} -> {new}")
        return lines

    def rebuild(self, leaves: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments again, given their tensors and other non-constant leaves in order."""
        remaining, supply = iter(self._by_path().values()), iter(leaves)
        return _rebuild(remaining, supply), _rebuild(remaining, supply)

    def _by_path(self) -> dict[Path, list[Guard]]:
        grouped: dict[Path, list[Guard]] = {}
        for guard in self.guards:
            grouped.setdefault(guard.path, []).append(guard)
        return grouped

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArgumentSpec) and self.guards == other.guards

    def __hash__(self) -> int:
        return hash(self.guards)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("an ArgumentSpec is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return ArgumentSpec, (self.guards,)

    def __str__(self) -> str:
        grouped = self._by_path()
        parents = {path.parent for path in grouped} | {ARGS, KWARGS}
        leaves = (group[0] for path, group in grouped.items() if path not in parents)
        return ", ".join(f"{guard.path}: {guard.test.show(guard.expected)}" for guard in leaves)

    def __repr__(self) -> str:
        return f"ArgumentSpec({self})"


def _rebuild(remaining: Iterator[list[Guard]], leaves: Iterator[Any]) -> Any:
    guard, *layout = next(remaining)
    if guard.test is IS or guard.test is EQUALS:
        return guard.expected
    if guard.test is not TYPE:
        return next(leaves)
    cls = guard.expected
    if layout:
        keys = layout[0].expected if layout[0].test is KEYS else range(layout[0].expected)
        items = keys if issubclass(cls, set) else [_rebuild(remaining, leaves) for _ in keys]
        if issubclass(cls, dict):
            mapping = cls.__new__(cls)
            (OrderedDict if issubclass(cls, OrderedDict) else dict).update(
                mapping, zip(keys, items, strict=True)
            )
            return mapping
        return cls(*items) if hasattr(cls, "_fields") else cls(items)
    if _is_pytree(cls):
        return torch_private.PYTREE_NODES[cls].unflatten_fn(*_rebuild(remaining, leaves))
    if not _field_names(cls):
        return next(leaves)
    record = object.__new__(cls)
    for name in _field_names(cls):
        if (value := _rebuild(remaining, leaves)) is not MISSING:
            object.__setattr__(record, name, value)
    return record
