"""Jits the calls that go through a jitted module to its submodules, as `self.decoder(z)` in `decode` does.

Many modules do their work in methods that never call `forward`. Those methods stay eager, since they also
tokenise, log and save. A submodule is swapped for a jitted stand-in only where it is called on the spot,
so no code can tell the two apart: `fast.decoder is model.decoder` holds.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from typing import Any

from torch import nn

from .. import trace
from ..cache import Cache, Options
from ..host import bytecode
from ..trace.invoke import call_module
from .keywords import positional_names
from .module_proxy import ModuleProxy

__unwatched__ = True  # during a recording it only hands back what it is given


class Submodules:
    """A cache for each name under which a submodule was called. None of them keeps its submodule alive."""

    def __init__(self, owner_name: str, options: Options) -> None:
        self.caches: dict[str, Cache] = {}
        self._owner_name = owner_name
        self._options = dataclasses.replace(options, strict=False)  # which is about the module's own calls

    def stand_in(self, name: str, attribute: Any) -> Any:
        """What a jitted module's `__getattr__` returns in the place of an attribute."""
        if trace.current() is not None or not _is_worth_jitting(attribute):
            return attribute
        if not bytecode.loads_to_call(sys._getframe(2), name):
            return attribute
        if name not in self.caches:
            names = (name, *positional_names(attribute.forward))
            self.caches[name] = Cache(call_module, f"{self._owner_name}.{name}", self._options, names)
        return functools.partial(_call, self.caches[name], attribute)


def _is_worth_jitting(attribute: Any) -> bool:
    """A single layer is about one operator, so it would not repay its compile."""
    is_plain_module = issubclass(type(attribute), nn.Module) and not isinstance(attribute, ModuleProxy)
    return is_plain_module and next(attribute.children(), None) is not None


def _call(cache: Cache, /, *args: Any, **kwargs: Any) -> Any:
    return cache.call(args, kwargs)
