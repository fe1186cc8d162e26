"""What the final carry aliases in the plain loop. A compiled loop returns only new tensors."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..core.constants import Permanent
from ..core.ir import Graph, Value


class Ending(Permanent):
    """What `scan` has to do after a loop over one step.

    Attributes:
        constant: The positions in the carry that the step returns unchanged.
        has_aliases: Whether any other tensor of the new carry aliases an input, or a second such tensor.
    """

    def __init__(self, body: Graph, carried: int) -> None:
        """`body` is the recorded step, whose outputs are clones of what the step returned."""
        cloned: dict[Value, Value] = {
            value: node.args[0] for node in body.nodes for value in node.outputs if value in body.outputs
        }
        old, carry = body.inputs[:carried], [cloned[value] for value in body.outputs[:carried]]
        self.constant = tuple(i for i, value in enumerate(carry) if value is old[i])
        bases = {i: value.base for i, value in enumerate(carry) if i not in self.constant}
        alias_each_other = len(set(bases.values())) < len(bases)
        self.has_aliases = alias_each_other or any(base in body.inputs for base in bases.values())
        self._alias_steps = max(_age(i, bases, old) for i in bases) if self.has_aliases else 0

    def single_steps(self, operands: list[Any]) -> int | None:
        """How many steps at the end run one by one, which creates the aliases. None if all do.

        Under autograd the last step always does, since it may save its carry or compute `y` from it.
        """
        needs_grad = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in operands)
        singles = max(self._alias_steps, 1) if needs_grad else self._alias_steps
        return None if math.isinf(singles) else int(singles)


def _age(position: int, bases: dict[int, Value], old: list[Value]) -> float:
    """For how many steps a tensor has been in the carry when it gets to `position`. Infinite in a cycle."""
    for age in range(1, len(old) + 2):
        if position not in bases or bases[position] not in old:
            return age
        position = old.index(bases[position])
    return math.inf
