"""Eager's backward pass raises if a tensor that it saved was written since, even through another view."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ...core import ir
from ...core.ir import Mode, Node, Value
from ...host import torch_private
from ..graph.operators import Operators


def written_since(operators: Operators, order: int) -> set[Value]:
    """The tensors that were written after the autograd node of this number was made."""
    writes = (node.writes for node, newest in operators.orders.items() if newest >= order)
    return {value.base for values in writes for value in values if value.versioned}


def checks(operators: Operators, inputs: dict[Value, torch.Tensor], written: Iterable[Value]) -> list[Node]:
    """Nodes that fail if, in another call, one of these is a view of an input that autograd may save."""
    written = [value for value in operators.inputs if value in written]
    used = {value.base for node in operators.nodes if node.tracked for value in node.inputs}
    kinds = {(value.tensor.dtype, value.tensor.device) for value in written}
    storages = {torch_private.storage_id(inputs[value]) for value in written}
    others = [
        value
        for value in operators.inputs
        if value in used
        and (value.tensor.dtype, value.tensor.device) in kinds
        and torch_private.storage_id(inputs[value]) not in storages
    ]
    if not others:
        return []
    return [
        Node(ir.expect_other_storage, (tuple(written), tuple(others)), mode=Mode.current(), may_fail=True)
    ]
