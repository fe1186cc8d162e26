"""Factorisations and linear systems."""

from __future__ import annotations

from typing import Any

from ..tensor_spec import TensorSpec
from .elementwise import broadcast_shapes
from .results import require, require_shape

Shapes = tuple[list[int], ...]


def _batch(matrix: TensorSpec) -> list[int]:
    require(matrix.shape[-2] == matrix.shape[-1])
    return list(matrix.shape[:-2])


def like_matrix(matrix: TensorSpec, *options: Any) -> list[int]:
    _batch(matrix)
    return list(matrix.shape)


def with_info(matrix: TensorSpec, *options: Any) -> Shapes:
    return list(matrix.shape), _batch(matrix)


def _factors(matrix: TensorSpec) -> Shapes:
    return list(matrix.shape), list(matrix.shape[:-1])


def lu_factor(matrix: TensorSpec, *options: Any) -> Shapes:
    return *_factors(matrix), _batch(matrix)


def lu_unpack(factors: TensorSpec, pivots: TensorSpec, with_data: bool, with_pivots: bool) -> Shapes:
    shape = like_matrix(factors)
    if with_pivots:
        require_shape(pivots, shape[:-1])
    return shape if with_pivots else [0], shape if with_data else [0], shape if with_data else [0]


def det(matrix: TensorSpec) -> Shapes:
    return _batch(matrix), *_factors(matrix)


def slogdet(matrix: TensorSpec) -> Shapes:
    return _batch(matrix), *det(matrix)


def _solution(matrix: TensorSpec, b: TensorSpec, left: bool) -> list[int]:
    require(matrix.shape[-1] == b.shape[-2 if left else -1])
    return [*broadcast_shapes(_batch(matrix), b.shape[:-2]), *b.shape[-2:]]


def solve(matrix: TensorSpec, b: TensorSpec, left: bool, check_errors: bool) -> Shapes:
    """`b` holds vectors if it has one dimension, or the shape of a column of each matrix."""
    if len(b.shape) == 1 or (len(b.shape) == len(matrix.shape) - 1 and b.shape == matrix.shape[:-1]):
        require(b.shape[-1] == matrix.shape[-1])
        return list(matrix.shape[:-1]), *lu_factor(matrix)
    return _solution(matrix, b, left), *lu_factor(matrix)


def lu_solve(factors: TensorSpec, pivots: TensorSpec, b: TensorSpec, left: bool, adjoint: bool) -> list[int]:
    require_shape(pivots, factors.shape[:-1])
    return _solution(factors, b, left)


def cholesky_solve(b: TensorSpec, factor: TensorSpec, upper: bool) -> list[int]:
    return _solution(factor, b, left=True)


def solve_triangular(matrix: TensorSpec, b: TensorSpec, upper: bool, left: bool, *options: Any) -> list[int]:
    return _solution(matrix, b, left)
