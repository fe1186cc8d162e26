"""Factorisations of small matrices, and the solvers that use them.

Each is written for one item. Its values have several lanes where it computes several items at once.
Arithmetic is in float64, so a float32 result is as accurate as that type allows. Whether LAPACK finds a
nearly singular matrix to be singular depends on its rounding, so such a matrix abandons the hit. So do
magnitudes at which eager's own arithmetic could overflow.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...ir.algorithms import LU, Cholesky, CholeskySolve, LUSolve, TriangularSolve
from ..target import Target
from .columns import WIDE, Columns, larger, minus_product, room
from .conditioning import Factors, survives_errors
from .operands import Operand
from .procedure import Array, Integer, Procedure, Value

MAX_UNROLLED = 4  # rows of a matrix whose loops are written out


class _Limits(NamedTuple):
    roundoff: float  # the relative error of one of eager's operations
    noise: float  # the likely error of a candidate for a pivot, with a wide margin
    largest: float  # a magnitude beyond this, or below its reciprocal, may overflow in eager


# The errors for float64 are far above the real ones. Kernels are no more precise than eager there, so the two
# would differ visibly on a matrix that is much further from singular.
_LIMITS = {
    torch.float32: _Limits(roundoff=2.0**-24, noise=2.0**-18, largest=2.0**100),
    torch.float64: _Limits(roundoff=2.0**-34, noise=2.0**-30, largest=2.0**900),
}


def _order(code: Procedure, matrix: Operand) -> Integer:
    size = matrix.shape[0]
    code.unrolls = isinstance(size, int) and size <= MAX_UNROLLED
    return size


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
    """Gaussian elimination with partial pivoting. A NaN anywhere reaches a pivot."""
    size, lanes, limits = _order(code, matrix), factors.lanes, _LIMITS[how.precision]
    a, margins = Columns(code, size, lanes, target), code.array(WIDE, room(size), lanes)
    inverses, sums = (code.array(WIDE, room(size), lanes) for _ in range(2))
    for j in code.range(0, size):
        sums[j] = 1 / limits.largest  # it stands for the errors of underflow
        for i in code.range(0, size):
            a[j][i] = matrix[i, j]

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
            if how.same_pivots:
                second.set(larger(second, code.where(is_better, best, magnitude)))
            chosen.set(code.where(is_better, i, chosen))
            best.set(larger(best, magnitude))
        if how.same_pivots:
            margins[k] = best - second
        sums[k] = total = sums[k] + best
        is_safe.set(is_safe & (total < limits.largest))
        pivots[k] = chosen + 1
        _swap_rows(code, k, chosen.now, size, in_each_column)
        inverses[k] = inverse = 1 / a[k][k]
        a.multipliers[k] = 0
        for i in code.range(k + 1, size):
            a[k][i] = a.multipliers[i] = a[k][i] * inverse
        for j in code.range(k + 1, size):
            sums[j] = sums[j] + abs(a[j][k])
            a.subtract(j, a[j][k], k + 1)
    # No element of L exceeds 1, so none in a column of |L| |U| exceeds the sum of that column of |U|.
    triangles = Factors(size, a, inverses, is_symmetric=False)
    is_safe.set(is_safe & survives_errors(code, target, triangles, sums, limits.roundoff))
    if how.same_pivots:
        is_safe.set(is_safe & _has_clear_pivots(code, triangles, sums, margins, limits.noise))
    if how.multiplies_pivots:
        is_safe.set(is_safe & _has_bounded_products(code, a, size, lanes, how.precision))
    code.fail_if(~is_safe)
    for j in code.range(0, size):
        for i in code.range(0, size):
            factors[i, j] = a[j][i]


def _has_clear_pivots(code: Procedure, factors: Factors, sums: Array, margins: Array, noise: float) -> Value:
    """Whether each pivot beat the next candidate by more than rounding. The first column has had none.

    A small pivot magnifies the errors in later ones. This estimates that as LINPACK does, by solving
    `U^T y = ±sums` with the signs that make `y` grow.
    """
    y = code.array(WIDE, room(factors.size), sums.lanes)
    is_clear = code.variable(code.value(True, torch.bool), sums.lanes)
    for k in code.range(0, factors.size):
        rest = code.variable(code.value(0, WIDE), sums.lanes)
        for i in code.range(0, k):
            rest.set(minus_product(rest, factors.upper(i, k), y[i]))
        grown = rest + sums[k].intrinsic("copysign", rest)
        y[k] = grown * factors.inverses[k]
        is_clear.set(is_clear & ((margins[k] > abs(grown) * noise) | code.value(k).eq(0)))
    return is_clear


def _has_bounded_products(
    code: Procedure, a: Columns, size: Integer, lanes: int, dtype: torch.dtype
) -> Value:
    """Whether the diagonal can be multiplied in any order without overflow or underflow in `dtype`."""
    large, small = (code.variable(code.value(1, WIDE), lanes) for _ in range(2))
    for k in code.range(0, size):
        magnitude = abs(a[k][k])
        large.set(larger(large, large * magnitude))
        small.set(code.where(magnitude < 1, small * magnitude, small))
    return (large <= torch.finfo(dtype).max / 2) & (small >= torch.finfo(dtype).tiny)


def cholesky(code: Procedure, how: Cholesky, target: Target, lower: Operand, matrix: Operand) -> None:
    size, lanes, limits = _order(code, matrix), lower.lanes, _LIMITS[how.precision]
    a = Columns(code, size, lanes, target)
    inverses, norms = (code.array(WIDE, room(size), lanes) for _ in range(2))
    is_safe = code.variable(code.value(True, torch.bool), lanes)
    for j in code.range(0, size):
        for i in code.range(j, size):
            a[j][i] = matrix[i, j]
        is_safe.set(is_safe & (a[j][j] > 1 / limits.largest) & (a[j][j] < limits.largest))
        norms[j] = a[j][j].intrinsic("sqrt")  # of a row of L. Two of them bound an element of |L| |L^T|.
    for k in code.range(0, size):
        lower[k, k] = root = a[k][k].intrinsic("sqrt")  # NaN if the matrix is indefinite
        inverses[k] = inverse = 1 / root
        for i in code.range(k + 1, size):
            lower[i, k] = a[k][i] = a.multipliers[i] = a[k][i] * inverse
            lower[k, i] = 0
        for j in code.range(k + 1, size):
            a.subtract(j, a.multipliers[j], j)
    triangles = Factors(size, a, inverses, is_symmetric=True)
    code.fail_if(~(is_safe & survives_errors(code, target, triangles, norms, limits.roundoff)))


class _Solution:
    """A vector on the stack. It starts as the right-hand side, and is solved for in place."""

    def __init__(self, code: Procedure, out: Operand, b: Operand) -> None:
        self._code, self._out, self.size = code, out, _order(code, b)
        self.x = code.array(WIDE, room(self.size), out.lanes)
        self._largest = _LIMITS[out.dtype].largest
        self._is_safe = code.variable(code.value(True, torch.bool), out.lanes)
        for i in code.range(0, self.size):
            self.x[i] = b[i]

    def substitute(self, matrix: Operand, upper: bool, unit_diagonal: bool = False) -> None:
        """If no partial sum comes near overflow, no term does, and so no sum in another order."""
        code, x, last = self._code, self.x, self.size - 1
        for step in code.range(0, self.size):
            i = last - step if upper else step
            rest = code.variable(x[i])
            squares = code.variable(rest * rest)
            for earlier in code.range(0, step):
                j = last - earlier if upper else earlier
                rest.set(minus_product(rest, matrix[i, j].to(WIDE), x[j]))
                squares.set(rest.intrinsic("fmuladd", rest, squares))
            self._require(squares < min(self._largest * self._largest, torch.finfo(WIDE).max))
            if unit_diagonal:
                x[i] = rest
            else:
                diagonal = matrix[i, i].to(WIDE)
                self._require(abs(diagonal) > 1 / self._largest)  # eager may multiply by its reciprocal
                x[i] = rest / diagonal

    def _require(self, condition: Value) -> None:
        self._is_safe.set(self._is_safe & condition)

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
        for i in code.range(0, self.size):
            out[i] = element = self.x[i]
            self._require(abs(element) < self._largest)
        code.fail_if(~self._is_safe)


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
