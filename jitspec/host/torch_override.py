"""Replaces the C++ of a composite operator with Python, for one thread and a while.

Calls from other C++ are replaced too, since the function is a kernel in the dispatcher, at a key that is
otherwise off.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _C

from .torch_private import Operator

# Torch has no kernels for this key. It comes just before those of `vmap` and autograd, which open composites.
_KEY_NAME = "DeferredInit"


@contextlib.contextmanager
def overriding(op: Operator, function: Callable[..., Any]) -> Iterator[None]:
    """Where `function` returns `NotImplemented`, the operator runs as usual.

    A dispatch mode's handler runs with the key excluded, so it has to enter this again.
    """
    if _registrations(op, function):
        with _C._IncludeDispatchKeyGuard(_key()), _C._SetExcludeDispatchKeyGuard(_key(), False):
            yield
    else:
        yield


def _key() -> Any:
    return _C._parse_dispatch_key(_KEY_NAME)


@functools.cache
def _registrations(op: Operator, function: Callable[..., Any]) -> list[torch.library.Library]:
    """They last as long as these objects. There are none if the key is taken, so it serves one operator."""

    def kernel(keys: Any, *args: Any) -> Any:
        result = function(*args)
        return op.redispatch(keys.remove(_key()), *args) if result is NotImplemented else result

    if _C._dispatch_has_backend_fallback(_key()):
        return []
    others, own = torch.library.Library("_", "IMPL"), torch.library.Library(op.namespace, "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    own.impl(op, kernel, _KEY_NAME, with_keyset=True)
    return [others, own]
