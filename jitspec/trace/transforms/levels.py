"""Rules for the builtins that enter and leave a transform. A call has to leave each that it enters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...core import ir
from ...host import torch_func, torch_private
from ..graph.tangents import Tangents
from ..refusal import Refusal
from ..state import State
from ..tensors import ambient
from ..verdict import Verdict
from .calls import follow_sizes, pin_sizes
from .twins import Twins

aten = torch.ops.aten


def _enter(state: State) -> None:
    if not state.uses_transforms and state.sizes.specs:
        state.twins = Twins(state)
    state.uses_transforms = True
    state.transform_starts.append(len(state.operators.nodes))


def _enter_vmap(state: State, batch_size: int, randomness: str) -> Verdict | None:
    _enter(state)
    if state.twins is None:
        state.use(batch_size)
        return None
    return Verdict(lambda level: state.twins.note_batch(level, batch_size))


def _enter_grad(state: State) -> None:
    ambient.guard_debugging_modes(state)
    state.operators.tangents = state.operators.tangents or Tangents()  # some second derivatives are zero
    _enter(state)


def _enter_forward_mode(state: State) -> None:
    state.operators.tangents = state.operators.tangents or Tangents()
    _enter(state)
    if state.twins is not None:  # a shadow has no storage to compare
        state.twins.give_up()


def _leave(state: State, **kwargs: Any) -> None:
    if not state.transform_starts:
        raise Refusal("it leaves a torch.func transform that it did not enter")
    start = state.transform_starts.pop()
    if not state.transform_starts:
        nodes = state.operators.nodes[start:]
        _guard_offsets(state, nodes)
        if state.twins is None:  # a wrapper has answered with plain ints, even one that `x.T` made
            pin_sizes(state, (), nodes)


def _guard_offsets(state: State, nodes: list[ir.Node]) -> None:
    """Torch reads where a tensor lies in its storage, to take the same view of its batch or its tangent."""
    operators = state.operators
    for base in {node.args[0].base for node in nodes if node.op is aten.as_strided.default}:
        if base in operators.inputs:
            offset = operators.tensors()[base].storage_offset()
            operators.facts[base, torch_private.TensorBase.storage_offset] = offset


def _wrap_or_unwrap(function: Any, state: State, *args: Any) -> Verdict:
    state.note_class(type(args[0]))
    return follow_sizes(state, function, args, {})


def check_custom_function(state: State) -> None:
    """If a level is open, `autograd.Function.apply` runs code that is not watched."""
    if state.transform_starts:
        raise Refusal("it calls an autograd.Function inside a torch.func transform")


def _ask_for_level(state: State) -> None:
    if torch_func.applies_custom_function(state.frame()):
        check_custom_function(state)


# Each gets the state, and then the builtin's own arguments.
RULES: dict[Any, Callable[..., Verdict | None]] = {
    torch_func.PUSH_VMAP: _enter_vmap,
    torch_func.PUSH_GRAD: _enter_grad,
    torch_func.PUSH_JVP: _enter_forward_mode,
    torch_func.ENTER_DUAL_LEVEL: _enter_forward_mode,
    torch_func.has_level: _ask_for_level,
    torch_func.is_batched: lambda state, tensor: None,
    **dict.fromkeys([*torch_func.POPS, torch_func.EXIT_DUAL_LEVEL], _leave),
    **{function: functools.partial(_wrap_or_unwrap, function) for function in torch_func.WRAPS_AND_UNWRAPS},
}
