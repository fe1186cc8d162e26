"""`jitspec.defer`. This code runs under the tracer, which so records the copies that it makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..core import trees
from ..runtime.deferred import contains_itself, enqueue, holds_tensor


def defer(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Call `fn(*args, **kwargs)` when the outermost jitted call ends, or at once outside any.

    `fn` is not traced, so it may do anything. It gets a detached copy of each tensor as it is now, and a
    copy of each container that holds one. Any other argument is passed as it is.
    """
    if not callable(fn):
        raise TypeError(f"defer takes a function and then its arguments, not a {type(fn).__name__}")
    enqueue(
        fn, tuple([_copied(arg, {}) for arg in args]), {key: _copied(arg, {}) for key, arg in kwargs.items()}
    )


def _copied(obj: Any, cycles: dict[int, tuple[Any, Any]]) -> Any:
    """`cycles` has each container that contains itself and its copy, by id."""
    if isinstance(obj, torch.Tensor):
        return obj.detach().clone()
    if not holds_tensor(obj):
        return obj
    kind = trees.container_kind(type(obj))
    keys, context, children = kind.split(obj)

    def build() -> Any:
        return kind.build(type(obj), keys, context, [_copied(child, cycles) for child in children])

    if not contains_itself(obj):
        return build()
    if id(obj) not in cycles:
        if kind.is_mutable:  # a shallow copy stands for it while its children are copied
            cycles[id(obj)] = obj, kind.build(type(obj), keys, context, children)
            kind.assign(cycles[id(obj)][1], build())
        else:  # a cycle goes through a mutable container too, and may have come back to this one
            cycles.setdefault(id(obj), (obj, build()))
    return cycles[id(obj)][1]
