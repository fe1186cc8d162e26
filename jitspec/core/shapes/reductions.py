"""Reductions and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..tensor_spec import TensorSpec
from .elementwise import broadcast_shapes
from .results import axis, keep, require, resized

Dims = int | Sequence[int] | None


def _axes(x: TensorSpec, dims: Dims) -> Sequence[int]:
    """An empty list stands for all dimensions."""
    listed = [] if dims is None else dims if isinstance(dims, Sequence) else [dims]
    return [axis(dim, len(x.shape)) for dim in listed] or range(len(x.shape))


def reduce(x: TensorSpec, dims: Dims | torch.dtype = None, keepdim: bool = False, *options: Any) -> list[int]:
    """An overload without dimensions may have a dtype in their place."""
    axes = _axes(x, None if isinstance(dims, torch.dtype) else dims)
    if keepdim:
        return [1 if dim in axes else size for dim, size in enumerate(x.shape)]
    return [size for dim, size in enumerate(x.shape) if dim not in axes]


def reduce_twice(x: TensorSpec, *options: Any) -> tuple[list[int], list[int]]:
    return reduce(x, *options), reduce(x, *options)


def reduce_truth(x: TensorSpec, dims: Dims = None, keepdim: bool = False) -> list[int]:
    """`any` and `all` read an empty list as no dimensions."""
    return list(x.shape) if dims in ([], ()) else reduce(x, dims, keepdim)


def extremum(x: TensorSpec, *options: Any) -> Any:
    """Along a dimension it also returns the indices."""
    return reduce_twice(x, *options) if options else []


def norm(x: TensorSpec, order: Any, *options: Any) -> list[int]:
    return reduce(x, *options)


def dist(x: TensorSpec, other: TensorSpec, order: Any) -> list[int]:
    broadcast_shapes(x.shape, other.shape)
    return []


def variance(x: TensorSpec, dims: Dims, correction: float | None, keepdim: bool) -> list[int]:
    count = math.prod(x.shape[dim] for dim in _axes(x, dims) if x.shape)
    keep(count > math.floor(1 if correction is None else correction))  # if not, torch warns
    return reduce(x, dims, keepdim)


def variance_and_mean(*args: Any) -> tuple[list[int], list[int]]:
    return variance(*args), variance(*args)


def topk(x: TensorSpec, count: int, dim: int, *options: Any) -> tuple[list[int], list[int]]:
    require(0 <= count <= (x.shape[dim] if x.shape else 1))
    return resized(x.shape, dim, count), resized(x.shape, dim, count)


def kthvalue(x: TensorSpec, rank: int, dim: int, keepdim: bool) -> tuple[list[int], list[int]]:
    require(1 <= rank <= (x.shape[dim] if x.shape else 1))
    return reduce_twice(x, dim, keepdim)
