"""Operands that yield an object as it is now, however the call goes on to change it."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from ...core import guards, ir
from ...core.ir import Node, Value
from ...host import torch_leaves
from ...runtime import output
from ..epilogue import Epilogue
from ..refusal import Refusal
from ..state import State
from ..state.arrays import is_array

aten = torch.ops.aten
_LARGE = 4096  # elements. The text of such a tensor shows only a few, and costs less than a copy soon would.


def print_options() -> Any:
    """What the text of a tensor or an array depends on, besides torch's print options."""
    return torch.get_default_dtype(), np.get_printoptions()


def drop_large_copies(state: State, epilogue: list[Node]) -> None:
    """Have the epilogue show a large tensor itself, if nothing after its line could write to it."""
    if not state.large_copies:
        return
    originals: dict[Value, Value] = {}
    for node in reversed(state.operators.nodes):
        if node.writes or node.in_order:
            break
        originals |= {copy: state.large_copies[copy] for copy in node.outputs if copy in state.large_copies}
    for position, node in enumerate(epilogue):
        args = ir.substitute(node.args, lambda value: originals.get(value, value))
        if not originals.keys().isdisjoint(node.inputs):
            epilogue[position] = dataclasses.replace(node, args=args)


class Snapshot(Epilogue):
    """Its nodes build copies of containers and of the call's own objects. The graph copies each tensor.

    Any other object is passed as it is. It and the classes of the copies are listed in `objects`.
    """

    def __init__(self, state: State, values_only: bool = False) -> None:
        super().__init__(state)
        self._values_only = values_only  # nothing will ask a tensor for more
        self.objects: list[Any] = []

    def _operand(self, obj: Any) -> Any:
        state = self.state
        if isinstance(obj, np.ndarray):
            return self._array(obj)
        if isinstance(obj, np.generic):
            state.shown_under.append(print_options())
        if type(obj) is tuple:
            return tuple(map(self.operand, obj))
        record = state.known.get(id(obj))
        if record is not None and type(obj) in guards.CONTAINERS:
            state.open(obj)
            return self._made(obj)
        operand = super()._operand(obj)
        if record is not None and operand is state.sources.get(record.path):
            self.objects.append(obj)
        return operand

    def _array(self, array: np.ndarray) -> Value:
        state = self.state
        if not (is_array(array) and state.arrays.are_followed):
            raise Refusal("it logs a NumPy array that is not a plain array of numbers")
        state.shown_under.append(print_options())
        return state.operators.emit(np.ndarray.copy, state.arrays.value(array), result=Value(), in_order=True)

    def _build(self, obj: Any) -> Value:
        self.objects.append(type(obj))
        return super()._build(obj)

    def _tensor(self, tensor: Any) -> Value:
        state, operators = self.state, self.state.operators
        if state.transform_starts or operators.tangents is not None or tensor.is_nested:
            raise Refusal("it shows a nested tensor, or one under torch.func or forward-mode autograd")
        state.note_class(type(tensor))
        if self._values_only:
            return self._copy(tensor)
        state.questions.note_requires_grad(operators.value(tensor))
        state.shown_under.append(print_options())
        self._guard_history(tensor)
        values = self._copy(tensor)
        if type(tensor) is torch.Tensor and not tensor.requires_grad:
            return values
        looks = type(tensor), tensor.requires_grad, output.history_name(tensor)
        return self.emit(output.look_alike, values, *looks)

    def _copy(self, tensor: torch.Tensor) -> Value:
        operators = self.state.operators
        operators.uninstall()
        for op in (aten.detach.default, aten.clone.default):
            source, tensor = tensor, op(tensor)
            operators.record_as_is(op, (source,), {}, tensor)
        operators.install()
        if tensor.numel() > _LARGE:
            self.state.large_copies[operators.value(tensor)] = operators.value(source)
        return operators.value(tensor)

    def _guard_history(self, tensor: torch.Tensor) -> None:
        """The `grad_fn` of a tensor that the call made follows from the graph, but not that of an input."""
        state, history = self.state, torch_leaves.history_of(tensor)
        record = state.find(tensor)
        is_changed = history is not state.operators.came_with_history.get(state.operators.value(tensor))
        if history is torch_leaves.VIEW or (record is not None and is_changed):
            raise Refusal("it shows a tensor whose history it has changed in place", "Show tensor.detach().")
        if record is not None and tensor.requires_grad:
            path = record.path.then(output.history_name, label="{}.grad_fn")
            state.reach(output.history_name(tensor), path)
