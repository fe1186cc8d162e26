"""The cache key: what a call's arguments look like, without their data."""

from __future__ import annotations

import dataclasses
import math
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from . import _torch, guards
from .guards import ARGS, EQUALS, IS, KEYS, KWARGS, LENGTH, MAX_DEPTH, MISSING, TYPE, Guard, Path, define_test

MAX_SIZE = 100_000


class SpecError(ValueError):
    """The arguments are cyclic, too deep or too many to serve as a key."""


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    for long, short in (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        name = name.replace(long, short)
    return name


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def significant_strides(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The strides that make a difference: a dimension of one element may have any."""
    return [stride for size, stride in zip(shape, strides, strict=True) if size > 1]


# The dimensions from the innermost to the outermost, by rank.
_CHANNELS_LAST = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """The memory format that torch infers: `is_channels_last_strides_2d` in `c10/core/MemoryFormat.h`."""
    if len(strides) not in _CHANNELS_LAST or strides[1] == 0 or 0 in shape:
        return False
    least = 0
    for dim in _CHANNELS_LAST[len(strides)]:
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first of a strided view to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


class TensorSpec(NamedTuple):
    """A tensor's metadata. `requires_grad` is true only under grad mode."""

    type: type
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False
    trait: str = ""  # why it is not a plain strided tensor, such as "sparse_coo" or "conj"

    @staticmethod
    def of(tensor: torch.Tensor, grad: bool | None = None) -> TensorSpec:
        """`grad` is the grad mode to describe it under, if not the current one."""
        cls, grad = type(tensor), torch.is_grad_enabled() if grad is None else grad
        if cls is torch.Tensor or cls is torch.nn.Parameter:
            return _tensor_spec(tensor, grad)
        with _torch.without_subclass_hooks():
            return _tensor_spec(tensor, grad)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def has_free_strides(self) -> bool:
        """Whether it has a dimension of size 1, whose stride addresses nothing."""
        return 1 in self.shape and bool(self.strides)

    @property
    def has_ambiguous_format(self) -> bool:
        """Whether other strides in its dimensions of size 1 could give it another memory format."""
        if not self.has_free_strides:
            return False
        order = _CHANNELS_LAST.get(len(self.shape), ())
        strides = [self.strides[dim] for dim in order if self.shape[dim] != 1]
        return bool(order) and strides == sorted(strides)

    def key(self) -> tuple[Any, ...]:
        """Equal for tensors that one trace serves. Free strides count only through the memory format."""
        if not self.has_free_strides:
            return self
        pairs = zip(self.shape, self.strides, strict=True)
        strides = tuple([0 if size == 1 else stride for size, stride in pairs])
        return self._replace(strides=strides), is_channels_last(self.shape, self.strides)

    def is_strided_like(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor of this shape has the same strides, as far as the key holds them."""
        strides = tensor.stride()
        return strides == self.strides or (
            self.has_free_strides and self._replace(strides=strides).key() == self.key()
        )

    @property
    def is_plain(self) -> bool:
        return not self.trait and self.type in (torch.Tensor, torch.nn.Parameter)

    def __repr__(self) -> str:
        notes = [
            self.type.__name__ if self.type is not torch.Tensor else "",
            f"strides {self.strides}" if self.strides not in ((), contiguous_strides(self.shape)) else "",
            str(self.device) if self.device.type != "cpu" else "",
            "requires_grad" if self.requires_grad else "",
            self.trait,
        ]
        extra = ", ".join(filter(None, notes))
        return f"{dtype_name(self.dtype)}[{','.join(map(str, self.shape))}]" + (extra and f" ({extra})")


def _tensor_spec(t: torch.Tensor, grad: bool) -> TensorSpec:
    shape, strides = () if t.is_nested else tuple(t.shape), ()
    if t.is_nested or t.layout is not torch.strided:
        trait = "nested" if t.is_nested else str(t.layout).removeprefix("torch.")
    else:
        strides = t.stride()  # type: ignore[assignment]
        trait = "conj" if t.is_conj() else "neg" if t.is_neg() else "quantized" if t.is_quantized else ""
        trait = trait or ("wrapper" if _torch.is_wrapper(t) else "")
    return TensorSpec(type(t), shape, strides, t.dtype, t.device, grad and t.requires_grad, trait)


def is_tensor(obj: Any) -> bool:
    return issubclass(type(obj), torch.Tensor)  # `isinstance` would ask the object for its class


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
STRIDES = define_test("STRIDES", Geometry.of, guards.itself, str)
STRIDE_ORDER = define_test("STRIDE_ORDER", Geometry.of, Geometry.order_key, str)
ARRAY = define_test(
    "ARRAY", _array_key, guards.itself, lambda key: f"an array {np.dtype(key[0])}{list(key[1])}"
)


def describe(obj: Any, path: Path, place: guards.Place | None = None) -> Guard:
    """The guard for one object, leaving aside what it contains."""
    cls = type(obj)
    if is_tensor(obj):
        test = TENSOR
    elif guards.is_singleton(obj):
        test = IS
    elif cls is not tuple and guards.is_constant(obj):
        test = EQUALS
    else:
        test = ARRAY if cls is np.ndarray else TYPE
    return Guard(path, test, test.observe(obj), place)


def item_path(parent: Path, base: Any, key: Any) -> Path:
    if not issubclass(base, dict):
        return Path(base.__getitem__, parent, (key,), f"{{}}[{key}]")
    if parent.getter in (guards.instance_dict, guards.thread_dict):
        label = f"{{}}.{key}"
    elif type(key) is not str:
        label = f"{{}}[{guards.show(key)}]"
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
    return item_path(path.then(guards.instance_dict), dict, name)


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
    if not guards.is_constant(keys):
        raise SpecError(f"{path} has keys that are not constants")
    children = [] if base is set else [(item_path(path, base, key), dict.get(obj, key)) for key in keys]
    return Guard(path, KEYS, keys), children


def _field_names(cls: type) -> list[str]:
    is_record = dataclasses.is_dataclass(cls) and not issubclass(cls, torch.nn.Module)
    return [field.name for field in dataclasses.fields(cls)] if is_record else []


def _pytree_parts(obj: Any) -> tuple[tuple[Any, ...], Any]:
    children, context = _torch.PYTREE_NODES[type(obj)].flatten_fn(obj)
    return tuple(children), context


def _is_pytree(cls: type) -> bool:
    return cls in _torch.PYTREE_NODES and not issubclass(cls, guards.CONTAINERS) and not _field_names(cls)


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
                paths = [attribute_path(obj, path, name) for name in fields]
                children = [(child, child.fetch({path: obj})) for child in paths]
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
        return _torch.PYTREE_NODES[cls].unflatten_fn(*_rebuild(remaining, leaves))
    if not _field_names(cls):
        return next(leaves)
    record = object.__new__(cls)
    for name in _field_names(cls):
        if (value := _rebuild(remaining, leaves)) is not MISSING:
            object.__setattr__(record, name, value)
    return record
