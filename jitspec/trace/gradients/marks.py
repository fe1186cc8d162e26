"""Nodes that note what a call did to autograd. They have no results, and `history` removes them.

Being nodes, they vanish with the others when a custom function's operators make way for the call itself.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ...core.ir import Node, Value
from ...host import torch_autograd, torch_private
from ..state import State

set_requires_grad = torch_private.TensorBase.requires_grad_


def custom_function(*inputs: torch.Tensor) -> None:
    """An `autograd.Function` whose operators are recorded, so that no node shows what it was given."""


class BackwardPass:
    """A run of the engine. The node's operands are the tensors that it starts from."""

    __name__ = "backward"

    def __init__(self) -> None:
        # The nodes that it freed, among those which cannot be asked: CopySlices and custom functions.
        self.freed: set[torch_autograd.Node] = set()
        # By the value of each saved result that it unpacked with its history, the value that was saved.
        self.unpacked: dict[Value, Value] = {}
        self.written: set[Value] = set()  # between the start of its forward pass and now


def is_mark(node: Node) -> bool:
    return node.op is set_requires_grad or node.op is custom_function or type(node.op) is BackwardPass


def unpacked(nodes: Iterable[Node]) -> dict[Value, Value]:
    """That of all the passes among these nodes."""
    passes = [node.op for node in nodes if type(node.op) is BackwardPass]
    return {value: saved for each in passes for value, saved in each.unpacked.items()}


def add(state: State, op: Any, *args: Any) -> Node:
    operators = state.operators
    if state.sizes.is_active:
        state.sizes.catch_up()
    operands = [operators.value(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    operators.emit(op, *operands, tracked=True)
    state.sizes.covered.add(operators.nodes[-1])
    return operators.nodes[-1]
