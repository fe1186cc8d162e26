"""The public functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

from . import cache
from .cache import Options, Stats
from .cache.options import DEFAULT_MAXSIZE
from .frontend.precision import Precision
from .frontend.wrappers import Settings, caches_of, wrap
from .report import Detail, Report

Jittable = TypeVar("Jittable", bound=Callable[..., Any])


@overload
def jit(
    target: Jittable,
    *,
    backend: str = ...,
    warmup: int | None = ...,
    maxsize: int = ...,
    strict: bool = ...,
    dynamic: bool | None = ...,
    precision: Precision | None = ...,
) -> Jittable: ...
@overload
def jit(
    *,
    backend: str = ...,
    warmup: int | None = ...,
    maxsize: int = ...,
    strict: bool = ...,
    dynamic: bool | None = ...,
    precision: Precision | None = ...,
) -> Callable[[Jittable], Jittable]: ...
def jit(
    target: Any = ...,
    *,
    backend: str = "auto",
    warmup: int | None = None,
    maxsize: int = DEFAULT_MAXSIZE,
    strict: bool = False,
    dynamic: bool | None = None,
    precision: Precision | None = None,
) -> Any:
    """Serve calls of a function, method or module from cached traces. They behave as eager calls do.

    Args:
        backend: "auto" and "native" compile to machine code where they can; "replay" only calls torch.
        warmup: Hits that an entry serves by replay before it is compiled. 0 compiles during the first
            call. None compiles the first few entries on their third call, and later ones once they are hot.
        maxsize: How many entries to keep. The least recently used one goes first.
        strict: Raise `FallbackError` where a call would run eagerly.
        dynamic: None makes a size or an int a variable once it has changed, so that one entry serves all
            its values. True does so for the arguments' sizes from the first call, and False never.
        precision: Compute in another floating type than the one that the weights are stored in.
    """
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, not {strict!r}")
    if not isinstance(precision, Precision | None):
        raise TypeError(f"precision must be like jitspec.Precision(torch.bfloat16), not {precision!r}")
    settings = Settings(Options(backend, warmup, maxsize, strict, dynamic), precision)

    def decorate(target: Any) -> Any:
        if isinstance(target, (staticmethod, classmethod)):
            return type(target)(decorate(target.__func__))
        if isinstance(target, type):
            raise TypeError(f"jit takes an instance or a method, not the class {target.__qualname__}")
        if isinstance(target, property):
            raise TypeError("jit takes the function under a property: put @property above @jitspec.jit")
        if not callable(target):
            raise TypeError(f"jit takes a function, a method or a module, not {target!r:.60}")
        return wrap(target, settings)

    return decorate if target is ... else decorate(target)


def _caches(target: Any) -> list[cache.Cache]:
    if target is not None:
        return caches_of(target)
    return [each for reference in cache.all_caches.valuerefs() if (each := reference())]


def stats(target: Any = None) -> Stats:
    """A snapshot of the counters of one jitted thing, or of the whole process."""
    rows = [each.stats() for each in _caches(target)]
    if target is None:
        retired = cache.retired
        rows.append(Stats(retired.hits, retired.misses, retired.fallbacks, retired.evictions))
    return Stats(*(sum(column) for column in zip(*rows, strict=True)))


def clear(target: Any = None) -> None:
    """Drop the entries of one jitted thing, or of all. The counters keep counting."""
    for each in _caches(target):
        each.clear()


def explain(target: Any, *, graph: bool = False, guards: bool = False, code: bool = False) -> Report:
    """Report a target's entries, and why each miss or fallback happened. The flags add detail."""
    return Report(caches_of(target), Detail(graph, guards, code))
