"""Attention, and the fused transformer operators, opened up."""

from __future__ import annotations

import math
from typing import Any

from .....core.ir import need
from ...ir.expressions import INF, Expr, at_least, index, load, where, working
from ...ir.functions import exp, log
from ...ir.views import View
from ..builder import Builder
from .normalization import normalize, softmax_parts
from .pointwise import gelu

MAX_SCORES = 1 << 21  # torch's kernel works in blocks, and needs less memory beyond this


def _attend(
    builder: Builder, out: View, q: View, k: View, v: View, adjust: Any, safe: bool
) -> tuple[Expr, Expr, Expr]:
    """Returns the attention weights, and the two terms of their log-sum-exp."""
    need(math.prod(q.shape[:-1]) * k.shape[-2] <= MAX_SCORES, "its matrix of scores is large")
    scores = builder.temp((*q.shape[:-1], k.shape[-2]), working(q.dtype))
    builder.matmul(scores, q, k.transpose())
    weights, total, peak = softmax_parts(builder, adjust(load(scores)), [-1], safe)
    mixed, factor = builder.temp(out.shape, scores.dtype), builder.compute(1 / total)
    builder.matmul(mixed, builder.compute(load(weights), q.dtype) if q.dtype != scores.dtype else weights, v)
    builder.store(out, load(mixed) * load(factor))
    return load(weights) * load(factor), total, peak


def _flash_parts(q: View, k: View, v: View, dropout: float, is_causal: bool, mask: Any, scale: Any) -> Any:
    """Functions that group a view's heads by key head, and that scale and mask the scores; and the scale."""
    need(dropout == 0 and q.numel and k.numel, "it has dropout or is empty")
    need(q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1], "it broadcasts keys or values")
    heads, shape = k.shape[1], (*q.shape[:-1], k.shape[-2])
    need(math.prod(shape) <= MAX_SCORES, "its matrix of scores is large")
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale

    def grouped(view: View) -> View:
        return view.split(1, heads, view.shape[1] // heads)

    def adjust(scores: Expr) -> Expr:
        scores *= scale
        if is_causal:
            scores = where(index(shape[-2:], 1) > index(shape[-2:], 0), -INF, scores)
        return scores + load(grouped(mask.expand(shape))) if mask else scores

    return grouped, adjust, scale


def lower_flash_attention(builder: Builder, out: Any, q: View, k: View, v: View, *options: Any) -> None:
    grouped, adjust, _ = _flash_parts(q, k, v, *options)
    result, q, k, v = map(grouped, (out[0], q, k, v))
    _, total, peak = _attend(builder, result, q, k, v, adjust, safe=True)
    builder.store(grouped(out[1]).unsqueeze(-1), peak + log(total))


def lower_flash_attention_backward(
    builder: Builder, out: Any, grad: View, q: View, k: View, v: View, *rest: Any
) -> None:
    need(q.shape[1] == k.shape[1], "its heads share keys")
    grouped, adjust, scale = _flash_parts(q, k, v, *rest[2:])
    grad, q, k, v, result, log_total = map(grouped, (grad, q, k, v, *rest[:2]))
    scores, pulled = (builder.temp((*q.shape[:-1], k.shape[-2]), working(q.dtype)) for _ in range(2))
    builder.matmul(scores, q, k.transpose())
    builder.matmul(pulled, grad, v.transpose())
    weights = builder.compute(exp(adjust(load(scores)) - load(log_total.unsqueeze(-1))))
    inner = builder.reduce("sum", load(grad) * load(result), [-1])
    slopes = builder.compute(load(weights) * (load(pulled) - load(inner)) * scale)
    builder.matmul(grouped(out[0]), slopes, k)
    builder.matmul(grouped(out[1]), slopes.transpose(), q)
    builder.matmul(grouped(out[2]), weights.transpose(), grad)


def _multi_head(
    builder: Builder, inputs: list[View], heads: int, weights: list[View], mask: Any, kind: Any
) -> tuple[View, Expr]:
    in_weight, in_bias, out_weight, out_bias = weights
    batch, steps, size = inputs[0].shape

    def by_head(view: View) -> View:
        return view.split(2, heads, size // heads).transpose(1, 2)

    if inputs[0] == inputs[1] == inputs[2]:
        projected = builder.linear(inputs[0], in_weight, in_bias).chunks(3)
    else:
        projected = list(map(builder.linear, inputs, in_weight.chunks(3, 0), in_bias.chunks(3, 0)))
    if mask:
        need(mask.rank == (4 if kind == 2 else 2), "its mask has an unusual shape")
        mask = mask.unsqueeze(1, 2) if kind == 1 else mask

    def adjust(scores: Expr) -> Expr:
        scores *= 1 / math.sqrt(size // heads)
        return where(load(mask).ne(0), -INF, scores) if mask else scores

    mixed = builder.temp((batch, steps, size), inputs[0].dtype)
    q, k, v = map(by_head, projected)
    attention, _, _ = _attend(builder, by_head(mixed), q, k, v, adjust, safe=False)
    return builder.linear(mixed, out_weight, out_bias), attention


def lower_multi_head_attention(
    builder: Builder, out: Any, q: View, k: View, v: View, _: int, heads: int, *rest: Any
) -> None:
    mask, need_weights, average, mask_kind = rest[4:]
    result, attention = _multi_head(builder, [q, k, v], heads, list(rest[:4]), mask, mask_kind)
    builder.store(out[0], result)
    if need_weights and average:
        builder.store(out[1].unsqueeze(1), load(builder.reduce("sum", attention, [1])) / heads)
    elif need_weights:
        builder.store(out[1], attention)


def lower_encoder_layer(builder: Builder, out: View, x: View, _: int, heads: int, *rest: Any) -> None:
    use_gelu, norm_first, eps = rest[4:7]

    def attend(x: View) -> View:
        return _multi_head(builder, [x, x, x], heads, list(rest[:4]), *rest[15:])[0]

    def feed_forward(x: View) -> View:
        hidden = load(builder.linear(x, *rest[11:13]))
        return builder.linear(
            builder.compute(gelu(hidden) if use_gelu else at_least(hidden, 0), x.dtype), *rest[13:15]
        )

    def norm(x: View, weight: View, bias: View) -> View:
        result = builder.temp(x.shape, x.dtype)
        normalize(builder, result, x, [2], weight, bias, eps)
        return result

    for block, affine in ((attend, rest[7:9]), (feed_forward, rest[9:11])):
        x = builder.compute(load(x) + load(block(norm(x, *affine) if norm_first else x)), x.dtype)
        x = x if norm_first else norm(x, *affine)
    builder.store(out, x)
