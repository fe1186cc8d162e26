"""Loss functions. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""

from __future__ import annotations

from typing import Any

import torch

from ..builder import Builder, need, rule, shape_of
from ..expressions import Expr, constant, index, load, where
from ..views import View
from .reductions import mean, store_kept


@rule("mse_loss")
def _mse_loss(builder: Builder, out: View, x: View, target: View, reduction: int) -> None:
    error = (load(x).to(out.dtype) - load(target).to(out.dtype)).to(out.dtype)
    squares = (error * error).to(out.dtype)
    axes = range(len(shape_of(squares)) if reduction else 0)
    total = mean(builder, squares, axes) if reduction == 1 else load(builder.reduce("sum", squares, axes))
    store_kept(builder, out, total)


@rule("mse_loss_backward")
def _mse_loss_backward(
    builder: Builder, out: View, grad: View, x: View, target: View, reduction: int
) -> None:
    need(x.numel, "it is empty")
    builder.store(out, (load(x) - load(target)) * (2 / x.numel if reduction == 1 else 2) * load(grad))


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
def _nll_loss(builder: Builder, out: Any, x: View, target: View, weight: Any, reduction: int, ignored: int) -> None:
    label, factor = _counts(builder, x, target, weight, ignored)
    losses = where(load(target).to(torch.int64).eq(ignored), 0, -load(x.select(1, 0), label * x.strides[1]) * factor)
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
