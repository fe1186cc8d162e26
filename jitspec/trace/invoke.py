"""The frames through which a recording enters a target.

The tracer skips its own code and the cache's. It watches these, and so judges the target like any callee.
"""

from __future__ import annotations

from typing import Any


def invoke(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return target(*args, **kwargs)


def inline(cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A jitted call inside a recording. Reading `target` here guards it."""
    return cache.target(*args, **kwargs)
