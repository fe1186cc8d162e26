"""What a saved entry assumes about a call. Unlike guards, checks need none of the source's classes."""

from __future__ import annotations

import enum
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..core import constants, guards, paths, spec, tensor_spec
from ..core.constants import MISSING, constant_key, show
from ..core.tensor_spec import TensorSpec
from ..host import torch_settings
from .errors import limited, need, typed
from .operands import MAX_NESTING, attribute_name, decode, decode_layout, size, torch_name


class Attribute(NamedTuple):
    name: str


# "args", "kwargs" or "state", then indices, keys and attributes. Or "settings", then the name of one.
Route = tuple[Any, ...]


def decode_route(data: Any) -> Route:
    root, *rest = limited(data, MAX_NESTING, "steps in a path")
    need(root in ("args", "kwargs", "state"), f"a path cannot start at {root!r}")
    need(root != "state" or (rest and type(rest[0]) is str), "a path into the state needs a name")
    steps = decode(rest, {"attribute": lambda name: Attribute(attribute_name(name))})
    need(all(type(s) is Attribute or constants.is_constant(s) for s in steps), "a key is not a constant")
    return (root, *steps)


def _setting_route(data: list[Any]) -> Route:
    need(len(data) == 2 and typed(data[1], str) in torch_settings.SAVED, f"{data[1:]} is not a known setting")
    return tuple(data)


def show_route(route: Route, parameters: Sequence[str | None] = ()) -> str:
    text, *steps = route
    if steps and text != "args":
        text = str(steps.pop(0))
    elif steps and steps[0] in range(len(parameters)) and parameters[int(steps[0])]:
        text = parameters[int(steps.pop(0))]
    return text + "".join(f".{s.name}" if type(s) is Attribute else f"[{show(s)}]" for s in steps)


def fetch(route: Route, roots: dict[str, Any]) -> Any:
    """The object at the end of a route, or `MISSING`. No hook of a user's class runs."""
    if route[0] == "settings":
        return torch_settings.SAVED[route[1]]()
    obj = roots[route[0]]
    for step in route[1:]:
        base: Any = guards.container_base(obj)
        try:
            if type(step) is Attribute:
                obj = spec.attribute_path(obj, paths.ARGS, step.name).fetch({paths.ARGS: obj})
            else:
                obj = dict.get(obj, step, MISSING) if isinstance(obj, dict) else base.__getitem__(obj, step)
        except (AttributeError, IndexError, TypeError):
            return MISSING
    return obj


def kind_of(cls: type) -> str:
    """A container's builtin base, or else the class's name."""
    bases = (base for base in guards.CONTAINERS if issubclass(cls, base))
    return "dict" if issubclass(cls, dict) else next(bases, cls).__name__


def modes(ask: Callable[..., Any] = operator.call) -> dict[str, str | None]:
    """The ambient settings that change which operators a call runs. `ask` answers for torch's getters."""
    autocast = ask(torch.is_autocast_enabled, "cpu") and torch_name(ask(torch.get_autocast_dtype, "cpu"))
    return {"default_dtype": torch_name(ask(torch.get_default_dtype)), "autocast": autocast or None}


def same_layout(tensor: Any, expected: TensorSpec) -> bool:
    """A dimension of one element may have any stride, and so may an empty tensor."""
    if tuple(tensor.shape) != expected.shape or tensor.dtype != expected.dtype:
        return False
    pairs = zip(expected.shape, tensor.stride(), expected.strides, strict=True)
    return 0 in expected.shape or all(n == 1 or a == b for n, a, b in pairs)


def _is_tensor(obj: Any, expected: TensorSpec) -> bool:
    found = TensorSpec.of(obj) if tensor_spec.is_tensor(obj) else None
    if not (found and found.is_plain and obj.is_cpu and not found.requires_grad):
        return False
    return same_layout(obj, expected) and (0 in expected.shape or expected.is_strided_like(obj))


def _is_kind(obj: Any, kind: str) -> bool:
    stands_in = type(obj) is types.SimpleNamespace and kind not in _BUILTIN_KINDS
    return stands_in or kind_of(type(obj)) == kind


def _equals(obj: Any, expected: Any) -> bool:
    if isinstance(obj, enum.Enum) and not isinstance(expected, enum.Enum):  # its class was not imported
        obj = obj.value
    return constant_key(obj) == constant_key(expected)


def _keys(obj: Any) -> tuple[Any, ...] | None:
    return guards.raw_keys(obj) if isinstance(obj, dict | set) else None


def _constant(data: Any) -> Any:
    value = decode(data, {})
    need(constants.is_constant(value), "a constant is expected")
    return value


def _array(data: Any) -> tuple[Any, ...]:
    return typed(data["dtype"], str), *(tuple(typed(n, int) for n in data[k]) for k in ("shape", "strides"))


class Test(NamedTuple):
    decode: Callable[[Any], Any]
    accepts: Callable[[Any, Any], bool]
    show: Callable[[Any], str]


_BUILTIN_KINDS = {"float", "Generator", *map(kind_of, guards.CONTAINERS)}
TESTS = {
    "tensor": Test(decode_layout, _is_tensor, str),
    "strides": Test(
        lambda strides: tuple(map(size, typed(strides, list))),
        lambda obj, strides: tensor_spec.is_tensor(obj) and obj.stride() == strides,
        "strided {}".format,
    ),
    "requires_grad": Test(
        lambda flag: typed(flag, bool),
        lambda obj, flag: tensor_spec.is_tensor(obj) and obj.requires_grad is flag,
        "a tensor with requires_grad={}".format,
    ),
    "array": Test(_array, lambda obj, key: spec.ARRAY.observe(obj) == key, spec.ARRAY.show),
    "equals": Test(_constant, _equals, show),
    "kind": Test(lambda name: typed(name, str), _is_kind, "a {}".format),
    "length": Test(
        size,
        lambda obj, n: bool(guards.container_base(obj)) and guards.raw_length(obj) == n,
        guards.LENGTH.show,
    ),
    "keys": Test(_constant, lambda obj, keys: _equals(_keys(obj), keys), guards.KEYS.show),
    "keywords": Test(
        lambda names: tuple(typed(name, str) for name in typed(names, list)),
        lambda obj, names: set(_keys(obj) or ()) == set(names),
        guards.KEYS.show,
    ),
    "same": Test(
        decode_route, lambda obj, other: obj is other, lambda r: f"the same object as {show_route(r)}"
    ),
}


class Check(NamedTuple):
    route: Route
    test: str
    expected: Any

    @staticmethod
    def decode(data: dict[str, Any]) -> Check:
        test = data["test"]
        # Only a check may name a setting, so that nothing can write to one or compute with it.
        route = (
            _setting_route(data["path"]) if data["path"][:1] == ["settings"] else decode_route(data["path"])
        )
        return Check(route, test, TESTS[test].decode(data["expected"]))

    def holds(self, roots: dict[str, Any]) -> bool:
        expected = fetch(self.expected, roots) if self.test == "same" else self.expected
        return TESTS[self.test].accepts(fetch(self.route, roots), expected)

    def show(self, parameters: Sequence[str | None]) -> str:
        return f"{show_route(self.route, parameters)}: {TESTS[self.test].show(self.expected)}"

    def complaint(self, roots: dict[str, Any], parameters: Sequence[str | None]) -> str:
        obj = fetch(self.route, roots)
        found, advice = show(obj), ""
        if tensor_spec.is_tensor(obj):
            found = "another tensor" if self.test == "same" else str(TensorSpec.of(obj))
            if self.test == "requires_grad":
                found = TESTS[self.test].show(obj.requires_grad)
            elif TensorSpec.of(obj).requires_grad:
                advice = " (a loaded program has no gradients: detach it, or call under torch.no_grad())"
        elif (key := spec.ARRAY.observe(obj)) is not None:
            found = spec.ARRAY.show(key)
        elif self.test in ("length", "keys", "keywords") and guards.container_base(obj):
            found = guards.KEYS.show(_keys(obj)) if _keys(obj) is not None else guards.LENGTH.show(len(obj))
        saved = TESTS[self.test].show(self.expected)
        return f"{show_route(self.route, parameters)} is {found}, was saved as {saved}{advice}"
