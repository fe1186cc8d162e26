"""Judges each call before it runs. Python functions are watched; C callables must be listed as safe."""

from __future__ import annotations

import abc
import collections
import contextvars
import functools
import itertools
import operator
import re
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...core import constants, guards, paths
from ...core.constants import MISSING
from ...core.ir import Value
from ...core.tensor_spec import is_tensor
from ...host import cpython, torch_private, torch_settings
from ..refusal import Refusal
from ..state import State
from ..tensors.torch_calls import TorchCall, is_transparent, read_data
from ..verdict import CONSUMES, HIDDEN, PLAIN, Verdict
from . import attributes, builtins_table, containers, memoized
from .builtins_table import BLIND, PURE, SHALLOW, VALUE_TYPES
from .stateful_builtins import Special

__unwatched__ = True

_LRU_CACHE = type(functools.lru_cache(lambda: None))
_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType)
_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType)
_CONVERSIONS = {float: "__float__", int: "__int__", bool: "__bool__"}
_PRINTING = {"__repr__", "__str__", "__format__", "__hash__", "__mod__", "format", "format_map"}
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:!]*\.")


class Calls:
    def __init__(self, state: State) -> None:
        self.state = state
        self.special = special = Special(state)
        self._rules: dict[Any, Callable[..., Verdict | None]] = {
            getattr: lambda obj, name, default=None: self.load_attribute(obj, name),
            hasattr: lambda obj, name: attributes.read(state, obj, name),
            setattr: lambda obj, name, value: attributes.write(state, obj, name),
            delattr: lambda obj, name: attributes.write(state, obj, name, delete=True),
            vars: lambda obj: attributes.read(state, obj, "__dict__"),
            callable: lambda obj: state.note_class(type(obj)),
            globals: lambda: None,
            len: self.length,
            dict: self._dict,
            collections.OrderedDict: self._dict,
            types.SimpleNamespace: self._dict,
            functools.partial: self._partial,
            operator.getitem: self.load_item,
            isinstance: special.check_class,
            issubclass: special.check_class,
            type: special.take_type,
            id: special.take_id,
            operator.is_: special.identity,
            operator.is_not: special.identity,
            weakref.ref: special.weak_reference,
            warnings.warn: special.warn,
            cpython.filters_mutated: special.change_filters,
            vars(abc)["_abc_instancecheck"]: special.abstract_check,
            vars(abc)["_abc_subclasscheck"]: special.abstract_check,
            torch_private.dispatch_depth: special.dispatch_depth,
            torch_private.push_function_mode: special.move_function_mode,
            torch_private.pop_function_mode: special.move_function_mode,
        }

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        state, cls = self.state, type(function)
        if cls is types.FunctionType:
            return PLAIN
        if cls is types.MethodType:
            return self.call(function.__func__, (function.__self__, *args), kwargs)
        if cls in _UNBOUND and args:
            return self._method(function.__objclass__, function.__name__, args, kwargs)
        if cls in _BOUND and not constants.is_singleton(function):
            receiver = function.__self__
            owner = state.base_of(type(receiver))
            if cls is types.MethodWrapperType:
                owner = function.__objclass__
            return self._method(owner, function.__name__, (receiver, *args), kwargs)
        if cls is types.BuiltinFunctionType or cls is np.ufunc:
            return self._builtin(function, args, kwargs)
        state.note_class(cls)
        if issubclass(cls, torch_private.OPERATOR_WRAPPERS):
            return self.special.operator(function, args, kwargs)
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
            self._partial(function)
            return self.call(function.func, (*function.args, *args), {**function.keywords, **kwargs})
        if base is _LRU_CACHE:
            return memoized.call(state, function, args, kwargs)
        if base is weakref.ref:
            if record is not None:
                state.reach(
                    weakref.ref.__call__(function), record.path.then(weakref.ref.__call__, label="{}()")
                )
            return PLAIN
        if base is operator.itemgetter and record is None:
            return self._pure(args, kwargs)
        if hasattr(function, "_implementation") and base.__module__ == "numpy":  # a Python function beneath
            verdict = self._pure(args, kwargs)
            # These have no effects, which is all that matters in a kernel.
            is_harmless = state.operators.in_kernel and function.__module__ in ("numpy.fft", "numpy.linalg")
            return HIDDEN if is_harmless else verdict
        if base.__name__ == "instancemethod":
            return self.call(function.__func__, args, kwargs)
        raise Refusal(f"it calls a {base.__qualname__}, which the tracer cannot see into")

    def _builtin(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        state = self.state
        if function in self._rules:
            return self._rules[function](*args, **kwargs) or PLAIN
        if function in BLIND:
            return PLAIN
        if function in SHALLOW:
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
            if function in builtins_table.NUMERIC and (verdict := self.arithmetic(function, args)):
                return verdict
            if function is np.asarray and type(args[0]) is np.ndarray:
                return PLAIN
        if function in PURE or type(function) is np.ufunc or self._is_numpy_in_kernel(function):
            if function in builtins_table.NEVER_CALL:
                return self._inspects(args, kwargs, by_address=function in builtins_table.BY_ADDRESS)
            return self._pure(args, kwargs)
        return self._torch_builtin(function, args, kwargs)

    def _is_numpy_in_kernel(self, function: Any) -> bool:
        """A custom operator's kernel runs on each hit, so it only has to be free of effects."""
        module = getattr(function, "__module__", None) or ""
        return self.state.operators.in_kernel and (module == "numpy" or module.startswith("numpy._core"))

    def _torch_builtin(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if torch_private.is_operator_binding(function):
            return self.torch_call(function, name, args, kwargs)
        if function in torch_settings.SETTERS:
            self.special.settings.change(function)
            return self._pure(args, kwargs)
        if args and type(args[0]) is torch_private.InferenceGuard:
            return self._pure(args, kwargs)
        if torch_settings.is_getter(function) and not kwargs:
            self.special.settings.read(function, args)
            return PLAIN
        if function in builtins_table.QUERIES and not kwargs:
            self.state.guard_answer(function, *args)
            return PLAIN
        if torch_private.is_device_probe(function) and not args and not kwargs:
            self.state.guard_answer(paths.answer_or_error, function)
            return PLAIN
        if isinstance(owner, type):
            if name == "apply" and issubclass(owner, torch_private.FunctionBase):
                return self.special.custom_function(owner, args, kwargs)
            if name in ("__instancecheck__", "__subclasscheck__") and args:
                return self.special.check_class(args[0], owner)
            if name == "mro":
                self.state.note_class(owner)
                return PLAIN
            if name == "__new__" and args:
                self._check_finalizer(args[0])
                return self._initialise(owner, args[1:], kwargs)
            if issubclass(owner, (*VALUE_TYPES, dict, itertools.chain)):
                return self._pure(args, kwargs)
        module = getattr(function, "__module__", None)
        shown = name if module in (None, "builtins") else f"{module}.{name}"
        raise Refusal(f"it calls {shown}, which may read or change state that the tracer cannot see")

    def torch_call(self, function: Any, name: str, args: Any, kwargs: Any = None) -> Verdict:
        call = TorchCall(self.state, self.special.frame, function, name, args, kwargs or {})
        return Verdict(call.finish, makes_number=name in ("item", "tolist", "__int__"), consumes=True)

    def _pure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """C code looks into its arguments, and may call those that are functions."""
        self.state.use([*args, *kwargs.values()], self._check_callback)
        return CONSUMES

    def _inspects(self, args: tuple[Any, ...], kwargs: dict[str, Any], by_address: bool = False) -> Verdict:
        self.state.use([*args, *kwargs.values()], by_address=by_address)
        return CONSUMES

    def _check_callback(self, function: Any) -> None:
        """C code may call `function` where no instruction shows it."""
        while type(function) is types.MethodType:
            function = function.__func__
        hook = attributes.lookup(type(function).__mro__, "__call__")[1]
        if types.FunctionType in (type(function), type(hook)) or type(function) is np.ufunc:
            return
        if isinstance(function, type):
            self.state.note_class(function)
            if self.state.base_of(function) is object or function in (*PURE, *SHALLOW, type):
                return
        elif type(function) is types.BuiltinFunctionType and constants.is_singleton(function):
            is_operator = torch_private.is_operator_binding(function) and is_transparent(function.__name__)
            if is_operator or function in PURE or function is len:
                return
        elif type(function) is operator.itemgetter or (
            getattr(function, "__objclass__", None) in VALUE_TYPES and function.__name__ not in _PRINTING
        ):
            return
        raise Refusal(f"it hands {constants.show(function)} to a builtin, which calls it unseen")

    # Methods and constructors of C types

    def _method(self, owner: type, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        state, receiver = self.state, args[0]
        if name == "__getattribute__":
            return self.load_attribute(receiver, args[1], raw=True)
        if name in ("__setattr__", "__delattr__"):
            attributes.write(state, receiver, args[1], delete=name == "__delattr__", raw=True)
        elif owner is torch_private.TensorBase:
            return self.torch_call(getattr(owner, name), name, args, kwargs)
        elif (
            owner is object or issubclass(owner, builtins_table.PURE_OWNERS)
        ) and name not in builtins_table.IMPURE_METHODS:
            if owner is str and name.startswith("format") and _FIELD_WITH_ATTRIBUTE.search(receiver):
                raise Refusal("it reads attributes through str.format", "Use an f-string.")
            return self._inspects(args, kwargs, True) if name in _PRINTING else self._pure(args, kwargs)
        elif owner is object and name == "__reduce_ex__" and self._keeps_all_in_its_dict(type(receiver)):
            state.note_class(type(receiver))  # for `copy.copy`
            if (namespace := state.namespace(receiver)) is not None:
                state.open(namespace.obj)
        elif owner is types.MappingProxyType:
            mapping = state.behind_proxy(receiver)
            if isinstance(mapping, dict):
                return self._method(dict, name, (mapping, *args[1:]), kwargs)
        elif issubclass(owner, guards.CONTAINERS):
            if containers.method(state, receiver, name, args[1:], kwargs):
                return (
                    self._pure(args, kwargs) if name in ("sort", "__init__") else self._inspects(args, kwargs)
                )
        elif owner is torch_private.without_subclass_hooks:
            pass
        elif owner is contextvars.ContextVar:
            self.special.context_variable(receiver, name)
        elif owner is type and name in ("__instancecheck__", "__subclasscheck__"):
            return self.special.check_class(args[1], receiver)
        elif owner is type and name == "__call__":
            return self._construct(receiver, args[1:], kwargs)
        elif name == "__get__" and owner in (types.FunctionType, property, staticmethod, classmethod):
            pass
        elif self._is_local(receiver) and (
            owner.__module__ in ("builtins", "itertools") or issubclass(owner, BaseException)
        ):
            return PLAIN if owner is types.GeneratorType else self._pure(args, kwargs)
        else:
            raise Refusal(f"it calls {owner.__qualname__}.{name}, whose effect the tracer cannot see")
        return PLAIN

    def _keeps_all_in_its_dict(self, cls: type) -> bool:
        has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
        return self.state.base_of(cls) is object and not has_slots

    def _is_local(self, obj: Any) -> bool:
        return self.state.find(obj) is None and not constants.is_constant(obj)

    def _check_finalizer(self, cls: Any) -> None:
        """A hit makes no such object, and the recording may keep it alive for longer than eager."""
        self.state.note_class(cls)
        owner, finalizer = attributes.lookup(cls.__mro__, "__del__")
        # That of a stand-in is empty.
        if type(finalizer) is types.FunctionType and not owner.__module__.startswith("jitspec."):
            raise Refusal(f"it creates a {cls.__qualname__}, which has a __del__ method", "Use a with block.")

    def _construct(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        self._check_finalizer(cls)
        base = self.state.base_of(cls)
        if base is cls and any(cls in table for table in (self._rules, PURE, SHALLOW, BLIND)):
            return self._builtin(cls, args, kwargs)
        if cls is torch.Tensor or cls in torch_private.TYPED_CONSTRUCTORS:
            return self.torch_call(cls, "tensor", args, kwargs)
        # A type that cannot change takes its content in `__new__`, and any other in `__init__`.
        hook = "__new__" if issubclass(base, (tuple, *VALUE_TYPES)) else "__init__"
        owner = attributes.lookup(cls.__mro__, hook)[0]
        if self.state.base_of(owner) is not owner:  # written in Python, and so watched
            args, kwargs = (), {}
        return self._initialise(base, args, kwargs)

    def _initialise(self, base: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """An instance of the C type `base` is made from these arguments."""
        if base is collections.defaultdict:
            return self._pure(args, kwargs)
        if issubclass(base, (dict, types.SimpleNamespace)):
            return self._dict(*args, **kwargs)
        if issubclass(base, guards.CONTAINERS) and base is not set:
            for arg in args:
                self.state.open(arg)
            return PLAIN
        if base is functools.partial:
            self._partial(args[0] if args else None)
            return PLAIN
        if base is weakref.ref:
            self.special.weak_reference(*args[:2])
        if base in BLIND or base is torch_private.FunctionBase:
            return PLAIN
        if base in PURE or base is torch_private.InferenceGuard or issubclass(base, BaseException):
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
        call, nodes = (
            TorchCall(self.state, self.special.frame, bool, "__bool__", (tensor,), {}),
            self.state.operators.nodes,
        )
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
            may_fail = function not in builtins_table.NEVER_FAIL
            value = self.state.operators.emit(function, *args, result=Value(), may_fail=may_fail)
            scalars.follow(result, value, operands)

        return Verdict(finish, makes_number=True)

    def length(self, obj: Any) -> Verdict:
        """`len(obj)` or its truth."""
        containers.length(self.state, obj)
        return CONSUMES

    def _partial(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        """Calling a partial reads its parts, and so does wrapping it in another."""
        if isinstance(function, functools.partial):
            for name in ("func", "args", "keywords"):
                attributes.read(self.state, function, name)
            self.state.open(function.keywords)

    def _dict(self, /, *args: Any, **kwargs: Any) -> Verdict:
        for arg in args:
            containers.merge(self.state, arg)
        return CONSUMES
