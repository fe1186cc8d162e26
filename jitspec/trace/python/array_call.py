"""Records a call of NumPy, or of a generator, as a node that makes the same call on each hit."""

from __future__ import annotations

import collections
import operator
from typing import Any

import numpy as np
import torch

from ...core import constants, ir, sizes
from ...core.ir import Node, Value
from ...host import cpython
from ...runtime import array_errors
from ...runtime import arrays as runtime
from .. import sites
from ..refusal import Refusal
from ..state import State
from ..state.arrays import Memory, is_array, is_scalar
from ..verdict import Verdict
from . import numpy_table

_SHORT_LIST = 64  # up to this length, the items of `tolist()` are followed one by one
_SEQUENCES = (tuple, list, torch.Size, collections.deque)


class Operands:
    """What some arguments hold. `are_plain` is false if that is more than arrays, numbers and constants."""

    def __init__(self, state: State, arguments: Any) -> None:
        self._state = state
        self.arrays: list[np.ndarray] = []
        self.live: list[Any] = []  # arrays, numbers and lists
        self.sizes: list[int] = []  # those that a guard can pin
        self.are_plain = True
        self._inspect(tuple(arguments), constants.MAX_DEPTH)

    def _inspect(self, obj: Any, levels: int) -> None:
        state = self._state
        if is_array(obj):
            self.arrays.append(obj)
            if state.arrays.is_live(obj):
                self.live.append(obj)
        elif type(obj) is str:
            state.scalars.pin(obj)
        elif state.scalars.follows(obj):
            size = state.scalars.size(obj)
            is_live = size is None or any(variable.from_data for variable in sizes.variables_in(size))
            (self.live if is_live else self.sizes).append(obj)
        elif type(obj) is slice:
            self._inspect((obj.start, obj.stop, obj.step), levels)
        elif type(obj) in _SEQUENCES and levels:
            state.open(obj)
            for item in obj:
                self._inspect(item, levels - 1)
        elif not constants.is_constant(obj):
            self.are_plain = False

    @property
    def has_ints(self) -> bool:
        """Whether Python ints vary. Their values can decide a dtype as well as a shape."""
        return bool(self.sizes) or any(type(obj) in (int, list) for obj in self.live)


def operand(state: State, obj: Any) -> Any:
    """What stands for a plain argument in a node."""
    if is_array(obj):
        return state.arrays.value(obj)
    if (value := state.scalars.value(obj)) is not None:
        return value
    if type(obj) is slice:
        parts = operand(state, (obj.start, obj.stop, obj.step))
        return state.operators.emit(slice, *parts, result=Value()) if ir.values_in(parts) else slice(*parts)
    if type(obj) in _SEQUENCES:
        return (tuple if isinstance(obj, tuple) else list)(operand(state, item) for item in obj)
    return state.scalars.original(obj)


class ArrayCall:
    """One call, from just before it runs to `finish`. It writes the part `key` of `target`, if it has one."""

    is_numpys = True  # and so depends on NumPy's error state

    def __init__(
        self,
        state: State,
        function: Any,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        target: Any = None,
        key: Any = ...,
    ) -> None:
        self.state, self.function, self.name = state, function, name
        self.args, self.kwargs, self.target, self._key = args, kwargs, target, key
        self.operands = Operands(state, (*args, *kwargs.values()))

    def verdict(self, is_unsure: bool, may_fail: bool = True) -> Verdict:
        """`is_unsure`: the layout of its result may depend on values."""
        state, arrays = self.state, self.state.arrays
        state.varying_arrays.has_shapes_from_values |= is_unsure
        self._is_unsure = is_unsure or any(map(arrays.is_unsure, self.operands.arrays))
        node = state.operators.new_node(self.function, *operand(state, self.args))
        node.kwargs = {name: operand(state, arg) for name, arg in self.kwargs.items()}
        node.may_fail = may_fail or self._is_unsure
        node.in_order = not all(arrays.memory(array).is_private for array in self.operands.arrays)
        if node.may_fail and self.is_numpys:
            arrays.guard_error_state()
            ignored = array_errors.ignored_errors()
            node.op = array_errors.strictly(self.function, f"numpy.{self.name}", ignored)
        if self.name in numpy_table.AVERAGES:
            self._expect_enough_elements()
        if self.target is not None:
            self._prepare_write(node)
        self.node, self._probe = node, sites.WarningProbe(sites.Site.of(state.frame()))
        return Verdict(self.finish, hides_frames=True, swaps=True)

    def _expect_enough_elements(self) -> None:
        for array in filter(self.state.arrays.is_unsure, self.operands.arrays):
            least = tuple(min(size, 2) for size in array.shape)
            self.state.operators.emit(
                runtime.expect_sizes_from, operand(self.state, array), least, may_fail=True
            )

    def _prepare_write(self, node: Node) -> None:
        state, memory = self.state, self.state.arrays.memory(self.target)
        node.in_order = node.may_fail = True
        if not memory.is_private:
            state.arrays.shared_writes[node] = memory
        if memory.is_outside and state.is_rehearsal:
            raise Refusal("it writes into a NumPy array")
        if memory.is_outside:
            part = operand(state, (self.target, self._key))
            restore = state.operators.emit(
                runtime.save_elements, *part, result=Value(), may_fail=True, in_order=True
            )
            state.operators.emit(ir.on_abandon, restore, in_order=True)

    def finish(self, result: Any) -> Any:
        """Returns the object that the call is to go on with."""
        check_silence(self._probe, self.name)
        self.state.operators.append(self.node)
        if result is None or result is self.target:
            return result
        if self.name == "tolist" and self._is_short_row(self.args[0]):
            return self.follow_items(result)
        if type(result) in (int, float, bool) or self.name == "tolist":
            self.node.results, result = Value(), self._own_copy(result)
            self.state.scalars.follow_as_size(result, self.node.results)
            return result
        if isinstance(result, (tuple, list)):
            self.node.results = tuple(self._new_value(item) for item in result)
            self.node.may_fail = True
            for item, value in zip(result, self.node.results, strict=True):
                if value is None:
                    self.state.arrays.fix_layout(item)
        else:
            self.node.results = self._new_value(result)
            if self.node.results is None and self.name in numpy_table.VIEWS:
                return self._finish_without_copy(result)
        for value, item in ir.pair_results(self.node.results, result):
            if array_errors.IS_NUMPY_1 and self.node.may_fail and not self._is_unsure:
                self.state.arrays.expect_kind(item, value)  # there a scalar's value can decide the dtype
            self.state.arrays.follow(item, value, self._memory_of(item), self._is_unsure)
        return result

    def _finish_without_copy(self, operand_again: Any) -> Any:
        """Whether `ascontiguousarray` and the like return their operand depends on its layout."""
        operators = self.state.operators
        if not (self._is_unsure and is_array(operand_again)):
            operators.nodes.remove(self.node)
            return operand_again
        self.node.results, array = Value(), operand(self.state, operand_again)
        is_same = operators.emit(operator.is_, self.node.results, array, result=Value())
        operators.emit(ir.expect, is_same, True, may_fail=True)
        return operand_again

    def _is_short_row(self, array: Any) -> bool:
        is_row = array.ndim == 1 and array.dtype.kind in "if" and array.dtype.itemsize <= 8
        return is_row and array.size <= _SHORT_LIST and not self._is_unsure

    def follow_items(self, numbers: list[Any]) -> list[Any]:
        """The list stays an ordinary one, and the node gives each of its numbers."""
        if not numbers:  # there is nothing to unpack, which is what checks the length
            self.node.results = Value()
            self.state.operators.emit(ir.expect, self.node.results, [], may_fail=self.node.may_fail)
            return numbers
        numbers[:] = map(self._own_copy, numbers)
        self.node.results = tuple(Value() for _ in numbers)
        for number, value in zip(numbers, self.node.results, strict=True):
            self.state.scalars.follow(number, value)
        return numbers

    def _own_copy(self, number: Any) -> Any:
        """A number is followed by its identity, so the call gets a copy that nothing else has."""
        if type(number) not in (int, float):
            return number
        copied = number * 1.0 if type(number) is float else cpython.copy_of_int(number)
        return self.state.scalars.stand_in(copied, self.state.scalars.original(number))

    def _new_value(self, result: Any) -> Value | None:
        """None for an operand that came back as it is."""
        if not (is_array(result) or is_scalar(result)):
            raise Refusal(
                f"NumPy's {self.name} returns a {type(result).__name__} that is not made of numbers"
            )
        same = [obj for obj in (*self.operands.arrays, *self.operands.live) if obj is result]
        if not same:
            return Value()
        if is_array(result) and self.name not in numpy_table.VIEWS:
            raise Refusal(f"it has NumPy's {self.name} write to an argument", "Pass that array as out=.")
        return None

    def _memory_of(self, result: Any) -> Memory:
        arrays = self.state.arrays
        # Whether a reshape copies, for one, depends on the layout.
        may_be_view = self.name in numpy_table.VIEWS and (self._is_unsure or not result.size)
        for array in self.operands.arrays if is_array(result) else ():
            if np.may_share_memory(result, array) or (may_be_view and self._may_view(array)):
                return arrays.memory(array)
        return Memory()

    def _may_view(self, array: np.ndarray) -> bool:
        is_gather = self.name == "getitem" and any(index.ndim for index in self.operands.arrays[1:])
        return array is self.args[0] and not is_gather


def check_silence(probe: sites.WarningProbe, name: str) -> None:
    if probe.finish():
        raise Refusal(f"NumPy's {name} issues a warning", "Do as the warning says.", passing=True)
