"""Proxies, which pass for a module and keep no state of their own.

A proxy is an instance of a subclass of the module's class. So the module's methods, properties and
operators run with the proxy as `self`, and `super()` works in them.
"""

from __future__ import annotations

import abc
import weakref
from typing import Any

from torch import nn

# An entry lasts only while its class is in use, so that it keeps no user's class alive.
_derived: weakref.WeakValueDictionary[tuple[type, int], type] = weakref.WeakValueDictionary()


class ModuleProxy:
    """The base of the mixins that `proxy_class` takes. Each lists its slots in `_jitspec_slots`."""

    __slots__ = ()
    _jitspec_slots: tuple[str, ...] = ()
    _jitspec_module: nn.Module

    def __init_subclass__(cls) -> None:
        """Keep the module's own hook from running: it may need arguments, or fill a registry."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)` in one of the module's methods builds an ordinary module."""
        return cls.__bases__[-1](*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lazy and parametrized modules change their class while they live."""
        return type(self._jitspec_module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitspec_module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._jitspec_module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._jitspec_module, name)

    def __del__(self) -> None:
        """The module lives on, so its own finalizer must not run."""


def proxy_class(mixin: type[ModuleProxy], cls: type) -> type:
    """The class of the `mixin` proxies for modules of class `cls`."""
    derived = _derived.get((mixin, id(cls)))
    if derived is None:
        namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
        namespace["__slots__"] = ("_jitspec_module", *mixin._jitspec_slots)
        # `torch.fx` and `torch.export` patch `Module.__call__` for a while. That resets the C call slot of
        # each subclass without a `__call__` of its own, and would end direct calls for good.
        if "__call__" in vars(mixin):
            namespace["__call__"] = mixin.__call__
        # A user's metaclass is bypassed like `__init_subclass__`. Abstract classes need their set-up.
        create: Any = abc.ABCMeta.__new__ if isinstance(cls, abc.ABCMeta) else type.__new__
        derived = _derived[mixin, id(cls)] = create(type(cls), cls.__name__, (mixin, cls), namespace)
    return derived


def new_proxy(derived: type, module: nn.Module, **slots: Any) -> Any:
    """An instance of a class from `proxy_class`."""
    instance: Any = object.__new__(derived)
    object.__setattr__(instance, "_jitspec_module", module)
    for name, value in slots.items():
        object.__setattr__(instance, name, value)
    return instance


def original(obj: Any) -> Any:
    """The module behind a proxy. Any other object is returned as it is."""
    return obj._jitspec_module if isinstance(obj, ModuleProxy) else obj
