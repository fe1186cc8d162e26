"""What some C callables do, in Python. A recording calls these instead, so that each step is watched."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable
from typing import Any

import numpy as np


class ComparedThenTested:
    """Stands for the left operand where one instruction would compare and take the result's truth."""

    def __init__(self, left: Any) -> None:
        self.left = left

    def __lt__(self, right: Any) -> bool:
        return bool(self.left < right)

    def __le__(self, right: Any) -> bool:
        return bool(self.left <= right)

    def __eq__(self, right: Any) -> bool:
        return bool(self.left == right)

    def __ne__(self, right: Any) -> bool:
        return bool(self.left != right)

    def __gt__(self, right: Any) -> bool:
        return bool(self.left > right)

    def __ge__(self, right: Any) -> bool:
        return bool(self.left >= right)


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def get_attributes(names: tuple[str, ...], obj: Any, /) -> Any:
    found = []
    for dotted in names:
        part = obj
        for name in dotted.split("."):
            part = getattr(part, name)
        found.append(part)
    return found[0] if len(names) == 1 else tuple(found)


def static_class_attribute(obj: type, attr: str) -> Any:
    """`inspect.getattr_static` of a class with a plain metaclass. `ExitStack` calls it from Python 3.15."""
    for base in (*obj.__mro__, *type(obj).__mro__):
        if attr in vars(base):
            return vars(base)[attr]
    raise AttributeError(attr)


def get_items(keys: tuple[Any, ...], obj: Any, /) -> Any:
    return obj[keys[0]] if len(keys) == 1 else tuple([obj[key] for key in keys])


def call_method(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], obj: Any, /) -> Any:
    return getattr(obj, name)(*args, **kwargs)


def tensor_as_array(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return np.asarray(tensor.numpy(), *args, **kwargs)


def _count_elements(counts: Any, items: Any, /) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


def _setitem(obj: Any, key: Any, item: Any, /) -> None:
    obj[key] = item


def _delitem(obj: Any, key: Any, /) -> None:
    del obj[key]


def _iadd(left: Any, right: Any, /) -> Any:
    left += right
    return left


def _isub(left: Any, right: Any, /) -> Any:
    left -= right
    return left


def _imul(left: Any, right: Any, /) -> Any:
    left *= right
    return left


def _ior(left: Any, right: Any, /) -> Any:
    left |= right
    return left


BUILTINS: dict[Any, Callable[..., Any]] = {
    operator.call: call,
    operator.setitem: _setitem,
    operator.delitem: _delitem,
    operator.iadd: _iadd,
    operator.isub: _isub,
    operator.imul: _imul,
    operator.ior: _ior,
    vars(collections)["_count_elements"]: _count_elements,  # for `Counter`
}
