"""Loss functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .....core.ir import need
from .....core.sizes import same
from ...ir.expressions import Expr, at_least, at_most, constant, index, load, where
from ...ir.functions import exp, function, log
from ...ir.views import View
from ..builder import Builder, Rule, shape_of
from .reductions import as_number, mean, store_kept

_MEAN = 1  # as torch's `reduction`, which is 0 for none and 2 for the sum
_LEAST_LOG = -100  # `BCELoss` documents that it clamps its logarithms there


def _store_reduced(builder: Builder, out: View, losses: Expr, reduction: int) -> None:
    axes = range(len(shape_of(losses)) if reduction else 0)
    total = mean(builder, losses, axes) if reduction == _MEAN else load(builder.reduce("sum", losses, axes))
    store_kept(builder, out, total)


def _loss(loss: Callable[..., Expr]) -> Rule:
    """`loss` is a function of the error and of the operator's last arguments."""

    def lower(builder: Builder, out: View, x: View, target: View, reduction: int, *options: Any) -> None:
        error = (load(x).to(out.dtype) - load(target).to(out.dtype)).to(out.dtype)
        _store_reduced(builder, out, loss(error, *options).to(out.dtype), reduction)

    return lower


def _loss_backward(slope: Callable[..., Expr]) -> Rule:
    """`slope` is the derivative of the loss."""

    def lower(
        builder: Builder, out: View, grad: View, x: View, target: View, reduction: int, *options: Any
    ) -> None:
        need(x.numel, "it is empty")
        builder.store(out, slope(load(x) - load(target), *options) * _share(x, reduction) * load(grad))

    return lower


lower_mse_loss = _loss(lambda e: e * e)
lower_mse_loss_backward = _loss_backward(lambda e: e * 2)
lower_huber_loss = _loss(lambda e, delta: where(abs(e) < delta, e * e * 0.5, (abs(e) - 0.5 * delta) * delta))
lower_huber_loss_backward = _loss_backward(lambda e, delta: at_most(at_least(e, -delta), delta))
lower_smooth_l1_loss = _loss(lambda e, beta: where(abs(e) < beta, e * e * 0.5 / beta, abs(e) - 0.5 * beta))
lower_smooth_l1_loss_backward = _loss_backward(
    lambda e, beta: where(e <= -beta, -1, where(e >= beta, 1, e / beta))
)


def _loads(out: View, *views: View | None) -> list[Expr]:
    """For the losses that torch computes in many steps. A weight that is left out is 1."""
    dtypes = {view.dtype for view in (out, *views) if view}
    need(dtypes in ({torch.float32}, {torch.float64}), "it has half-precision or mixed operands")
    need(not any(view.is_empty for view in views if view), "it is empty")
    return [load(view) if view else constant(1, out.dtype) for view in views]


def _share(x: View, reduction: int) -> Any:
    """Of each element in the loss."""
    return 1 / as_number(x.numel) if reduction == _MEAN else 1


def lower_binary_cross_entropy(
    builder: Builder, out: View, x: View, target: View, weight: View | None, reduction: int
) -> None:
    need(same(x.shape, target.shape), "its target has another shape")
    p, t, factor = _loads(out, x, target, weight)
    builder.require((p >= 0) & (p <= 1) & (t >= 0) & (t <= 1))
    losses = (t - 1) * at_least(function("log1p", -p), _LEAST_LOG) - t * at_least(log(p), _LEAST_LOG)
    _store_reduced(builder, out, losses * factor, reduction)


def lower_binary_cross_entropy_backward(
    builder: Builder, out: View, grad: View, x: View, target: View, weight: View | None, reduction: int
) -> None:
    need(same(x.shape, target.shape), "its target has another shape")
    g, p, t, factor = _loads(out, grad, x, target, weight)
    slope = (p - t) / at_least((1 - p) * p, constant(1e-12, torch.float32))
    builder.store(out, g * slope * factor * _share(x, reduction))


def lower_binary_cross_entropy_with_logits(
    builder: Builder,
    out: View,
    x: View,
    target: View,
    weight: View | None,
    positive: View | None,
    reduction: int,
) -> None:
    z, t, factor, positive_factor = _loads(out, x, target, weight, positive)
    log_sigmoid = at_most(z, 0) - function("log1p", exp(-abs(z)))
    if positive:
        log_sigmoid *= (positive_factor - 1) * t + 1
    _store_reduced(builder, out, ((1 - t) * z - log_sigmoid) * factor, reduction)


def lower_soft_margin_loss(builder: Builder, out: View, x: View, target: View, reduction: int) -> None:
    z, t = _loads(out, x, target)
    _store_reduced(builder, out, function("log1p", exp(-z * t)), reduction)


def lower_soft_margin_loss_backward(
    builder: Builder, out: View, grad: View, x: View, target: View, reduction: int
) -> None:
    g, z, t = _loads(out, grad, x, target)
    odds = exp(-t * z)
    builder.store(out, -t * odds * _share(x, reduction) / (odds + 1) * g)


def _margins(
    builder: Builder, out: View, x: View, target: View, margin: float, weight: View | None
) -> tuple[Expr, Expr, Expr]:
    """By how much each wrong class is within the margin, which class is right, and row weights."""
    need(target.rank == 1 and x.rank == 2, "it is unbatched")
    scores, _ = _loads(out, x, weight)
    label, factor = _labels_and_weights(builder, x, target.unsqueeze(1), weight, None)
    right = builder.compute(load(x.narrow(1, 0, 1), label * x.strides[1]))
    excess, is_right = margin - load(right) + scores, index(x.shape, 1).eq(label)
    return where((excess > 0) & ~is_right, excess, 0), is_right, load(builder.compute(factor))


def lower_multi_margin_loss(
    builder: Builder,
    out: View,
    x: View,
    target: View,
    p: int,
    margin: float,
    weight: View | None,
    reduction: int,
) -> None:
    excess, _, factor = _margins(builder, out, x, target, margin, weight)
    terms = where(excess > 0, (excess if p == 1 else excess * excess) * factor, 0)
    _store_reduced(builder, out, mean(builder, terms, [1]), reduction)


def lower_multi_margin_loss_backward(builder: Builder, out: View, grad: View, x: View, *rest: Any) -> None:
    target, p, margin, weight, reduction = rest
    excess, is_right, factor = _margins(builder, out, x, target, margin, weight)
    share = 1 / as_number(x.numel if reduction == _MEAN else x.shape[1])
    slopes = where(excess > 0, (factor * share if p == 1 else excess * (share * 2) * factor), 0)
    total = load(builder.reduce("sum", slopes, [1]))
    builder.store(out, where(is_right, -total, slopes) * load(grad.unsqueeze(-1)))


def _labels_and_weights(
    builder: Builder, x: View, target: View, weight: View | None, ignored: int | None
) -> tuple[Expr, Expr]:
    """Each row's class, or 0 where it is ignored, and its weight."""
    need(x.rank >= 2 and x.numel, "it is unbatched or empty")
    label = load(target).to(torch.int64)
    is_ignored = constant(False, torch.bool) if ignored is None else label.eq(ignored)
    is_valid = (label >= 0) & (label < x.shape[1]) & ~is_ignored
    builder.require(is_valid | is_ignored)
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
    total, weights = (load(builder.reduce("sum", expr, range(target.rank))) for expr in (losses, factor))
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
    need(x.rank > 1, "it is unbatched")
    target, grad = target.unsqueeze(1), grad.with_unit_dims([]) if reduction else grad.unsqueeze(1)
    label, factor = _labels_and_weights(builder, x, target, weight, ignored)
    share = load(grad) / load(total) if reduction == _MEAN else load(grad)
    chosen, slope = where(load(target).to(torch.int64).eq(ignored), -1, label), -share * factor
    if x.rank > 2:  # they change within a row, and would otherwise be computed for each class
        chosen, slope = load(builder.compute(chosen)), load(builder.compute(slope))
    builder.store(out, where(index(x.shape, 1).eq(chosen), slope, 0))
