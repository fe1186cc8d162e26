"""Flattens a carry or a sequence. Torch's pytree would take longer than a short scan does."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor

# None, LEAF, or (type, keys or None, children). It holds only constants, so it can be part of a key.
Structure = Any
LEAF = "leaf"
Path = tuple[Any, ...]  # indices, keys and field names
Paths = tuple[Path, ...]


def flatten(tree: Any, leaves: list[Any], model: Structure = None) -> Structure:
    """Append the leaves of `tree` to `leaves`. A dict's keys come in the order that `model` has them in."""
    cls = type(tree)
    if cls is Tensor:
        leaves.append(tree)
        return LEAF
    if tree is None:
        return None
    items: Any
    if isinstance(tree, (tuple, list)):
        keys, items = None, tree
    elif isinstance(tree, dict) and not isinstance(tree, collections.defaultdict):
        is_reordered = type(model) is tuple and model[0] is cls and set(model[1]) == set(tree)
        keys = model[1] if is_reordered else tuple(tree)
        items = [tree[key] for key in keys]
    elif hasattr(cls, "__dataclass_fields__"):
        keys = tuple([field.name for field in dataclasses.fields(tree)])
        items = [getattr(tree, name) for name in keys]
    else:
        leaves.append(tree)
        return LEAF
    if type(model) is not tuple or len(model[2]) != len(items):
        return cls, keys, tuple([flatten(item, leaves) for item in items])
    return cls, keys, tuple([flatten(item, leaves, each) for item, each in zip(items, model[2], strict=True)])


def rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    if type(structure) is not tuple:
        return structure and next(leaves)
    cls, keys, children = structure
    items = [rebuild(child, leaves) for child in children]
    if keys is None:
        return cls(*items) if cls is not tuple and hasattr(cls, "_fields") else cls(items)
    if issubclass(cls, dict):
        return cls(zip(keys, items, strict=True))
    record = object.__new__(cls)
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(record, name, item)
    return record


def reordered(structure: Structure, leaves: list[Any], model: Structure) -> tuple[Structure, list[Any]]:
    """The same tree, with each dict's keys in the order that `model` has them in."""
    if structure == model:
        return structure, leaves
    moved: list[Any] = []
    return flatten(rebuild(structure, iter(leaves)), moved, model), moved


def _parts(tree: Any, structure: Structure) -> list[tuple[Any, Any, Structure]]:
    """The key, the object and the structure of each item in a container."""
    cls, keys, children = structure
    is_record = keys is not None and not issubclass(cls, dict)
    pairs: Any = zip(keys or range(len(children)), children, strict=True)
    return [(key, getattr(tree, key) if is_record else tree[key], child) for key, child in pairs]


def mutable_parts(tree: Any, structure: Structure, path: Path = ()) -> dict[Path, Any]:
    """The lists, dicts and dataclasses in a tree."""
    if type(structure) is not tuple:
        return {}
    found = {} if isinstance(tree, tuple) else {path: tree}
    for key, item, child in _parts(tree, structure):
        found.update(mutable_parts(item, child, (*path, key)))
    return found


def refilled(tree: Any, structure: Structure, containers: dict[Path, Any], path: Path = ()) -> Any:
    """An equal tree, which has these containers at their paths. They are changed to hold its items."""
    if type(structure) is not tuple:
        return tree
    cls, keys, _ = structure
    items = [refilled(item, child, containers, (*path, key)) for key, item, child in _parts(tree, structure)]
    if path not in containers:
        return rebuild((cls, keys, (LEAF,) * len(items)), iter(items))
    container = containers[path]
    if keys is None:
        container[:] = items
    elif issubclass(cls, dict):
        container.clear()
        container.update(zip(keys, items, strict=True))
    else:
        for name, item in zip(keys, items, strict=True):
            object.__setattr__(container, name, item)
    return container


def _children(structure: Structure, path: str) -> list[tuple[Structure, str]]:
    cls, keys, children = structure
    names = keys or getattr(cls, "_fields", None)
    if names is None or issubclass(cls, dict):
        return [
            (child, f"{path}[{key!r}]")
            for key, child in zip(keys or range(len(children)), children, strict=True)
        ]
    return [(child, f"{path}.{name}") for name, child in zip(names, children, strict=True)]


def paths(structure: Structure, path: str) -> list[str]:
    """The path of each leaf."""
    if type(structure) is not tuple:
        return [path] if structure else []
    return [leaf for child in _children(structure, path) for leaf in paths(*child)]


def _show(structure: Structure) -> str:
    if type(structure) is not tuple:
        return "a leaf" if structure else "None"
    cls, keys, children = structure
    return f"a {cls.__name__} " + (
        f"of length {len(children)}" if keys is None else f"with keys {list(keys)}"
    )


def difference(before: Structure, after: Structure, path: str) -> str:
    """Where two unequal structures first differ."""
    if _show(before) == _show(after):
        for (old, inner), new in zip(_children(before, path), after[2], strict=True):
            if old != new:
                return difference(old, new, inner)
    return f"{path} is {_show(after)}, was {_show(before)}"
