"""The frames through which a recording enters a target.

Their callers are marked as unwatched and this module is not, so the target is judged like any callee.
"""

from __future__ import annotations

from typing import Any


def invoke(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return target(*args, **kwargs)


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The target of a cache that gets its module as an argument."""
    return module(*args, **kwargs)


def inline(cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A jitted call inside a recording. Reading `target` here guards it."""
    return cache.target(*args, **kwargs)
