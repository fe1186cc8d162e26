"""Softmax and the normalisation layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .....core.ir import need
from ...ir.expressions import INF, Expr, fma, load, where
from ...ir.functions import exp, log, rsqrt
from ...ir.views import View
from ..builder import Builder, Rule
from .reductions import as_number, axes_of, centre_of, count_of, mean, store_kept


def softmax_parts(
    builder: Builder, x: Expr, axes: Sequence[int], safe: bool, power: Callable[[Expr], Expr] = exp
) -> tuple[View, Expr, Expr]:
    """The exponentials by `power`, their sum, and the peak that was subtracted.

    With `safe`, a row that is all -inf gives zeros and a sum of one.
    """
    peak = load(builder.reduce("max", x, axes))
    if safe:
        peak = where(peak.eq(-INF), 0, peak)
    weights = builder.compute(power(x - peak))
    total = load(builder.reduce("sum", load(weights), axes))
    return weights, where(total.eq(0), 1, total) if safe else total, peak


def _softmax(safe: bool) -> Rule:
    def lower(builder: Builder, out: View, x: View, dim: int, _: Any) -> None:
        weights, total, _ = softmax_parts(builder, load(x).to(out.dtype), axes_of(x, dim), safe)
        builder.store(out, load(weights) * load(builder.compute(1 / total)))

    return lower


lower_softmax = _softmax(safe=False)
lower_safe_softmax = _softmax(safe=True)


def lower_log_softmax(builder: Builder, out: View, x: View, dim: int, _: Any) -> None:
    _, total, peak = softmax_parts(builder, load(x), axes_of(x, dim), safe=False)
    builder.store(out, load(x) - peak - load(builder.compute(log(total))))


def lower_softmax_backward(builder: Builder, out: View, grad: View, y: View, dim: int, _: Any) -> None:
    inner = builder.reduce("sum", load(grad) * load(y), axes_of(y, dim))
    builder.store(out, (load(grad) - load(inner)) * load(y))


def lower_log_softmax_backward(builder: Builder, out: View, grad: View, y: View, dim: int, _: Any) -> None:
    builder.store(out, load(grad) - exp(load(y)) * load(builder.reduce("sum", load(grad), axes_of(y, dim))))


def _moments(builder: Builder, x: View, axes: Sequence[int]) -> tuple[Expr, Expr]:
    centre = centre_of(builder, load(x), axes)
    deviation = load(x) - centre
    return centre, mean(builder, deviation * deviation, axes)


def _per_channel(x: View, view: View | None) -> Any:
    """A vector of channels, shaped to broadcast over `x`. None stays None."""
    return view.unsqueeze(1, x.rank - 2) if view else None


def _affine(x: Expr, weight: View | None, bias: View | None) -> Expr:
    if weight and bias:
        return fma(x, load(weight), load(bias))
    if weight:
        return x * load(weight)
    return x + load(bias) if bias else x


def normalize(
    builder: Builder,
    out: View,
    x: View,
    axes: Sequence[int],
    weight: View | None,
    bias: View | None,
    eps: float,
) -> tuple[Expr, Expr]:
    """Returns the mean and the reciprocal of the standard deviation."""
    centre, variance = _moments(builder, x, axes)
    scale = load(builder.compute(rsqrt(variance + eps)))
    builder.store(out, _affine((load(x) - centre) * scale, weight, bias))
    return centre, scale


def lower_layer_norm(
    builder: Builder, out: Any, x: View, shape: list[int], weight: View | None, bias: View | None, eps: float
) -> None:
    statistics = normalize(builder, out[0], x, range(x.rank - len(shape), x.rank), weight, bias, eps)
    for view, expr in zip(out[1:], statistics, strict=True):
        store_kept(builder, view, expr)


def lower_layer_norm_backward(
    builder: Builder,
    out: Any,
    grad: View,
    x: View,
    shape: list[int],
    centre: View,
    scale: View,
    weight: View | None,
    *_: Any,
) -> None:
    grad_x, grad_weight, grad_bias = out
    outer, inner = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    normal = (load(x) - load(centre)) * load(scale)
    if grad_x:
        grad_normal = _affine(load(grad), weight, None)
        slope = mean(builder, grad_normal * normal, inner)
        builder.store(
            grad_x, (grad_normal - centre_of(builder, grad_normal, inner) - normal * slope) * load(scale)
        )
    if grad_weight:
        builder.reduce("sum", load(grad) * normal, outer, grad_weight)
    if grad_bias:
        builder.reduce("sum", load(grad), outer, grad_bias)


def lower_group_norm(
    builder: Builder,
    out: Any,
    x: View,
    weight: View | None,
    bias: View | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> None:
    result, grouped = (view.split(1, groups, channels // groups) for view in (out[0], x))
    if weight:
        weight = weight.split(0, groups, channels // groups).unsqueeze(2, x.rank - 2)
    if bias:
        bias = bias.split(0, groups, channels // groups).unsqueeze(2, x.rank - 2)
    statistics = normalize(builder, result, grouped, range(2, grouped.rank), weight, bias, eps)
    for view, expr in zip(out[1:], statistics, strict=True):
        store_kept(builder, view, expr)


def lower_batch_norm(
    builder: Builder,
    out: Any,
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> None:
    result, saved_mean, saved_scale = out
    weight, bias, running_mean, running_var = (
        _per_channel(x, view) for view in (weight, bias, running_mean, running_var)
    )
    need(x.numel, "it is empty")
    if not training:
        scale = builder.compute(_affine(rsqrt(load(running_var) + eps), weight, None))
        return builder.store(result, _affine(load(x) - load(running_mean), scale, bias))
    axes = [0, *range(2, x.rank)]
    need(count_of(x, axes) > 1, "it has one value per channel")
    count = as_number(count_of(x, axes))
    centre, variance = _moments(builder, x, axes)
    scale = builder.compute(rsqrt(variance + eps))
    builder.store(result, _affine((load(x) - centre) * load(scale), weight, bias))
    store_kept(builder, saved_mean, centre)
    store_kept(builder, saved_scale, load(scale))
    for running, batch in ((running_mean, centre), (running_var, variance * (count / (count - 1)))):
        if running:
            builder.store(running.unsqueeze(0), batch * momentum + load(running) * (1 - momentum))


def lower_batch_norm_backward(
    builder: Builder,
    out: Any,
    grad: View,
    x: View,
    weight: View | None,
    running_mean: Any,
    running_var: Any,
    saved_mean: Any,
    saved_scale: Any,
    training: bool,
    eps: float,
    output_mask: list[bool],
) -> None:
    need(x.numel, "it is empty")
    grad_x, grad_weight, grad_bias = out
    weight, running_mean, running_var, saved_mean, saved_scale = (
        _per_channel(x, view) for view in (weight, running_mean, running_var, saved_mean, saved_scale)
    )
    centre = load(saved_mean if training else running_mean)
    scale = load(saved_scale if training else builder.compute(rsqrt(load(running_var) + eps)))
    axes, normal = [0, *range(2, x.rank)], (load(x) - centre) * scale
    slope = load(builder.reduce("sum", load(grad) * normal, axes))
    average = centre_of(builder, load(grad), axes)
    count = count_of(x, axes)
    grad_normal = load(grad) - average - normal * (slope / count) if training else load(grad)
    builder.store(grad_x, _affine(grad_normal * scale, weight, None))
    if grad_weight:
        store_kept(builder, grad_weight, slope)
    if grad_bias:
        store_kept(builder, grad_bias, average * count)


def lower_weight_norm(builder: Builder, out: tuple[View, View], v: View, gain: View, dim: int) -> None:
    squares = builder.reduce("sum", load(v) * load(v), [axis for axis in range(v.rank) if axis != dim])
    store_kept(builder, out[1], load(squares).apply("sqrt"))
    factor = builder.compute(load(gain.with_unit_dims(squares.shape)) / load(squares).apply("sqrt"))
    builder.store(out[0], load(v) * load(factor))
