"""Replaces the leaves of nested arguments and results."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...host import torch_private


class Nests:
    """A container is rebuilt only if one of its leaves is replaced."""

    def __init__(self) -> None:
        # Each mutable container that was rebuilt, its copy, and the items that the copy began with.
        self._rebuilt: list[tuple[Any, Any, dict[Any, Any]]] = []

    def map(self, replace: Callable[[Any], Any], obj: Any) -> Any:
        if isinstance(obj, (Tensor, nn.Module)):
            return replace(obj)
        old = _items(obj)
        new = {key: self.map(replace, item) for key, item in old.items()}
        if not _differ(old, new):
            return obj
        copy = _rebuild(obj, new)
        if isinstance(obj, (list, deque, dict)) or _is_record(obj):
            self._rebuilt.append((obj, copy, new))
        return copy

    def write_back(self) -> None:
        """Repeat on the caller's containers what the call has done to their copies."""
        for obj, copy, began in self._rebuilt:
            now = _items(copy)
            if not _differ(began, now):
                continue
            old = _items(obj)
            items = {key: old[key] if key in began and began[key] is now[key] else now[key] for key in now}
            if isinstance(obj, (list, deque)):
                obj.clear()
                obj.extend(items.values())
            elif isinstance(obj, dict):
                for key in old.keys() - items.keys():
                    del obj[key]
                for key, item in items.items():
                    obj[key] = item
            else:
                _set_fields(obj, items)


def _differ(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    return list(old) != list(new) or any(old[key] is not new[key] for key in old)


def _is_record(obj: Any) -> bool:
    return dataclasses.is_dataclass(type(obj))


def _items(obj: Any) -> dict[Any, Any]:
    """What a container holds, by key, index or field. Any other object holds nothing."""
    if isinstance(obj, (tuple, list, deque)):
        return {index: obj[index] for index in range(len(obj))}
    if isinstance(obj, dict):
        return {key: obj[key] for key in obj}
    if _is_record(obj):
        names = [field.name for field in dataclasses.fields(obj)]
        return {name: getattr(obj, name) for name in names if hasattr(obj, name)}
    if type(obj) in torch_private.PYTREE_NODES:
        return _items(tuple(torch_private.PYTREE_NODES[type(obj)].flatten_fn(obj)[0]))
    return {}


def _rebuild(obj: Any, items: dict[Any, Any]) -> Any:
    cls: Any = type(obj)
    if cls is tuple or cls is list:
        return cls(items.values())
    if cls is dict:
        return dict(items)
    if isinstance(obj, tuple) and hasattr(cls, "_make"):
        return cls._make(items.values())
    if _is_record(obj) and not isinstance(obj, dict):
        copy = object.__new__(cls)  # running `__post_init__` again could repeat its work
        _set_fields(copy, {**getattr(obj, "__dict__", {}), **items})
        return copy
    if cls in torch_private.PYTREE_NODES:
        node = torch_private.PYTREE_NODES[cls]
        return node.unflatten_fn(list(items.values()), node.flatten_fn(obj)[1])
    return cls(items if isinstance(obj, dict) else items.values())


def _set_fields(record: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        object.__setattr__(record, name, value)
