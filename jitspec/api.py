"""The public functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn

from . import cache
from .cache import Options, Stats
from .cache.options import DEFAULT_MAXSIZE
from .report import Report
from .wrappers import caches_of, wrap_function, wrap_module

Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def jit(
    target: Target, *, backend: str = ..., warmup: int | None = ..., maxsize: int = ..., strict: bool = ...
) -> Target: ...
@overload
def jit(
    *, backend: str = ..., warmup: int | None = ..., maxsize: int = ..., strict: bool = ...
) -> Callable[[Target], Target]: ...
def jit(
    target: Any = ...,
    *,
    backend: str = "auto",
    warmup: int | None = None,
    maxsize: int = DEFAULT_MAXSIZE,
    strict: bool = False,
) -> Any:
    """Serve calls of a function, method or module from cached traces. They behave as eager calls do.

    Args:
        backend: "auto" and "native" compile to machine code where they can; "replay" only calls torch.
        warmup: Hits that an entry serves by replay before it is compiled. 0 compiles during the first
            call. None compiles the first few entries on their third call, and later ones once they are hot.
        maxsize: How many entries to keep. The least recently used one goes first.
        strict: Raise `FallbackError` where a call would run eagerly.
    """
    options = Options(backend, warmup, maxsize, strict)

    def decorate(target: Any) -> Any:
        if isinstance(target, nn.Module):
            return wrap_module(target, options)
        if isinstance(target, (staticmethod, classmethod)):
            return type(target)(decorate(target.__func__))
        if isinstance(target, type):
            raise TypeError(f"jit takes an instance or a method, not the class {target.__qualname__}")
        if not callable(target):
            raise TypeError(f"jit takes a function, a method or a module, not a {type(target).__qualname__}")
        return wrap_function(target, options)

    return decorate if target is ... else decorate(target)


def _caches(target: Any) -> list[cache.Cache]:
    return (
        [c for ref in cache.all_caches.valuerefs() if (c := ref())] if target is None else caches_of(target)
    )


def stats(target: Any = None) -> Stats:
    """A snapshot of the counters of one jitted thing, or of the whole process."""
    rows = [each.stats() for each in _caches(target)]
    if target is None:
        gone = cache.retired
        rows.append(Stats(gone.hits, gone.misses, gone.fallbacks, gone.evictions))
    return Stats(*map(sum, zip(*rows, strict=True)))


def clear(target: Any = None) -> None:
    """Drop the entries of one jitted thing, or of all. The counters keep counting."""
    for each in _caches(target):
        each.clear()


def explain(target: Any, *, graph: bool = False, guards: bool = False, code: bool = False) -> Report:
    """Report a target's entries, and why each miss or fallback happened. The flags add detail."""
    return Report(caches_of(target), graph=graph, guards=guards, code=code)
