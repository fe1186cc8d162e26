"""An `ArgumentSpec` as a flat tuple, which is quick to make, hash and compare.

The tuple has one item for each guard of the spec, in the same order:

    f(x, (h, 0.5))  ->  (tuple, 2, <x>, tuple, 2, <h>, (float, <bits>), dict, 0)

`ArgumentSpec.key` derives it from the guards. `key_of` reads the same tuple from a call without making them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Size, Tensor, is_grad_enabled, strided
from torch.nn import Parameter

from ..host import signals, torch_private
from . import constants, guards, spec
from .constants import MAX_DEPTH, constant_key
from .object_guards import ARRAY, GENERAL_ARRAY, MAX_SIZE, SpecError
from .spec import Key
from .tensor_spec import TensorSpec, coarse_shape, is_tensor, stride_key

_MAX_ITEMS = 3 * MAX_SIZE  # an object has at most three: its type, its length or keys, and an alias


def key_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Key | None:
    """`ArgumentSpec.of(*args, **kwargs).key`, or None if the call has none. It runs no user code."""
    if torch_private.is_jit_tracing():  # sizes are tensors there
        return None
    try:
        if torch_private.any_function_mode():  # which would see each read of a shape
            with torch_private.without_function_modes():
                return key_of(args, kwargs)
        try:
            return _read(args, kwargs, open_registered=True)
        except SpecError:  # as in `spec.flatten`
            return _read(args, kwargs, open_registered=False)
    except Exception as error:
        signals.pass_on(error)
        return None


def _read(args: tuple[Any, ...], kwargs: dict[str, Any], open_registered: bool) -> Key:
    key: list[Any] = [tuple, len(args)]
    positions: dict[int, int] = {}
    _add(key, args, positions, 0, open_registered)
    if kwargs:
        key += dict, constant_key(tuple(kwargs))
        _add(key, kwargs.values(), positions, 0, open_registered)
    else:
        key += dict, 0
    return tuple(key)


def _add(
    key: list[Any], objects: Iterable[Any], positions: dict[int, int], depth: int, open_registered: bool
) -> None:
    """Append the items for `objects`. `positions` says, by id, where each earlier object begins in `key`."""
    for obj in objects:
        cls, position = type(obj), len(key)
        children: Sequence[Any] = ()
        if (cls is Tensor or cls is Parameter) and obj.layout is strided and not obj.is_nested:
            shape, strides = obj.shape, obj.stride()
            if 1 in shape:
                strides = stride_key(shape, strides)
            key.append((cls, shape, strides, obj.dtype, obj.device, obj.requires_grad and is_grad_enabled()))
        elif cls is tuple or cls is list:
            key += cls, len(obj)
            children = obj
        elif cls in constants.ATOMS or constants.is_constant(obj):
            key.append(constant_key(obj))
            continue
        elif is_tensor(obj):
            key.append(_unusual_tensor_item(obj))
        elif cls is np.ndarray:
            key.append(ARRAY.observe(obj))
        else:
            key.append(cls)
            children = _open(key, obj, open_registered)
        if cls is not tuple and (first := positions.setdefault(id(obj), position)) != position:
            key.append(spec.alias_item(first))
        if children:
            if depth > MAX_DEPTH or len(children) > MAX_SIZE or position > _MAX_ITEMS:
                raise SpecError("the arguments are cyclic, too deep or too many")
            _add(key, children, positions, depth + 1, open_registered)


def _unusual_tensor_item(tensor: Tensor) -> tuple[Any, ...]:
    described = TensorSpec.of(tensor)
    if any(type(number) is not int for number in (*described.shape, *described.strides)):
        raise SpecError("a size is symbolic")  # comparing it would constrain it, as under `torch.export`
    return spec.tensor_item(described)


def _open(key: list[Any], obj: Any, open_registered: bool) -> list[Any]:
    """The children of a container or a record. A container's length or keys are appended to `key`."""
    base = guards.container_base(obj)
    if base is None:
        return [spec.stored_value(obj, name) for name in spec.field_names(type(obj), open_registered)]
    if base.__len__(obj) > MAX_SIZE:
        raise SpecError("an argument has too many items")
    items = list(base.__iter__(obj))
    if not items or not issubclass(base, (dict, set)):
        key.append(len(items))
        return items
    if not constants.is_constant(names := tuple(items)):
        raise SpecError("an argument has keys that are not constants")
    key.append(constant_key(names))
    return [] if base is set else [dict.get(obj, name) for name in names]


def generalise(key: Key) -> Key:
    """The key without what may vary between the calls that one entry serves: sizes, ints and floats."""
    return tuple([_general_item(item) if type(item) is tuple else item for item in key])


def _general_item(item: tuple[Any, ...]) -> Any:
    cls = item[0]
    if cls is Tensor:  # a parameter's sizes never vary, and no entry takes a subclass
        _, shape, _strides, dtype, device, requires_grad = item
        return cls, coarse_shape(shape), dtype, device, requires_grad
    if type(cls) is str and len(item) == 3:  # the dtype of an array. The item for an alias is a pair.
        return GENERAL_ARRAY.key(item)
    return cls if cls in constants.INPUT_NUMBERS or cls is int or cls is Size else item
