"""What `jit` returns: a function that feels like the original, or a module that shares its state."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from .cache import Cache, Options

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _positional_names(function: Any) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # many builtins have no signature
        return ()
    return tuple(parameter.name for parameter in parameters if parameter.kind in _POSITIONAL)


def _keyword_slots(target: Any) -> tuple[str | None, ...]:
    """For each position, the keyword that may fill it. Only a function's own code is trusted for that."""
    function = target.__func__ if type(target) is types.MethodType else target
    if type(function) is not types.FunctionType:
        return ()
    code = function.__code__
    slots = (None,) * code.co_posonlyargcount + code.co_varnames[code.co_posonlyargcount : code.co_argcount]
    return slots if function is target else slots[1:]


def wrap_function(target: Callable[..., Any], options: Options) -> Callable[..., Any]:
    name = getattr(target, "__qualname__", type(target).__qualname__)
    cache = Cache(target, name, options, _positional_names(target))
    slots = _keyword_slots(target)

    def jitted(*args: Any, **kwargs: Any) -> Any:
        if kwargs:  # `f(x=x)` and `f(x)` share an entry
            for keyword in slots[len(args) :]:
                if keyword not in kwargs:
                    break
                args += (kwargs.pop(keyword),)  # type: ignore[arg-type]
        return cache.call(args, kwargs)

    functools.update_wrapper(jitted, target, updated=("__dict__",) if inspect.isroutine(target) else ())
    jitted.jitspec_cache = cache  # type: ignore[attr-defined]
    return jitted


class JittedModule:
    """Mixed into a module's class. An instance has the original's `__dict__`, the same object."""

    __slots__ = ()
    _jitspec_cache: Cache
    _jitspec_forward: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jitspec_cache.call(args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return wrap_module, (self._jitspec_cache.target, self._jitspec_cache.options)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._jitspec_cache.target, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitspec_cache.target, name)


def _forward(self: JittedModule, /, *args: Any, **kwargs: Any) -> Any:
    return self._jitspec_forward(*args, **kwargs)


@functools.cache
def _jitted_class(cls: type[nn.Module]) -> type:
    def fill(namespace: dict[str, Any]) -> None:
        forward = functools.wraps(cls.forward)(
            lambda self, /, *args, **kwargs: _forward(self, *args, **kwargs)
        )
        namespace.update(
            __slots__=("_jitspec_cache", "_jitspec_forward"), __module__=cls.__module__, forward=forward
        )
        namespace.update(__qualname__=cls.__qualname__, __doc__=cls.__doc__, __deepcopy__=None)

    return types.new_class(cls.__name__, (JittedModule, cls), exec_body=fill)


def wrap_module(module: nn.Module, options: Options) -> Any:
    if isinstance(module, JittedModule):
        module = module._jitspec_cache.target  # type: ignore[assignment]
    name, names = type(module).__qualname__, _positional_names(module.forward)
    jitted = object.__new__(_jitted_class(type(module)))
    forward = wrap_function(functools.partial(_call_forward, module), options)
    object.__setattr__(jitted, "__dict__", vars(module))
    object.__setattr__(jitted, "_jitspec_cache", Cache(module, name, options, names))
    object.__setattr__(jitted, "_jitspec_forward", forward)
    return jitted


def _call_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


def caches_of(target: Any) -> list[Cache]:
    """The caches behind a jitted function, method or module, or behind a module's jitted methods."""
    if isinstance(target, JittedModule):
        return [target._jitspec_cache, *caches_of(target._jitspec_forward)]
    if isinstance(target, nn.Module):
        found: dict[Cache, None] = {}
        for module in target.modules():
            methods = [m for space in (module, *type(module).__mro__) for m in vars(space).values()]
            jitted = [m for m in methods if type(m) is types.FunctionType and hasattr(m, "jitspec_cache")]
            for part in [module] if isinstance(module, JittedModule) else jitted:
                found.update(dict.fromkeys(caches_of(part)))
        if found:
            return list(found)
    elif isinstance(cache := getattr(target, "jitspec_cache", None), Cache):
        return [cache]
    elif isinstance(getattr(target, "__self__", None), JittedModule) and target.__name__ == "forward":
        return caches_of(target.__self__._jitspec_forward)
    raise TypeError(
        f"{target!r:.80} is not jitted: pass what jitspec.jit returned, or a module with a jitted method"
    )
