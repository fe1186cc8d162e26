"""What each bytecode instruction is about to read, write or call."""

from __future__ import annotations

import inspect
import operator
import sys
import types
from typing import Any

import numpy as np
import torch

from ...core import guards
from ...core.constants import ATOMS
from ...core.tensor_spec import is_tensor
from ...host import bytecode, torch_private
from ...host.frames import NULL, FrameSlots
from ..gradients import engine
from ..output import rules, text
from ..refusal import Refusal
from ..state import State, writes
from ..state.c_types import looks_into_items
from ..verdict import CONSUMES, PLAIN, Verdict
from . import (
    arithmetic,
    attributes,
    containers,
    library_rules,
    numpy_rules,
    random_rules,
    size_arithmetic,
    spelled_out,
    substitutes,
)
from .builtins_table import IN_PLACE, OPERATORS
from .calls import Calls

_HAS_KWARGS = 1  # a flag of CALL_FUNCTION_EX
_JUDGED_FUNCTIONS = {inspect.getattr_static} | (
    numpy_rules.PYTHON_FUNCTIONS | random_rules.PYTHON_FUNCTIONS | library_rules.PYTHON_FUNCTIONS
)
_REFLECTED = {"-": "__rsub__", "/": "__rtruediv__", "**": "__rpow__"}


def _is_reflected_in_python(symbol: str, tensor: torch.Tensor) -> bool:
    """Whether `number - tensor` or the like runs a Python method, whose own calls will be watched."""
    return type(getattr(type(tensor), _REFLECTED.get(symbol, ""), None)) is types.FunctionType


def _has_rule(function: types.FunctionType) -> bool:
    return function in engine.RULES or function in _JUDGED_FUNCTIONS or function.__name__ in rules.NAMES


def _suits_tensor(operand: Any) -> bool:
    """For any other operand a tensor's operators return NotImplemented, and Python's own rules apply."""
    cls = type(operand)
    numeric = (torch.Tensor, int, float, complex, np.generic, np.ndarray)
    return issubclass(cls, numeric) or hasattr(cls, "__torch_function__")


class Instructions:
    """The rules for the instructions of one running frame: a method for each action in `host.bytecode`.

    Each runs just before its instruction. It gets the instruction's argument, and `top`, the slot above the
    value stack, so that `slots[top - 1]` is the last operand. It returns a verdict, or None for `PLAIN`.
    """

    def __init__(self, frame: types.FrameType, slots: FrameSlots, state: State, calls: Calls) -> None:
        self.frame, self.slots = frame, slots
        self.state, self.calls = state, calls
        waiting = calls.stateful.waiting
        if waiting and frame.f_lasti >= waiting.get(id(frame), sys.maxsize):  # a new frame starts earlier
            del waiting[id(frame)]

    def _replace(self, indices: list[int], operands: tuple[Any, ...]) -> None:
        for index, obj in zip(indices, operands, strict=True):
            if obj is not self.slots[index]:
                self.slots.replace(index, obj)

    # Names

    def load_global(self, name: str, top: int) -> Verdict:
        self.state.ints.start_load()
        for namespace in (self.frame.f_globals, self.frame.f_builtins):
            self.state.read_key(self.state.hold_dict(namespace, ""), name)
            if name in namespace:
                break
        return self.state.ints.finish_load()

    def store_global(self, name: str, top: int) -> None:
        writes.set_key(self.state, self.state.known[id(self.frame.f_globals)], name)

    def load_cell(self, slot: int, top: int) -> Verdict:
        record = self.state.find_cell(self.slots[slot])
        if record is None:
            return PLAIN
        self.state.ints.start_load()
        self.state.read_field(record, types.CellType, "cell_contents")
        return self.state.ints.finish_load()

    def store_cell(self, slot: int, top: int) -> None:
        if (record := self.state.find_cell(self.slots[slot])) is not None:
            writes.set_field(self.state, record, types.CellType, "cell_contents")

    def make_function(self, flags: Any, top: int) -> None:
        self.state.made_functions.add(id(self.slots[top - 1]))

    def import_name(self, name: str, top: int) -> Verdict:
        state, count = self.state, len(sys.modules)

        def finish(module: types.ModuleType) -> None:
            if len(sys.modules) != count:
                raise Refusal(
                    f"it imports {name} for the first time", "Nothing: the next call is traced.", passing=True
                )
            state.read_key(state.hold_dict(sys.modules, "sys.modules"), module.__name__)

        return Verdict(finish, hides_frames=True)

    # Attributes and items

    def load_attribute(self, name: str, top: int) -> Verdict:
        return self.calls.load_attribute(self.slots[top - 1], name)

    def load_super_attribute(self, name: str, top: int) -> None:
        attributes.read_through_super(self.state, self.slots[top - 2], self.slots[top - 1], name)

    def store_attribute(self, name: str, top: int) -> None:
        attributes.write(self.state, self.slots[top - 1], name, self.slots[top - 2])

    def delete_attribute(self, name: str, top: int) -> None:
        attributes.write(self.state, self.slots[top - 1], name, delete=True)

    def _subscript(self, count: int, top: int) -> tuple[Any, Any]:
        """The object and the key. A `count` of 2 means the two ends of a slice."""
        if count == 1:
            return self.slots[top - 2], self.slots[top - 1]
        start, stop = self.slots[top - 2], self.slots[top - 1]
        size_arithmetic.keep_in_slice(self.state, [start, stop])
        return self.slots[top - 3], slice(start, stop)

    def build_slice(self, count: int, top: int) -> None:
        size_arithmetic.keep_in_slice(self.state, self.slots.below(top, count))

    def load_item(self, count: int, top: int) -> Verdict:
        return self.calls.load_item(*self._subscript(count, top))

    def store_item(self, count: int, top: int) -> Verdict | None:
        (obj, key), item = self._subscript(count, top), self.slots[top - count - 2]
        if is_tensor(obj):
            verdict = self.calls.torch_call(operator.setitem, "__setitem__", (obj, key, item))
            return verdict._replace(has_result=False)
        if written := numpy_rules.store_item(self.state, obj, key, item):
            return written
        containers.store_item(self.state, obj, key)
        if type(key) is slice:
            self.state.open(item)
        if self.state.base_of(type(obj)).__module__ == "numpy":
            self.state.use(item)
        return None

    def delete_item(self, _: Any, top: int) -> None:
        containers.store_item(self.state, *self._subscript(1, top), delete=True)

    def contains(self, _: Any, top: int) -> Verdict:
        container, item = self.slots[top - 1], self.slots[top - 2]
        if verdict := size_arithmetic.follow(self.state, operator.contains, (container, item)):
            return verdict
        if verdict := numpy_rules.call(self.state, operator.contains, (container, item), {}):
            return verdict
        self.state.ints.unseen(lambda: containers.contains(self.state, container, item))
        return CONSUMES

    # Operators

    def identity(self, _: Any, top: int) -> None:
        self._restore_originals(top)
        self.calls.stateful.identity(self.slots[top - 2], self.slots[top - 1])

    def _restore_originals(self, top: int) -> None:
        """Two objects are about to be compared by identity, so copies have to give way to their originals."""
        cls = type(self.slots[top - 1])
        if type(self.slots[top - 2]) is cls and issubclass(cls, (int, float, tuple)):
            for index in (top - 2, top - 1):
                obj = self.slots[index]
                original = self.state.scalars.original(obj)
                if cls is int or original is not obj:
                    self.state.use(obj)
                    self.slots.replace(index, original)

    def binary(self, symbol: str, top: int) -> Verdict | None:
        state, function = self.state, OPERATORS[symbol]
        operands = left, right = self.slots[top - 2], self.slots[top - 1]
        if type(left) in ATOMS and type(right) in ATOMS and not state.scalars:
            return None
        if verdict := text.binary(state, symbol, left, right):
            return verdict
        if type(left) in (float, int) and is_tensor(right) and _is_reflected_in_python(symbol, right):
            state.note_class(type(right))
            return None
        if (is_tensor(left) and _suits_tensor(right)) or (is_tensor(right) and _suits_tensor(left)):
            operands = numpy_rules.with_python_floats(state, symbol, left, right)
            self._replace([top - 2, top - 1], operands)
            return self.calls.torch_call(function, function.__name__, operands)._replace(consumes=False)
        if verdict := numpy_rules.call(state, function, operands, {}):
            return verdict
        if verdict := arithmetic.follow(state, function, operands):
            return verdict
        if symbol in IN_PLACE and guards.container_base(left) not in (None, tuple):
            if not containers.method(state, left, f"__{function.__name__}__", (right,)):
                return None
        elif symbol in ("+", "+=", "*") and isinstance(left, (tuple, list)):
            state.open(left)
            state.open(right)
            return None
        is_formatting = symbol in ("%", "%=") and isinstance(left, (str, bytes))
        state.use(operands, by_address=is_formatting)
        return CONSUMES if is_formatting else None

    def compare_and_test(self, symbol: str, top: int) -> Verdict:
        """`bool(left < right)` as one instruction, which never shows the comparison's own result."""
        operands = self.slots.below(top, 2)
        has_numpy = any(issubclass(type(obj), (np.ndarray, np.generic)) for obj in operands)
        if has_numpy:
            self.slots.replace(top - 2, spelled_out.ComparedThenTested(operands[0]))
            return PLAIN
        return self.binary(symbol, top) or CONSUMES

    def negate(self, _: Any, top: int) -> Verdict | None:
        if self.state.twins is not None and is_tensor(self.slots[top - 1]):  # the result needs a twin
            return self.calls.torch_call(operator.neg, "neg", (self.slots[top - 1],))
        return arithmetic.follow(self.state, operator.neg, (self.slots[top - 1],)) or self._unary(
            operator.neg, top
        )

    def invert(self, _: Any, top: int) -> Verdict:
        return self._unary(operator.invert, top)

    def _unary(self, function: Any, top: int) -> Verdict:
        return numpy_rules.call(self.state, function, (self.slots[top - 1],), {}) or self.use(1, top)

    def truth(self, _: Any, top: int) -> Verdict | None:
        obj = self.slots[top - 1]
        if type(obj) is bool or obj is None:
            return None
        if is_tensor(obj):
            return self.calls.truth(obj)
        if verdict := size_arithmetic.follow(self.state, bool, (obj,)):
            return verdict
        if verdict := numpy_rules.truth(self.state, obj):
            return verdict
        if type(obj).__module__ == "numpy":
            self.state.operators.array_branches += 1
            self.state.use(obj)
        return self.calls.length(obj)

    def format(self, how: bytecode.Formatting, top: int) -> Verdict:
        obj, spec = self.slots.below(top, 2) if how.has_spec else (self.slots[top - 1], "")
        if verdict := text.field(self.state, obj, how.convert, spec):
            return verdict
        self.state.use([obj, spec], by_address=True)
        return CONSUMES

    def build_string(self, count: int, top: int) -> Verdict | None:
        parts = self.slots.below(top, count)
        return text.build_string(self.state, parts) or self.use(count, top)

    def use(self, count: int, top: int) -> Verdict:
        self.state.use(self.slots.below(top, count))
        return CONSUMES

    # Collections and control

    def unpack(self, _: Any, top: int) -> None:
        self._replace([top - 1], (substitutes.iterable(self.state, self.slots[top - 1]),))
        self.iterate(None, top)

    def iterate(self, _: Any, top: int) -> None:
        self.state.scalars.follow_items(self.slots[top - 1])
        self.state.open(self.slots[top - 1])

    def next_item(self, count: int, top: int) -> Verdict | None:
        # A generator hands its items straight to this frame, but `map` and the like look at them first.
        return CONSUMES if looks_into_items(self.slots[top - count]) else None

    def suspend(self, _: Any, top: int) -> None:
        frame = self.frame
        if bytecode.has_handler(frame.f_code, frame.f_lasti):
            self.calls.stateful.waiting[id(frame)] = frame.f_lasti

    def build_map(self, count: int, top: int) -> None:
        keys_and_values = self.slots.below(top, 2 * count)
        self.state.use(keys_and_values[::2])

    def map_add(self, _: Any, top: int) -> None:
        self.state.use(self.slots[top - 2])

    def merge(self, _: Any, top: int) -> Verdict:
        self.state.open(self.slots[top - 1])
        return CONSUMES

    def match_class(self, positional: int, top: int) -> None:
        subject, cls, names = self.slots.below(top, 3)
        self.calls.stateful.check_class(subject, cls)
        attributes.read(self.state, cls, "__match_args__")
        if cls in type(subject).__mro__ or type(cls) is not type:
            for name in (*getattr(cls, "__match_args__", ())[:positional], *names):
                attributes.read(self.state, subject, name)

    def enter_context(self, _: Any, top: int) -> Verdict | None:
        manager = self.slots[top - 1]
        self.state.note_class(type(manager))
        if type(manager) is torch_private.without_subclass_hooks:
            return None
        if type(manager) is torch.device and manager.type == "cpu":
            return None
        for name in ("__enter__", "__exit__"):
            if type(getattr(type(manager), name, None)) is not types.FunctionType:
                raise Refusal(f"it enters a {type(manager).__qualname__}, which is written in C")
        return numpy_rules.error_state(self.state, manager)

    def call(self, shape: bytecode.CallShape, top: int) -> Verdict:
        keywords = shape.keywords
        if keywords is None:
            top -= 1
            keywords = self.slots[top]
        # Below the arguments lie a method and its receiver, or any other callable and an empty slot.
        bottom = top - shape.argument_count - 2
        function = self.slots[bottom]
        if function is NULL:
            function = self.slots[bottom + 1]
        if type(function) is types.FunctionType and not _has_rule(function):
            if bytecode.iterates_unseen(function.__code__):
                self.unpack(None, top)
            return PLAIN
        used = [index for index in range(bottom, top) if self.slots[index] is not NULL]
        _function, *args = (self.slots[index] for index in used)
        is_joined = function is map and bottom >= 2 and self.slots[bottom - 2] is str.join
        if is_joined and len(args) == 2 and not keywords and text.is_mapped(args[0]):
            function = text.map_for_join
        args = substitutes.arguments(self.state, function, args, keywords)
        function = substitutes.callee(self.state, function, args, keywords)
        self._replace(used, (function, *args))
        if function is operator.is_ or function is operator.is_not:
            self._restore_originals(top)
        split = len(args) - len(keywords)
        return self.calls.call(function, tuple(args[:split]), dict(zip(keywords, args[split:], strict=True)))

    def call_unpacked(self, flags: int, top: int) -> Verdict:
        """`function(*args, **kwargs)`."""
        kwargs: dict[str, Any] = {}
        if flags & _HAS_KWARGS:
            top -= 1
            kwargs = {} if self.slots[top] is NULL else self.slots[top]
        (index,) = (index for index in (top - 3, top - 2) if self.slots[index] is not NULL)
        function, args = substitutes.callee(self.state, self.slots[index], ()), self.slots[top - 1]
        self.slots.replace(index, function)
        self.state.scalars.follow_items(args)
        self.state.open(args)
        self.state.open(kwargs)
        if isinstance(args, (tuple, list)):
            return self.calls.call(function, tuple(args), dict(kwargs))
        return self.calls.call_lazily(function, args, dict(kwargs))

    def unknown(self, name: str, top: int) -> None:
        raise Refusal(f"it uses Python that the tracer does not follow ({name})")
