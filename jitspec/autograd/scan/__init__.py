"""The backward pass of a scan: one autograd node, whose gradients come from another scan."""

from .function import DifferentiableLoop

__all__ = ["DifferentiableLoop"]
