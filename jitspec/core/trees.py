"""What a container is, for the cache key, `scan` and the precision policy alike.

The containers are tuples, lists, deques, dicts, their subclasses, dataclasses, and classes registered with
torch's pytree. Anything else is a leaf. That includes a module, and a set, whose members have no positions.

Torch's own pytree functions would take longer than a short scan does. This code runs under the tracer.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from types import MemberDescriptorType
from typing import Any, TypeAlias

from torch import Tensor, nn

from ..host.torch_private import PYTREE_NODES
from .constants import Permanent

Keys: TypeAlias = tuple[Any, ...] | None  # a dict's keys or a dataclass's fields. None means positions.


class Kind(Permanent):
    """How the containers of one family are taken apart and put together."""

    is_mutable = True

    def split(self, obj: Any) -> tuple[Keys, Any, Sequence[Any]]:
        """Its keys, its context and its children. The context is whatever else `build` needs."""
        raise NotImplementedError

    def build(self, cls: Any, keys: Any, context: Any, children: Sequence[Any]) -> Any:
        raise NotImplementedError

    def assign(self, obj: Any, source: Any) -> None:
        """Change `obj` in place to hold what `source` holds."""
        raise NotImplementedError

    def label(self, cls: Any, key: Any) -> str:
        """How a path goes on to the child with this key or position."""
        return f"[{key!r}]"


class _Tuple(Kind):
    is_mutable = False

    def split(self, obj: Any) -> tuple[Keys, Any, Sequence[Any]]:
        return None, None, tuple(tuple.__iter__(obj))

    def build(self, cls: Any, keys: Any, context: Any, children: Sequence[Any]) -> Any:
        return cls._make(children) if hasattr(cls, "_make") else cls(children)

    def label(self, cls: Any, key: Any) -> str:
        return f".{cls._fields[key]}" if hasattr(cls, "_fields") else f"[{key}]"


class _List(Kind):
    def split(self, obj: Any) -> tuple[Keys, Any, Sequence[Any]]:
        return None, None, list.copy(obj)

    def build(self, cls: Any, keys: Any, context: Any, children: Sequence[Any]) -> Any:
        return cls(children)

    def assign(self, obj: Any, source: Any) -> None:
        obj[:] = source


class _Deque(Kind):
    def split(self, obj: Any) -> tuple[Keys, Any, Sequence[Any]]:
        return None, obj.maxlen, tuple(deque.__iter__(obj))

    def build(self, cls: Any, keys: Any, context: Any, children: Sequence[Any]) -> Any:
        return cls(children) if context is None else cls(children, context)

    def assign(self, obj: Any, source: Any) -> None:
        obj.clear()
        obj.extend(source)


class _Dict(Kind):
    def split(self, obj: Any) -> tuple[Keys, Any, Sequence[Any]]:
        return tuple(dict.keys(obj)), None, tuple(dict.values(obj))

    def build(self, cls: Any, keys: Any, context: Any, children: Sequence[Any]) -> Any:
        items = {key: children[position] for position, key in enumerate(keys)}
        return items if cls is dict else cls(items)

    def assign(self, obj: Any, source: Any) -> None:
        if list(obj) != list(source):
            obj.clear()
        for key, child in source.items():
            obj[key] = child


class _OrderedDict(_Dict):
    def split(self, obj: Any) -> tuple[Keys, Any, Sequence[Any]]:
        return tuple(OrderedDict.keys(obj)), None, tuple(OrderedDict.values(obj))  # it has its own order


class _DefaultDict(_Dict):
    def split(self, obj: Any) -> tuple[Keys, Any, Sequence[Any]]:
        keys, _, children = super().split(obj)
        return keys, obj.default_factory, children

    def build(self, cls: Any, keys: Any, context: Any, children: Sequence[Any]) -> Any:
        mapping = cls(context)
        mapping.update(DICT.build(dict, keys, None, children))
        return mapping


class _Dataclass(Kind):
    def split(self, obj: Any) -> tuple[Keys, Any, Sequence[Any]]:
        names = tuple([name for name in field_names(type(obj)) if hasattr(obj, name)])
        return names, None, [getattr(obj, name) for name in names]

    def build(self, cls: Any, keys: Any, context: Any, children: Sequence[Any]) -> Any:
        record = object.__new__(cls)  # running `__post_init__` again could repeat its work
        for name, child in zip(keys, children, strict=True):
            object.__setattr__(record, name, child)
        return record

    def assign(self, obj: Any, source: Any) -> None:
        names, _, children = self.split(source)
        for name, child in zip(names or (), children, strict=True):
            object.__setattr__(obj, name, child)

    def label(self, cls: Any, key: Any) -> str:
        return f".{key}"


class _Registered(Kind):
    def split(self, obj: Any) -> tuple[Keys, Any, Sequence[Any]]:
        children, context = PYTREE_NODES[type(obj)].flatten_fn(obj)
        return None, context, tuple(children)

    def build(self, cls: Any, keys: Any, context: Any, children: Sequence[Any]) -> Any:
        return PYTREE_NODES[cls].unflatten_fn(list(children), context)

    def assign(self, obj: Any, source: Any) -> None:
        kind = unregistered_kind_of(type(obj))
        if kind is not None:
            kind.assign(obj, source)
            return
        (_, old_context, old), (_, context, new) = self.split(obj), self.split(source)
        if old_context != context or not are_identical(old, new):
            # The registry has no way to change an object, so it takes over the other's attributes.
            for name in _attribute_names(source):
                object.__setattr__(obj, name, getattr(source, name))


def _attribute_names(obj: Any) -> list[str]:
    names = list(getattr(obj, "__dict__", ()))
    for cls in type(obj).__mro__:
        names += [name for name, member in vars(cls).items() if type(member) is MemberDescriptorType]
    return [name for name in names if hasattr(obj, name)]


TUPLE, LIST, DEQUE, DICT, DEFAULTDICT = _Tuple(), _List(), _Deque(), _Dict(), _DefaultDict()
DATACLASS, REGISTERED = _Dataclass(), _Registered()
_BUILTIN: dict[type, Kind] = {
    tuple: TUPLE,
    list: LIST,
    deque: DEQUE,
    defaultdict: DEFAULTDICT,
    OrderedDict: _OrderedDict(),
    dict: DICT,
}


def kind_of(cls: type) -> Kind | None:
    """The kind of container that a class is, or None if its instances are leaves."""
    if cls in _BUILTIN:
        return _BUILTIN[cls]
    if cls in PYTREE_NODES and not issubclass(cls, tuple):  # torch registers its own result tuples
        return REGISTERED
    return unregistered_kind_of(cls)


def unregistered_kind_of(cls: type) -> Kind | None:
    """`kind_of` without torch's registry, for callers that must not run a user's flatten function."""
    for base in cls.__mro__:
        if base in _BUILTIN:
            return _BUILTIN[base]
    is_dataclass = hasattr(cls, "__dataclass_fields__") and not issubclass(cls, nn.Module)
    return DATACLASS if is_dataclass else None


def are_identical(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return len(old) == len(new) and all([a is b for a, b in zip(old, new, strict=True)])


def field_names(cls: type) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


# Whole trees

LEAF = "leaf"
# A container's class, keys, context, and the structure of each child. A plain tuple, since those are
# quick to make and to compare, and a trace can keep one as a constant.
Branch: TypeAlias = "tuple[type, Keys, Any, tuple[Structure, ...]]"
Structure: TypeAlias = "Branch | str | None"  # a branch, LEAF, or None, which holds no leaf


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Append the leaves of `tree` to `leaves`, and return the rest of it."""
    cls = type(tree)
    if cls is tuple:  # the usual container, so it skips the lookup
        return cls, None, None, tuple([flatten(child, leaves) for child in tree])
    if tree is None:
        return None
    if cls is Tensor or (kind := kind_of(cls)) is None:
        leaves.append(tree)
        return LEAF
    keys, context, children = kind.split(tree)
    return cls, keys, context, tuple([flatten(child, leaves) for child in children])


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if type(structure) is not tuple:
        return None if structure is None else next(leaves)
    cls, keys, context, branches = structure
    children = [next(leaves) if branch == LEAF else unflatten(branch, leaves) for branch in branches]
    return tuple(children) if cls is tuple else container_kind(cls).build(cls, keys, context, children)


def container_kind(cls: type) -> Kind:
    """`kind_of` a class that is known to be a container."""
    kind = kind_of(cls)
    assert kind is not None
    return kind


def child_keys(keys: Keys, children: Sequence[Any]) -> Sequence[Any]:
    """The key or the position of each child."""
    return range(len(children)) if keys is None else keys


def children_by_key(structure: Structure) -> dict[Any, Structure]:
    if type(structure) is not tuple:
        return {}
    _, keys, _, children = structure
    return {key: child for key, child in zip(child_keys(keys, children), children, strict=True)}


def labelled_children(branch: Branch, path: str) -> list[tuple[Structure, str]]:
    """The structure and the path of each child, given the path of the container."""
    cls, *_ = branch
    kind = container_kind(cls)
    return [(child, path + kind.label(cls, key)) for key, child in children_by_key(branch).items()]


def leaf_paths(structure: Structure, path: str) -> list[str]:
    if type(structure) is not tuple:
        return [] if structure is None else [path]
    return [leaf for child, inner in labelled_children(structure, path) for leaf in leaf_paths(child, inner)]
