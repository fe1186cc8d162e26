"""A backward pass frees only the nodes that saved a tensor. A sum saves none.

So after `total = a + b; total.backward()`, `grad(total, a)` still works, which shows if both are returned.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...host import torch_autograd
from ...runtime.spent import Term
from ..refusal import Refusal
from .engine import nodes_behind

DETACH = "Detach what it returns and stores."
_REDUCTIONS = {"SumBackward0": False, "MeanBackward0": True}  # of all elements, and whether it is a mean


def split(
    total: torch.Tensor, results: list[torch.Tensor], is_broken: Callable[[torch_autograd.Node], bool]
) -> tuple[list[tuple[torch.Tensor, Term]], list[torch_autograd.Node]]:
    """The other `results` that `total` adds up, and the broken nodes at which its other paths end."""
    by_edge = {(other.grad_fn, other.output_nr): other for other in results if other is not total}
    others = {node for node, _ in by_edge} - {total.grad_fn}
    terms, rest = [], []
    # Edges, each a node and the number of one of its outputs, with their weights in the total.
    pending: list[tuple[Any, float]] = [((total.grad_fn, total.output_nr), 1.0)]
    while pending:
        edge, weight = pending.pop()
        node, name = edge[0], type(edge[0]).__name__
        if edge in by_edge:
            terms.append((by_edge[edge], (weight, False)))
        elif name in _REDUCTIONS and node.next_functions[0] in by_edge:
            terms.append((by_edge[node.next_functions[0]], (weight, _REDUCTIONS[name])))
        elif others and total.dim() == 0 and (factors := torch_autograd.factors_of_sum(node)):
            for operand, factor in zip(node.next_functions, factors, strict=True):
                if operand[0] is not None:  # or it needs no gradient
                    pending.append((operand, weight * factor))
        else:
            rest.append(node)
    reached = list(nodes_behind(rest, is_broken))
    if not others.isdisjoint(reached) or (terms and total.is_complex()):
        raise Refusal(
            "its backward pass has freed the history of two results, but not that between them", DETACH
        )
    return terms, list(filter(is_broken, reached))
