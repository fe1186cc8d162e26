"""Flattens a carry or a sequence. Torch's pytree would take longer than a short scan does."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

# None, LEAF, or (type, keys or None, children). It holds only constants, so it can be part of a key.
Structure = Any
LEAF = "leaf"


def flatten(tree: Any, leaves: list[Any], model: Structure = None) -> Structure:
    """Append the leaves of `tree` to `leaves`. A dict's keys come in the order that `model` has them in."""
    if tree is None:
        return None
    cls = type(tree)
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
    models = model[2] if type(model) is tuple and len(model[2]) == len(items) else [None] * len(items)
    return cls, keys, tuple([flatten(item, leaves, each) for item, each in zip(items, models, strict=True)])


def rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    if type(structure) is not tuple:
        return structure and next(leaves)
    cls, keys, children = structure
    items = [rebuild(child, leaves) for child in children]
    if keys is None:
        return cls(*items) if hasattr(cls, "_fields") else cls(items)
    if issubclass(cls, dict):
        return cls(zip(keys, items, strict=True))
    record = object.__new__(cls)
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(record, name, item)
    return record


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
