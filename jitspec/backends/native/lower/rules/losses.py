"""Loss functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .....core.ir import need
from ...ir.expressions import Expr, at_least, at_most, constant, index, load, where
from ...ir.views import View
from ..builder import Builder, Rule, shape_of
from .reductions import as_number, mean, store_kept

_MEAN = 1  # as torch's `reduction`, which is 0 for none and 2 for the sum


def _loss(loss: Callable[..., Expr]) -> Rule:
    """`loss` is a function of the error and of the operator's last arguments."""

    def lower(builder: Builder, out: View, x: View, target: View, reduction: int, *options: Any) -> None:
        error = (load(x).to(out.dtype) - load(target).to(out.dtype)).to(out.dtype)
        losses = loss(error, *options).to(out.dtype)
        axes = range(len(shape_of(losses)) if reduction else 0)
        total = (
            mean(builder, losses, axes) if reduction == _MEAN else load(builder.reduce("sum", losses, axes))
        )
        store_kept(builder, out, total)

    return lower


def _loss_backward(slope: Callable[..., Expr]) -> Rule:
    """`slope` is the derivative of the loss."""

    def lower(
        builder: Builder, out: View, grad: View, x: View, target: View, reduction: int, *options: Any
    ) -> None:
        need(x.numel, "it is empty")
        scale = 1 / as_number(x.numel) if reduction == _MEAN else 1
        builder.store(out, slope(load(x) - load(target), *options) * scale * load(grad))

    return lower


lower_mse_loss = _loss(lambda e: e * e)
lower_mse_loss_backward = _loss_backward(lambda e: e * 2)
lower_huber_loss = _loss(lambda e, delta: where(abs(e) < delta, e * e * 0.5, (abs(e) - 0.5 * delta) * delta))
lower_huber_loss_backward = _loss_backward(lambda e, delta: at_most(at_least(e, -delta), delta))
lower_smooth_l1_loss = _loss(lambda e, beta: where(abs(e) < beta, e * e * 0.5 / beta, abs(e) - 0.5 * beta))
lower_smooth_l1_loss_backward = _loss_backward(
    lambda e, beta: where(e <= -beta, -1, where(e >= beta, 1, e / beta))
)


def _labels_and_weights(
    builder: Builder, x: View, target: View, weight: View | None, ignored: int
) -> tuple[Expr, Expr]:
    """Each row's class, or 0 where it is ignored, and its weight."""
    need(x.rank == 2 and x.numel, "it is unbatched or empty")
    label = load(target).to(torch.int64)
    is_valid = (label >= 0) & (label < x.shape[1]) & label.ne(ignored)
    builder.require(is_valid | label.eq(ignored))
    label = where(is_valid, label, 0)
    factor = load(weight.select(0, 0), label * weight.strides[0]) if weight else constant(1, x.dtype)
    return label, where(is_valid, factor, 0)


def lower_nll_loss(
    builder: Builder, out: Any, x: View, target: View, weight: View | None, reduction: int, ignored: int
) -> None:
    label, factor = _labels_and_weights(builder, x, target, weight, ignored)
    out_loss, out_weight = out
    is_ignored = load(target).to(torch.int64).eq(ignored)
    losses = where(is_ignored, 0, -load(x.select(1, 0), label * x.strides[1]) * factor)
    if not reduction:
        builder.store(out_weight, 0)
        return builder.store(out_loss, losses)
    total, weights = (load(builder.reduce("sum", expr, [0])) for expr in (losses, factor))
    store_kept(builder, out_loss, total / weights if reduction == _MEAN else total)
    store_kept(builder, out_weight, weights)


def lower_nll_loss_backward(
    builder: Builder,
    out: View,
    grad: View,
    x: View,
    target: View,
    weight: View | None,
    reduction: int,
    ignored: int,
    total: View,
) -> None:
    target = target.unsqueeze(-1)
    label, factor = _labels_and_weights(builder, x, target, weight, ignored)
    share = load(grad.unsqueeze(-1)) / load(total) if reduction == _MEAN else load(grad.unsqueeze(-1))
    is_chosen = index(x.shape, 1).eq(label) & load(target).to(torch.int64).ne(ignored)
    builder.store(out, where(is_chosen, -share * factor, 0))
