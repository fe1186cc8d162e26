"""Replaces the tensors and modules in nested arguments and results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ...core import trees


class Nests:
    """Copies a container only if one of its leaves is replaced, and can repeat changes on the original."""

    def __init__(self) -> None:
        # Each mutable container that was copied, its copy, and the children that the copy began with.
        self._copied: list[tuple[Any, Any, dict[Any, Any]]] = []

    def map(self, replace: Callable[[Any], Any], obj: Any) -> Any:
        if isinstance(obj, (Tensor, nn.Module)):
            return replace(obj)
        kind = trees.kind_of(type(obj))
        if kind is None:
            return obj
        keys, context, old = kind.split(obj)
        new = [self.map(replace, child) for child in old]
        if trees.are_identical(old, new):
            return obj
        copy = kind.build(type(obj), keys, context, new)
        if kind is trees.DATACLASS and hasattr(obj, "__dict__"):  # attributes that are not fields
            vars(copy).update({**vars(obj), **vars(copy)})
        if kind.is_mutable:
            self._copied.append((obj, copy, _by_key(keys, new)))
        return copy

    def write_back(self) -> None:
        """Repeat on the caller's containers what the call has done to their copies."""
        for obj, copy, began in self._copied:
            kind = trees.container_kind(type(obj))
            keys, context, children = kind.split(copy)
            now = _by_key(keys, children)
            if list(now) == list(began) and trees.are_identical(children, list(began.values())):
                continue
            old_keys, _, old_children = kind.split(obj)
            old = _by_key(old_keys, old_children)
            # Where the call left a child alone, the caller keeps the original and does not get its cast.
            merged = [old[key] if key in began and began[key] is now[key] else now[key] for key in now]
            kind.assign(obj, kind.build(type(obj), keys, context, merged))


def _by_key(keys: trees.Keys, children: Sequence[Any]) -> dict[Any, Any]:
    return {key: child for key, child in zip(trees.child_keys(keys, children), children, strict=True)}
