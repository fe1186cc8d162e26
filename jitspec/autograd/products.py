"""The derivative of a `prod` of one factor, in a pass with `create_graph=True`.

Eager divides the product by the factor, so the gradient has a history, and its own derivative is zero. Under
a dispatch mode torch returns the tangent itself, and differentiating that would raise. Eager does the same
where a factor is zero, but here the gradient has a history for all values.
"""

from __future__ import annotations

import torch

from ..host import torch_autograd


def gradient(node: torch_autograd.Node, tangent: torch.Tensor | None) -> torch.Tensor | None:
    """Takes the place of `node(tangent)`."""
    if tangent is None:
        return None
    return node(tangent) * torch_autograd.factors_of_product(node) ** 0
