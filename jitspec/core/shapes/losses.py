"""Losses. A `reduction` of 0 keeps the loss of each element."""

from __future__ import annotations

from typing import Any

from ..tensor_spec import TensorSpec
from .elementwise import broadcast, like_first
from .results import require, require_count, require_shape


def distance(x: TensorSpec, target: TensorSpec, reduction: int, *options: Any) -> list[int]:
    shape = broadcast(x, target)
    return [] if reduction else shape


def distance_backward(grad: TensorSpec, x: TensorSpec, target: TensorSpec, *options: Any) -> list[int]:
    return like_first(x, grad, target)


def binary(x: TensorSpec, target: TensorSpec, *options: Any) -> list[int]:
    *weights, reduction = options
    require_shape(target, x.shape)
    shape = like_first(x, *weights)
    return [] if reduction else shape


def binary_backward(grad: TensorSpec, x: TensorSpec, *rest: Any) -> list[int]:
    require_shape(grad, binary(x, *rest))
    return list(x.shape)


def nll(
    x: TensorSpec, target: TensorSpec, weight: TensorSpec | None, reduction: int, ignored: int
) -> tuple[list[int], list[int]]:
    if len(x.shape) == 1:
        require_count(target, 1)
        require_count(weight, x.shape[0])
        return [], []
    require_shape(target, (x.shape[0], *x.shape[2:]))
    require_count(weight, x.shape[1])
    return [] if reduction else list(target.shape), []


def nll_backward(grad: TensorSpec, x: TensorSpec, *rest: Any) -> list[int]:
    loss, _ = nll(x, *rest[:-1])
    require(grad.shape == tuple(loss) or (not loss and grad.shape == (1,)))
    return list(x.shape)


def multi_margin(x: TensorSpec, target: TensorSpec, *options: Any) -> list[int]:
    *_, weight, reduction = options
    require(len(x.shape) == 2)
    return nll(x, target, weight, reduction, ignored=-1)[0]


def multi_margin_backward(grad: TensorSpec, x: TensorSpec, *rest: Any) -> list[int]:
    require_shape(grad, multi_margin(x, *rest))
    return list(x.shape)
