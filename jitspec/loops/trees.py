"""Flattens a carry or a sequence. Torch's pytree would take longer than a short scan does."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

# None, LEAF, or (type, keys or None, children). It holds only constants, so it can be part of a key.
Structure = Any
LEAF = "leaf"


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Append the leaves of `tree` to `leaves`."""
    if tree is None:
        return None
    if isinstance(tree, (tuple, list)):
        return type(tree), None, tuple([flatten(item, leaves) for item in tree])
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    if hasattr(type(tree), "__dataclass_fields__"):
        names = tuple([field.name for field in dataclasses.fields(tree)])
        return type(tree), names, tuple([flatten(getattr(tree, name), leaves) for name in names])
    leaves.append(tree)
    return LEAF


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
