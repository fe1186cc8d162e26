"""The frames through which a recording enters a target.

Their callers are marked as unwatched and this module is not, so the target is judged like any callee.
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

from ..host import frames


def invoke(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return target(*args, **kwargs)


def user_frames(frame: Any) -> Iterator[types.FrameType]:
    """The frames of the recorded call from this one outwards, without those of torch and jitspec."""
    while frame is not None and frame.f_code is not invoke.__code__:
        if frames.package_of(frame) not in ("torch", "jitspec"):
            yield frame
        frame = frame.f_back


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The target of a cache that gets its module as an argument."""
    return module(*args, **kwargs)


def inline(cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A jitted call inside a recording. Reading `target` here guards it."""
    return cache.target(*args, **kwargs)
