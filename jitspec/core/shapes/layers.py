"""Normalisation, attention and recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..tensor_spec import TensorSpec
from .elementwise import require_expands
from .results import require, require_count, require_shape

Shapes = tuple[list[int], ...]

# Normalisation


def layer_norm(
    x: TensorSpec, inner: Sequence[int], weight: TensorSpec | None, bias: TensorSpec | None, *options: Any
) -> Shapes:
    require(x.shape[-len(inner) :] == tuple(inner))
    require_shape(weight, inner)
    require_shape(bias, inner)
    statistic = [*x.shape[: -len(inner)], *[1] * len(inner)]
    return list(x.shape), statistic, statistic


def layer_norm_backward(
    grad: TensorSpec, x: TensorSpec, inner: Sequence[int], mean: TensorSpec, rstd: TensorSpec, *rest: Any
) -> Shapes:
    shape, statistic, _ = layer_norm(x, inner, *rest)
    require_shape(grad, shape)
    for saved in (mean, rstd):
        require_count(saved, math.prod(statistic))
    return shape, list(inner), list(inner)


def _require_per_channel(x: TensorSpec, operands: Sequence[Any]) -> None:
    """Outside training, batch norm saves empty statistics."""
    for operand in operands:
        if type(operand) is TensorSpec and operand.shape != (0,):
            require_count(operand, x.shape[1])


def batch_norm(x: TensorSpec, *rest: Any) -> Shapes:
    _require_per_channel(x, rest)
    is_training = any(option is True for option in rest)
    statistic = [x.shape[1] if is_training else 0]
    return list(x.shape), statistic, statistic


def batch_norm_backward(grad: TensorSpec, x: TensorSpec, *rest: Any) -> Shapes:
    require_shape(grad, x.shape)
    _require_per_channel(x, rest)
    return list(x.shape), [x.shape[1]], [x.shape[1]]


def _require_groups(x: TensorSpec, batch: int, channels: int, area: int, groups: int) -> None:
    require(x.shape[:2] == (batch, channels) and math.prod(x.shape[2:]) == area and channels % groups == 0)


def group_norm(x: TensorSpec, weight: TensorSpec | None, bias: TensorSpec | None, *options: Any) -> Shapes:
    batch, channels, area, groups, _ = options
    _require_groups(x, batch, channels, area, groups)
    _require_per_channel(x, (weight, bias))
    return list(x.shape), [batch, groups], [batch, groups]


def group_norm_backward(
    grad: TensorSpec,
    x: TensorSpec,
    mean: TensorSpec,
    rstd: TensorSpec,
    weight: TensorSpec | None,
    *options: Any,
) -> Shapes:
    shape, statistic, _ = group_norm(x, weight, None, *options)
    require_shape(grad, shape)
    for saved in (mean, rstd):
        require_count(saved, math.prod(statistic))
    return shape, [x.shape[1]], [x.shape[1]]


def weight_norm(direction: TensorSpec, length: TensorSpec, dim: int) -> Shapes:
    require_count(length, direction.shape[dim])
    return list(direction.shape), list(length.shape)


def weight_norm_backward(
    grad: TensorSpec, direction: TensorSpec, length: TensorSpec, norm: TensorSpec, dim: int
) -> Shapes:
    require_shape(grad, direction.shape)
    require_shape(norm, length.shape)
    return weight_norm(direction, length, dim)


# Attention


def masked_softmax(x: TensorSpec, mask: TensorSpec, dim: int | None, kind: int | None) -> list[int]:
    if len(x.shape) == 4:
        _require_mask(mask, kind, x.shape)
    else:
        require_shape(mask, x.shape)
    return list(x.shape)


def flash_attention(query: TensorSpec, key: TensorSpec, value: TensorSpec, *options: Any) -> Shapes:
    batch, heads, rows, width = query.shape
    _, key_heads, keys, _ = key.shape
    require_shape(key, (batch, key_heads, keys, width))
    require_shape(value, key.shape)
    require(heads % key_heads == 0)
    *_, mask, _ = options
    require_expands(mask, (batch, heads, rows, keys))
    return list(query.shape), [batch, heads, rows]


def flash_attention_backward(
    grad: TensorSpec, query: TensorSpec, key: TensorSpec, value: TensorSpec, *rest: Any
) -> Shapes:
    output, logsumexp, *options = rest
    shape, statistic = flash_attention(query, key, value, *options)
    require_shape(grad, shape)
    require_shape(output, shape)
    require_shape(logsumexp, statistic)
    return shape, list(key.shape), list(value.shape)


def _require_mask(mask: TensorSpec | None, kind: int | None, scores: Sequence[int]) -> None:
    batch, _, rows, keys = scores
    if mask is not None and len(mask.shape) == 2:
        require_shape(mask, (batch if kind == 1 else rows, keys))  # kind 1 is a padding mask
    else:
        require_shape(mask, scores)


def multi_head_attention(
    query: TensorSpec, key: TensorSpec, value: TensorSpec, width: int, heads: int, *rest: Any
) -> Shapes:
    *_, mask, _, averages, kind = rest
    batch, length, _ = query.shape
    for x in (query, key, value):
        require_shape(x, (batch, length, width))
    scores = [batch, heads, length, length]
    _require_mask(mask, kind, scores)
    return list(query.shape), [batch, length, length] if averages else scores


def encoder_layer(x: TensorSpec, width: int, heads: int, *rest: Any) -> list[int]:
    *_, mask, kind = rest
    batch, length, _ = x.shape
    require_shape(x, (batch, length, width))
    _require_mask(mask, kind, (batch, heads, length, length))
    return list(x.shape)


# Recurrent layers


def recurrent(x: TensorSpec, *rest: Any) -> Shapes:
    """A packed sequence has two dimensions, and comes with the batch size of each step."""
    if len(x.shape) == 2:
        _, state, weights, _, layers, _, _, is_bidirectional = rest
        batch = None
    else:
        state, weights, _, layers, _, _, is_bidirectional, batch_first = rest
        batch = x.shape[0 if batch_first else 1]
    states = [state] if type(state) is TensorSpec else state
    directions = 2 if is_bidirectional else 1
    width = weights[1].shape[1]
    require(x.shape[-1] == weights[0].shape[1] and states[0].shape[2] == width)
    for state in states:
        require(state.shape[:2] == (layers * directions, states[0].shape[1] if batch is None else batch))
    require(len(states) == 1 or 4 * states[1].shape[2] == weights[0].shape[0])
    return [*x.shape[:-1], directions * width], *(list(state.shape) for state in states)


def rnn_steps(ih: TensorSpec, first: list[TensorSpec], weight: TensorSpec, *_: Any) -> Shapes:
    steps, batch, width = ih.shape
    require(width == weight.shape[0] and all(state.shape == (batch, weight.shape[1]) for state in first))
    return *([steps + 1, *state.shape] for state in first), list(ih.shape)


def rnn_steps_backward(
    ih: TensorSpec, hh: TensorSpec, histories: list[TensorSpec], gradients: list[TensorSpec], *_: Any
) -> Shapes:
    steps, batch, _width = ih.shape
    shape = steps + 1, batch, histories[0].shape[2]
    require(ih.shape == hh.shape and all(each.shape == shape for each in (*histories, *gradients)))
    return list(ih.shape), list(hh.shape), *(list(shape[1:]) for _history in histories)
