"""What `jit` returns: a callable that feels like the original, or a module that shares its state."""

from __future__ import annotations

import copy
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..cache import Cache, Options, Wrapper
from ..host import cpython
from .keywords import (
    Keywords,
    keyword_order,
    positional_keywords,
    positional_names,
    sort_keywords,
    take_positional,
)
from .module_proxy import ModuleProxy, new_proxy, original, proxy_class
from .precision import Precision, under_policy
from .submodules import Submodules

_INSPECTED = ("__code__", "__defaults__", "__kwdefaults__", "__globals__", "__self__")  # as torch.export does


class Settings(NamedTuple):
    """The arguments of `jit`. A copy or a pickle keeps these and starts with an empty cache."""

    options: Options
    precision: Precision | None = None


def wrap(target: Any, settings: Settings) -> Any:
    """Jit a module or a callable. If it is already jitted, the new settings replace the old."""
    if isinstance(target, nn.Module):
        return _wrap_module(original(target), settings)
    if _is_wrapper(target):
        target = target.__wrapped__
    # Pickle finds a function by its name. Under a decorator, that name is about to be the wrapper's.
    if type(target) is types.FunctionType and _named_like(target) is not target:
        return _wrap_function(target, settings)
    return JittedCallable(target, settings)


def _new_cache(target: Any, settings: Settings) -> Cache:
    name = getattr(target, "__qualname__", type(target).__qualname__)
    names = positional_names(getattr(target, "forward", None) if isinstance(target, nn.Module) else target)
    if settings.precision is not None:
        target = under_policy(target, settings.precision)
    return Cache(target, name, settings.options, names)


# Functions and other callables


def _wrap_function(target: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    cache = _new_cache(target, settings)
    keywords, order = positional_keywords(target), keyword_order(target)

    def jitted(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args = take_positional(keywords, args, kwargs)
            if len(kwargs) > 1:
                sort_keywords(order, kwargs)
        return cache.call(args, kwargs)

    functools.update_wrapper(jitted, target)
    vars(jitted)["jitspec_cache"] = cache
    return jitted


class JittedCallable:
    """Wraps a bound method, a callable object, or a function that pickle already finds by name.

    Unlike a wrapper function, it is copied and pickled together with its target.
    """

    __slots__ = ("__dict__", "__weakref__", "_jitspec_cache", "_keyword_order", "_keywords", "_settings")
    __wrapped__: Any
    _jitspec_cache: Cache
    _keyword_order: tuple[str, ...]
    _keywords: Keywords
    _settings: Settings

    def __init__(self, target: Callable[..., Any], settings: Settings) -> None:
        object.__setattr__(self, "_jitspec_cache", _new_cache(target, settings))
        self._jitspec_cache.wrapper = Wrapper(JittedCallable, JittedCallable.__call__)
        object.__setattr__(self, "_keywords", positional_keywords(target))
        object.__setattr__(self, "_keyword_order", keyword_order(target))
        object.__setattr__(self, "_settings", settings)
        vars(self).update(cpython.wrapper_attributes(target), __wrapped__=target)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args = take_positional(self._keywords, args, kwargs)
            if len(kwargs) > 1:
                sort_keywords(self._keyword_order, kwargs)
        return self._jitspec_cache.call(args, kwargs)

    @property
    def jitspec_cache(self) -> Cache:
        return self._jitspec_cache

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and type(self.__wrapped__) is types.FunctionType
        return types.MethodType(self, instance) if binds else self

    @property
    def __func__(self) -> Callable[..., Any]:
        """For code that takes a bound method apart and binds it again, as torch's schedulers do."""
        method = self.__wrapped__

        @functools.wraps(method.__func__)
        def unbound(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = self if instance is method.__self__ else method.__func__.__get__(instance)
            return bound(*args, **kwargs)

        return unbound

    def __getattr__(self, name: str) -> Any:
        # Protocols such as `__deepcopy__` would act on the target alone.
        if name.startswith("__") and name not in _INSPECTED:
            raise AttributeError(f"a jitted callable has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> Any:
        if _named_like(self) is self:
            return self.__qualname__
        return JittedCallable, (self.__wrapped__, self._settings)

    def __repr__(self) -> str:
        return f"<jitted {self.jitspec_cache.name}>"


def _is_wrapper(target: Any) -> bool:
    """Whether `wrap` made it. Another decorator on top has the same attributes, but other code."""
    if type(target) is types.FunctionType:
        return target.__globals__ is globals() and hasattr(target, "jitspec_cache")
    return type(target) is JittedCallable


def _named_like(function: Any) -> Any:
    """What pickle would find under a function's name."""
    found = sys.modules.get(function.__module__)
    for name in getattr(function, "__qualname__", "<none>").split("."):
        found = getattr(found, name, None)
    return found


# Modules


class JittedModule(ModuleProxy):
    """Mixed into a module's class. An instance has the original's `__dict__`, the same object."""

    __slots__ = ()
    _jitspec_slots = ("_jitspec_cache", "_jitspec_forward", "_jitspec_settings", "_jitspec_submodules")
    _jitspec_cache: Cache
    _jitspec_forward: JittedCallable
    _jitspec_settings: Settings
    _jitspec_submodules: Submodules

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Keywords stay keywords, because hooks can tell them from positional arguments.
        return self._jitspec_cache.call(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._jitspec_module, name)
        return found if is_dynamo_compiling() else self._jitspec_submodules.stand_in(name, found)

    @property
    def forward(self) -> Any:
        """The original's `forward` as it is now, jitted. As in eager, calling it skips the hooks."""
        current = self._jitspec_module.forward
        if self._jitspec_forward.__wrapped__ != current:
            object.__setattr__(self, "_jitspec_forward", JittedCallable(current, self._jitspec_settings))
        return self._jitspec_forward

    def __copy__(self) -> Any:
        return _wrap_module(copy.copy(self._jitspec_module), self._jitspec_settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = copy.deepcopy(self._jitspec_module, memo)
        # If the module refers back to this wrapper, then its copy has been made on the way.
        return memo[id(self)] if id(self) in memo else _wrap_module(module, self._jitspec_settings)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return wrap, (self._jitspec_module, self._jitspec_settings)


def _wrap_module(module: nn.Module, settings: Settings) -> Any:
    cls, cache = proxy_class(JittedModule, type(module)), _new_cache(module, settings)
    cache.wrapper = Wrapper(cls, JittedModule.__call__)
    return new_proxy(
        cls,
        module,
        __dict__=vars(module),
        _jitspec_cache=cache,
        _jitspec_forward=JittedCallable(module.forward, settings),
        _jitspec_settings=settings,
        _jitspec_submodules=Submodules(type(module).__qualname__, settings.options),
    )


# Finding the caches again


def caches_of(target: Any) -> list[Cache]:
    """The caches behind a jitted callable or module, or behind the jitted parts of any other object."""
    caches = _own_caches(target)
    if not caches:
        owners = target.modules() if isinstance(target, nn.Module) else [target]
        caches = [cache for owner in owners for part in _parts(owner) for cache in _own_caches(part)]
    if not caches:
        raise TypeError(
            f"this {type(target).__qualname__} is not jitted: "
            "pass what jitspec.jit returned, or an object with a jitted method"
        )
    return list(dict.fromkeys(caches))


def forward_caches(module: JittedModule) -> list[Cache]:
    """Most modules are used either through calls or through `forward`."""
    return _used([module._jitspec_cache, module._jitspec_forward.jitspec_cache])


def _used(caches: list[Cache]) -> list[Cache]:
    return [cache for cache in caches if any(cache.stats())] or caches[:1]


def _own_caches(target: Any) -> list[Cache]:
    if isinstance(target, JittedModule):
        return _used([*forward_caches(target), *target._jitspec_submodules.caches.values()])
    if isinstance(target, (types.MethodType, staticmethod, classmethod)):
        target = target.__func__
    cache = getattr(target, "jitspec_cache", None)
    return [cache] if isinstance(cache, Cache) else []


def _parts(owner: Any) -> Iterator[Any]:
    """An object, and the callables among its own and its class's attributes."""
    yield owner
    classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
    for namespace in (getattr(owner, "__dict__", {}), *map(vars, classes)):
        yield from (part for part in namespace.values() if callable(part) or isinstance(part, classmethod))
