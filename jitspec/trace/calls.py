"""Judges each call before it runs. Python functions are watched; C callables must be listed here."""

from __future__ import annotations

import abc
import builtins
import collections
import contextvars
import functools
import itertools
import math
import operator
import re
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _torch, guards
from ..guards import MISSING
from ..ir import Value
from ..spec import is_tensor
from . import attributes, containers
from .refusal import Refusal
from .state import State
from .torch_calls import OPERATORS, After, TorchCall, is_transparent, read_data


class Verdict(NamedTuple):
    """How to watch the rest of an instruction."""

    after: After | None = None
    hides_frames: bool = False  # Python code that runs beneath it is not part of the trace
    has_result: bool = True
    makes_number: bool = False  # `after` follows the result by its identity
    consumes: bool = False  # C code looks into what the Python code beneath it returns


PLAIN, CONSUMES = Verdict(), Verdict(consumes=True)
Handler = Callable[..., "Verdict | None"]
_LRU_CACHE = type(functools.lru_cache(lambda: None))
_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType)
_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType)


def _from(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


# The result depends on nothing but the arguments and all that they hold.
_PURE = {
    *_from(
        builtins, "abs all any ascii bin bool bytes chr complex divmod filter float format frozenset hash"
    ),
    *_from(builtins, "hex int map max min oct ord pow range repr round set slice sorted str sum"),
    *(f for f in vars(math).values() if callable(f)),
    *(f for symbol, f in OPERATORS.items() if not f.__name__.startswith("i")),
    *_from(operator, "neg pos abs not_ truth index invert is_ is_not contains getitem itemgetter"),
    *_from(itertools, "accumulate chain combinations count cycle groupby islice pairwise permutations"),
    *_from(itertools, "product repeat starmap takewhile zip_longest"),
    *_from(torch, "Size device finfo iinfo"),
    *_from(np, "array asarray arange zeros dtype"),
    *(cls for cls in guards.ATOMS if issubclass(cls, np.generic)),
    functools.reduce,
    collections.defaultdict,
    sys.intern,
}
# These go through their arguments' items without looking into them.
_SHALLOW = {tuple, list, zip, enumerate, reversed, iter, next, collections.deque}
# These look at no more than types.
_BLIND = {
    *_from(builtins, "callable super object property staticmethod classmethod"),
    *_from(types, "MethodType MappingProxyType SimpleNamespace"),
    functools.partial,
    weakref.ref,
    object.__new__,
    *_torch.CONSTANT_FUNCTIONS,
}
_QUERIES = {threading.get_ident, sys.getrecursionlimit, abc.get_cache_token, torch.is_autocast_enabled}
_VALUE_TYPES = (
    str,
    bytes,
    int,
    float,
    complex,
    range,
    slice,
    frozenset,
    torch.Size,
    torch.dtype,
    torch.device,
)
_PURE_OWNERS = (*_VALUE_TYPES, np.generic, np.ndarray, np.ufunc, np.dtype, re.Pattern, re.Match)
_NUMERIC = {math.sqrt, math.exp, math.log, math.sin, math.cos, math.tanh, abs, float, operator.neg}
_CONVERSIONS = {float: "__float__", int: "__int__", bool: "__bool__"}


class Calls:
    def __init__(self, state: State) -> None:
        self.state = state
        self.frame: Any = None  # the frame that makes the call
        self.warnings: list[tuple[Any, ...]] = []
        self.context_depth: collections.Counter[Any] = collections.Counter()
        self.autocast_queries: dict[tuple[Any, ...], None] = {}
        self._special: dict[Any, Handler] = {
            getattr: lambda obj, name, default=None: self.load_attribute(obj, name),
            hasattr: lambda obj, name: attributes.read(state, obj, name),
            setattr: lambda obj, name, value: attributes.write(state, obj, name),
            delattr: lambda obj, name: attributes.write(state, obj, name, delete=True),
            isinstance: self._isinstance,
            issubclass: self._isinstance,
            type: self._type,
            len: lambda obj: containers.length(state, obj),
            vars: lambda obj: attributes.read(state, obj, "__dict__"),
            globals: lambda: None,
            id: self._id,
            dict: self._dict,
            collections.OrderedDict: self._dict,
            warnings.warn: self._warn,
            operator.getitem: self.load_item,
            vars(abc)["_abc_instancecheck"]: self._abstract_check,
            vars(abc)["_abc_subclasscheck"]: self._abstract_check,
        }

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        state, cls = self.state, type(function)
        if cls is types.FunctionType:
            return PLAIN
        if cls is types.MethodType:
            return self.call(function.__func__, (function.__self__, *args), kwargs)
        if cls in _UNBOUND and args:
            return self._method(function.__objclass__, function.__name__, args, kwargs)
        if cls in _BOUND and not guards.is_singleton(function):
            receiver = function.__self__
            owner = state.base_of(type(receiver))
            if cls is types.MethodWrapperType:
                owner = function.__objclass__
            return self._method(owner, function.__name__, (receiver, *args), kwargs)
        if cls is types.BuiltinFunctionType or cls is np.ufunc:
            return self._builtin(function, args, kwargs)
        state.note_class(cls)
        if issubclass(cls, _torch.OPERATOR_WRAPPERS):
            return Verdict(TorchCall(state, function, "an operator", args, kwargs).finish, hides_frames=True)
        hook = attributes.lookup(cls.__mro__, "__call__")[1]
        if type(hook) is types.FunctionType or hook is MISSING:
            return PLAIN
        if issubclass(cls, type):
            return self._construct(function, args, kwargs)
        return self._callable_object(function, args, kwargs)

    def call_lazily(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Verdict:
        """`function(*args)`, where `args` is an iterator whose items do not exist yet."""
        self._check_callback(function)
        return self._pure((args,), kwargs)

    def _callable_object(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        state, base = self.state, self.state.base_of(type(function))
        record = state.find(function)
        if base is functools.partial:
            for name in ("func", "args", "keywords"):
                attributes.read(state, function, name)
            state.open(function.keywords)
            return self.call(function.func, (*function.args, *args), {**function.keywords, **kwargs})
        if base is _LRU_CACHE:
            return self._memoized(function, args, kwargs)
        if base is weakref.ref:
            if record is not None:
                state.reach(
                    weakref.ref.__call__(function), record.path.then(weakref.ref.__call__, label="{}()")
                )
            return PLAIN
        if base is operator.itemgetter and record is None:
            return self._pure(args, kwargs)
        if hasattr(function, "_implementation") and base.__module__ == "numpy":  # a Python function beneath
            return self._pure(args, kwargs)
        if base.__name__ == "instancemethod":
            return self.call(function.__func__, args, kwargs)
        raise Refusal(f"it calls a {base.__qualname__}, which the tracer cannot see into")

    def _builtin(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        state = self.state
        if function in self._special:
            return self._special[function](*args, **kwargs) or PLAIN
        if function in _BLIND:
            return PLAIN
        if function in _SHALLOW:
            if function is iter and len(args) == 2:
                raise Refusal("it calls iter with a sentinel")
            for arg in args:
                state.open(arg)
            state.use(list(kwargs.values()))
            for arg in args[1:] if function in (enumerate, collections.deque) else ():
                state.use(arg)
            return PLAIN
        if len(args) == 1 and not kwargs:
            if is_tensor(args[0]) and function in _CONVERSIONS:
                return self.torch_call(function, _CONVERSIONS[function], args)
            if function in _NUMERIC and (verdict := self.arithmetic(function, args)):
                return verdict
            if function is np.asarray and type(args[0]) is np.ndarray:
                return PLAIN
        if function in _PURE or type(function) is np.ufunc:
            return self._pure(args, kwargs)
        return self._torch_builtin(function, args, kwargs)

    def _torch_builtin(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if _torch.is_operator_binding(function):
            return self.torch_call(function, name, args, kwargs)
        if function in _torch.MODE_SETTERS or (args and type(args[0]) is _torch.InferenceGuard):
            return self._pure(args, kwargs)
        if function in _torch.AUTOCAST_GETTERS and not kwargs:  # guarded once the call has restored them
            self.autocast_queries[function, *args] = None
            return PLAIN
        if (function in _QUERIES or _torch.is_setting_getter(function)) and not kwargs:
            self.state.query(function, *args)
            return PLAIN
        if isinstance(owner, type):
            if name == "apply" and issubclass(owner, _torch.FunctionBase):
                return self._custom_function(owner, args, kwargs)
            if name == "__new__" and args:
                return self._initialise(owner, args[1:], kwargs)
            if issubclass(owner, (*_VALUE_TYPES, dict, itertools.chain)):
                return self._pure(args, kwargs)
        module = getattr(function, "__module__", None)
        shown = name if module in (None, "builtins") else f"{module}.{name}"
        raise Refusal(f"it calls {shown}, which may read or change state that the tracer cannot see")

    def torch_call(self, function: Any, name: str, args: Any, kwargs: Any = None) -> Verdict:
        call = TorchCall(self.state, function, name, args, kwargs or {})
        return Verdict(call.finish, makes_number=name in ("item", "tolist", "__int__"), consumes=True)

    def _pure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        self.state.use([*args, *kwargs.values()], self._check_callback)
        return CONSUMES

    def _check_callback(self, function: Any) -> None:
        """C code may call `function` where no instruction shows it."""
        while type(function) is types.MethodType:
            function = function.__func__
        hook = attributes.lookup(type(function).__mro__, "__call__")[1]
        if types.FunctionType in (type(function), type(hook)) or type(function) is np.ufunc:
            return
        if isinstance(function, type):
            if self.state.base_of(function) is object or function in _PURE or function in _SHALLOW:
                return
        elif type(function) is types.BuiltinFunctionType and guards.is_singleton(function):
            is_operator = _torch.is_operator_binding(function) and is_transparent(function.__name__)
            if is_operator or function in _PURE or function is len:
                return
        elif type(function) is operator.itemgetter or getattr(function, "__objclass__", None) in _VALUE_TYPES:
            return
        raise Refusal(f"it hands {guards.show(function)} to a builtin, which calls it unseen")

    # Methods and constructors of C types

    def _method(self, owner: type, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        state, receiver = self.state, args[0]
        if name == "__getattribute__":
            return self.load_attribute(receiver, args[1], raw=True)
        if name in ("__setattr__", "__delattr__"):
            attributes.write(state, receiver, args[1], delete=name == "__delattr__", raw=True)
        elif owner is _torch.TensorBase:
            return self.torch_call(getattr(owner, name), name, args, kwargs)
        elif issubclass(owner, _PURE_OWNERS) or (owner is object and name not in _REFLECTION):
            if name.startswith("format") and not guards.is_constant((*args, *kwargs.values())):
                if "{0." in receiver or "{." in receiver or any(f"{{{key}." in receiver for key in kwargs):
                    raise Refusal("it reads attributes through str.format")
            return self._pure(args, kwargs)
        elif owner is types.MappingProxyType:
            mapping = state.behind_proxy(receiver)
            if isinstance(mapping, dict):
                return self._method(dict, name, (mapping, *args[1:]), kwargs)
        elif issubclass(owner, guards.CONTAINERS):
            if containers.method(state, receiver, name, args[1:], kwargs):
                return self._pure(args, kwargs)
        elif owner is contextvars.ContextVar:
            self._context_variable(receiver, name, args[1:])
        elif owner is type and name in ("__instancecheck__", "__subclasscheck__"):
            return self._isinstance(args[1], receiver)
        elif owner is type and name == "__call__":
            return self._construct(receiver, args[1:], kwargs)
        elif name == "__get__" and owner in (types.FunctionType, property, staticmethod, classmethod):
            pass
        elif state.find(receiver) is None and (
            owner.__module__ in _ITERATORS or issubclass(owner, BaseException)
        ):
            return PLAIN if owner is types.GeneratorType else self._pure(args, kwargs)
        else:
            raise Refusal(f"it calls {owner.__qualname__}.{name}, whose effect the tracer cannot see")
        return PLAIN

    def _construct(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        self.state.note_class(cls)
        base = self.state.base_of(cls)
        if base is cls:
            if cls in self._special or cls in _PURE or cls in _SHALLOW or cls in _BLIND:
                return self._builtin(cls, args, kwargs)
        if cls is torch.Tensor or cls in _torch.TYPED_CONSTRUCTORS:
            return self.torch_call(cls, "tensor", args, kwargs)
        hooks = [attributes.lookup(cls.__mro__, name)[0] for name in ("__new__", "__init__")]
        is_python = [self.state.base_of(hook) is not hook for hook in hooks]
        return self._initialise(base, () if any(is_python) else args, {})

    def _initialise(self, base: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """An instance of the C type `base` is made from these arguments."""
        if issubclass(base, dict):
            return self._dict(*args, **kwargs)
        if issubclass(base, guards.CONTAINERS) and base is not set:
            for arg in args:
                self.state.open(arg)
            return PLAIN
        if base in _BLIND or base is _torch.FunctionBase:
            return PLAIN
        if base in _PURE or base is _torch.InferenceGuard or issubclass(base, BaseException):
            return self._pure(args, kwargs)
        raise Refusal(f"it creates a {base.__qualname__}")

    # Instructions that are calls in all but name

    def load_attribute(self, obj: Any, name: str, raw: bool = False) -> Verdict:
        attributes.read(self.state, obj, name, raw)
        return Verdict(read_data(self.state, obj)) if name == "data" and is_tensor(obj) else PLAIN

    def load_item(self, obj: Any, key: Any) -> Verdict:
        if is_tensor(obj):
            return self.torch_call(operator.getitem, "__getitem__", (obj, key))
        containers.load_item(self.state, obj, key)
        return PLAIN

    def truth(self, tensor: torch.Tensor) -> Verdict:
        call, nodes = TorchCall(self.state, bool, "__bool__", (tensor,), {}), self.state.operators.nodes
        return Verdict(lambda _: call.finish(bool(nodes[-1].args[1])), has_result=False)

    def arithmetic(self, function: Any, operands: tuple[Any, ...]) -> Verdict | None:
        """Keep arithmetic on followed numbers in the graph, where the result's type cannot vary."""
        scalars = self.state.scalars
        values = [scalars.value(x) for x in operands]
        if not any(values) or any(type(x) not in (int, float) for x in operands):
            return None
        if function in (operator.pow, operator.ipow):
            base, exponent = operands
            whole_power = values[1] is None and type(exponent) is int and exponent >= 0
            if not whole_power and not (values[0] is None and type(base) is float and base > 0):
                return None

        def finish(result: Any) -> None:
            if scalars.value(result) is not None and function is float:
                return
            scalars.pin(result)  # an operand that came back as it is cannot stand for two values
            args = [value or operand for value, operand in zip(values, operands, strict=True)]
            may_fail = function.__name__.lstrip("i") not in (
                "add",
                "sub",
                "mul",
                "neg",
                "lt",
                "le",
                "gt",
                "ge",
            )
            value = self.state.operators.emit(function, *args, result=Value(), may_fail=may_fail)
            scalars.follow(result, value, operands)

        return Verdict(finish, makes_number=True)

    # Builtins with rules of their own

    def _isinstance(self, obj: Any, classes: Any) -> Verdict:
        self.state.note_class(obj if isinstance(obj, type) else type(obj))
        if type(classes) is types.UnionType and (record := self.state.find(classes)):
            self.state.guard(record.path, guards.IS, classes)
        return PLAIN

    def _abstract_check(self, cls: type, obj: Any) -> Verdict:
        self.state.query(abc.get_cache_token)  # changes with every `register`
        return Verdict(hides_frames=True)

    def _type(self, *args: Any) -> None:
        if len(args) != 1:
            raise Refusal("it creates a class")

    def _id(self, obj: Any) -> None:
        if self.frame.f_code.co_name == "__hash__" or guards.is_singleton(obj):
            return
        record = self.state.find(obj)
        if record is None:
            raise Refusal("it takes the id of an object that it created")
        self.state.reach(id(obj), record.path.then(id, label=f"id({record.path})"))

    def _dict(self, /, *args: Any, **kwargs: Any) -> Verdict:
        for arg in args:
            containers.merge(self.state, arg)
        return CONSUMES

    def _context_variable(self, variable: Any, name: str, args: tuple[Any, ...]) -> None:
        record = self.state.find(variable)
        if record is None:
            raise Refusal("it creates a context variable")
        if not self.context_depth[id(variable)]:
            path = record.path.then(guards.context_value, label="{}.get()")
            self.state.reach(guards.context_value(variable), path)
        self.context_depth[id(variable)] += {"set": 1, "reset": -1}.get(name, 0)

    def _memoized(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """An `lru_cache` call is guarded by making it again, which is what the eager call would do."""
        state = self.state
        state.use([*args, *kwargs.values()])
        outside = [state.find(obj) for obj in (*args, *kwargs.values()) if not guards.is_constant(obj)]
        if (
            None in outside
            or any(map(is_tensor, (*args, *kwargs.values())))
            or function.cache_info().maxsize == 0
        ):
            raise Refusal(f"it calls the cached {function.__name__} with an object made during the call")
        for record in (state.find(function), *outside):
            if record is not None:
                state.guard(record.path, guards.IS, record.obj)
        state.operators.uninstall()

        def finish(result: Any) -> None:
            state.operators.install()
            extra = function, args, tuple(kwargs.items())
            state.reach(result, guards.Path(guards.call_again, None, extra, f"{function.__name__}(...)"))

        return Verdict(finish, hides_frames=True)

    def _warn(self, message: Any, category: Any = None, stacklevel: int = 1, source: Any = None) -> Verdict:
        if isinstance(message, Warning):
            message, category = str(message), type(message)
        frame = self.frame
        for _ in range(stacklevel - 1):
            frame = frame.f_back or frame
        if type(message) is not str:
            raise Refusal("it issues a warning that is not text")
        self.warnings.append(
            (message, category or UserWarning, frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
        )
        return Verdict(hides_frames=True)

    def _custom_function(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """`autograd.Function.apply`. Where a gradient is needed, the trace calls it again."""
        state = self.state
        for name in ("forward", "setup_context"):
            state.note_class(cls, name)
        state.reads_requires_grad = True
        if not (torch.is_grad_enabled() and any(is_tensor(arg) and arg.requires_grad for arg in args)):
            return PLAIN
        call = TorchCall(state, cls.apply, f"{cls.__name__}.apply", args, kwargs)

        def finish(result: Any) -> None:
            if state.written:
                raise Refusal(f"it changes Python state before or inside {call.name}")
            call.record_whole(result)

        return Verdict(finish)


_REFLECTION = {"__reduce__", "__reduce_ex__", "__getstate__", "__dir__", "__repr__", "__hash__", "__sizeof__"}
_ITERATORS = ("builtins", "itertools")
