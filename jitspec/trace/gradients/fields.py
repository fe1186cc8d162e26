"""What autograd keeps on a tensor: `.grad`, which is state like any other, and its history."""

from __future__ import annotations

from typing import Any

import torch

from ...core import guards
from ...core.tensor_spec import is_tensor
from ...host import bytecode, torch_private
from ..refusal import Refusal
from ..state import Outside, State, writes
from . import dropping, marks

NAMES = ("grad", "is_leaf", "grad_fn")


def read(state: State, tensor: torch.Tensor, name: str) -> None:
    state.questions.note_requires_grad(state.operators.lookup(tensor))
    record = state.find(tensor)
    if record is not None:
        guard_is_leaf(state, record)
    if name == "grad":
        _check_holds_gradient(state, tensor, "reads")
        if record is not None:
            state.read_field(record, torch_private.TensorBase, "grad")
    elif name == "grad_fn" and not (tensor.is_leaf or bytecode.only_tests_for_none(state.frame())):
        raise Refusal("it looks at a tensor's grad_fn")


def write(state: State, tensor: torch.Tensor, gradient: Any) -> None:
    """`tensor.grad = gradient`. Whether torch accepts it follows from the guards."""
    state.questions.reads_requires_grad = True
    record = state.find(tensor)
    if record is not None:
        guard_is_leaf(state, record)
    _check_holds_gradient(state, tensor, "sets")
    if is_tensor(gradient):
        _guard_fit(state, tensor, gradient)
    if record is not None:
        writes.set_field(state, record, torch_private.TensorBase, "grad")
        if gradient is None:
            dropping.drop(state, record)


def set_requires_grad(state: State, tensor: torch.Tensor, wanted: Any) -> None:
    """`tensor.requires_grad = wanted`, or the method. Whether torch accepts it follows from the guards."""
    operators, record = state.operators, state.find(tensor)
    state.questions.reads_requires_grad = True
    if record is not None:
        guard_is_leaf(state, record)
    if type(wanted) is not bool or tensor.requires_grad is wanted or not tensor.is_leaf:
        return
    value = operators.value(tensor)
    if value.base in operators.inputs:  # which may be an inference tensor
        operators.facts[value.base, torch_private.TensorBase.is_inference] = tensor.is_inference()
    if record is not None:
        if value is not state.sources[record.path]:
            raise Refusal(f"it detaches {record.path} in place, and then changes its requires_grad")
        writes.set_field(state, record, torch_private.TensorBase, "requires_grad")
    marks.add(state, marks.set_requires_grad, tensor, wanted)


def guard_is_leaf(state: State, record: Outside) -> None:
    """As the call found it. This comes before any read of `.grad`, which warns for another tensor."""
    path = record.path.field(torch_private.TensorBase, "is_leaf")
    state.guard(path, guards.IS, _was_leaf(state, record))


def _was_leaf(state: State, record: Outside) -> bool:
    return state.sources[record.path] not in state.operators.came_with_history


def _check_holds_gradient(state: State, tensor: torch.Tensor, verb: str) -> None:
    record = state.find(tensor)
    if not tensor.is_leaf or (record is not None and not _was_leaf(state, record)):
        raise Refusal(f"it {verb} the .grad of a tensor that is not a leaf")


def _guard_fit(state: State, tensor: torch.Tensor, gradient: torch.Tensor) -> None:
    if (record := state.find(tensor)) is not None:
        state.read_field(record, torch_private.TensorBase, "grad_dtype")
    compare_shapes(state, tensor, gradient)


def compare_shapes(state: State, tensor: torch.Tensor, gradient: torch.Tensor) -> None:
    """Torch raises unless they are equal."""
    if state.sizes.is_active:
        state.sizes.catch_up()
        shapes = [state.sizes.spec(state.operators.value(t)).shape for t in (tensor, gradient)]
        with state.sizes.conditions:
            bool(tuple(shapes[0]) == tuple(shapes[1]))  # which makes the answer a condition
