"""Guards to and from JSON, where they are called checks.

A loaded program has none of the source's classes. So a guard on a type comes back as one on the type's name,
and a few others come back with a test that accepts more than the tracer's does.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..core import constants, guards, object_guards, sizes
from ..core.constants import constant_key, show
from ..core.guards import EQUALS, IS, KEYS, LENGTH, SAME, TYPE, Guard, Test
from ..core.paths import Path, itself
from ..core.tensor_spec import TensorSpec, is_tensor
from ..host import signals
from . import access, operands, variables
from .errors import ProgramError, require, typed


def _plain_spec(obj: Any) -> TensorSpec | None:
    """A parameter counts as a tensor."""
    found = object_guards.TENSOR.observe(obj)
    return found._replace(type=torch.Tensor) if found is not None and found.is_plain else None


def _layout_key(tensor: TensorSpec | None) -> Any:
    if tensor is not None and 0 in tensor.shape:  # its strides address nothing
        return tensor._replace(strides=())
    return object_guards.TENSOR.key(tensor)


def _strides(obj: Any) -> tuple[int, ...] | None:
    return obj.stride() if is_tensor(obj) else None


def _requires_grad(obj: Any) -> bool | None:
    return obj.requires_grad if is_tensor(obj) else None


def _value(obj: Any) -> Any:
    """A member of an enum that was not imported has been loaded as its value."""
    return obj.value if isinstance(obj, enum.Enum) else obj


def _kind_of(cls: type) -> str:
    """A container's builtin base, or else the class's name."""
    if issubclass(cls, dict):
        return "dict"
    return next((base for base in guards.CONTAINERS if issubclass(cls, base)), cls).__name__


LAYOUT = Test("LAYOUT", _plain_spec, _layout_key, str)
# It leaves the sizes and strides to the entry's size check.
GENERAL_LAYOUT = Test("GENERAL_LAYOUT", _plain_spec, object_guards.GENERAL_TENSOR.key, str)
LAYOUTS = (LAYOUT, GENERAL_LAYOUT)
ALL_STRIDES = Test("ALL_STRIDES", _strides, itself, "strided {}".format)
REQUIRES_GRAD = Test("REQUIRES_GRAD", _requires_grad, itself, "a tensor with requires_grad={}".format)
VALUE = Test("VALUE", _value, constant_key, show)
KIND = Test("KIND", lambda obj: _kind_of(type(obj)), itself, "a {}".format)
KEYWORDS = Test("KEYWORDS", KEYS.observe, frozenset, KEYS.show)  # in any order
_BUILTIN_KINDS = {"int", "Generator", *map(_kind_of, (*constants.INPUT_NUMBERS, *guards.CONTAINERS))}


def _kind_test(name: str) -> Test:
    """A `SimpleNamespace` passes for an instance of any of the user's classes."""
    if name in _BUILTIN_KINDS:
        return KIND
    return KIND._replace(
        observe=lambda obj: name if type(obj) is types.SimpleNamespace else KIND.observe(obj)
    )


def encode(guard: Guard, table: variables.Writer | None = None) -> dict[str, Any]:
    """`guard` is one that the tracer made, or one with a test from here, on the paths of `access`."""
    test, expected = _encode_test(guard, table)
    return {"path": access.encode(guard.path), "test": test, "expected": expected}


def _encode_test(guard: Guard, table: variables.Writer | None) -> tuple[str, Any]:
    test, expected = guard.test, guard.expected
    if test is object_guards.TENSOR:
        return "tensor", operands.encode_layout(expected)
    if test is object_guards.GENERAL_TENSOR and table is not None:
        return "tensor", operands.encode_layout(expected, table.size)
    if test is object_guards.STRIDES:
        return "strides", list(expected.strides)
    if test is REQUIRES_GRAD:
        return "requires_grad", expected
    if test in (object_guards.ARRAY, object_guards.GENERAL_ARRAY):
        dtype, shape, strides = expected
        name = "array" if test is object_guards.ARRAY else "general_array"
        return name, {"dtype": dtype, "shape": list(shape), "strides": list(strides)}
    if test is TYPE:
        is_code = issubclass(expected, types.FunctionType | types.MethodType | nn.Module)
        require(not is_code, f"a {expected.__qualname__} cannot be an argument of a saved program")
        return "kind", _kind_of(expected)
    if test is SAME:
        return "same", access.encode(expected)
    if test is LENGTH:
        return "length", expected
    if test is KEYWORDS:
        return "keywords", sorted(expected)
    require(test in (IS, EQUALS, KEYS), f"a saved program cannot check that {guard}")
    require(constants.is_constant(expected), f"{show(expected)} cannot be saved")
    return "keys" if test is KEYS else "equals", operands.encode(expected)


def decode(data: dict[str, Any], parameters: Sequence[str | None], table: variables.Reader) -> Guard:
    path = access.decode(data["path"], parameters, may_be_setting=True)
    if data["test"] == "tensor":
        spec = table.layout(data["expected"])
        return Guard(path, GENERAL_LAYOUT if sizes.is_symbolic(spec) else LAYOUT, spec)
    return Guard(path, *_decode_test(data["test"], data["expected"], parameters))


def _decode_test(name: Any, expected: Any, parameters: Sequence[str | None]) -> tuple[Test, Any]:
    match name:
        case "strides":
            return ALL_STRIDES, tuple(map(operands.size, typed(expected, list)))
        case "requires_grad":
            return REQUIRES_GRAD, typed(expected, bool)
        case "array" | "general_array":
            shape, strides = _tuple_of(int, expected["shape"]), _tuple_of(int, expected["strides"])
            test = object_guards.ARRAY if name == "array" else object_guards.GENERAL_ARRAY
            return test, (typed(expected["dtype"], str), shape, strides)
        case "kind":
            return _kind_test(typed(expected, str)), expected
        case "same":
            return SAME, access.decode(expected, parameters)
        case "length":
            return LENGTH, operands.size(expected)
        case "keywords":
            return KEYWORDS, _tuple_of(str, typed(expected, list))
        case "keys":
            return KEYS, _constant(expected)
        case "equals":
            value = _constant(expected)
            return EQUALS if isinstance(value, enum.Enum) else VALUE, value
    raise ProgramError(f"{name!r} is not a test")


def _tuple_of(cls: type, items: Any) -> tuple[Any, ...]:
    return tuple(typed(item, cls) for item in items)


def _constant(data: Any) -> Any:
    value = operands.decode(data, {})
    require(constants.is_constant(value), "a constant is expected")
    return value


def holds(guard: Guard, found: dict[Path, Any]) -> bool:
    with signals.suppress(AttributeError, TypeError):  # such as the length of what is not a container
        return guard.holds(found)
    return False


def complaint(guard: Guard, found: dict[Path, Any]) -> str:
    """Why a guard that does not hold turns a call down."""
    obj, advice = guard.path.fetch(found), ""
    if is_tensor(obj) and guard.test is not REQUIRES_GRAD and TensorSpec.of(obj).requires_grad:
        advice = " (a loaded program has no gradients: detach it, or call under torch.no_grad())"
    saved = guard.test.show(guard.expected)
    return f"{guard.path} is {_describe(obj, guard.test)}, was saved as {saved}{advice}"


def _describe(obj: Any, test: Test) -> str:
    if is_tensor(obj):
        if test is REQUIRES_GRAD:
            return test.show(obj.requires_grad)
        return "another tensor" if test is SAME else str(TensorSpec.of(obj))
    if (array := object_guards.ARRAY.observe(obj)) is not None:
        return object_guards.ARRAY.show(array)
    if test in (LENGTH, KEYS, KEYWORDS) and guards.container_base(obj):
        test = KEYS if isinstance(obj, dict | set) else LENGTH
        return test.show(test.observe(obj))
    return show(obj)
