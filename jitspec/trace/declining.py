"""Keeps an operator whose kernel may decline its data from costing a call its entry.

Such an operator counts as a step that can fail, so that the effects before it are undone. If one cannot be,
the call would be refused. But torch's own kernel cannot fail, so the operator need not count.
"""

from __future__ import annotations

import torch

from ..core import ops
from ..core.ir import Node, Value
from ..host import torch_private
from .python import random_rules
from .state import State


def settle(state: State) -> None:
    """Once the call has ended, have no such operator fail after an effect that replay could not undo."""
    operators = state.operators
    is_past_undo = must_finish = False
    for node in operators.nodes:
        if is_past_undo and _only_declines(node):
            node.may_fail, node.must_finish = False, must_finish
        # Kernels can still decline after a change to an input's history, which they make only at the end.
        changes_history = operators.is_final_write(node) or node.op is torch.ops.aten.detach_.default
        cannot_repeat = node in operators.run_once or operators.is_costly_to_undo(node)
        generator = state.draws.get(node)
        lacks_draft = generator is not None and not random_rules.can_draft(generator)
        is_past_undo |= changes_history or cannot_repeat or lacks_draft
        must_finish |= cannot_repeat or generator is not None  # a draw has a draft only if a step can fail


def _only_declines(node: Node) -> bool:
    if not torch_private.is_aten(node.op) or ops.of(node.op).risks is not ops.risks.declines:
        return False
    return not (node.writes or node.unsure or any(map(_can_make_torch_fail, node.inputs)))


def _can_make_torch_fail(value: Value) -> bool:
    """An integer may be a divisor of zero, and a float that varies may not fit."""
    if value.spec is None:
        return value.is_float
    return not (value.spec.dtype.is_floating_point or value.spec.dtype.is_complex)
