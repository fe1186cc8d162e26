"""The names by which pickles refer to jitspec. They never change, wherever the code moves.

A pickle names a class or a function by its `__module__`, and so does `torch.serialization.safe_globals`.
So each object here keeps the module name under which it was first released. `saved` adds its own on import.
"""

from __future__ import annotations

import sys
import types
from typing import Any

from ..cache import FallbackError, Options, Stats
from ..core import constants, guards, object_guards, paths, spec, tensor_spec
from ..host import torch_private
from . import precision, wrappers

NAMES: set[tuple[str, str]] = set()  # (module, name)


def keep_names(module_name: str, /, **objects: Any) -> None:
    """Have pickle write and find these objects in `module_name`, whether or not that is still a file."""
    if module_name not in sys.modules:
        first, *_ = objects.values()
        sys.modules[module_name] = _copy_of(sys.modules[first.__module__], module_name)
    for name, obj in objects.items():
        first_line = getattr(obj, "__firstlineno__", None)
        obj.__module__ = module_name
        if first_line is not None:  # Python 3.13 has just removed it, and `inspect` needs it
            obj.__firstlineno__ = first_line
        setattr(sys.modules[module_name], name, obj)
        NAMES.add((module_name, name))


def _copy_of(module: types.ModuleType, name: str) -> types.ModuleType:
    """`inspect` and `typing` look for a class's file and globals in the module that it names."""
    copy = types.ModuleType(name)
    for key in vars(module).keys() - vars(copy).keys() - {"__path__"}:
        setattr(copy, key, getattr(module, key))
    return copy


def _pytree_parts(obj: Any) -> tuple[tuple[Any, ...], Any]:
    """The step by which the paths of a 0.1.0 spec enter a class that is registered with torch's pytree."""
    children, context = torch_private.PYTREE_NODES[type(obj)].flatten_fn(obj)
    return tuple(children), context


keep_names("jitspec.cache.cache", FallbackError=FallbackError)
keep_names("jitspec.cache.counters", Stats=Stats)
keep_names("jitspec.cache.options", Options=Options)
keep_names(
    "jitspec.guards",
    Guard=guards.Guard,
    MISSING=constants.MISSING,
    Path=paths.Path,
    _test_named=guards._test_named,
    instance_dict=paths.instance_dict,
    read_field=paths.read_field,
)
keep_names("jitspec.precision", Precision=precision.Precision)
keep_names(
    "jitspec.spec",
    ArgumentSpec=spec.ArgumentSpec,
    SpecError=object_guards.SpecError,
    TensorSpec=tensor_spec.TensorSpec,
    _pytree_parts=_pytree_parts,
)
keep_names(
    "jitspec.wrappers", JittedCallable=wrappers.JittedCallable, Settings=wrappers.Settings, wrap=wrappers.wrap
)
