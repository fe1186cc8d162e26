"""Decides whether rounding could make LAPACK find a matrix singular or indefinite.

In whatever order they are computed, the factors of an n by n matrix A are the exact ones of some A + E, where
`|E| <= (n + 2) * roundoff * |L| |U|`: each element takes n roundings, and two for a reciprocal of the pivot.
Given vectors with `|L| |U| <= r c^T`, no such A + E is singular while

    (n + 2) * roundoff * c^T |A^-1| r < 1,

since that bounds the spectral radius of `A^-1 E`. A definite matrix then stays definite too.
"""

from __future__ import annotations

from typing import NamedTuple

from ..target import Target
from .columns import WIDE, Columns, room
from .procedure import Array, Integer, Procedure, Value


class Factors(NamedTuple):
    """A = L U. If it is symmetric, U is L^T and r is c. Otherwise L has a unit diagonal, and r is ones."""

    size: Integer
    columns: Columns
    inverses: Array  # the reciprocals of U's diagonal
    is_symmetric: bool

    def lower(self, row: Integer, column: Integer) -> Value:
        return self.columns[column][row]

    def upper(self, row: Integer, column: Integer) -> Value:
        return self.lower(column, row) if self.is_symmetric else self.columns[column][row]


def survives_errors(code: Procedure, target: Target, factors: Factors, c: Array, roundoff: float) -> Value:
    """False also if the factors have a NaN."""
    error = code.value(factors.size + 2).to(WIDE) * roundoff
    survives = code.variable(_upper_bound(code, factors, c) * error < 1)
    if not code.unrolls:  # the bound is close for a tiny matrix, but can grow exponentially with the size
        with code.only_if((~survives).any()):
            survives.set(_weighted_inverse(code, target, factors, c) * error < 1)
    return survives


def _upper_bound(code: Procedure, factors: Factors, c: Array) -> Value:
    """At least `c^T |A^-1| r`, in n^2 steps. It solves `A x = r` as if no terms cancelled."""
    size, x = factors.size, code.array(WIDE, room(factors.size), c.lanes)
    for i in code.range(0, size):
        rest = code.variable(c[i] if factors.is_symmetric else code.value(1, WIDE), c.lanes)
        for j in code.range(0, i):
            rest.set(abs(factors.lower(i, j)).intrinsic("fmuladd", x[j], rest))
        x[i] = rest * factors.inverses[i] if factors.is_symmetric else rest
    total = code.variable(code.value(0, WIDE), c.lanes)
    for step in code.range(0, size):
        i = size - 1 - step
        rest = code.variable(x[i])
        for earlier in code.range(0, step):
            j = size - 1 - earlier
            rest.set(abs(factors.upper(i, j)).intrinsic("fmuladd", x[j], rest))
        x[i] = element = rest * abs(factors.inverses[i])
        total.set(element.intrinsic("fmuladd", c[i], total))
    return total


def _weighted_inverse(code: Procedure, target: Target, factors: Factors, c: Array) -> Value:
    """`c^T |A^-1| r` itself, in n^3 steps. It solves `A X = diag(r)`, a row of X at a time."""
    size, rows = factors.size, Columns(code, factors.size, c.lanes, target)
    for i in code.range(0, size):
        rows.clear(i)
        rows[i][i] = c[i] if factors.is_symmetric else 1
    for k in code.range(0, size):
        rows.scale(k, factors.inverses[k] if factors.is_symmetric else code.value(1, WIDE))
        for i in code.range(k + 1, size):
            rows.subtract(i, factors.lower(i, k), 0, k + 1)
    total = code.variable(code.value(0, WIDE), c.lanes)
    for step in code.range(0, size):
        k = size - 1 - step
        rows.scale(k, factors.inverses[k])
        total.set(total + rows.magnitude(k) * c[k])
        for i in code.range(0, k):
            rows.subtract(i, factors.upper(i, k), 0)
    return total
