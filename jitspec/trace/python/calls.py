"""Judges each call before it runs. Python functions are watched; C callables must be listed as safe."""

from __future__ import annotations

import collections
import contextvars
import functools
import itertools
import math
import operator
import re
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...core import constants, guards, paths
from ...core.constants import MISSING
from ...core.tensor_spec import is_tensor
from ...host import bytecode, torch_private, torch_settings
from ..gradients import engine
from ..output import bars, printing, rules, text
from ..refusal import Refusal
from ..state import State
from ..tensors import list_calls, size_queries
from ..tensors.torch_calls import TorchCall, read_data
from ..transforms import backward, levels
from ..transforms import calls as transformed
from ..verdict import CONSUMES, HIDDEN, PLAIN, Verdict
from . import (
    arithmetic,
    attributes,
    builtins_table,
    callbacks,
    containers,
    library_rules,
    memoized,
    nodes,
    numpy_rules,
    random_rules,
    size_arithmetic,
    stateful_builtins,
)
from .builtins_table import BLIND, CLOCKS, PURE, SHALLOW, VALUE_TYPES
from .stateful_builtins import StatefulBuiltins

_LRU_CACHE = type(functools.lru_cache(lambda: None))
_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType)
_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType)
_CONVERSIONS = {float: "__float__", int: "__int__", bool: "__bool__"}
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:!]*\.")  # as in "{0.shape}"


class Calls:
    """Each method accounts for what a call will read and write, and returns the verdict on it."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.stateful = StatefulBuiltins(state)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        state, cls = self.state, type(function)
        for library in (numpy_rules, random_rules, library_rules):
            if verdict := library.call(state, function, args, kwargs):
                return verdict
        if cls is types.FunctionType:
            if function.__name__ in rules.NAMES:
                return rules.judge(self.stateful.effects, function, args, kwargs) or PLAIN
            return backward.judge(state, function, args, kwargs) if function in engine.RULES else PLAIN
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
            return self.stateful.call_operator(function, args, kwargs)
        _, hook = attributes.lookup(cls.__mro__, "__call__")
        if type(hook) is types.FunctionType or hook is MISSING:
            return PLAIN
        if issubclass(cls, type):
            return self._construct(function, args, kwargs)
        return self._callable_object(function, args, kwargs)

    def call_lazily(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Verdict:
        """`function(*args)`, where `args` is an iterator whose items do not exist yet."""
        callbacks.check(self.state, function)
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
            state.behind_reference(function)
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
        if function in _RULES:
            return _RULES[function](self, *args, **kwargs) or PLAIN
        if function in stateful_builtins.RULES:
            return stateful_builtins.RULES[function](self.stateful, *args, **kwargs) or PLAIN
        if function in levels.RULES:
            return levels.RULES[function](state, *args, **kwargs) or PLAIN
        if function in CLOCKS and not args:
            return nodes.read_clock(state, function)
        if not kwargs and (verdict := text.builtin(state, function, args)):
            return verdict
        if function in BLIND:
            return PLAIN
        if function is map and args and callbacks.is_watched(args[0]):  # only that frame looks at the items
            function, args = zip, args[1:]
        if function in SHALLOW:
            if function is iter and len(args) == 2:
                raise Refusal("it calls iter with a sentinel")
            for arg in args:
                state.scalars.follow_items(arg)
                state.open(arg)
            state.use(list(kwargs.values()))
            if function in (enumerate, collections.deque):
                state.use(args[1:])  # the start, or the maximum length
            return PLAIN
        if state.sizes.is_active and not kwargs and (verdict := self._builtin_on_sizes(function, args)):
            return verdict
        if function in builtins_table.ROUNDING and (
            verdict := arithmetic.rounding(state, function, args, kwargs)
        ):
            return verdict
        if len(args) == 1 and not kwargs:
            if is_tensor(args[0]) and function in _CONVERSIONS:
                return self.torch_call(function, _CONVERSIONS[function], args)
            if function in builtins_table.NUMERIC and (verdict := arithmetic.follow(state, function, args)):
                return verdict
            if function is np.asarray and type(args[0]) is np.ndarray:
                return PLAIN
        is_numeric = len(args) == 2 and not kwargs and function in builtins_table.NUMERIC_OF_TWO
        if is_numeric and (verdict := arithmetic.follow(state, function, args)):
            return verdict
        if function in PURE or type(function) is np.ufunc or self._is_numpy_in_kernel(function):
            if function in builtins_table.NEVER_CALL:
                return self._inspects(args, kwargs, by_address=function in builtins_table.BY_ADDRESS)
            return self._pure(args, kwargs)
        return self._other_builtin(function, args, kwargs)

    def _builtin_on_sizes(self, function: Any, args: tuple[Any, ...]) -> Verdict | None:
        state = self.state
        if function is slice:
            size_arithmetic.keep_in_slice(state, list(args))
            return PLAIN
        if function is torch.Size and len(args) == 1 and type(args[0]) in (tuple, list, torch.Size):
            state.open(args[0])
            size_arithmetic.keep_in_slice(state, list(args[0]))
            return CONSUMES
        if function in builtins_table.ROUNDING and len(args) == 1:
            return arithmetic.follow(state, function, args)
        reduction = size_arithmetic.follow_reduction(state, function, args)
        return reduction or size_arithmetic.follow(state, function, args)

    def _is_numpy_in_kernel(self, function: Any) -> bool:
        """A custom operator's kernel runs on each hit, so it only has to be free of effects."""
        module = getattr(function, "__module__", None) or ""
        return self.state.operators.in_kernel and (module == "numpy" or module.startswith("numpy._core"))

    def _other_builtin(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """One of torch's functions, a query or a method of a class. Anything else is refused."""
        name, owner = function.__name__, getattr(function, "__self__", None)
        if torch_private.is_operator_binding(function):
            return self.torch_call(function, name, args, kwargs)
        if function in torch_settings.SETTERS:
            self.stateful.settings.change(function)
            return self._pure(args, kwargs)
        if args and type(args[0]) is torch_private.InferenceGuard:
            return self._pure(args, kwargs)
        if torch_settings.is_getter(function) and kwargs.keys() <= {torch_settings.LAST_PARAMETER}:
            self.stateful.settings.read(function, (*args, *kwargs.values()))
            return PLAIN
        if function in builtins_table.QUERIES and not kwargs:
            self.state.guard_answer(function, *args)
            return PLAIN
        if torch_private.is_device_probe(function) and not args and not kwargs:
            self.state.guard_answer(paths.answer_or_error, function)
            return PLAIN
        if isinstance(owner, type):  # a class method or a static method
            if name == "apply" and issubclass(owner, torch_private.FunctionBase):
                return self.stateful.custom_function(owner, args, kwargs)
            if name in ("__instancecheck__", "__subclasscheck__") and args:
                return self.stateful.check_class(args[0], owner)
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
        state, kwargs = self.state, kwargs or {}
        if transformed.is_transformed(state, (args, tuple(kwargs.values()))):
            return transformed.judge(state, function, name, args, kwargs)
        return list_calls.kind_of(name)(state, state.frame(), function, name, args, kwargs).verdict()

    def _pure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """C code looks into its arguments, and may call those that are functions."""
        self.state.use([*args, *kwargs.values()], functools.partial(callbacks.check, self.state))
        return CONSUMES

    def _inspects(self, args: tuple[Any, ...], kwargs: dict[str, Any], by_address: bool = False) -> Verdict:
        """C code looks into its arguments, but calls none."""
        self.state.use([*args, *kwargs.values()], by_address=by_address)
        return CONSUMES

    # Methods and constructors of C types

    def _method(self, owner: type, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """The method `name` of the C type `owner`. The receiver is the first of `args`."""
        state, receiver = self.state, args[0]
        if verdict := numpy_rules.method(state, owner, name, args, kwargs):
            return verdict
        if verdict := random_rules.call(state, vars(owner).get(name), args, kwargs):
            return verdict
        has_pure_methods = owner is object or issubclass(owner, builtins_table.PURE_OWNERS)
        if owner is str and (verdict := text.method(state, name, args, kwargs)):
            return verdict
        if name in printing.METHODS and (
            verdict := printing.method(self.stateful.effects, name, args, kwargs)
        ):
            return verdict
        if name == "__getattribute__":
            return self.load_attribute(receiver, args[1], raw=True)
        if name in ("__setattr__", "__delattr__"):
            attributes.write(
                state,
                receiver,
                args[1],
                args[2] if args[2:] else None,
                delete=name == "__delattr__",
                raw=True,
            )
        elif owner is torch_private.TensorBase:
            return self.torch_call(getattr(owner, name), name, args, kwargs)
        elif owner is torch.Size and name == "numel":
            return size_arithmetic.follow(state, math.prod, args) or self._pure(args, kwargs)
        elif issubclass(owner, dict) and name == "get" and state.sizes.variation.earlier:
            state.ints.start_load()
            containers.method(state, receiver, name, args[1:])
            return state.ints.finish_load()
        elif has_pure_methods and name not in builtins_table.IMPURE_METHODS:
            if owner is str and name.startswith("format") and _FIELD_WITH_ATTRIBUTE.search(receiver):
                raise Refusal("it reads attributes through str.format", "Use an f-string.")
            if name in builtins_table.PRINTING_METHODS:
                return self._inspects(args, kwargs, by_address=True)
            return self._pure(args, kwargs)
        elif owner is object and name == "__reduce_ex__" and self._keeps_all_in_its_dict(type(receiver)):
            state.note_class(type(receiver))  # for `copy.copy`
            if (namespace := state.namespace(receiver)) is not None:
                state.open(namespace.obj)
        elif owner is types.MappingProxyType:
            mapping = state.behind_proxy(receiver)
            if isinstance(mapping, dict):
                return self._method(dict, name, (mapping, *args[1:]), kwargs)
        elif issubclass(owner, guards.CONTAINERS):
            if containers.method(state, receiver, name, args[1:]):
                takes_callback = name in ("sort", "__init__")
                return self._pure(args, kwargs) if takes_callback else self._inspects(args, kwargs)
        elif owner is types.CodeType and name == "replace":  # as torch's decorators do to rename a frame
            return self._inspects(args, kwargs)
        elif owner is torch_private.without_subclass_hooks:
            pass
        elif owner is contextvars.ContextVar:
            self.stateful.context_variable(receiver, name)
        elif owner is type and name in ("__instancecheck__", "__subclasscheck__"):
            return self.stateful.check_class(args[1], receiver)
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
        _, finalizer = attributes.lookup(cls.__mro__, "__del__")
        if type(finalizer) is types.FunctionType and not bytecode.does_nothing(finalizer.__code__):
            raise Refusal(f"it creates a {cls.__qualname__}, which has a __del__ method", "Use a with block.")

    def _construct(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        if bars.is_tqdm(cls):
            return bars.create(self.stateful.effects, cls, args, kwargs)
        self._check_finalizer(cls)
        base = self.state.base_of(cls)
        if base is cls and any(
            cls in table for table in (_RULES, stateful_builtins.RULES, PURE, SHALLOW, BLIND)
        ):
            return self._builtin(cls, args, kwargs)
        if cls is torch.Tensor or cls in torch_private.TYPED_CONSTRUCTORS:
            return self.torch_call(cls, "tensor", args, kwargs)
        # A type that cannot change takes its content in `__new__`, and any other in `__init__`.
        hook = "__new__" if issubclass(base, (tuple, *VALUE_TYPES)) else "__init__"
        owner, _ = attributes.lookup(cls.__mro__, hook)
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
            self.stateful.weak_reference(*args[:2])
        if base in BLIND or base is torch_private.FunctionBase:
            return PLAIN
        if base in PURE or base is torch_private.InferenceGuard or issubclass(base, BaseException):
            return self._pure(args, kwargs)
        raise Refusal(f"it creates a {base.__qualname__}")

    # Instructions that are calls in all but name

    def load_attribute(self, obj: Any, name: str, raw: bool = False) -> Verdict:
        state = self.state
        if name == "shape" and is_tensor(obj) and (verdict := size_queries.shape(state, obj)):
            return verdict
        if verdict := numpy_rules.load_attribute(state, obj, name):
            return verdict
        state.ints.start_load()
        attributes.read(state, obj, name, raw)
        verdict = state.ints.finish_load()
        if (
            state.twins is not None
            and name in ("T", "mT")
            and is_tensor(obj)
            and transformed.is_transformed(state, obj)
        ):
            return transformed.follow_sizes(state, getattr, (obj, name), {})
        if name == "data" and is_tensor(obj):
            transformed.refuse_inside(state, "reads Tensor.data", obj)
            return Verdict(read_data(state, obj))
        return verdict

    def has_attribute(self, obj: Any, name: str) -> None:
        if self.state.arrays.is_live(obj):  # its class has the answer
            return
        if name != "shape" or not is_tensor(obj) or not size_queries.shape(self.state, obj):
            self.state.ints.unseen(lambda: attributes.read(self.state, obj, name))

    def load_item(self, obj: Any, key: Any) -> Verdict:
        if is_tensor(obj):
            return self.torch_call(operator.getitem, "__getitem__", (obj, key))
        if verdict := numpy_rules.load_item(self.state, obj, key):
            return verdict
        self.state.scalars.follow_items(obj)
        self.state.ints.start_load()
        containers.load_item(self.state, obj, key)
        return self.state.ints.finish_load()

    def truth(self, tensor: torch.Tensor) -> Verdict:
        """The branch consumes the answer, so it is taken from the check that the dispatcher has recorded."""
        kind = transformed.TransformedCall if transformed.is_transformed(self.state, tensor) else TorchCall
        call = kind(self.state, self.state.frame(), bool, "__bool__", (tensor,), {})

        def finish(_: None) -> None:
            _value, expected = self.state.operators.nodes[-1].args
            call.finish(bool(expected))

        return Verdict(finish, has_result=False)

    def length(self, obj: Any) -> Verdict:
        """`len(obj)` or its truth."""
        if verdict := numpy_rules.length(self.state, obj):
            return verdict
        containers.length(self.state, obj)
        return (is_tensor(obj) and size_queries.length(self.state, obj)) or CONSUMES

    def _partial(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        """Calling a partial reads its parts, and so does wrapping it in another."""
        if isinstance(function, functools.partial):
            callbacks.read_partial(self.state, function)

    def _dict(self, /, *args: Any, **kwargs: Any) -> Verdict:
        for arg in args:
            containers.merge(self.state, arg)
        return CONSUMES


# Builtins that do what an instruction or a constructor does. Each rule gets the builtin's own arguments.
_RULES: dict[Any, Callable[..., Verdict | None]] = {
    getattr: lambda calls, obj, name, default=None: calls.load_attribute(obj, name),
    hasattr: Calls.has_attribute,
    setattr: lambda calls, obj, name, value: attributes.write(calls.state, obj, name, value),
    delattr: lambda calls, obj, name: attributes.write(calls.state, obj, name, delete=True),
    vars: lambda calls, obj: attributes.read(calls.state, obj, "__dict__"),
    callable: lambda calls, obj: calls.state.note_class(type(obj)),
    globals: lambda calls: None,
    len: Calls.length,
    operator.getitem: Calls.load_item,
    dict: Calls._dict,
    collections.OrderedDict: Calls._dict,
    types.SimpleNamespace: Calls._dict,
    functools.partial: Calls._partial,
}
