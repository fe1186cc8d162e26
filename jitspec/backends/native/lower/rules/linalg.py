"""Linear systems, inverses and determinants of small matrices.

A matrix on which LAPACK might report an error abandons the hit, so every `info` is zero.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .....core.ir import need
from .....core.sizes import hint, same
from .....core.tensor_spec import contiguous_strides
from ...ir.algorithms import LU, MAX_ORDER, Algorithm, Cholesky, CholeskySolve, LUSolve, TriangularSolve
from ...ir.expressions import Expr, constant, index, load, where
from ...ir.functions import log
from ...ir.views import View
from ..builder import Builder

MAX_INTERLEAVED = 8  # rows of matrices that are solved a vector of them at a time


def _order(matrix: View) -> int:
    need(matrix.dtype in (torch.float32, torch.float64), f"it uses {matrix.dtype}")
    rows, columns = matrix.shape[-2:]
    need(rows == columns and not matrix.is_empty, "its matrices are empty or not square")
    need(hint(rows) <= MAX_ORDER and rows <= MAX_ORDER, "torch is as fast on matrices of this size")
    return rows


def _temp(batch: Sequence[int], item: Sequence[int], dtype: torch.dtype) -> View:
    """Small items are interleaved, so that one load takes an element of several."""
    if hint(item[0]) > MAX_INTERLEAVED:
        return View.new((*batch, *item), dtype)
    view = View.new((*item, *batch), dtype)
    return view.permute(*range(len(item), view.rank), *range(len(item)))


def _factor(
    builder: Builder, matrix: View, factors: View | None, pivots: View | None, is_det: bool = False
) -> tuple[View, View]:
    """An LU factorisation in float64. A copy goes to the results that torch keeps for the backward pass."""
    size, batch = _order(matrix), matrix.shape[:-2]
    wide, swaps = _temp(batch, (size, size), torch.float64), _temp(batch, (size,), torch.int32)
    builder.run(LU(matrix.dtype, multiplies_pivots=is_det), len(batch), [wide, swaps], [matrix])
    builder.store(factors, wide)
    builder.store(pivots, swaps)
    return wide, swaps


def _solve(builder: Builder, how: Algorithm, out: View, b: View, matrix: View, *vectors: View) -> None:
    """Each column of `b` is an item of the batch."""
    size = _order(matrix)
    need(not out.is_empty, "it has no right-hand side")
    out = out.transpose()
    matrix = matrix.unsqueeze(-3).expand((*out.shape, size))
    others = [view.expand(out.shape) for view in (*(v.unsqueeze(-2) for v in vectors), b.transpose())]
    builder.run(how, out.rank - 1, [out], [matrix, *others])


def _identity(builder: Builder, like: View) -> View:
    shape = like.shape[-2:]
    return builder.compute(index(shape, 0).eq(index(shape, 1)), like.dtype)


def lower_lu_factor(
    builder: Builder, out: tuple[View, ...], matrix: View, pivot: bool, check_errors: bool
) -> None:
    factors, pivots, info = out
    _order(matrix)
    builder.run(LU(matrix.dtype, same_pivots=True), matrix.rank - 2, [factors, pivots], [matrix])
    builder.store(info, 0)


def lower_lu_solve(
    builder: Builder, out: View, factors: View, pivots: View, b: View, left: bool, adjoint: bool
) -> None:
    if not left:  # X A = B is A^T X^T = B^T
        out, b, adjoint = out.transpose(), b.transpose(), not adjoint
    _solve(builder, LUSolve(adjoint), out, b, factors, pivots)


def lower_solve(
    builder: Builder, out: tuple[View, ...], matrix: View, b: View, left: bool, check_errors: bool
) -> None:
    x, factors, pivots, info = out
    if b.rank == 1 or (b.rank == matrix.rank - 1 and b.shape == matrix.shape[:-1]):
        need(left, "it solves for a vector on the left")
        x, b = x.unsqueeze(-1), b.unsqueeze(-1)
    lower_lu_solve(builder, x, *_factor(builder, matrix, factors, pivots), b, left, adjoint=False)
    builder.store(info, 0)


def lower_inv(builder: Builder, out: tuple[View, View], matrix: View, check_errors: bool) -> None:
    inverse, info = out
    factors, pivots = _factor(builder, matrix, None, None)
    _solve(builder, LUSolve(transposed=False), inverse, _identity(builder, matrix), factors, pivots)
    builder.store(info, 0)


def _signed_pivots(builder: Builder, matrix: View, factors: View, pivots: View, is_det: bool) -> Expr:
    """Numbers along the last dimension whose product is the determinant."""
    dims = zip(matrix.shape, matrix.strides, contiguous_strides(matrix.shape), strict=True)
    is_contiguous = all(same(size, 1) or stride == dense for size, stride, dense in dims)
    # Torch factors the transpose of a contiguous matrix, and its backward pass relies on that.
    wide, swaps = _factor(builder, matrix.transpose() if is_contiguous else matrix, factors, pivots, is_det)
    diagonal = load(wide.select(-1, 0).replace_dim(-1, wide.shape[-1:], [sum(wide.strides[-2:])]))
    return where(load(swaps).to(torch.int64).eq(index(swaps.shape, -1) + 1), diagonal, -diagonal)


def lower_det(builder: Builder, out: tuple[View, ...], matrix: View) -> None:
    determinant, factors, pivots = out
    builder.reduce("prod", _signed_pivots(builder, matrix, factors, pivots, is_det=True), [-1], determinant)


def lower_slogdet(builder: Builder, out: tuple[View, ...], matrix: View) -> None:
    sign, logarithm, factors, pivots = out
    terms = _signed_pivots(builder, matrix, factors, pivots, is_det=False)
    builder.reduce("prod", where(terms < 0, constant(-1, terms.dtype), 1), [-1], sign)
    builder.reduce("sum", log(abs(terms)), [-1], logarithm)


def lower_lu_unpack(
    builder: Builder, out: tuple[View, ...], factors: View, pivots: View, with_data: bool, with_pivots: bool
) -> None:
    permutation, lower, upper = out
    size = _order(factors)
    row, column = index((size, size), 0), index((size, size), 1)
    if with_data:
        builder.store(lower, where(row > column, load(factors), row.eq(column)))
        builder.store(upper, where(row > column, 0, load(factors)))
    if with_pivots:  # the inverse of a permutation is its transpose
        need(pivots.shape == factors.shape[:-1], "its pivots do not fit its matrices")
        identity = _identity(builder, factors)
        _solve(builder, LUSolve(transposed=True), permutation, identity, identity, pivots)


def lower_cholesky(
    builder: Builder, out: tuple[View, View], matrix: View, upper: bool, check_errors: bool
) -> None:
    factor, info = out
    _order(matrix)
    if upper:
        factor, matrix = factor.transpose(), matrix.transpose()
    builder.run(Cholesky(matrix.dtype), matrix.rank - 2, [factor], [matrix])
    builder.store(info, 0)


def lower_cholesky_solve(builder: Builder, out: View, b: View, factor: View, upper: bool) -> None:
    _solve(builder, CholeskySolve(), out, b, factor.transpose() if upper else factor)


def lower_cholesky_inverse(builder: Builder, out: View, factor: View, upper: bool) -> None:
    size = _order(factor)
    full = _temp(out.shape[:-2], (size, size), out.dtype)
    lower_cholesky_solve(builder, full, _identity(builder, factor), factor, upper)
    is_below = index((size, size), 0) > index((size, size), 1)
    builder.store(out, where(is_below, load(full), load(full.transpose())))  # exactly symmetric, as in torch


def lower_solve_triangular(
    builder: Builder, out: View, matrix: View, b: View, upper: bool, left: bool, unit_diagonal: bool
) -> None:
    need(matrix.dtype is b.dtype is out.dtype, "it mixes dtypes")
    if not left:
        out, matrix, b, upper = out.transpose(), matrix.transpose(), b.transpose(), not upper
    if upper:  # in reverse order, the equations have a lower triangle
        out, matrix, b = out.flip(-2), matrix.flip(-2).flip(-1), b.flip(-2)
    _solve(builder, TriangularSolve(unit_diagonal), out, b, matrix)
