"""The guards that describe one object, and the paths to what it holds. Arguments and state share them."""

from __future__ import annotations

import types
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from . import constants, guards, paths
from .constants import MISSING
from .guards import EQUALS, IS, KEYS, LENGTH, TYPE, Guard, define_test
from .paths import KWARGS, Path
from .tensor_spec import TensorSpec, coarse_shape, is_tensor

MAX_SIZE = 100_000  # objects in the arguments. Each becomes a guard, so this bounds the time to record.


class SpecError(ValueError):
    """The arguments are cyclic, too deep or too many to serve as a key."""


# Reading `dtype.str` builds it anew, which takes longer than the rest of the guard.
_DTYPE_NAMES = {dtype: dtype.str for dtype in map(np.dtype, "?bBhHiIlLefdFD")}


def _array_key(array: Any) -> Any:
    if type(array) is not np.ndarray:
        return None
    return _DTYPE_NAMES.get(array.dtype) or array.dtype.str, array.shape, array.strides


def _general_array_key(key: Any) -> Any:
    if key is None:
        return None
    dtype, shape, _ = key
    return dtype, coarse_shape(shape)


def _show_array(key: tuple[str, tuple[int, ...], tuple[int, ...]]) -> str:
    dtype, shape, _ = key
    return f"an array {np.dtype(dtype)}{list(shape)}"


def _observe_tensor(obj: Any) -> TensorSpec | None:
    return TensorSpec.of(obj) if is_tensor(obj) else None


class Geometry(NamedTuple):
    """A tensor's shape with all its strides, those of dimensions of size 1 included."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        return Geometry(tensor.shape, tensor.stride())

    def order_key(self) -> tuple[int, ...]:
        """Equal for tensors whose views agree in memory format: strides beyond the data count as one."""
        pairs = zip(self.shape, self.strides, strict=True)
        outermost = max((size * stride for size, stride in pairs if size != 1), default=2)
        return tuple([min(stride, outermost) for stride in self.strides])

    def __str__(self) -> str:
        return f"strided {self.strides}"


TENSOR = define_test("TENSOR", _observe_tensor, lambda spec: spec and spec.key(), str)
# For a tensor whose spec has variables. It leaves all sizes and strides to `general.guard_check`.
GENERAL_TENSOR = define_test(
    "GENERAL_TENSOR",
    _observe_tensor,
    lambda spec: spec and spec._replace(shape=len(spec.shape), strides=()),
    str,
)
# These follow `TENSOR` where a call depends on the strides that it leaves free.
STRIDES = define_test("STRIDES", Geometry.of, paths.itself, str)
STRIDE_ORDER = define_test("STRIDE_ORDER", Geometry.of, Geometry.order_key, str)
ARRAY = define_test("ARRAY", _array_key, paths.itself, _show_array)
GENERAL_ARRAY = define_test("GENERAL_ARRAY", _array_key, _general_array_key, _show_array)


def describe(obj: Any, path: Path, place: guards.Place | None = None) -> Guard:
    """The guard for one object, leaving aside what it contains."""
    cls = type(obj)
    if is_tensor(obj):
        test = TENSOR
    elif constants.is_singleton(obj):
        test = IS
    elif cls is not tuple and constants.is_constant(obj):
        test = EQUALS
    else:
        test = ARRAY if cls is np.ndarray else TYPE
    return Guard(path, test, test.observe(obj), place)


def item_path(parent: Path, base: Any, key: Any) -> Path:
    if not issubclass(base, dict):
        return Path(base.__getitem__, parent, (key,), f"{{}}[{key}]")
    if parent.getter in (paths.instance_dict, paths.thread_dict):
        label = f"{{}}.{key}"
    elif type(key) is not str:
        label = f"{{}}[{constants.show(key)}]"
    elif key.isidentifier() and (parent is KWARGS or not parent.label):
        label = key  # a keyword argument or a global
    else:
        label = f"{{}}[{key!r:.60}]"
    return Path(dict.get, parent, (key, MISSING), label)


def slot_owner(cls: type, name: str) -> type | None:
    """The class that defines the slot for an attribute, or None if instances keep it in their dict."""
    for base in cls.__mro__:
        if name in vars(base):
            is_slot = type(vars(base)[name]) is types.MemberDescriptorType
            return base if is_slot or (base is deque and name == "maxlen") else None
    return None


def attribute_path(obj: Any, path: Path, name: str) -> Path:
    """Where an instance stores an attribute: in a slot or in its dict."""
    if (owner := slot_owner(type(obj), name)) is not None:
        return path.field(owner, name)
    return item_path(path.then(paths.instance_dict), dict, name)


Children = list[tuple[Path, Any]]


def contents(obj: Any, base: Any, path: Path) -> tuple[Guard, Children]:
    """The guard on a builtin container's length or keys, and its items."""
    count = base.__len__(obj)
    if count > MAX_SIZE:
        raise SpecError(f"{path} has more than {MAX_SIZE:,} items")
    if count == 0 or not issubclass(base, (dict, set)):
        items = enumerate(base.__iter__(obj))
        return Guard(path, LENGTH, count), [(item_path(path, base, i), item) for i, item in items]
    keys = guards.raw_keys(obj)
    if not constants.is_constant(keys):
        raise SpecError(f"{path} has keys that are not constants")
    children = [] if base is set else [(item_path(path, base, key), dict.get(obj, key)) for key in keys]
    return Guard(path, KEYS, keys), children
