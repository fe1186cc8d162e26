"""Reads and writes through tensors of indices. The indices themselves are checked as the operator runs."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from ..tensor_spec import TensorSpec
from .elementwise import broadcast_shapes, require_expands
from .results import FromData, require, require_count, require_shape, resized

Indices = Sequence[TensorSpec | None]


def embedding(weight: TensorSpec, indices: TensorSpec, *options: Any) -> list[int]:
    return [*indices.shape, *weight.shape[1:]]


def embedding_backward(grad: TensorSpec, indices: TensorSpec, rows: int, *options: Any) -> list[int]:
    require_shape(indices, grad.shape[:-1])
    return [rows, grad.shape[-1]]


def embedding_bag(weight: TensorSpec, indices: TensorSpec, offsets: TensorSpec, *options: Any) -> Any:
    """The other results are for the backward pass. Their sizes depend on the kernel that torch picks."""
    _, mode, _, weights, has_last_offset, _ = options
    require_shape(weights, indices.shape)
    pooled = [offsets.shape[0] - has_last_offset, weight.shape[1]]
    return pooled, [FromData()], [FromData()], pooled if mode == 2 else [FromData()]  # mode 2 is "max"


def index(x: TensorSpec, indices: Indices) -> list[Any]:
    shapes: list[Sequence[Any]] = []
    dims: list[int] = []  # those that are indexed
    dim = masks = 0
    for tensor in indices:
        taken = 1
        if tensor is not None:
            if tensor.dtype in (torch.bool, torch.uint8):
                taken, masks = len(tensor.shape), masks + 1
                require_shape(tensor, x.shape[dim : dim + taken])
            else:
                shapes.append(tensor.shape)
            dims += range(dim, dim + taken)
        dim += taken
    picked: list[Any] = broadcast_shapes(*shapes)
    if masks:
        picked = [*picked[:-1], FromData()]
    kept = [size for dim, size in enumerate(x.shape) if dim not in dims]
    are_adjacent = dims[-1] - dims[0] == len(dims) - 1
    position = dims[0] if are_adjacent else 0
    return [*kept[:position], *picked, *kept[position:]]


def index_put(x: TensorSpec, indices: Indices, values: TensorSpec, *options: Any) -> list[int]:
    require_expands(values, index(x, indices))
    return list(x.shape)


def index_select(x: TensorSpec, dim: int, indices: TensorSpec) -> list[int]:
    return resized(x.shape, dim, math.prod(indices.shape))


def index_write(x: TensorSpec, dim: int, indices: TensorSpec, source: TensorSpec, *options: Any) -> list[int]:
    if x.shape and source.shape:
        require_shape(source, index_select(x, dim, indices))
    else:
        require_count(source, math.prod(indices.shape))
    return list(x.shape)


def _require_within(indices: TensorSpec, shape: Sequence[int]) -> None:
    if 0 not in indices.shape:
        require(all(map(operator.le, indices.shape or (1,), shape or (1,))))


def gather(x: TensorSpec, dim: int, indices: TensorSpec, *options: Any) -> list[int]:
    if x.shape and indices.shape and 0 not in indices.shape:
        _require_within(indices, resized(x.shape, dim, indices.shape[dim]))
    return list(indices.shape)


def scatter(x: TensorSpec, dim: int, indices: TensorSpec, source: Any, *options: Any) -> list[int]:
    gather(x, dim, indices)
    if type(source) is TensorSpec:
        _require_within(indices, source.shape)
    return list(x.shape)


def take(x: TensorSpec, indices: TensorSpec) -> list[int]:
    return list(indices.shape)


def put(x: TensorSpec, indices: TensorSpec, source: TensorSpec, accumulate: bool) -> list[int]:
    require_count(source, math.prod(indices.shape))
    return list(x.shape)


def masked_scatter(x: TensorSpec, mask: TensorSpec, source: TensorSpec) -> list[int]:
    return broadcast_shapes(x.shape, mask.shape)


def one_hot(x: TensorSpec, classes: int) -> list[Any]:
    return [*x.shape, FromData() if classes == -1 else classes]


# Searching and counting


def searchsorted(boundaries: TensorSpec, x: Any, out_int32: bool, *options: Any) -> list[int]:
    require_shape(options[-1], boundaries.shape)  # the sorter
    if len(boundaries.shape) > 1:
        require(boundaries.shape[:-1] == x.shape[:-1])
    return bucketize(x, boundaries, out_int32)


def bucketize(x: Any, boundaries: TensorSpec, out_int32: bool, *options: Any) -> list[int]:
    require(not out_int32 or boundaries.shape[-1] < 2**31 - 1)
    return isin(x)


def isin(x: Any, *options: Any) -> list[int]:
    return list(x.shape) if type(x) is TensorSpec else []


def histc(x: TensorSpec, bins: int, *bounds: Any) -> list[int]:
    require(bounds[0] <= bounds[1])
    return [bins]


def nonzero(x: TensorSpec) -> list[Any]:
    return [FromData(), len(x.shape)]


def nonzero_static(x: TensorSpec, count: int, fill: int) -> list[int]:
    return [count, len(x.shape)]


def masked_select(x: TensorSpec, mask: TensorSpec) -> list[FromData]:
    broadcast_shapes(x.shape, mask.shape)
    return [FromData()]


def bincount(x: TensorSpec, weights: TensorSpec | None, least: int) -> list[FromData]:
    require_shape(weights, x.shape)
    require(least >= 0)
    return [FromData()]


def repeat_interleave(repeats: TensorSpec, length: int | None) -> list[Any]:
    return [FromData() if length is None else length]


def _unique(x: TensorSpec, dim: int | None, with_inverse: bool, with_counts: bool) -> tuple[list[Any], ...]:
    count = FromData()
    if dim is not None:
        return resized(x.shape, dim, count), [x.shape[dim]], [count]
    return [count], list(x.shape) if with_inverse else [0], [count] if with_counts else [0]


def unique(x: TensorSpec, is_sorted: bool, with_inverse: bool, *with_counts: bool) -> tuple[list[Any], ...]:
    """The older of its two operators has no counts."""
    results = _unique(x, None, with_inverse, any(with_counts))
    return results if with_counts else results[:2]


def unique_dim(x: TensorSpec, dim: int, is_sorted: bool, *wanted: bool) -> tuple[list[Any], ...]:
    return _unique(x, dim, *wanted)


def unique_consecutive(x: TensorSpec, with_inverse: bool, with_counts: bool, dim: int | None) -> Any:
    return _unique(x, dim, with_inverse, with_counts)
