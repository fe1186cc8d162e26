"""Factorisations of small matrices, and the solvers that use them.

Each is written for one item. Its values have several lanes where it computes several items at once.
Arithmetic is in float64, so a float32 result is as accurate as that type allows. Whether LAPACK finds a
nearly singular matrix to be singular depends on its rounding, so such a matrix abandons the hit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...ir.algorithms import LU, MAX_ORDER, Cholesky, CholeskySolve, LUSolve, TriangularSolve
from ..target import Target
from .operands import Operand
from .procedure import Array, Integer, Procedure, Value

MAX_UNROLLED = 4  # rows of a matrix whose loops are written out
WIDE = torch.float64


class _Limits(NamedTuple):
    noise: float  # what eager's rounding may do to a value, relative to the values that it came from
    largest: float  # a magnitude beyond this, or below its reciprocal, may overflow in eager


# For float64 the noise is far above the rounding error, since beyond it two algorithms' results differ.
_LIMITS = {torch.float32: _Limits(2.0**-18, 2.0**100), torch.float64: _Limits(2.0**-30, 2.0**900)}


def _order(code: Procedure, matrix: Operand) -> Integer:
    size = matrix.shape[0]
    code.unrolls = isinstance(size, int) and size <= MAX_UNROLLED
    return size


def _room(size: Integer) -> int:
    return size if isinstance(size, int) else MAX_ORDER


def _minus_product(total: Value, a: Value, b: Value) -> Value:
    return (-a).intrinsic("fmuladd", b, total)


def _larger(a: Value, b: Value) -> Value:
    return a.code.where(b > a, b, a)


class _Columns:
    """A square matrix on the stack, from whose columns multiples of `multipliers` are subtracted.

    The columns of a single matrix are padded, so that this can go a vector at a time.
    """

    def __init__(self, code: Procedure, size: Integer, lanes: int, target: Target) -> None:
        self._code, self._lanes = code, lanes
        self._step = 1 if lanes > 1 or code.unrolls else target.vector_bytes // WIDE.itemsize
        self._height = (size + self._step - 1) & -self._step
        self._elements = code.array(WIDE, _room(self._height) * (_room(size) + 1), lanes)
        self.multipliers = self[size]
        if self._step > 1:
            for start in code.range(0, self._height * (size + 1), self._step):
                self._elements.store(start, code.value(0, WIDE).spread(self._step))

    def __getitem__(self, column: Integer) -> Array:
        return self._elements.after(column * self._height)

    def subtract(self, column: Integer, factor: Value, first: Integer) -> None:
        """From the rows from `first` on, and perhaps a few before."""
        elements, lanes = self[column], self._lanes * self._step
        for row in self._code.range(first & -self._step, self._height, self._step):
            old, multipliers = elements.load(row, lanes), self.multipliers.load(row, lanes)
            elements.store(row, _minus_product(old, factor, multipliers))


Swap = Callable[[Array], None]


def _swap_rows(
    code: Procedure, row: Integer, other: Value, size: Integer, apply: Callable[[Swap], None]
) -> None:
    """Call `apply` with a function that swaps two elements of a column. `other` is from `row` to the last."""
    if other.lanes == 1 and not code.unrolls:

        def swap(column: Array) -> None:
            column[row], column[other] = column[other], column[row]

        return apply(swap)
    for candidate in code.range(row + 1, size):  # each lane has a row of its own
        is_chosen = other.eq(candidate)

        def swap_chosen(column: Array, lower: Integer = candidate, is_chosen: Value = is_chosen) -> None:
            a, b = column[row], column[lower]
            column[row], column[lower] = code.where(is_chosen, b, a), code.where(is_chosen, a, b)

        with code.only_if(code.unrolls or is_chosen.any()):
            apply(swap_chosen)


def lu(code: Procedure, how: LU, target: Target, factors: Operand, pivots: Operand, matrix: Operand) -> None:
    """Gaussian elimination with partial pivoting. A NaN anywhere reaches a pivot.

    A small pivot magnifies the rounding errors in later ones. `growth` estimates that as LINPACK does, by
    solving `U^T y = ±scales` with the signs that make `y` grow.
    """
    size, lanes, limits = _order(code, matrix), factors.lanes, _LIMITS[how.precision]
    a, scales = _Columns(code, size, lanes, target), code.array(WIDE, _room(size), lanes)
    growth = code.array(WIDE, _room(size), lanes)
    for j in code.range(0, size):
        scale = code.variable(code.value(1 / limits.largest, WIDE), lanes)
        for i in code.range(0, size):
            a[j][i] = element = matrix[i, j].to(WIDE)
            scale.set(_larger(scale, abs(element)))
        scales[j], growth[j] = scale, 0

    def in_each_column(swap: Swap) -> None:
        for j in code.range(0, size):
            swap(a[j])

    is_safe = code.variable(code.value(True, torch.bool), lanes)
    for k in code.range(0, size):
        best, chosen = code.variable(abs(a[k][k])), code.variable(k, lanes)
        second = code.variable(code.value(0, WIDE), lanes)
        for i in code.range(k + 1, size):
            magnitude = abs(a[k][i])
            is_better = magnitude > best
            second.set(_larger(second, code.where(is_better, best, magnitude)))
            chosen.set(code.where(is_better, i, chosen))
            best.set(_larger(best, magnitude))
        if how.same_pivots:  # the first column has not been rounded
            second.set(code.where(code.value(k).eq(0), 0, second))
        margin = best - second if how.same_pivots else best
        grown = growth[k] + scales[k].intrinsic("copysign", growth[k])
        is_safe.set(is_safe & (margin > abs(grown) * limits.noise) & (scales[k] < limits.largest))
        pivots[k] = chosen + 1
        _swap_rows(code, k, chosen.now, size, in_each_column)
        inverse = 1 / a[k][k]
        a.multipliers[k] = 0
        for i in code.range(k + 1, size):
            a[k][i] = a.multipliers[i] = a[k][i] * inverse
        y = grown * inverse
        for j in code.range(k + 1, size):
            growth[j] = _minus_product(growth[j], a[j][k], y)
            a.subtract(j, a[j][k], k + 1)
    if how.multiplies_pivots:
        is_safe.set(is_safe & _has_bounded_products(code, a, size, lanes))
    code.fail_if(~is_safe)
    for j in code.range(0, size):
        for i in code.range(0, size):
            factors[i, j] = a[j][i]


def _has_bounded_products(code: Procedure, a: _Columns, size: Integer, lanes: int) -> Value:
    """Whether the diagonal can be multiplied in any order without overflow or underflow."""
    large, small = (code.variable(code.value(1, WIDE), lanes) for _ in range(2))
    for k in code.range(0, size):
        magnitude = abs(a[k][k])
        large.set(_larger(large, large * magnitude))
        small.set(code.where(magnitude < 1, small * magnitude, small))
    return (large <= torch.finfo(WIDE).max) & (small >= torch.finfo(WIDE).tiny)


def cholesky(code: Procedure, how: Cholesky, target: Target, lower: Operand, matrix: Operand) -> None:
    size, lanes, limits = _order(code, matrix), lower.lanes, _LIMITS[how.precision]
    a, scales = _Columns(code, size, lanes, target), code.array(WIDE, _room(size), lanes)
    for j in code.range(0, size):
        for i in code.range(j, size):
            a[j][i] = matrix[i, j]
        scales[j] = a[j][j].intrinsic("sqrt")
    is_safe = code.variable(code.value(True, torch.bool), lanes)
    for k in code.range(0, size):
        pivot = a[k][k]
        is_safe.set(is_safe & (pivot > 1 / limits.largest) & (pivot < limits.largest))
        lower[k, k] = root = pivot.intrinsic("sqrt")
        a[k][k] = inverse = 1 / root
        for i in code.range(k + 1, size):
            lower[i, k] = a[k][i] = a.multipliers[i] = a[k][i] * inverse
            lower[k, i] = 0
        for j in code.range(k + 1, size):
            a.subtract(j, a.multipliers[j], j)
    code.fail_if(~(is_safe & _eigenvalues_exceed(code, a, scales, size, limits.noise)))


def _eigenvalues_exceed(
    code: Procedure, lower: _Columns, scales: Array, size: Integer, least: float
) -> Value:
    """Whether those of the matrix do, once `scales` has made its diagonal 1. Small pivots alone do not tell.

    This is LINPACK's estimate: solve `L y = ±scales` with the signs that make `y` grow, and then `L^T z = y`.
    `lower` has the reciprocals of L's diagonal.
    """
    x = code.array(WIDE, _room(size), scales.lanes)
    y_norm, z_norm = (code.variable(code.value(0, WIDE), scales.lanes) for _ in range(2))
    for i in code.range(0, size):
        rest = code.variable(code.value(0, WIDE), scales.lanes)
        for j in code.range(0, i):
            rest.set(_minus_product(rest, lower[j][i], x[j]))
        x[i] = y = (rest + scales[i].intrinsic("copysign", rest)) * lower[i][i]
        y_norm.set(y_norm + y * y)
    for step in code.range(0, size):
        i = size - 1 - step
        rest = code.variable(x[i])
        for earlier in code.range(0, step):
            j = size - 1 - earlier
            rest.set(_minus_product(rest, lower[i][j], x[j]))
        x[i] = z = rest * lower[i][i]
        scaled = z * scales[i]
        z_norm.set(z_norm + scaled * scaled)
    return z_norm * least < y_norm


class _Solution:
    """A vector on the stack. It starts as the right-hand side, and is solved for in place."""

    def __init__(self, code: Procedure, out: Operand, b: Operand) -> None:
        self._code, self._out, self.size = code, out, _order(code, b)
        self.x = code.array(WIDE, _room(self.size), out.lanes)
        for i in code.range(0, self.size):
            self.x[i] = b[i]

    def substitute(self, matrix: Operand, upper: bool, unit_diagonal: bool = False) -> None:
        code, x, last = self._code, self.x, self.size - 1
        for step in code.range(0, self.size):
            i = last - step if upper else step
            rest = code.variable(x[i])
            for earlier in code.range(0, step):
                j = last - earlier if upper else earlier
                rest.set(_minus_product(rest, matrix[i, j].to(WIDE), x[j]))
            x[i] = rest if unit_diagonal else rest / matrix[i, i].to(WIDE)

    def permute(self, pivots: Operand, backwards: bool) -> None:
        code = self._code
        for step in code.range(0, self.size):
            row = self.size - 1 - step if backwards else step
            other = pivots[row].to(torch.int64) - 1
            is_valid = (other >= row) & (other < self.size)
            code.fail_if(~is_valid)
            _swap_rows(code, row, code.where(is_valid, other, row), self.size, lambda swap: swap(self.x))

    def finish(self) -> None:
        """Which elements are infinite and which NaN depends on the order of the operations."""
        code, out = self._code, self._out
        is_finite = code.variable(code.value(True, torch.bool), out.lanes)
        for i in code.range(0, self.size):
            out[i] = element = self.x[i]
            is_finite.set(is_finite & (abs(element) <= torch.finfo(out.dtype).max))
        code.fail_if(~is_finite)


def triangular_solve(
    code: Procedure, how: TriangularSolve, _: Target, out: Operand, lower: Operand, b: Operand
) -> None:
    solution = _Solution(code, out, b)
    solution.substitute(lower, upper=False, unit_diagonal=how.unit_diagonal)
    solution.finish()


def cholesky_solve(
    code: Procedure, how: CholeskySolve, _: Target, out: Operand, lower: Operand, b: Operand
) -> None:
    solution = _Solution(code, out, b)
    solution.substitute(lower, upper=False)
    solution.substitute(lower.transposed(), upper=True)
    solution.finish()


def lu_solve(
    code: Procedure, how: LUSolve, _: Target, out: Operand, factors: Operand, pivots: Operand, b: Operand
) -> None:
    solution = _Solution(code, out, b)
    if how.transposed:
        solution.substitute(factors.transposed(), upper=False)
        solution.substitute(factors.transposed(), upper=True, unit_diagonal=True)
        solution.permute(pivots, backwards=True)
    else:
        solution.permute(pivots, backwards=False)
        solution.substitute(factors, upper=False, unit_diagonal=True)
        solution.substitute(factors, upper=True)
    solution.finish()
