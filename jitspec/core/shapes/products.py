"""Matmuls, distances and FFTs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..tensor_spec import TensorSpec
from .elementwise import broadcast_shapes, require_expands
from .results import axis, require, require_shape, resized


def mm(left: TensorSpec, right: TensorSpec, *options: Any) -> list[int]:
    require(right.shape[:-1] == (*left.shape[:-2], left.shape[-1]))
    return [*left.shape[:-1], right.shape[-1]]


def mv(left: TensorSpec, vector: TensorSpec) -> list[int]:
    require_shape(vector, left.shape[-1:])
    return list(left.shape[:-1])


def _plus(term: TensorSpec, shape: list[int]) -> list[int]:
    require_expands(term, shape)
    return shape


def addmm(term: TensorSpec, left: TensorSpec, right: TensorSpec, *options: Any) -> list[int]:
    return _plus(term, mm(left, right))


def addbmm(term: TensorSpec, left: TensorSpec, right: TensorSpec, *options: Any) -> list[int]:
    return _plus(term, mm(left, right)[1:])


def addmv(term: TensorSpec, left: TensorSpec, vector: TensorSpec, *options: Any) -> list[int]:
    return _plus(term, mv(left, vector))


def addr(term: TensorSpec, column: TensorSpec, row: TensorSpec, *options: Any) -> list[int]:
    return _plus(term, [*column.shape, *row.shape])


def grouped_mm(left: TensorSpec, right: TensorSpec, ends: TensorSpec | None, *options: Any) -> list[int]:
    """Only the form of a mixture of experts: runs of rows, each with a matrix of its own."""
    require((len(left.shape), len(right.shape)) == (2, 3) and left.shape[1] == right.shape[1])
    require_shape(ends, right.shape[:1])
    for x in (left, right):
        require(all(stride == 1 or stride * x.dtype.itemsize % 16 == 0 for stride in x.strides[-2:]))
    require(right.shape[2] * left.dtype.itemsize % 16 == 0)  # or else torch pads the result's rows
    return [left.shape[0], right.shape[2]]


def trilinear(*args: Any) -> list[int]:
    """It gives each of three tensors more dimensions, multiplies them, and sums over some."""
    tensors, added, summed = args[:3], args[3:6], args[6]
    rank = len(tensors[0].shape) + len(added[0])
    shape: dict[int, int] = {}
    for x, dims in zip(tensors, added, strict=True):
        own = sorted(set(range(rank)) - {axis(dim, rank) for dim in dims})
        require(all(shape.setdefault(dim, size) == size for dim, size in zip(own, x.shape, strict=True)))
    return [shape.get(dim, 1) for dim in sorted(set(range(rank)) - {axis(dim, rank) for dim in summed})]


def cross(left: TensorSpec, right: TensorSpec, dim: int) -> list[int]:
    require(left.shape[dim] == 3 and right.shape[dim] == 3)
    return broadcast_shapes(left.shape, right.shape)


def distances(left: TensorSpec, right: TensorSpec, *options: Any) -> list[int]:
    require(left.shape[-1] == right.shape[-1])
    return [*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-2]]


def distances_backward(
    grad: TensorSpec, left: TensorSpec, right: TensorSpec, order: float, result: TensorSpec
) -> list[int]:
    shape = distances(left, right)
    require_shape(grad, shape)
    require_shape(result, shape)
    return [*shape[:-1], left.shape[-1]]


def fft_c2c(x: TensorSpec, dims: Sequence[int], *options: Any) -> list[int]:
    require(all(0 <= int(dim) < len(x.shape) for dim in dims))
    return list(x.shape)


def fft_r2c(x: TensorSpec, dims: Sequence[int], normalization: int, onesided: bool) -> list[int]:
    return resized(x.shape, dims[-1], x.shape[dims[-1]] // 2 + 1) if onesided else list(x.shape)


def fft_c2r(x: TensorSpec, dims: Sequence[int], normalization: int, length: int) -> list[int]:
    require(x.shape[dims[-1]] == length // 2 + 1)
    return resized(x.shape, dims[-1], length)
