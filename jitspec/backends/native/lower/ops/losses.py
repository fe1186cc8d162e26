"""Loss functions. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .....core.ir import need
from ...ir.expressions import Expr, at_least, at_most, constant, index, load, where
from ...ir.views import View
from ..builder import Builder, rule, shape_of
from .reductions import mean, store_kept


def _elementwise_loss(name: str, loss: Callable[..., Expr], slope: Callable[..., Expr]) -> None:
    """A loss and its derivative, as functions of the error and the operator's last arguments."""

    @rule(name)
    def forward(builder: Builder, out: View, x: View, target: View, reduction: int, *options: Any) -> None:
        error = (load(x).to(out.dtype) - load(target).to(out.dtype)).to(out.dtype)
        losses = loss(error, *options).to(out.dtype)
        axes = range(len(shape_of(losses)) if reduction else 0)
        total = mean(builder, losses, axes) if reduction == 1 else load(builder.reduce("sum", losses, axes))
        store_kept(builder, out, total)

    @rule(f"{name}_backward")
    def backward(
        builder: Builder, out: View, grad: View, x: View, target: View, reduction: int, *options: Any
    ) -> None:
        need(x.numel, "it is empty")
        builder.store(
            out, slope(load(x) - load(target), *options) * (1 / x.numel if reduction == 1 else 1) * load(grad)
        )


_elementwise_loss("mse_loss", lambda e: e * e, lambda e: e * 2)
_elementwise_loss(
    "huber_loss",
    lambda e, delta: where(abs(e) < delta, e * e * 0.5, (abs(e) - 0.5 * delta) * delta),
    lambda e, delta: at_most(at_least(e, -delta), delta),
)
_elementwise_loss(
    "smooth_l1_loss",
    lambda e, beta: where(abs(e) < beta, e * e * 0.5 / beta, abs(e) - 0.5 * beta),
    lambda e, beta: where(e <= -beta, -1, where(e >= beta, 1, e / beta)),
)


def _counts(builder: Builder, x: View, target: View, weight: View | None, ignored: int) -> tuple[Expr, Expr]:
    """Each row's class, or 0 where it is ignored, and its weight."""
    need(x.rank == 2 and x.numel, "it is unbatched or empty")
    label = load(target).to(torch.int64)
    is_valid = (label >= 0) & (label < x.shape[1]) & label.ne(ignored)
    builder.require(is_valid | label.eq(ignored))
    label = where(is_valid, label, 0)
    factor = load(weight.select(0, 0), label * weight.strides[0]) if weight else constant(1, x.dtype)
    return label, where(is_valid, factor, 0)


@rule("nll_loss_forward")
def _nll_loss(
    builder: Builder, out: Any, x: View, target: View, weight: Any, reduction: int, ignored: int
) -> None:
    label, factor = _counts(builder, x, target, weight, ignored)
    losses = where(
        load(target).to(torch.int64).eq(ignored), 0, -load(x.select(1, 0), label * x.strides[1]) * factor
    )
    if not reduction:
        builder.store(out[1], 0)
        return builder.store(out[0], losses)
    total, weights = (load(builder.reduce("sum", expr, [0])) for expr in (losses, factor))
    store_kept(builder, out[0], total / weights if reduction == 1 else total)
    store_kept(builder, out[1], weights)


@rule("nll_loss_backward")
def _nll_loss_backward(builder: Builder, out: View, grad: View, x: View, target: View, *rest: Any) -> None:
    weight, reduction, ignored, total = rest
    target = target.unsqueeze(-1)
    label, factor = _counts(builder, x, target, weight, ignored)
    share = load(grad.unsqueeze(-1)) / load(total) if reduction == 1 else load(grad.unsqueeze(-1))
    is_chosen = index(x.shape, 1).eq(label) & load(target).to(torch.int64).ne(ignored)
    builder.store(out, where(is_chosen, -share * factor, 0))
