"""The NumPy arrays and scalars whose values may differ between calls, which are called *live*.

An array from outside is live, and so is whatever a node returns. An array that the call computes from
constants is a constant itself, until a node takes it or the call returns it.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...core import constants, object_guards
from ...core.ir import Node, Value
from ...core.paths import Path
from ...runtime import array_errors
from ...runtime import arrays as runtime
from ..refusal import Refusal

if TYPE_CHECKING:
    from .reads import State

_byte_bounds = getattr(np.lib, "array_utils", np).byte_bounds  # NumPy 2 moved it


def is_array(obj: Any) -> bool:
    """Whether it is a plain array of numbers."""
    return type(obj) is np.ndarray and obj.dtype.kind in "biufc"


def is_scalar(obj: Any) -> bool:
    return type(obj) in constants.ATOMS and isinstance(obj, np.generic) and obj.dtype.kind in "biufc"


def _owner(array: np.ndarray) -> np.ndarray:
    """The array that holds the memory. NumPy skips the views in between only among arrays of one class."""
    while issubclass(type(base := np.ndarray.base.__get__(array)), np.ndarray):
        array = base
    return array


@dataclasses.dataclass(eq=False)
class Memory:
    """What an array shares with its views."""

    is_outside: bool = False  # it existed before the call, so a write has to be undone
    tensors: list[Value] = dataclasses.field(default_factory=list)  # those that lie in it

    @property
    def is_private(self) -> bool:
        return not (self.is_outside or self.tensors)


class Loan(NamedTuple):
    """A tensor that a node has made in memory from outside the call."""

    node: Node
    tensor: Value
    bounds: tuple[int, int]  # the addresses of that memory during the recording


class Arrays:
    def __init__(self, state: State) -> None:
        self._state: State = weakref.proxy(state)  # a cycle would keep the caller's tensors alive
        self._memories: dict[int, Memory] = {}  # by the id of a live array that the call made
        self._unsure: set[int] = set()  # the ids of those whose shape may depend on data
        self._adopted: set[int] = set()  # the ids of constants that have become live, with all their views
        self._read_unseen: dict[int, np.ndarray] = {}  # constants that an iterator or the like may still read
        self._is_error_state_guarded = False
        self.sharing: set[Value] = set()  # the tensors that may lie in the memory of another
        self.loans: list[Loan] = []
        self.shared_writes: dict[Node, Memory] = {}  # the nodes that write memory which a tensor may lie in

    @property
    def are_followed(self) -> bool:
        """Not inside a custom function, which each hit runs again."""
        return not self._state.operators.custom_depth

    def is_live(self, obj: Any) -> bool:
        if type(obj) is not np.ndarray:
            return self._state.scalars.follows(obj) and is_scalar(obj)
        is_known = id(obj) in self._memories or id(obj) in self._state.known
        return is_array(obj) and (is_known or self.is_adopted_view(obj))

    def is_adopted_view(self, obj: Any) -> bool:
        if not (self._adopted and issubclass(type(obj), np.ndarray)):
            return False
        return (owner := _owner(obj)) is not obj and id(owner) in self._adopted

    def is_unsure(self, array: Any) -> bool:
        return id(array) in self._unsure or array in self._state.varying_arrays

    def guard(self, array: np.ndarray, path: Path) -> None:
        """One from outside."""
        exact = object_guards.describe(array, path)
        general = self._state.varying_arrays.general_guard(array, exact) if is_array(array) else None
        self._state.add(general or exact)

    def memory(self, array: np.ndarray) -> Memory:
        return self._memories.get(id(array)) or Memory(is_outside=True)

    def value(self, array: np.ndarray) -> Value:
        """What stands for any array in the graph. It is live from now on."""
        state = self._state
        if (record := state.known.get(id(array))) is not None:
            return state.source(record.path)
        return state.scalars.value(array) or self._adopt(array)

    def note_unseen_reader(self, obj: Any) -> None:
        if issubclass(type(obj), np.ndarray):
            self._read_unseen[id(_owner(obj))] = _owner(obj)

    def _adopt(self, array: np.ndarray) -> Value:
        """Have each hit start from a copy of a constant."""
        state, owner = self._state, array.base
        if not self.is_adopted_view(array):
            state.find(array)  # which refuses one that a tensor has taken over
        if id(array) in self._read_unseen:
            raise Refusal(
                "it makes an array, hands it to a builtin and goes on computing with it", "Copy it."
            )
        is_dense = owner is None or (type(owner) is np.ndarray and owner.base is None and owner.flags.forc)
        if not (is_dense and array.flags.writeable):
            raise Refusal("it uses a read-only or unusual view of an array that it made", "Copy that array.")
        if owner is None:
            value = state.operators.emit(np.ndarray.copy, array.copy("K"), "K", result=Value(), in_order=True)
            self._adopted.add(id(array))
            self.follow(array, value, Memory())
        else:
            offset = array.ctypes.data - owner.ctypes.data
            layout = self.value(owner), array.shape, array.dtype, offset, array.strides
            value = state.operators.emit(runtime.view_of, *layout, result=Value())
            self.follow(array, value, self.memory(owner))
        return value

    def follow(self, obj: Any, value: Value, memory: Memory, is_unsure: bool = False) -> None:
        """Follow an array or a scalar. If it `is_unsure`, its type and rank are checked at once."""
        if is_unsure:
            self.expect_kind(obj, value)
        self._state.scalars.follow(obj, value)
        if type(obj) is np.ndarray:
            self._memories[id(obj)] = memory
            if is_unsure and obj.ndim:
                self._unsure.add(id(obj))

    def expect_kind(self, obj: Any, value: Value) -> None:
        kind = type(obj) is np.ndarray, obj.dtype, obj.ndim
        self._state.operators.emit(runtime.expect_kind, value, *kind, may_fail=True)

    def follow_tensor(self, array: np.ndarray, value: Value, tensor: Value) -> None:
        """For `Tensor.numpy()`."""
        operators = self._state.operators
        is_outside = tensor.base in operators.inputs or tensor.base in operators.borrowed
        lender = next((memory for memory in self._memories.values() if tensor.base in memory.tensors), None)
        self.follow(array, value, lender or Memory(is_outside, [tensor.base]))
        if self._state.sizes.is_general(tensor):
            self._unsure.add(id(array))

    def fix_layout(self, array: np.ndarray) -> None:
        """The call is about to depend on the array's shape or strides."""
        if self.is_unsure(array):
            self._state.varying_arrays.pin()
        if id(array) in self._unsure:
            self._unsure.remove(id(array))
            layout = array.shape, array.strides
            self._state.operators.emit(runtime.expect_layout, self.value(array), *layout, may_fail=True)

    def lend(self, array: np.ndarray, node: Node) -> None:
        """The node's results may lie in the array's memory. No pass expects two tensors to share that."""
        memory, tensors = self.memory(array), [value.base for value in node.outputs if value.spec]
        if not memory.is_private:
            self._state.operators.borrowed += [*memory.tensors, *tensors]
            self.sharing.update(memory.tensors, tensors)
        if memory.is_outside:
            bounds = _byte_bounds(array)
            self.loans += [Loan(node, tensor, bounds) for tensor in tensors]
        memory.tensors += tensors

    def guard_error_state(self) -> None:
        """Only once, as the call may go on to enter `np.errstate`."""
        if not self._is_error_state_guarded:
            self._is_error_state_guarded = True
            self._state.guard_answer(array_errors.ignored_errors)
