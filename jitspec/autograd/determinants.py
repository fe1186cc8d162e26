"""The derivative of `det` in a pass with `create_graph=True`.

Eager solves a linear system, and takes an SVD only of the matrices that are singular. Under a dispatch mode
torch takes the SVD of all. That has other strides, and its own derivative is NaN where singular values
repeat, as at the identity. So the recorder must not see this node run.
"""

from __future__ import annotations

import torch

from ..host import torch_autograd
from .recorder import Recorder


def record_gradient(
    recorder: Recorder, node: torch_autograd.Node, tangent: torch.Tensor | None
) -> torch.Tensor | None:
    """Takes the place of `node(tangent)`. The strides of the result depend on the matrix's values."""
    if tangent is None:
        return None
    matrix = torch_autograd.matrix_of_determinant(node)
    operands = recorder.value(matrix), recorder.value(tangent)
    recorder.uninstall()
    try:
        gradient = _det_gradient(matrix.detach(), tangent).detach()
    finally:
        recorder.install()
    recorder.emit(_det_gradient, *operands, result=recorder.results(gradient, []))
    return gradient


def _det_gradient(matrix: torch.Tensor, tangent: torch.Tensor) -> torch.Tensor:
    # The pass ends at an alias, so that it runs none of the matrix's hooks.
    alias = matrix.view_as(matrix) if matrix.requires_grad else matrix.detach().requires_grad_()
    return torch.autograd.grad(torch.linalg.det(alias), alias, tangent, create_graph=True)[0]
