"""Matmuls, distances and FFTs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..tensor_spec import TensorSpec
from .elementwise import broadcast_shapes, require_expands
from .results import require, require_shape, resized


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


def cross(left: TensorSpec, right: TensorSpec, dim: int) -> list[int]:
    require(left.shape[dim] == 3 and right.shape[dim] == 3)
    return broadcast_shapes(left.shape, right.shape)


def distances(left: TensorSpec, right: TensorSpec, *options: Any) -> list[int]:
    require(left.shape[-1] == right.shape[-1])
    return [*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-2]]


def fft_r2c(x: TensorSpec, dims: Sequence[int], normalization: int, onesided: bool) -> list[int]:
    return resized(x.shape, dims[-1], x.shape[dims[-1]] // 2 + 1) if onesided else list(x.shape)


def fft_c2r(x: TensorSpec, dims: Sequence[int], normalization: int, length: int) -> list[int]:
    require(x.shape[dims[-1]] >= length // 2 + 1)
    return resized(x.shape, dims[-1], length)
