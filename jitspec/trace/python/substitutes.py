"""Just before a call, swaps the operands that C code would use unseen for Python that does the same."""

from __future__ import annotations

import abc
import functools
import inspect
import itertools
import operator
import types
from typing import Any

import numpy as np
import torch

from ...core import constants, guards, ops, paths, recurrent
from ...core.tensor_spec import is_tensor
from ...host import torch_private
from ..output import bars, printing
from ..refusal import Refusal
from ..state import State
from ..tensors import recurrent_layers
from . import callbacks, numpy_rules, spelled_out

_GETTERS = (operator.attrgetter, operator.itemgetter, operator.methodcaller)
_IN_C = (types.BuiltinFunctionType, types.MethodWrapperType, types.MethodDescriptorType, *_GETTERS)
# The position of the callback, for those that take one without the keyword `key`.
_CALLBACKS: dict[Any, int] = {
    **dict.fromkeys((map, filter, functools.reduce, itertools.starmap, itertools.filterfalse), 0),
    **dict.fromkeys((itertools.dropwhile, itertools.takewhile), 0),
    **dict.fromkeys((itertools.accumulate, itertools.groupby), 1),
}
_TAKE_KEY = {sorted, min, max, list.sort, itertools.groupby}
# The positions of the arguments that they go through.
_ITERABLES: dict[Any, slice] = {
    **dict.fromkeys((list, tuple, enumerate, iter), slice(1)),
    zip: slice(None),
    map: slice(1, None),
}


def callee(state: State, function: Any, args: Any, keywords: Any = ()) -> Any:
    """What to call in the place of `function`. The last of `args` go with the `keywords`."""
    cls = type(function)
    if cls in _GETTERS:
        return _getter(state, function)
    if function is print:
        return printing.spelled_out
    if function is inspect.getattr_static and len(args) == 2 and type(args[0]) in (type, abc.ABCMeta):
        return spelled_out.static_class_attribute
    if cls is functools.partial and function.func is print:
        callbacks.read_partial(state, function)
        return functools.partial(printing.spelled_out, *function.args, **function.keywords)
    if cls is not types.BuiltinFunctionType:
        return function
    if function is np.asarray and args and is_tensor(args[0]) and state.arrays.are_followed:
        state.note_class(type(args[0]))
        is_plain = type(args[0]).__array__ is torch.Tensor.__array__
        return spelled_out.tensor_as_array if is_plain else function
    if function.__name__ in recurrent.CELLS and not keywords:
        return recurrent_layers.substitute(state, function, args)
    return spelled_out.BUILTINS.get(function, function) if constants.is_singleton(function) else function


def _getter(state: State, getter: Any) -> Any:
    """It cannot change, and `__reduce__` shows what it was made from."""
    make, args = getter.__reduce__()
    kwargs = {}
    if type(make) is functools.partial:  # a `methodcaller` with keywords
        args, kwargs = (*make.args, *args), make.keywords
    if (record := state.find(getter)) is not None:
        if not constants.is_constant((args, tuple(kwargs.values()))):
            raise Refusal(f"it calls {record.path}, which holds objects that can change", "Use a function.")
        if record.path.getter is not paths.itself:
            state.guard(record.path, guards.IS, getter)
        state.scalars.pin_all((args, tuple(kwargs.values())))
    if type(getter) is operator.methodcaller:
        return functools.partial(spelled_out.call_method, args[0], args[1:], kwargs)
    is_attribute = type(getter) is operator.attrgetter
    return functools.partial(spelled_out.get_attributes if is_attribute else spelled_out.get_items, args)


def arguments(state: State, function: Any, args: list[Any], keywords: tuple[str, ...]) -> list[Any]:
    """What to pass in the place of `args`, the last of which have the `keywords`."""
    if any(issubclass(type(arg), np.floating) for arg in args) and _takes_floats(function):
        return [numpy_rules.as_python_float(state, arg) for arg in args]
    if type(function) is types.BuiltinFunctionType and type(function.__self__) is list:
        function = getattr(list, function.__name__)
    elif type(function) not in (type, types.MethodDescriptorType) and not _is_builtin(function):
        return args
    args, count = list(args), len(args) - len(keywords)
    for position in range(count)[_ITERABLES.get(function, slice(0))]:
        args[position] = iterable(state, args[position])
    if _CALLBACKS.get(function, count) < count:
        args[_CALLBACKS[function]] = _callback(state, args[_CALLBACKS[function]])
    if function in _TAKE_KEY and "key" in keywords:
        position = count + keywords.index("key")
        args[position] = _callback(state, args[position])
    return args


def iterable(state: State, obj: Any) -> Any:
    """What C code is to go through in the place of `obj`."""
    return numpy_rules.iterable(state, bars.iterable(state, obj) if state.opaque else obj)


def _takes_floats(function: Any) -> bool:
    """Whether it is one of torch's functions that has kernels for floats that vary."""
    if type(function) is types.MethodDescriptorType:
        is_torchs = function.__objclass__ is torch_private.TensorBase
    else:
        is_torchs = _is_builtin(function) and torch_private.is_operator_binding(function)
    return is_torchs and ops.named(function.__name__.removeprefix("_foreach_")).floats is not None


def _is_builtin(function: Any) -> bool:
    return type(function) is types.BuiltinFunctionType and constants.is_singleton(function)


def _callback(state: State, function: Any) -> Any:
    if type(function) in _GETTERS or (type(function) in _IN_C and not callbacks.is_safe(state, function)):
        return functools.partial(spelled_out.call, function)
    return function
