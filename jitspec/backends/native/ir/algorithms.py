"""What a `Routine` can run: sequential algorithms whose steps depend on the data.

Each names its operands for one item of the batch. `evaluate` is its plain meaning, for a whole batch.
`codegen/routines` has the kernels. The matrix algorithms compute in float64, whatever their operands' dtypes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ....core.ir import Diverged

MAX_ORDER = 32  # rows of a matrix. Beyond this, LAPACK's blocked algorithms catch up.


@dataclasses.dataclass(frozen=True)
class Algorithm:
    can_fail: ClassVar[bool] = True  # whether it abandons the hit on some data, so that eager decides

    def evaluate(self, outs: Sequence[tuple[int, ...]], *ins: Tensor) -> Sequence[Tensor]:
        """`outs` has the shapes of the results."""
        raise NotImplementedError

    def work(self, size: int) -> int:
        """For one item, on the scale of `Map.work`. `size` is the last of the first input."""
        return 2 * size * size


def _finite(result: Tensor) -> Tensor:
    if not result.isfinite().all():
        raise Diverged
    return result


@dataclasses.dataclass(frozen=True)
class Factorisation(Algorithm):
    """It fails on a matrix that is close to singular for `precision`, the dtype that eager computes in."""

    precision: torch.dtype

    def work(self, size: int) -> int:
        return size * size * (size + 8)


@dataclasses.dataclass(frozen=True)
class LU(Factorisation):
    """`factors[n, n], pivots[n] = f(matrix[n, n])`, in LAPACK's format.

    With `same_pivots`, it also fails where rounding could make eager choose another pivot. With
    `multiplies_pivots`, it fails where their product could overflow in one order and not in another.
    """

    same_pivots: bool = False
    multiplies_pivots: bool = False

    def evaluate(self, outs: Sequence[tuple[int, ...]], *ins: Tensor) -> Sequence[Tensor]:
        factors, pivots, info = torch.linalg.lu_factor_ex(ins[0].double())
        if info.any():
            raise Diverged
        return _finite(factors), pivots


@dataclasses.dataclass(frozen=True)
class Cholesky(Factorisation):
    """`lower[n, n] = f(matrix[n, n])`. It reads only the lower triangle."""

    def evaluate(self, outs: Sequence[tuple[int, ...]], *ins: Tensor) -> Sequence[Tensor]:
        lower, info = torch.linalg.cholesky_ex(ins[0].double())
        if info.any():
            raise Diverged
        return [_finite(lower)]


@dataclasses.dataclass(frozen=True)
class TriangularSolve(Algorithm):
    """`x[n] = f(lower[n, n], b[n])`. Like the other solvers, it fails unless `x` is finite."""

    unit_diagonal: bool

    def evaluate(self, outs: Sequence[tuple[int, ...]], *ins: Tensor) -> Sequence[Tensor]:
        lower, b = ins[0].double(), ins[1].double().unsqueeze(-1)
        x = torch.linalg.solve_triangular(lower, b, upper=False, unitriangular=self.unit_diagonal)
        return [_finite(x.squeeze(-1))]


@dataclasses.dataclass(frozen=True)
class CholeskySolve(Algorithm):
    """`x[n] = f(lower[n, n], b[n])`"""

    def evaluate(self, outs: Sequence[tuple[int, ...]], *ins: Tensor) -> Sequence[Tensor]:
        lower, b = ins[0].double(), ins[1].double().unsqueeze(-1)
        return [_finite(torch.cholesky_solve(b, lower).squeeze(-1))]


@dataclasses.dataclass(frozen=True)
class LUSolve(Algorithm):
    """`x[n] = f(factors[n, n], pivots[n], b[n])`, for the factored matrix or for its transpose."""

    transposed: bool

    def evaluate(self, outs: Sequence[tuple[int, ...]], *ins: Tensor) -> Sequence[Tensor]:
        factors, pivots, b = ins[0].double(), ins[1].contiguous(), ins[2].double().unsqueeze(-1)
        return [_finite(torch.linalg.lu_solve(factors, pivots, b, adjoint=self.transposed).squeeze(-1))]


@dataclasses.dataclass(frozen=True)
class Ordering(Algorithm):
    """`values[k], indices[k] = f(row[n])`. NaN counts as the largest value, and ties come out as in torch."""

    can_fail: ClassVar[bool] = False
    descending: bool

    def work(self, size: int) -> int:
        return 32 * size


@dataclasses.dataclass(frozen=True)
class Sort(Ordering):
    stable: bool

    def evaluate(self, outs: Sequence[tuple[int, ...]], *ins: Tensor) -> Sequence[Tensor]:
        return ins[0].sort(stable=self.stable, dim=-1, descending=self.descending)

    def work(self, size: int) -> int:
        return 512 * size


@dataclasses.dataclass(frozen=True)
class TopK(Ordering):
    is_sorted: bool

    def evaluate(self, outs: Sequence[tuple[int, ...]], *ins: Tensor) -> Sequence[Tensor]:
        return ins[0].topk(outs[0][-1], -1, self.descending, self.is_sorted)


@dataclasses.dataclass(frozen=True)
class Median(Ordering):
    """The lower of the middle elements, or the first NaN if there is one. k is 1.

    Unless it is `stable`, there is one row, and the index is that of any equal value.
    """

    stable: bool

    def evaluate(self, outs: Sequence[tuple[int, ...]], *ins: Tensor) -> Sequence[Tensor]:
        values, indices = ins[0].median(-1, keepdim=True)
        return values if self.stable else ins[0].median().reshape(1), indices
