"""What Python does with NumPy's arrays and scalars. On live ones (see `state.arrays`) that becomes nodes.

Each function returns None if it does not apply. The general rules then pin a scalar, and refuse an array.
"""

from __future__ import annotations

import math
import operator
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...core import constants, ir
from ...core.ir import Value
from ...core.tensor_spec import is_tensor
from ...runtime import array_errors
from ...runtime import arrays as runtime
from .. import sites
from ..state import State
from ..state.arrays import is_array, is_scalar
from ..verdict import HIDDEN, PLAIN, Verdict
from . import numpy_table as table
from .array_call import ArrayCall, Operands, check_silence, operand
from .builtins_table import IN_PLACE, OPERATORS

_FIXED_ATTRIBUTES = {"dtype", "itemsize", "ndim"}
_LAYOUT_ATTRIBUTES = {"nbytes", "shape", "size", "strides"}
# Objects through which C code reads the array later.
_WINDOWS = {"ctypes", "data", "flat", "__array_interface__", "__array_struct__"}
_VIEW_ATTRIBUTES = {"T", "mT", "real", "imag"}
_OPERATORS = {*OPERATORS.values(), operator.neg, operator.pos, operator.invert, abs}
_TO_NUMBER = {bool, float, int, round, operator.index, operator.contains}
_TO_NUMBER |= {getattr(math, name) for name in table.MATH}
_FLOAT_ARITHMETIC = set("+ - * / += -= *= /=".split())
_FLOATS = (torch.float32, torch.float64)
_REDUCTIONS = {sum, min, max, any, all}
_SCALAR_TYPES = {cls for cls in constants.ATOMS if issubclass(cls, np.generic)}
_ERROR_STATE = {np.errstate.__enter__, np.errstate.__exit__}
_BY_IDENTITY = (type, types.FunctionType, types.BuiltinFunctionType, type(np.clip))
# Those that are written in Python, and would otherwise be watched.
PYTHON_FUNCTIONS = {
    function
    for function in (*table.FUNCTIONS, *table.METADATA_FUNCTIONS, *_ERROR_STATE)
    if type(function) is types.FunctionType
}


def call(state: State, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict | None:
    """Any call of a function, an operator or a class."""
    cls, arrays = type(function), state.arrays
    if not arrays.are_followed or (cls not in _BY_IDENTITY and cls is not np.ufunc):
        return None
    if cls is np.ufunc:
        is_numpys = getattr(np, function.__name__, None) is function  # others may call Python, or warn
        has_out = len(args) > function.nin
        return _follow(state, function, "operator", args, kwargs) if is_numpys and not has_out else None
    if function in table.FUNCTIONS:
        return _follow(state, function, table.FUNCTIONS[function], args, kwargs)
    if function in _SCALAR_TYPES:
        return _follow(state, function, "asarray", args, kwargs)
    if function in _ERROR_STATE:
        return error_state(state, args[0])
    if function is np.copyto and len(args) == 2:
        return _follow(state, function, "copyto", args, kwargs, target=args[0])
    if function in _REDUCTIONS and len(args) == 1 and not kwargs:
        return _reduction(state, function, args[0])
    if kwargs or not any(map(arrays.is_live, args)):
        return _with_constant_array(state, function, args) if function in _OPERATORS else None
    if function in _OPERATORS:
        return _operator(state, function, args)
    if function in _TO_NUMBER:
        return _follow(state, function, function.__name__, args, kwargs)
    if function in (min, max):
        return _extremum(state, function, args)
    if function in table.METADATA_FUNCTIONS and len(args) == 1:
        arrays.fix_layout(args[0])
        return HIDDEN
    return None


def _with_constant_array(state: State, function: Any, args: tuple[Any, ...]) -> Verdict | None:
    """An operator whose other operand may be a Python number that varies."""
    has_array = any(is_array(arg) or is_scalar(arg) for arg in args)
    return _operator(state, function, args) if has_array and any(map(state.scalars.follows, args)) else None


def _operator(state: State, function: Any, args: tuple[Any, ...]) -> Verdict | None:
    is_in_place = function in IN_PLACE.values()
    has_sequence = any(isinstance(arg, (tuple, list, str, bytes)) for arg in args)
    if has_sequence and not any(map(is_array, args[:1] if is_in_place else args)):
        return None  # Python's own operator applies, as in `[0] * count`
    if isinstance(args[0], (str, bytes)):
        return None
    return _follow(
        state, function, "operator", args, {}, args[0] if is_in_place and is_array(args[0]) else None
    )


def method(state: State, owner: type, name: str, args: tuple[Any, ...], kwargs: Any) -> Verdict | None:
    """A method of a C type. The receiver is the first of `args`."""
    receiver = args[0]
    if not state.arrays.are_followed:
        return None
    if owner is np.ufunc and name in table.UFUNC_METHODS and getattr(np, receiver.__name__, None) is receiver:
        return _follow(state, getattr(receiver, name), name, args[1:], kwargs)
    if not (is_array(receiver) or is_scalar(receiver)):
        return None
    if name == "tolist":  # the call may go through the list, and nothing checks its length there
        state.arrays.fix_layout(receiver)
    if name == "__deepcopy__":  # numbers need no memo
        name, args = "__copy__", args[:1]
    if name in table.WRITING_METHODS and is_array(receiver):
        return _follow(state, getattr(np.ndarray, name), name, args, kwargs, target=receiver)
    return _follow(state, getattr(type(receiver), name), name, args, kwargs) if name in table.NAMES else None


def _follow(
    state: State, function: Any, name: str, args: Any, kwargs: Any, target: Any = None, key: Any = ...
) -> Verdict | None:
    if target is None:
        target = kwargs.get("out")
    writes_unasked = "overwrite_input" in kwargs or (name == "nan_to_num" and (args[1:] or "copy" in kwargs))
    if not args or writes_unasked or (target is not None and not is_array(target)):
        return None
    node = ArrayCall(
        state, function, function.__name__ if name == "operator" else name, args, kwargs, target, key
    )
    if not node.operands.are_plain:
        return None
    if not node.operands.live:
        state.use(node.operands.sizes)
        for array in node.operands.arrays:
            state.find(array)  # which refuses one that a tensor has taken over
        if array_errors.ignored_errors() != array_errors.IGNORED_BY_DEFAULT:  # it may be hiding a warning
            state.arrays.guard_error_state()
        probe = sites.WarningProbe(sites.Site.of(state.frame()))
        return Verdict(lambda _: check_silence(probe, node.name), hides_frames=True, has_result=False)
    options = Operands(state, (*args[1:], *kwargs.values()))
    if name in table.AVERAGES and name != "average" and options.live:
        return None  # as `where` and `ddof` do, they may leave too few elements
    is_copy = name in ("array", *table.CONVERSIONS) and len(args) == 1 and is_array(args[0]) and not kwargs
    cannot_fail = name in table.NEVER_FAIL or (is_copy and function not in _SCALAR_TYPES)
    may_fail = bool(options.live or options.sizes) or not cannot_fail
    return node.verdict(_is_unsure(name, node.operands, options, len(args)), may_fail)


def _is_unsure(name: str, operands: Operands, options: Operands, count: int) -> bool:
    """Whether the layout of the result may depend on values. `options` are the operands after the first."""
    if operands.has_ints:
        return True
    if name in table.BROADCASTING or (name == "where" and count == 3):
        return False
    if name == "getitem":
        return any(not is_array(index) or index.dtype.kind == "b" for index in options.live)
    return name not in table.SHAPED_BY_FIRST or bool(options.live)


def _reduction(state: State, function: Any, items: Any) -> Verdict | None:
    """Python's own `sum` and the like, where the type of the result cannot depend on values."""
    if type(items) in (list, tuple) and not state.scalars.follows(items):
        kinds = (float, np.ndarray) if function is sum else (float,)
        is_live = any(state.scalars.is_from_data(item) or state.arrays.is_live(item) for item in items)
        if not is_live or not all(
            type(item) in kinds or (function is sum and is_scalar(item)) for item in items
        ):
            return None
    elif _is_live(state, items) and items.ndim == 1:
        state.arrays.fix_layout(items)
    else:
        return None
    return _follow(state, function, function.__name__, (items,), {})


def _extremum(state: State, function: Any, args: tuple[Any, ...]) -> Verdict | None:
    """`min` or `max` of two numbers returns one of them, with its type. Each outcome gets an entry."""
    if len(args) != 2 or not all(is_scalar(arg) or type(arg) in (int, float) for arg in args):
        return None
    compare = operator.lt if function is min else operator.gt
    outcome = state.operators.emit(compare, *operand(state, args[::-1]), result=Value(), may_fail=True)
    state.operators.emit(ir.expect, outcome, compare(*args[::-1]), may_fail=True)
    return PLAIN


def with_python_floats(state: State, symbol: str, left: Any, right: Any) -> tuple[Any, Any]:
    """The operands of a tensor's operator, with a float for each varying number that acts like one."""

    def converted(obj: Any, other: Any) -> Any:
        if not is_tensor(other) or not state.scalars.follows(obj) or state.operators.custom_depth:
            return obj
        is_int = isinstance(obj, np.integer) or (type(obj) is int and state.scalars.is_from_data(obj))
        acts_like_float = is_int and symbol in _FLOAT_ARITHMETIC and other.dtype in _FLOATS
        if acts_like_float and abs(int(obj)) <= runtime.MAX_EXACT:
            return _follow_as_float(state, obj, runtime.exact_float)
        return as_python_float(state, obj)

    return converted(left, right) if symbol in ("+", "*") else left, converted(right, left)


def as_python_float(state: State, obj: Any) -> Any:
    """Torch takes a NumPy float as it does a Python one, which kernels can take too."""
    is_float = _is_live(state, obj) and isinstance(obj, np.floating)
    return _follow_as_float(state, obj, float) if is_float else obj


def _follow_as_float(state: State, obj: Any, convert: Any) -> float:
    number, operators = float(obj), state.operators
    value = operators.emit(convert, operand(state, obj), result=Value(), may_fail=convert is not float)
    state.scalars.follow(number, value, (obj,))
    return number


def error_state(state: State, manager: Any) -> Verdict | None:
    """Entering or leaving `np.errstate`. Each node takes the state along, so a hit need not enter it."""
    if type(manager) is not np.errstate or state.find(manager) is not None or not state.arrays.are_followed:
        return None
    state.arrays.guard_error_state()
    return HIDDEN


def _is_live(state: State, obj: Any) -> bool:
    return state.arrays.is_live(obj) and state.arrays.are_followed


def load_attribute(state: State, obj: Any, name: str) -> Verdict | None:
    if not _is_live(state, obj):
        if name in _WINDOWS:
            state.arrays.note_unseen_reader(obj)
        return None
    if name in _VIEW_ATTRIBUTES:
        return _follow(state, getattr, "getattr", (obj, name), {})
    if name in _LAYOUT_ATTRIBUTES:
        state.arrays.fix_layout(obj)
        return PLAIN
    is_method = type(getattr(type(obj), name, None)) is types.MethodDescriptorType
    return PLAIN if is_method or name in _FIXED_ATTRIBUTES or not hasattr(type(obj), name) else None


def load_item(state: State, obj: Any, key: Any) -> Verdict | None:
    if not (is_array(obj) and state.arrays.are_followed):
        return None
    return _follow(state, operator.getitem, "getitem", (obj, key), {})


def store_item(state: State, obj: Any, key: Any, item: Any) -> Verdict | None:
    if not (is_array(obj) and state.arrays.are_followed):
        return None
    verdict = _follow(state, operator.setitem, "setitem", (obj, key, item), {}, obj, key)
    return verdict and verdict._replace(has_result=False, swaps=False)


def length(state: State, obj: Any) -> Verdict | None:
    return load_attribute(state, obj, "shape")


def truth(state: State, obj: Any) -> Verdict | None:
    if not _is_live(state, obj) or obj.size != 1:
        return None
    outcome = state.operators.emit(bool, operand(state, obj), result=Value(), may_fail=True, in_order=True)
    state.operators.emit(ir.expect, outcome, bool(obj), may_fail=True)
    return PLAIN


def iterable(state: State, obj: Any) -> Any:
    """What to go through in the place of `obj`. No instruction would show C code taking an array's items."""
    return _items(obj) if is_array(obj) and obj.ndim and state.arrays.are_followed else obj


def _items(array: np.ndarray) -> Iterator[Any]:
    for index in range(len(array)):
        yield array[index]
