"""How the plain loop's final carry is tied to other tensors. The results of a native loop are all new.

The body that this gets is the recorded step, whose outputs are clones of what it returned.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from ..core.constants import Permanent
from ..core.ir import Graph, Value


class Ending(Permanent):
    """What `scan` has to do after a loop over this step.

    Attributes:
        constant: The positions in the carry that the step hands on as they came.
        has_aliases: Whether another tensor in the carry shares memory with an input or with a second one.
    """

    def __init__(self, body: Graph, carried: int) -> None:
        makers = {value: node for node in body.nodes for value in node.outputs}
        returned: list[Value] = [makers[value].args[0] for value in body.outputs]
        self._old, carry = body.inputs[:carried], returned[:carried]
        self.constant = tuple(i for i, value in enumerate(carry) if value is self._old[i])
        new = {i: value for i, value in enumerate(carry) if i not in self.constant}
        bases = [value.base for value in new.values()]
        self.has_aliases = len(set(bases)) < len(bases) or any(base in body.inputs for base in bases)
        self._alias_steps = max(self._age(new, i) for i in new) if self.has_aliases else 0

    def _age(self, new: dict[int, Value], position: int) -> float:
        """How many steps ago the tensor at this position entered the carry. Infinite if it goes round."""
        for age in range(1, len(self._old) + 2):
            if position not in new or new[position].base not in self._old:
                return age
            position = self._old.index(new[position].base)
        return math.inf

    def loop_length(self, count: int, operands: list[Any]) -> int:
        """How many of `count` steps a loop can take. The rest must run singly.

        Under autograd that includes the last one, which may save its carry, or compute its `y` from it.
        """
        needs_grad = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in operands)
        singles = max(self._alias_steps, 1) if needs_grad else self._alias_steps
        return int(max(count - singles, 0))
