"""The record that the tracer keeps of an object that existed before the call."""

from __future__ import annotations

from typing import Any

from ...core import guards
from ...core.paths import Path


class Outside:
    """An outside object, the first path that led to it, and what the call has done to it."""

    __slots__ = (
        "base",
        "before",
        "fields",
        "items_read",
        "keys",
        "lacks_other_keys",
        "namespace",
        "obj",
        "opened",
        "path",
        "positions",
        "rewritten",
    )

    def __init__(self, obj: Any, path: Path) -> None:
        self.obj, self.path = obj, path
        self.base: Any = guards.container_base(obj)  # the builtin container that it is, or None

        # Reads
        self.opened = False  # its length or keys, and all items, are guarded
        self.namespace: Outside | None = None  # the record of its `__dict__`
        self.items_read: dict[str, Any] = {}  # by string key, so that reading one again is quick
        self.positions: dict[int, int] | None = None  # of its keys by their ids, once a tensor is looked up
        self.lacks_other_keys = False  # all its keys are guarded, since it lacked a tensor

        # Writes
        self.before: Any = None  # a container's content before the first write
        self.keys: dict[Any, bool] = {}  # written keys, and whether each was ever deleted
        self.fields: dict[tuple[type, str], Any] = {}  # written slots, and their old values
        self.rewritten = False  # changed in ways that `keys` does not describe
