"""The backward pass of a scan: one autograd node, whose gradients come from another scan."""

from .function import Differentiable

__all__ = ["Differentiable"]
