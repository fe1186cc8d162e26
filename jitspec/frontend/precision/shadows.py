"""Shadows: stand-ins for a module and its children that read its tensors in the policy's type.

They are made for one call and look each attribute up in the original as it is asked for. So the original
is never changed, threads share nothing, and a trace is not guarded on attributes that the model ignores.
"""

from __future__ import annotations

import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..module_proxy import ModuleProxy, new_proxy, original, proxy_class
from .casts import Casts

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HALVES = (torch.float16, torch.bfloat16)
_slot = object.__getattribute__


class Shadow(ModuleProxy):
    __slots__ = ()
    _jitspec_slots = ("_jitspec_shadows", "_jitspec_members")
    _jitspec_shadows: Shadows
    _jitspec_members: dict[str, tuple[Any, Any]]  # what is stored under a name, and how it is read

    def __getattribute__(self, name: str) -> Any:
        attributes = vars(_slot(self, "_jitspec_module"))
        if name == "__dict__":
            return attributes
        if name not in attributes:
            return _slot(self, name)  # methods and properties get the shadow as `self`
        if name in _REGISTRIES:
            return _Registry(self, attributes[name])
        if name == "_flat_weights":  # torch's recurrent layers list their weights a second time
            return [getattr(self, weight, None) for weight in attributes["_flat_weights_names"]]
        value = attributes[name]
        if type(value) is OrderedDict:  # the tables of hooks, four of which each call of a module reads
            return value
        return _slot(self, "_jitspec_shadows").around_attribute(value)

    def __getattr__(self, name: str) -> Any:
        """Parameters, buffers and children are found here."""
        return _read(self, name, getattr(_slot(self, "_jitspec_module"), name))

    def __setattr__(self, name: str, value: Any) -> None:
        module = self._jitspec_module
        if isinstance(value, Tensor):
            stored = module._buffers.get(name, module._parameters.get(name))
            if stored is not None and value is self._jitspec_shadows.casts.existing(stored):
                return  # the second half of `self.total += x`
            value = _as_stored(value, stored)
        setattr(module, name, original(value) if isinstance(value, Shadow) else value)

    def _update_flat_weights(self) -> None:
        """Torch's recurrent layers would take the casts for new weights, and keep them."""

    # A shadow equals its module, so that a hook can use either as a dict key.

    def __eq__(self, other: object) -> bool:
        return self._jitspec_module is original(other)

    def __hash__(self) -> int:
        return hash(self._jitspec_module)


def _read(shadow: Shadow, name: str, stored: Any) -> Any:
    """A parameter, buffer or child as the shadow's own code sees it."""
    members = _slot(shadow, "_jitspec_members")
    if name in members:
        source, converted = members[name]
        if source is stored:
            return converted
    if nn.parameter.is_lazy(stored):  # it is cast once it has values
        return stored
    converted = _convert(shadow, stored)
    members[name] = stored, converted
    return converted


def _convert(shadow: Shadow, value: Any) -> Any:
    shadows: Shadows = _slot(shadow, "_jitspec_shadows")
    if not isinstance(value, Tensor):
        return shadows.around(value)
    # Batch norm takes half-precision inputs beside float32 statistics. That is the only mix that it accepts.
    is_batch_norm = issubclass(type(shadow), _BatchNorm)
    if is_batch_norm and value.dtype is torch.float32 and shadows.casts.dtype in _HALVES:
        return value
    return shadows.cast(value)


def _is_member(value: Any) -> bool:
    return issubclass(type(value), (nn.Module, nn.Parameter))


def _as_stored(value: Any, stored: Any) -> Any:
    """What takes the place of a floating buffer gets its dtype."""
    if type(value) is Tensor and stored is not None and value.is_floating_point():
        return value.to(stored.dtype) if stored.is_floating_point() else value
    return value


class _Registry(MutableMapping[str, Any]):
    """A module's parameters, buffers or children by name, as its shadow sees them."""

    def __init__(self, shadow: Shadow, stored: dict[str, Any]) -> None:
        self._shadow, self._stored = shadow, stored

    def __getitem__(self, name: str) -> Any:
        return _read(self._shadow, name, self._stored[name])

    def __setitem__(self, name: str, value: Any) -> None:
        self._stored[name] = _as_stored(value, self._stored.get(name))

    def __delitem__(self, name: str) -> None:
        del self._stored[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class ShadowClasses:
    """The shadow class for each module class. A trace cannot create one, so most are made ahead."""

    def __init__(self, root: Any) -> None:
        modules = root.modules() if isinstance(root, nn.Module) else ()
        self._known = {
            cls: proxy_class(Shadow, cls) for cls in {type(original(module)) for module in modules}
        }
        # The tracer does not look inside a cached function. It calls it again on each hit.
        self._derive: Callable[..., type] = functools.cache(proxy_class)

    def of(self, cls: type) -> type:
        return self._known[cls] if cls in self._known else self._derive(Shadow, cls)


class Shadows:
    """The shadows of one call."""

    def __init__(self, classes: ShadowClasses, casts: Casts) -> None:
        self.casts = casts
        self._classes = classes
        self._made: dict[nn.Module, Shadow] = {}

    def cast(self, tensor: Tensor) -> Tensor:
        return self.casts.of(tensor) if tensor.is_floating_point() else tensor

    def around(self, obj: Any) -> Any:
        """A module's shadow, or a module's method bound to its shadow. Anything else stays as it is."""
        if type(obj) is types.MethodType and isinstance(obj.__self__, nn.Module):
            return types.MethodType(obj.__func__, self.around(obj.__self__))
        if not isinstance(obj, nn.Module):
            return obj
        module = original(obj)  # a jitted child is inlined, without a policy of its own
        if module not in self._made:
            cls = self._classes.of(type(module))
            shadow = self._made[module] = new_proxy(cls, module, _jitspec_shadows=self, _jitspec_members={})
            # Read everything now, so that later reads change nothing, as a `scan` needs of its step.
            for registry in _REGISTRIES:
                for name, stored in getattr(module, registry).items():
                    _read(shadow, name, stored)
        return self._made[module]

    def around_attribute(self, value: Any) -> Any:
        """Models also keep children and parameters in plain lists and dicts, beside registering them."""
        cls = type(value)
        # Only the first item decides, so that a trace is not guarded on all of a list of something else.
        if cls is dict and value and _is_member(value[next(iter(value))]):
            return {key: self.around_attribute(item) for key, item in value.items()}
        if cls in (list, tuple) and value and _is_member(value[0]):
            return cls([self.around_attribute(item) for item in value])
        return self.cast(value) if cls is nn.Parameter else self.around(value)

    def release(self) -> None:
        """Break the cycle between this and its shadows."""
        self._made = {}
