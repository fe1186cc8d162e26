"""Attention and the fused transformer operators: as one `Attend`, or else as matmuls and a softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from .....core.ir import need
from .....core.sizes import hint, is_symbolic
from ...ir.expressions import INF, Expr, at_least, constant, index, load, where, working
from ...ir.functions import exp, log, rsqrt, softmax_weight
from ...ir.statements import MAX_HEAD_SIZE, Attend
from ...ir.views import View
from ..builder import Builder, is_faster_in_torch
from .normalization import normalize, softmax_parts
from .pointwise import gelu, overflowing_gelu

# An `Attend` has its lanes along the queries. With fewer, matmuls are faster and the scores are few.
MIN_QUERIES = 12
MAX_SCORES = 1 << 22  # that are held for longer heads than an `Attend` takes. Torch's kernel holds none.
_PADDING_MASK, _MASK_PER_HEAD = 1, 2  # values of torch's `mask_type`. With 0, all heads share one matrix.


class _Affine(NamedTuple):
    weight: View
    bias: View


class _Softmax(NamedTuple):
    total: Expr  # the log-sum-exp of the scores is `peak + log(total)`
    peak: Expr


class _Attention(NamedTuple):
    """Batches of matrices. A boolean mask hides scores where it is true, and any other is added to them."""

    q: View
    k: View
    v: View
    mask: View | None
    scale: float | None = None
    is_causal: bool = False
    is_safe: bool = True  # whether a query that sees no key gives zeros, and not NaN

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the scores."""
        return *self.q.shape[:-1], self.k.shape[-2]

    def takes_one_kernel(self) -> bool:
        """Where sizes vary, the comparisons with the limits add conditions."""
        q, k, queries = self.q, self.k, self.q.shape[-2]
        if type(queries) is int and queries < MIN_QUERIES:
            return False
        sizes, scores = (q.shape[-1], self.v.shape[-1]), math.prod(self.shape)
        if all(hint(size) <= MAX_HEAD_SIZE and size <= MAX_HEAD_SIZE for size in sizes):
            need(not is_faster_in_torch(q, k, scores * q.shape[-1]), "torch has faster instructions for it")
            return True
        need(hint(scores) <= MAX_SCORES and scores <= MAX_SCORES, "it has long heads and many scores")
        return False

    def add_kernel(self, builder: Builder, reading: dict[str, View], writing: dict[str, View]) -> None:
        def widened(view: View) -> View:
            """The kernel broadcasts each element many times, and would convert a half each time."""
            return view if view.dtype is working(view.dtype) else builder.compute(load(view))

        def batched(views: dict[str, View]) -> dict[str, View]:
            return {name: view.expand((*self.shape[:-2], *view.shape[-2:])) for name, view in views.items()}

        reading = {"q": self.q, "k": widened(self.k), "v": widened(self.v), **reading}
        if self.mask:
            reading["mask"] = self.mask.expand(self.shape)
        builder.statements.append(
            Attend(batched(reading), batched(writing), self.scale, self.is_causal, self.is_safe)
        )

    @property
    def factor(self) -> Expr | float:
        size = self.q.shape[-1]
        if self.scale is not None:
            return self.scale
        if is_symbolic(size):
            return rsqrt(constant(size, torch.float64)).to(working(self.q.dtype))
        return 1 / math.sqrt(size)

    def hide_later_keys(self, matrices: Expr, fill: float) -> Expr:
        if not self.is_causal:
            return matrices
        return where(index(self.shape[-2:], 1) > index(self.shape[-2:], 0), fill, matrices)

    def scores(self, builder: Builder) -> Expr:
        """Scaled and masked."""
        products = builder.temp(self.shape, working(self.q.dtype))
        builder.matmul(products, self.q, self.k.transpose())
        scores = self.hide_later_keys(load(products) * self.factor, -INF)
        if self.mask and self.mask.dtype is torch.bool:
            return where(load(self.mask), -INF, scores)
        return scores + load(self.mask) if self.mask else scores

    def attend(self, builder: Builder, out: View) -> _Softmax:
        if not self.takes_one_kernel():
            return self.attend_in_steps(builder, out, softmax_weight)[0]
        total, peak = (builder.temp((*self.shape[:-1], 1), working(out.dtype)) for _ in range(2))
        self.add_kernel(builder, {}, {"out": out, "peak": peak, "total": total})
        return _Softmax(load(total), load(peak))

    def attend_in_steps(
        self, builder: Builder, out: View, power: Callable[[Expr], Expr] = exp
    ) -> tuple[_Softmax, Expr]:
        """Also returns the weights, which are as accurate as `power` is."""
        weights, total, peak = softmax_parts(builder, self.scores(builder), [-1], self.is_safe, power)
        mixed, factor = builder.temp(out.shape, weights.dtype), builder.compute(1 / total)
        rounded = weights if out.dtype == weights.dtype else builder.compute(load(weights), out.dtype)
        builder.matmul(mixed, rounded, self.v)
        builder.store(out, load(mixed) * load(factor))
        if self.is_safe:  # as an `Attend` does. The others have a plain softmax in torch too.
            builder.require(abs(load(mixed)) < INF, declines=True)
        return _Softmax(total, peak), load(weights) * load(factor)


def _flash(
    q: View, k: View, v: View, dropout: float, is_causal: bool, mask: View | None, scale: float | None
) -> _Attention:
    need(dropout == 0 and not q.is_empty and not k.is_empty, "it has dropout or is empty")
    need(q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1], "it broadcasts keys or values")
    need(not is_causal or scale is None or scale > 0, "torch scales its causal mask to NaN")
    mask = mask and _grouped(mask.expand((*q.shape[:-1], k.shape[-2])), k)
    return _Attention(_grouped(q, k), _grouped(k, k), _grouped(v, k), mask, scale, is_causal)


def _grouped(view: View, k: View) -> View:
    """Split the heads into groups that share a key head."""
    return view.split(1, k.shape[1], view.shape[1] // k.shape[1])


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
    attention = _flash(q, k, v, dropout, is_causal, mask, scale)
    result, log_total = (_grouped(view, k) for view in out)
    softmax = attention.attend(builder, result)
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
    attention, dtype = _flash(q, k, v, dropout, is_causal, mask, scale), working(q.dtype)
    grad_q, grad_k, grad_v, grad, result, log_total = (
        _grouped(view, k) for view in (*out, grad, result, log_total.unsqueeze(-1))
    )
    inner = builder.reduce("sum", load(grad) * load(result), [-1])
    if attention.takes_one_kernel():
        wide_k, wide_v = (g if g.dtype is dtype else builder.temp(g.shape, dtype) for g in (grad_k, grad_v))
        sums = {"grad_k": wide_k, "grad_v": wide_v}
        for total in sums.values():
            builder.store(total, 0)
        given = {"grad": grad, "log_total": log_total, "inner": inner}
        attention.add_kernel(builder, given | sums, {"grad_q": grad_q} | sums)
        if q.dtype is not dtype:
            builder.store(grad_k, wide_k)
            builder.store(grad_v, wide_v)
        return
    need(q.shape[1] == k.shape[1], "its heads share keys")
    grad_weights = builder.temp(attention.shape, dtype)
    builder.matmul(grad_weights, grad, attention.v.transpose())
    weights = builder.compute(attention.hide_later_keys(exp(attention.scores(builder) - load(log_total)), 0))
    grad_scores = builder.compute(load(weights) * (load(grad_weights) - load(inner)) * attention.factor)
    builder.matmul(grad_q, grad_scores, attention.k)
    builder.matmul(grad_k, grad_scores.transpose(), attention.q)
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
    need_weights: bool = False,
) -> tuple[View, Expr | None]:
    """Returns the result, and the attention weights if they are needed."""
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
        mask = mask if mask.dtype is torch.bool else builder.compute(load(mask).ne(0))
    mixed, weights = builder.temp((batch, steps, size), q.dtype), None
    q, k, v = map(by_head, projected)
    attention = _Attention(q, k, v, mask, is_safe=False)
    if need_weights:
        _, weights = attention.attend_in_steps(builder, by_head(mixed))
    else:
        attention.attend(builder, by_head(mixed))
    return builder.linear(mixed, projection.weight, projection.bias), weights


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
    result, weights = _multi_head(builder, q, k, v, heads, qkv, projection, mask, mask_type, need_weights)
    builder.store(out_result, result)
    if weights is not None and average_weights:
        builder.store(out_weights.unsqueeze(1), load(builder.reduce("sum", weights, [1])) / heads)
    elif weights is not None:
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

    def activate(hidden: Expr) -> Expr:
        if not use_gelu:
            return at_least(hidden, 0)
        # A norm that follows turns an infinity into NaN anyway.
        return overflowing_gelu(hidden, x.dtype) if norm_first else gelu(hidden)

    def feed_forward(x: View) -> View:
        hidden = load(builder.linear(x, ffn_weight_1, ffn_bias_1))
        return builder.linear(builder.compute(activate(hidden), x.dtype), ffn_weight_2, ffn_bias_2)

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
