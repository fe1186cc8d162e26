"""Functions that are handed to C code, as in `sorted(items, key=f)`. No instruction shows their calls."""

from __future__ import annotations

import functools
import operator
import types
from typing import Any

import numpy as np

from ...core import constants, ops
from ...host import torch_private
from ..refusal import Refusal
from ..state import State
from ..tensors.torch_calls import is_transparent
from . import attributes
from .builtins_table import PRINTING_METHODS, PURE, SHALLOW, VALUE_TYPES


def check(state: State, function: Any) -> None:
    """Refuse a callback unless its frame will be watched, or it needs no rule."""
    while type(function) is types.MethodType:
        function = function.__func__
    if not is_safe(state, function):
        raise Refusal(f"it hands {constants.show(function)} to a builtin, which calls it unseen")
    if type(function) is types.BuiltinFunctionType and ops.named(function.__name__).call is ops.Call.METADATA:
        state.sizes.is_read_unseen = True  # as by `map(torch.numel, tensors)`


def is_watched(function: Any) -> bool:
    """Whether it is a function or a method that is written in Python."""
    return type(function.__func__ if type(function) is types.MethodType else function) is types.FunctionType


def read_partial(state: State, partial: functools.partial[Any]) -> None:
    for name in ("func", "args", "keywords"):
        attributes.read(state, partial, name)
    state.open(partial.keywords)


def is_safe(state: State, function: Any) -> bool:
    cls = type(function)
    if cls is types.FunctionType or attributes.is_in_python(cls, "__call__"):
        return True
    if cls is functools.partial:
        read_partial(state, function)
        return type(function.func) is types.FunctionType
    if cls is np.ufunc or cls is operator.itemgetter:
        return True
    if isinstance(function, type):
        state.note_class(function)
        return state.base_of(function) is object or function in (*PURE, *SHALLOW, type)
    if cls is types.BuiltinFunctionType and constants.is_singleton(function):
        is_operator = torch_private.is_operator_binding(function) and is_transparent(function.__name__)
        return is_operator or function in PURE or function is len
    is_method_of_value = getattr(function, "__objclass__", None) in VALUE_TYPES
    return is_method_of_value and function.__name__ not in PRINTING_METHODS
