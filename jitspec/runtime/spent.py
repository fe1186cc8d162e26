"""The history of a result whose backward pass has run inside the call, as that of `return loss`."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..host import torch_autograd

FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have "
    "already been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


class Spent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: tuple[torch.Tensor, str], *targets: torch.Tensor) -> torch.Tensor:
        result, ctx.error = hidden  # autograd does not look into a tuple, so it takes the tensor for new
        return result

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(ctx.error)


# How one result went into another: its weight, and whether by the mean of its elements and not their sum.
Term = tuple[float, bool]


class Sum(torch.autograd.Function):
    """Its operands are the terms, and then perhaps a spent tensor that stands for the rest of the sum."""

    @staticmethod
    def forward(
        ctx: Any, hidden: tuple[torch.Tensor, tuple[Term, ...]], *operands: torch.Tensor
    ) -> torch.Tensor:
        result, ctx.terms = hidden
        ctx.shapes = [operand.shape for operand in operands]
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        gradients: list[Any] = [None] * len(ctx.shapes)
        for index, (weight, is_mean) in enumerate(ctx.terms):
            scaled, shape = gradient * weight, ctx.shapes[index]
            gradients[index] = _gradient_of_mean(scaled, shape) if is_mean else scaled.expand(shape)
        return None, *gradients


def _gradient_of_mean(gradient: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    if _mean_divides_first():
        return (gradient / shape.numel()).expand(shape)
    return gradient.expand(shape) / shape.numel()


@functools.cache
def _mean_divides_first() -> bool:
    """As it does in torch 2.16, so that its gradient has strides of 0."""
    with torch.enable_grad():
        probe = torch.ones(2, device="cpu", requires_grad=True)
        return torch.autograd.grad(probe.mean(), probe)[0].stride() == (0,)


_apply, _apply_sum = torch_autograd.direct_apply(Spent), torch_autograd.direct_apply(Sum)


def attach(result: torch.Tensor, error: str, *targets: torch.Tensor) -> torch.Tensor:
    """Give `result` a node that raises `error` on the way to any of `targets`."""
    if targets and torch.is_grad_enabled():
        _apply((result, error), *targets)
    if not result.requires_grad:  # the caller has grad mode off, or none of the leaves
        with torch.enable_grad():
            _apply((result, error), torch.empty((), device="cpu", requires_grad=True), *targets)
    return result


def stand_in(error: str, *targets: torch.Tensor) -> torch.Tensor:
    """For a spent tensor that the call did not return."""
    return attach(torch.empty((), device="cpu"), error, *targets)


def attach_sum(result: torch.Tensor, terms: tuple[Term, ...], *operands: torch.Tensor) -> None:
    with torch.enable_grad():
        _apply_sum((result, terms), *operands)
