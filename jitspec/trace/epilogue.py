"""Turns a call's result and its writes to Python state into nodes that run after the graph."""

from __future__ import annotations

import collections
import functools
import types
import weakref
from typing import Any

import torch

from ..core import constants, object_guards, paths
from ..core.constants import MISSING
from ..core.ir import Node, Value
from ..core.tensor_spec import is_tensor
from ..host import cpython, torch_leaves, torch_private
from ..runtime import write_back
from .refusal import Refusal
from .state import Outside, State
from .state.arrays import is_array

_CONTAINERS = (tuple, list, dict, collections.OrderedDict, set)


class Epilogue:
    """Collects nodes that rebuild the objects that the call made, and repeat its writes to outside ones."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.nodes: list[Node] = []
        self._built: dict[int, Value | None] = {}  # by id; None while it is being built
        self._alive: list[Any] = []  # so that those ids stay taken
        self._depth = 0
        self._builds_functions = False
        self.new_tensors: list[torch.Tensor] = []  # those that the call made, and returns or stores

    def emit(self, function: Any, *args: Any) -> Value:
        self.nodes.append(Node(function, args, results=Value()))
        return self.nodes[-1].results

    def operand(self, obj: Any) -> Any:
        """An operand that yields an object like `obj`, or `obj` itself if it came from outside."""
        if self._depth > constants.MAX_DEPTH:
            raise Refusal(
                f"it returns or stores objects that nest more than {constants.MAX_DEPTH} levels deep",
                "Collect them in a list.",
            )
        self._depth += 1
        operand = self._operand(obj)
        self._depth -= 1
        return operand

    def _operand(self, obj: Any) -> Any:
        state = self.state
        if is_tensor(obj):
            return self._tensor(obj)
        if (value := state.scalars.value(obj)) is not None:
            return value
        if is_array(obj) and state.arrays.are_followed:
            return state.arrays.value(obj)
        if id(obj) in state.ints.copied_from:
            return state.source(state.ints.copied_from[id(obj)])
        if type(obj) is torch.Size and any(map(state.scalars.follows, obj)):
            return self.emit(torch.Size, tuple(map(self.operand, obj)))
        if type(obj) is slice and state.scalars.has_sizes and id(obj) not in state.known:
            return self.emit(slice, *map(self.operand, (obj.start, obj.stop, obj.step)))
        if type(obj) is not tuple and constants.is_constant(obj):
            return state.scalars.original(obj)
        if (record := state.find(obj)) is not None:
            return state.source(record.path)
        if type(obj) is tuple:
            return tuple(map(self.operand, obj))
        return self._made(obj)

    def _made(self, obj: Any) -> Any:
        if id(obj) not in self._built:
            self._alive.append(obj)
            self._built[id(obj)] = None
            self._built[id(obj)] = self._build(obj)
        elif self._built[id(obj)] is None:
            if self.state.base_of(type(obj)) is not object:
                raise Refusal(f"it returns or stores a {type(obj).__qualname__} that contains itself")
            self._built[id(obj)] = self.emit(object.__new__, type(obj))  # `_build` fills it in
        return self._built[id(obj)]

    def with_functions(self, obj: Any) -> Any:
        """`operand`, for what may hold a function that the call made, but never gets to the caller."""
        self._builds_functions = True
        operand = self.operand(obj)
        self._builds_functions = False
        return operand

    def builds(self, obj: Any) -> bool:
        """Whether an object that the call made is part of its result or of what it stores."""
        return id(obj) in self._built

    def _tensor(self, tensor: Any) -> Value:
        value = self.state.operators.value(tensor)
        if id(tensor) not in self._built and self.state.find(tensor) is None:
            self.new_tensors.append(tensor)
            self._built[id(tensor)] = value
            if vars(tensor):
                self.emit(write_back.set_attributes, value, self._items(vars(tensor), dict))
            if torch_leaves.history_of(tensor) is None and tensor.grad is not None:
                self.emit(write_back.set_gradient, value, self.operand(tensor.grad))
        return value

    def _key(self, key: Any) -> Any:
        return self._tensor(key) if is_tensor(key) else key

    def _items(self, obj: Any, base: Any) -> tuple[Any, ...]:
        if issubclass(base, dict):
            return tuple([(self.operand(key), self.operand(item)) for key, item in base.items(obj)])
        return tuple(map(self.operand, base.__iter__(obj)))

    def _build(self, obj: Any) -> Value:
        cls = type(obj)
        base = self.state.base_of(cls)
        if cls is types.MethodType:
            return self.emit(cls, self.operand(obj.__func__), self.operand(obj.__self__))
        if self._builds_functions and (function := self._build_function(obj)) is not None:
            return function
        if cls is weakref.ref and obj.__callback__ is None and obj() is not None:
            return self.emit(cls, self.operand(obj()))
        if cls is collections.defaultdict:
            return self.emit(cls, self.operand(obj.default_factory), self._items(obj, cls))
        if cls is collections.deque:
            return self.emit(cls, self._items(obj, cls), obj.maxlen)
        if cls is base and base in _CONTAINERS and not (cls.__dictoffset__ and vars(obj)):
            return self.emit(cls, self._items(obj, base))
        if cls is base and issubclass(cls, tuple):  # such as torch.return_types.max
            return self.emit(cls, self._items(obj, tuple))
        if base not in (object, types.SimpleNamespace, *_CONTAINERS) or hasattr(cls, "__del__"):
            raise Refusal(
                f"it returns or stores a {cls.__qualname__}, which cannot be rebuilt",
                "Return tensors, or plain objects and containers that hold them.",
            )
        self.state.note_class(cls)
        items = self._items(obj, base) if base in _CONTAINERS else ()
        attributes = self._items(paths.instance_dict(obj), dict) if cls.__dictoffset__ else ()
        if (built := self._built[id(obj)]) is None:
            built = self._built[id(obj)] = self.emit(write_back.new_object, cls, base, items, attributes)
        else:
            self.emit(write_back.set_attributes, built, attributes)
        for owner, name in self._slots(cls):
            if (item := paths.read_field(obj, owner, name)) is not MISSING:
                self.emit(write_back.write_field, built, owner, name, self.operand(item))
        return built

    def _build_function(self, obj: Any) -> Value | None:
        cls, state = type(obj), self.state
        if cls is types.BuiltinFunctionType:
            return self.emit(getattr, self.operand(obj.__self__), obj.__name__)
        if cls is functools.partial:
            return self.emit(write_back.new_partial, *map(self.operand, (obj.func, obj.args, obj.keywords)))
        if cls is types.CellType:
            content = paths.read_field(obj, cls, "cell_contents")
            return self.emit(cls) if content is MISSING else self.emit(cls, self.operand(content))
        if cls is not types.FunctionType or vars(obj):
            return None
        for cell in obj.__closure__ or ():
            state.find_cell(cell)
        namespace = state.source(state.hold_dict(obj.__globals__, "").path)
        parts = map(self.operand, (obj.__defaults__, obj.__kwdefaults__, obj.__closure__))
        return self.emit(write_back.new_function, obj.__code__, namespace, *parts)

    def _slots(self, cls: type) -> list[tuple[type, str]]:
        owners = [owner for owner in cls.__mro__ if self.state.base_of(owner) is not owner]
        return [
            (owner, name)
            for owner in owners
            for name, slot in vars(owner).items()
            if type(slot) is types.MemberDescriptorType
        ]

    def _was_put_back(self, record: Outside, key: Any) -> bool:
        """Whether an item is again what the call read there, as after `functional_call`."""
        item = dict.__getitem__(record.obj, key)
        if record.keys[key] or type(key) is not str or dict.get(record.before, key, MISSING) is not item:
            return False
        path = object_guards.item_path(record.path, dict, key)
        is_guarded = self.state.log.seen.get(path, MISSING) is item and path not in self.state.ints.sizes
        # The guard on any other constant would also pass for a copy.
        return is_guarded and (is_tensor(item) or constants.is_singleton(item) or cpython.is_small_int(item))

    def write_back(self, record: Outside) -> None:
        """Bring an outside object from how the call found it to how it is now."""
        obj, base, target = record.obj, record.base, self.state.source(record.path)
        for owner, name in record.fields:
            item = self.operand(paths.read_field(obj, owner, name))
            if owner is not torch_private.TensorBase:
                self.emit(write_back.write_field, target, owner, name, item)
            elif name == "grad":
                self.emit(write_back.set_gradient, target, item)
            elif item is not record.fields[owner, name]:
                self.emit(owner.requires_grad_, target, item)
        if record.rewritten:
            self.emit(write_back.replace_items, target, base, self._items(obj, base))
        elif record.keys:
            for key, was_deleted in record.keys.items():
                if was_deleted:
                    self.emit(base.pop, target, self._key(key), None)
            for key in [key for key in record.keys if dict.__contains__(obj, key)]:
                if not self._was_put_back(record, key):
                    self.emit(
                        base.__setitem__, target, self._key(key), self.operand(dict.__getitem__(obj, key))
                    )
        elif record.before is not None:  # a list that was only appended to
            self.extend(record, obj[len(record.before) :])

    def extend(self, record: Outside, items: list[Any]) -> None:
        self.emit(list.extend, self.state.source(record.path), tuple(map(self.operand, items)))
