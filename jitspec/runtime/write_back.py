"""What an entry does besides computing: building objects, and writing Python state back."""

from __future__ import annotations

import functools
import types
import warnings
from typing import Any

from ..core.paths import instance_dict
from ..host import torch_private

set_gradient = vars(torch_private.TensorBase)["grad"].__set__


def new_object(cls: type, base: Any, items: tuple[Any, ...], attributes: tuple[Any, ...]) -> Any:
    """An instance with the given content. Its constructor's work is already part of the trace."""
    obj = tuple.__new__(cls, items) if base is tuple else base.__new__(cls)
    if items and base is not tuple:
        replace_items(obj, base, items)
    if attributes:
        instance_dict(obj).update(attributes)
    return obj


def new_function(
    code: types.CodeType, namespace: dict[str, Any], defaults: Any, keyword_defaults: Any, closure: Any
) -> types.FunctionType:
    function = types.FunctionType(code, namespace, None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function


def new_partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> functools.partial[Any]:
    return functools.partial(function, *args, **keywords)


def set_attributes(obj: Any, attributes: tuple[Any, ...]) -> None:
    instance_dict(obj).update(attributes)


def replace_items(container: Any, base: Any, items: tuple[Any, ...]) -> None:
    base.clear(container)
    if issubclass(base, dict):
        for key, item in items:
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


def write_field(obj: Any, owner: type, name: str, item: Any) -> None:
    vars(owner)[name].__set__(obj, item)


def warn(message: str, category: type[Warning], file: str, line: int, namespace: dict[str, Any]) -> None:
    registry = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, file, line, namespace.get("__name__"), registry)
