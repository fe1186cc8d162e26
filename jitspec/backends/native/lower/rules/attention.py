"""Attention and the fused transformer operators, as matmuls and softmax."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .....core.ir import need
from .....core.sizes import hint, is_symbolic, largest, smallest
from ...ir.expressions import INF, Expr, at_least, constant, index, load, where, working
from ...ir.functions import exp, log, rsqrt
from ...ir.views import View
from ..builder import Builder
from .normalization import normalize, softmax_parts
from .pointwise import gelu

# Beyond this many scores, torch's kernel is the better choice: it works in blocks, and never holds them all.
MAX_SCORES = 1 << 21
# A block of queries has about `BLOCK_SCORES` scores, but at least `MIN_BLOCK` queries. Blocks overlap by
# fewer queries than there are blocks, so beyond `FEW_BLOCKS` of them they grow, to about `MAX_BLOCK` queries.
BLOCK_SCORES = MAX_SCORES
MIN_BLOCK, MAX_BLOCK, FEW_BLOCKS = 128, 1024, 16
# Torch's kernel skips the half of the scores that a causal mask hides, and was 1.8x as fast at 1000 queries.
# That outweighs what the rest of a layer gains, once there are this many, and more than the layer is wide.
MAX_CAUSAL = 768
# A call is replayed if `MIN_BLOCK` queries have more scores. At 6 million, torch's kernel was twice as fast.
MAX_HELD = 2 * MAX_SCORES
_PADDING_MASK, _MASK_PER_HEAD = 1, 2  # values of torch's `mask_type`. With 0, all heads share one matrix.


class _Affine(NamedTuple):
    weight: View
    bias: View


class _Softmax(NamedTuple):
    weights: Expr
    total: Expr  # the log-sum-exp of the scores is `peak + log(total)`
    peak: Expr


class _Block(NamedTuple):
    """The queries that are being attended to."""

    rows: Callable[[View], View]  # takes their rows from a view with one for each query
    position: Expr  # of each among all queries, as a column


def _need_few(scores: int) -> None:
    need(hint(scores) <= MAX_SCORES, "its matrix of scores is large")


def _default_scale(head_size: int, dtype: torch.dtype) -> Expr | float:
    if is_symbolic(head_size):
        return rsqrt(constant(head_size, torch.float64)).to(working(dtype))
    return 1 / math.sqrt(head_size)


def _attend(
    builder: Builder, out: View, q: View, k: View, v: View, adjust: Callable[[Expr], Expr], safe: bool
) -> _Softmax:
    """`out = softmax(adjust(q @ k.T)) @ v`."""
    scores = builder.temp((*q.shape[:-1], k.shape[-2]), working(q.dtype))
    builder.matmul(scores, q, k.transpose())
    weights, total, peak = softmax_parts(builder, adjust(load(scores)), [-1], safe)
    mixed, factor = builder.temp(out.shape, scores.dtype), builder.compute(1 / total)
    rounded = weights if q.dtype == scores.dtype else builder.compute(load(weights), q.dtype)
    builder.matmul(mixed, rounded, v)
    builder.store(out, load(mixed) * load(factor))
    return _Softmax(load(weights) * load(factor), total, peak)


class _Flash:
    """What the forward and backward passes of flash attention have in common.

    If the number of queries varies, they are taken in blocks, so that memory is about linear in the length.
    All blocks have one size, so each shares `overlap` queries with the one before.
    """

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
        need(dropout == 0 and not q.is_empty and not k.is_empty, "it has dropout or is empty")
        need(
            q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1],
            "it broadcasts keys or values",
        )
        self._key_heads, shape = k.shape[1], (*q.shape[:-1], k.shape[-2])
        _need_few(math.prod(shape))
        self._is_causal, self._mask = is_causal, mask and self.grouped(mask.expand(shape))
        self.scale = _default_scale(q.shape[-1], q.dtype) if scale is None else scale
        self._queries, self._keys = shape[-2:]
        self.has_blocks = is_symbolic(self._queries)
        if self.has_blocks and is_causal:
            longest = max(MAX_CAUSAL, hint(q.shape[1] * q.shape[-1]))
            # The second comparison adds a condition, so a longer sequence is replayed.
            need(hint(self._queries) <= longest and self._queries <= longest, "it is causal and long")
        if self.has_blocks:
            most = smallest(self._queries // MIN_BLOCK, FEW_BLOCKS + self._queries // MAX_BLOCK)
            self._count = largest(1, 1 + smallest(math.prod(shape) // BLOCK_SCORES, most))
            self._step = largest(1, self._queries // self._count)
            self._rows = largest(2, self._queries - (self._count - 1) * self._step)
            self.overlap = self._rows - self._step
        # Blocks of queries bound neither the batch nor the keys. If those vary, this adds a condition.
        held = math.prod(shape[:-2]) * smallest(self._queries, MIN_BLOCK) * self._keys
        need(held <= MAX_HELD, "its matrix of scores is large")

    def grouped(self, view: View) -> View:
        """Split the heads into groups that share a key head."""
        return view.split(1, self._key_heads, view.shape[1] // self._key_heads)

    @contextlib.contextmanager
    def blocks(self, builder: Builder) -> Iterator[_Block]:
        """Statements added inside run for each block of queries."""
        position = index((self._queries, 1), 0)
        if not self.has_blocks:
            yield _Block(lambda view: view, position)
            return
        positions = builder.compute(position)
        with builder.loop(self._count) as current:

            def rows(view: View) -> View:
                stride = view.strides[-2]
                blocks = view.replace_dim(-2, [self._rows], [stride])
                if not stride:
                    return blocks
                return current(blocks.unsqueeze(0).replace_dim(0, [self._count], [self._step * stride]))

            yield _Block(rows, load(rows(positions)))

    def adjust(self, block: _Block, scores: Expr) -> Expr:
        """Scale and mask the scores."""
        scores *= self.scale
        if self._is_causal:
            scores = where(index((self._keys,), 0) > block.position, -INF, scores)
        return scores + load(block.rows(self._mask)) if self._mask else scores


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
    with flash.blocks(builder) as block:
        adjust = functools.partial(flash.adjust, block)
        softmax = _attend(builder, block.rows(result), block.rows(q), k, v, adjust, safe=True)
        builder.store(block.rows(log_total.unsqueeze(-1)), softmax.peak + log(softmax.total))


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
    dtype = working(q.dtype)
    total_k, total_v = grad_k, grad_v
    if flash.has_blocks:
        total_k, total_v = builder.temp(k.shape, dtype), builder.temp(v.shape, dtype)
        builder.store(total_k, 0)
        builder.store(total_v, 0)

    def sum_over_queries(total: View, weights: View, rows: View) -> None:
        if not flash.has_blocks:
            return builder.matmul(total, weights.transpose(), rows)
        place = index((rows.shape[-2], 1), 0)
        is_new = (place >= flash.overlap) | place.eq(block.position)  # the latter holds in the first block
        builder.matmul(total, weights.transpose(), builder.compute(where(is_new, load(rows), 0)), total)

    with flash.blocks(builder) as block:
        grad, q, result, log_total, grad_q = map(
            block.rows, (grad, q, result, log_total.unsqueeze(-1), grad_q)
        )
        shape = (*q.shape[:-1], k.shape[-2])
        scores, grad_weights = builder.temp(shape, dtype), builder.temp(shape, dtype)
        builder.matmul(scores, q, k.transpose())
        builder.matmul(grad_weights, grad, v.transpose())
        weights = builder.compute(exp(flash.adjust(block, load(scores)) - load(log_total)))
        inner = builder.reduce("sum", load(grad) * load(result), [-1])
        grad_scores = builder.compute(load(weights) * (load(grad_weights) - load(inner)) * flash.scale)
        builder.matmul(grad_q, grad_scores, k)
        sum_over_queries(total_k, grad_scores, q)
        sum_over_queries(total_v, weights, grad)
    if flash.has_blocks:
        builder.store(grad_k, total_k)
        builder.store(grad_v, total_v)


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
    """Returns the result and the attention weights. Like torch's kernel, it holds all scores at once."""
    batch, steps, size = q.shape
    _need_few(batch * heads * steps * k.shape[1])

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
        scores *= _default_scale(size // heads, q.dtype)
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
