"""Which state an attribute access touches, following Python's own lookup order.

Hooks that are written in Python (`__getattr__`, properties, descriptors) need nothing here, because
their frames are watched like any other.
"""

from __future__ import annotations

import types
from typing import Any

import numpy as np

from ...core import guards, paths, tensor_spec
from ...core.constants import ATOMS, MISSING
from ...host import cpython, torch_private
from ..gradients import fields
from ..output.text import LAYOUT_METHODS
from ..refusal import Refusal
from ..state import State, class_writes, writes
from . import containers

_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_TUPLE_FIELD = type(vars(guards.Place)["line"])  # the descriptor for a field of any named tuple
_NAMES = ("__name__", "__qualname__", "__module__")
# Answers that follow from a tensor's spec, or that come through the dispatcher.
_TENSOR_ATTRIBUTES = set(
    """shape dtype device layout ndim nbytes itemsize T H mT mH real imag data is_cpu is_cuda is_mps is_xpu
    is_xla is_meta is_mtia is_sparse is_sparse_csr is_mkldnn is_quantized is_nested""".split()
)
_COPYING_METHODS = {"copy", "__copy__", "__add__", "__mul__"}
_ARRAY_ATTRIBUTES = {"shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes"}


def lookup(classes: tuple[type, ...], name: str) -> tuple[Any, Any]:
    """The first class that defines `name`, and what it holds there."""
    for cls in classes:
        found = cls.__dict__.get(name, MISSING)
        if found is not MISSING:
            return cls, found
    return None, MISSING


def is_in_python(cls: type, name: str) -> bool:
    """Whether a method is a Python function, whose frame will be watched."""
    _owner, method = lookup(cls.__mro__, name)
    return type(method) is types.FunctionType


def _is_data_descriptor(obj: Any) -> bool:
    if type(obj) in (types.FunctionType, types.MethodDescriptorType):  # the usual case
        return False
    return any("__set__" in vars(cls) or "__delete__" in vars(cls) for cls in type(obj).__mro__)


def _hold_class_attribute(state: State, owner: type, name: str, found: Any) -> None:
    """Register what a class holds. The guard on the class settles its identity."""
    if found is MISSING or type(found) is types.MethodDescriptorType:
        return
    if type(found) in (staticmethod, classmethod):
        found = found.__func__
    if isinstance(found, property):
        hooks = [hook for hook in (found.fget, found.fset, found.fdel) if hook is not None]
        if any(type(h) is not types.FunctionType and state.base_of(type(h)) is not object for h in hooks):
            raise Refusal(f"the property {owner.__qualname__}.{name} is written in C")
        if type(found) is property:
            found = found.fget
    elif type(found) is not types.FunctionType and type(found) not in (*_FIELDS, _TUPLE_FIELD):
        _, getter = lookup(type(found).__mro__, "__get__")
        if type(getter) is types.WrapperDescriptorType and _is_data_descriptor(found):
            raise Refusal(f"the descriptor {owner.__qualname__}.{name} is written in C")
    state.note_class(type(found))
    state.hold(found, f"{owner.__qualname__}.{name}")


def read(state: State, obj: Any, name: str, raw: bool = False) -> None:
    """`obj.name`. With `raw`, the call is already inside the class's own `__getattribute__`."""
    cls = type(obj)
    state.scalars.pin(name)
    if state.opaque and state.opaque_value(obj) and (name == "__dict__" or name in vars(obj)):
        raise Refusal(f"it reads the attribute {name} of a progress bar")
    if cls in ATOMS:
        if cls is not str or name not in LAYOUT_METHODS:  # the call of those decides
            state.scalars.pin(obj)
        return
    state.own_writes_met += name in state.class_writes
    if (cls, name) in state.instance_attributes:
        return _read_from_instance(state, obj, name, state.instance_attributes[cls, name])
    if cls is super:
        return read_through_super(state, obj.__thisclass__, obj.__self__, name)
    state.note_class(cls, name)
    if name in _COPYING_METHODS:
        state.read_hidden_fields(obj)
    has_hook = type(type.__getattribute__(cls, "__getattribute__")) is types.FunctionType
    if has_hook and not raw:
        return
    owner, found = lookup(cls.__mro__, name)
    if type(found) in _FIELDS:
        return _read_field(state, obj, owner, name)
    _hold_class_attribute(state, owner, name, found)
    if found is not MISSING and _is_data_descriptor(found):
        return
    if issubclass(cls, type):
        state.note_class(obj, name)
        owner, found = lookup(obj.__mro__, name)
        _hold_class_attribute(state, owner, name, found)
    elif cls is types.MethodType and found is MISSING:
        read(state, obj.__func__, name)
    else:
        if not has_hook and name not in _COPYING_METHODS:
            state.instance_attributes[cls, name] = found is not MISSING
        _read_from_instance(state, obj, name, found is not MISSING)


def _read_from_instance(state: State, obj: Any, name: str, is_in_class: bool) -> None:
    """The class leaves the attribute to the instance's `__dict__`, and may have a fallback of its own."""
    cls = type(obj)
    if (namespace := state.namespace(obj)) is not None:
        state.read_key(namespace, name)
        if issubclass(cls, types.ModuleType) and name not in namespace.obj:
            state.read_key(namespace, "__getattr__")
    if is_in_class or (record := state.find(obj)) is None:
        return
    if state.base_of(cls) is not object and cls is not np.ndarray and not hasattr(cls, "cache_info"):
        state.require_transparent(record)  # an array and an `lru_cache` are judged when they are used
    if isinstance(obj, dict):
        _, hook = lookup(cls.__mro__, "__getattr__")
        if hook in (dict.__getitem__, dict.get):  # it shows its keys as attributes
            state.read_key(record, name)


def read_through_super(state: State, start: type, obj: Any, name: str) -> None:
    cls = obj if isinstance(obj, type) and issubclass(obj, start) else type(obj)
    state.note_class(cls, name)
    state.own_writes_met += name in state.class_writes
    owner, found = lookup(cls.__mro__[cls.__mro__.index(start) + 1 :], name)
    if type(found) in _FIELDS:
        _read_field(state, obj, owner, name)
    else:
        _hold_class_attribute(state, owner, name, found)


def _read_field(state: State, obj: Any, owner: type, name: str) -> None:
    if name == "__class__":
        return
    if owner is torch_private.TensorBase:
        if name == "requires_grad":
            state.questions.note_requires_grad(state.operators.lookup(obj))
        elif name in fields.NAMES:
            fields.read(state, obj, name)
        elif name not in _TENSOR_ATTRIBUTES or (name == "nbytes" and obj.is_nested):
            raise Refusal(f"it reads Tensor.{name}")
        elif name in ("shape", "nbytes") and (general := state.sizes.spec_of(obj)):
            state.sizes.pin(general.shape)
    elif owner is torch_private.FunctionBase and name == "saved_tensors" and state.find(obj) is None:
        state.questions.saved_tensors_of.add(obj)
    elif isinstance(obj, type):
        state.note_class(obj, name)
        if name == "__dict__":
            state.hold(paths.proxied(vars(obj)), f"vars({obj.__qualname__})")
        elif name not in ("__mro__", "__bases__") and (name not in _NAMES or cpython.is_mutable_class(obj)):
            state.reach(getattr(obj, name, MISSING), paths.fixed(obj, obj.__qualname__).field(owner, name))
    elif name == "__dict__":
        state.namespace(obj)
    elif (record := state.find(obj)) is not None:
        if type(obj) is np.ndarray and name in _ARRAY_ATTRIBUTES:
            return
        if type(vars(owner)[name]) is not types.MemberDescriptorType:
            state.require_transparent(record)
        if owner is types.FunctionType and name in ("__globals__", "__builtins__"):
            state.hold(getattr(obj, name), "")
        state.read_field(record, owner, name)


def write(
    state: State, obj: Any, name: str, item: Any = None, delete: bool = False, raw: bool = False
) -> None:
    """`obj.name = item` or `del obj.name`."""
    cls = type(obj)
    state.scalars.pin(name)
    if state.opaque and state.opaque_value(obj):
        raise Refusal(f"it sets the attribute {name} of a progress bar")
    state.note_class(cls, name)
    _, hook = lookup(cls.__mro__, "__delattr__" if delete else "__setattr__")
    if not raw and type(hook) is types.FunctionType:
        return
    if not raw and hook in (dict.__setitem__, dict.__delitem__):
        return containers.store_item(state, obj, name, delete, raw=True)
    if name == "__dict__":
        raise Refusal(f"it replaces the __dict__ of a {cls.__qualname__}")
    if tensor_spec.is_tensor(obj) and hasattr(cls, name):
        if name == "grad" and lookup(cls.__mro__, name)[0] is torch_private.TensorBase:
            return fields.write(state, obj, item)
        if name == "requires_grad" and lookup(cls.__mro__, name)[0] is torch_private.TensorBase:
            return fields.set_requires_grad(state, obj, item)
        raise Refusal(f"it sets the attribute {name} of a tensor")
    if issubclass(cls, type):
        return class_writes.note(state, obj, name, item)
    owner, found = lookup(cls.__mro__, name)
    if found is not MISSING and _is_data_descriptor(found) and type(found) not in _FIELDS:
        return _hold_class_attribute(state, owner, name, found)
    record = state.find(obj)
    if record is not None:
        state.require_transparent(record)
    if type(found) not in _FIELDS:
        if (namespace := state.namespace(obj)) is not None:
            writes.set_key(state, namespace, name, delete)
    elif record is not None:
        if delete or type(found) is not types.MemberDescriptorType:
            raise Refusal(f"it changes {record.path}.{name}")
        writes.set_field(state, record, owner, name)
