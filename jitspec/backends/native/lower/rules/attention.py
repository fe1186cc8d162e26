"""Attention and the fused transformer operators, as matmuls and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from .....core.ir import need
from ...ir.expressions import INF, Expr, at_least, index, load, where, working
from ...ir.functions import exp, log
from ...ir.views import View
from ..builder import Builder
from .normalization import normalize, softmax_parts
from .pointwise import gelu

# Beyond this many scores, torch's kernel is the better choice: it works in blocks, and never holds them all.
MAX_SCORES = 1 << 21
_PADDING_MASK, _MASK_PER_HEAD = 1, 2  # values of torch's `mask_type`. With 0, all heads share one matrix.


class _Affine(NamedTuple):
    weight: View
    bias: View


class _Softmax(NamedTuple):
    weights: Expr
    total: Expr  # the log-sum-exp of the scores is `peak + log(total)`
    peak: Expr


def _attend(
    builder: Builder, out: View, q: View, k: View, v: View, adjust: Callable[[Expr], Expr], safe: bool
) -> _Softmax:
    """`out = softmax(adjust(q @ k.T)) @ v`."""
    need(math.prod(q.shape[:-1]) * k.shape[-2] <= MAX_SCORES, "its matrix of scores is large")
    scores = builder.temp((*q.shape[:-1], k.shape[-2]), working(q.dtype))
    builder.matmul(scores, q, k.transpose())
    weights, total, peak = softmax_parts(builder, adjust(load(scores)), [-1], safe)
    mixed, factor = builder.temp(out.shape, scores.dtype), builder.compute(1 / total)
    rounded = weights if q.dtype == scores.dtype else builder.compute(load(weights), q.dtype)
    builder.matmul(mixed, rounded, v)
    builder.store(out, load(mixed) * load(factor))
    return _Softmax(load(weights) * load(factor), total, peak)


class _Flash:
    """What the forward and backward passes of flash attention have in common."""

    def __init__(
        self,
        q: View,
        k: View,
        v: View,
        dropout: float,
        is_causal: bool,
        mask: View | None,
        scale: float | None,
    ) -> None:
        need(dropout == 0 and q.numel and k.numel, "it has dropout or is empty")
        need(
            q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1],
            "it broadcasts keys or values",
        )
        self._key_heads, self._shape = k.shape[1], (*q.shape[:-1], k.shape[-2])
        need(math.prod(self._shape) <= MAX_SCORES, "its matrix of scores is large")
        self._is_causal, self._mask = is_causal, mask
        self.scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale

    def grouped(self, view: View) -> View:
        """Split the heads into groups that share a key head."""
        return view.split(1, self._key_heads, view.shape[1] // self._key_heads)

    def adjust(self, scores: Expr) -> Expr:
        """Scale and mask the scores."""
        scores *= self.scale
        if self._is_causal:
            matrix = self._shape[-2:]
            scores = where(index(matrix, 1) > index(matrix, 0), -INF, scores)
        return scores + load(self.grouped(self._mask.expand(self._shape))) if self._mask else scores


def lower_flash_attention(
    builder: Builder,
    out: tuple[View, View],
    q: View,
    k: View,
    v: View,
    dropout: float,
    is_causal: bool,
    mask: View | None,
    scale: float | None,
) -> None:
    flash = _Flash(q, k, v, dropout, is_causal, mask, scale)
    result, log_total, q, k, v = map(flash.grouped, (*out, q, k, v))
    softmax = _attend(builder, result, q, k, v, flash.adjust, safe=True)
    builder.store(log_total.unsqueeze(-1), softmax.peak + log(softmax.total))


def lower_flash_attention_backward(
    builder: Builder,
    out: tuple[View, View, View],
    grad: View,
    q: View,
    k: View,
    v: View,
    result: View,
    log_total: View,
    dropout: float,
    is_causal: bool,
    mask: View | None,
    scale: float | None,
) -> None:
    need(q.shape[1] == k.shape[1], "its heads share keys")
    flash = _Flash(q, k, v, dropout, is_causal, mask, scale)
    grad, q, k, v, result, log_total = map(flash.grouped, (grad, q, k, v, result, log_total))
    grad_q, grad_k, grad_v = map(flash.grouped, out)
    shape, dtype = (*q.shape[:-1], k.shape[-2]), working(q.dtype)
    scores, grad_weights = builder.temp(shape, dtype), builder.temp(shape, dtype)
    builder.matmul(scores, q, k.transpose())
    builder.matmul(grad_weights, grad, v.transpose())
    weights = builder.compute(exp(flash.adjust(load(scores)) - load(log_total.unsqueeze(-1))))
    inner = builder.reduce("sum", load(grad) * load(result), [-1])
    grad_scores = builder.compute(load(weights) * (load(grad_weights) - load(inner)) * flash.scale)
    builder.matmul(grad_q, grad_scores, k)
    builder.matmul(grad_k, grad_scores.transpose(), q)
    builder.matmul(grad_v, weights.transpose(), grad)


def _multi_head(
    builder: Builder,
    q: View,
    k: View,
    v: View,
    heads: int,
    qkv: _Affine,
    projection: _Affine,
    mask: View | None,
    mask_type: int | None,
) -> tuple[View, Expr]:
    """Returns the result and the attention weights."""
    batch, steps, size = q.shape

    def by_head(view: View) -> View:
        return view.split(2, heads, size // heads).transpose(1, 2)

    if q == k == v:
        projected = builder.linear(q, qkv.weight, qkv.bias).chunks(3)
    else:
        projected = list(map(builder.linear, (q, k, v), qkv.weight.chunks(3, 0), qkv.bias.chunks(3, 0)))
    if mask:
        need(mask.rank == (4 if mask_type == _MASK_PER_HEAD else 2), "its mask has an unusual shape")
        mask = mask.unsqueeze(1, 2) if mask_type == _PADDING_MASK else mask

    def adjust(scores: Expr) -> Expr:
        scores *= 1 / math.sqrt(size // heads)
        return where(load(mask).ne(0), -INF, scores) if mask else scores

    mixed = builder.temp((batch, steps, size), q.dtype)
    q, k, v = map(by_head, projected)
    softmax = _attend(builder, by_head(mixed), q, k, v, adjust, safe=False)
    return builder.linear(mixed, projection.weight, projection.bias), softmax.weights


def lower_multi_head_attention(
    builder: Builder,
    out: tuple[View, View],
    q: View,
    k: View,
    v: View,
    embed_dim: int,
    heads: int,
    qkv_weight: View,
    qkv_bias: View,
    proj_weight: View,
    proj_bias: View,
    mask: View | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> None:
    out_result, out_weights = out
    qkv, projection = _Affine(qkv_weight, qkv_bias), _Affine(proj_weight, proj_bias)
    result, weights = _multi_head(builder, q, k, v, heads, qkv, projection, mask, mask_type)
    builder.store(out_result, result)
    if need_weights and average_weights:
        builder.store(out_weights.unsqueeze(1), load(builder.reduce("sum", weights, [1])) / heads)
    elif need_weights:
        builder.store(out_weights, weights)


def lower_encoder_layer(
    builder: Builder,
    out: View,
    x: View,
    embed_dim: int,
    heads: int,
    qkv_weight: View,
    qkv_bias: View,
    proj_weight: View,
    proj_bias: View,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: View,
    norm_bias_1: View,
    norm_weight_2: View,
    norm_bias_2: View,
    ffn_weight_1: View,
    ffn_bias_1: View,
    ffn_weight_2: View,
    ffn_bias_2: View,
    mask: View | None,
    mask_type: int | None,
) -> None:
    def attend(x: View) -> View:
        qkv, projection = _Affine(qkv_weight, qkv_bias), _Affine(proj_weight, proj_bias)
        result, _ = _multi_head(builder, x, x, x, heads, qkv, projection, mask, mask_type)
        return result

    def feed_forward(x: View) -> View:
        hidden = load(builder.linear(x, ffn_weight_1, ffn_bias_1))
        activated = builder.compute(gelu(hidden) if use_gelu else at_least(hidden, 0), x.dtype)
        return builder.linear(activated, ffn_weight_2, ffn_bias_2)

    def residual(block: Callable[[View], View], x: View, weight: View, bias: View) -> View:
        def norm(x: View) -> View:
            result = builder.temp(x.shape, x.dtype)
            normalize(builder, result, x, [2], weight, bias, eps)
            return result

        if norm_first:
            return builder.compute(load(x) + load(block(norm(x))), x.dtype)
        return norm(builder.compute(load(x) + load(block(x)), x.dtype))

    x = residual(attend, x, norm_weight_1, norm_bias_1)
    builder.store(out, residual(feed_forward, x, norm_weight_2, norm_bias_2))
