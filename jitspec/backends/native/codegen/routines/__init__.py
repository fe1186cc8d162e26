"""The kernel for a `Routine`: loops over its batch, around the code of its algorithm."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from .....core.sizes import Size, hint, hints, is_symbolic, same
from ...ir import algorithms
from ...ir.statements import Routine
from ...ir.views import simplify
from ..map_kernel import PARALLEL_WORK
from ..stand_ins import StandIns
from ..target import Target, lanes_for
from ..text import Code, Index
from ..typical import TYPICAL_SIZE
from ..vectors import Launch, Threads
from . import matrices, sorting
from .operands import Operand
from .procedure import Array, Procedure

# Each is called as `write(code, algorithm, target, *outs, *ins)`.
_WRITERS: dict[type[algorithms.Algorithm], Callable[..., None]] = {
    algorithms.LU: matrices.lu,
    algorithms.Cholesky: matrices.cholesky,
    algorithms.TriangularSolve: matrices.triangular_solve,
    algorithms.CholeskySolve: matrices.cholesky_solve,
    algorithms.LUSolve: matrices.lu_solve,
    algorithms.Sort: sorting.sort,
    algorithms.TopK: sorting.topk,
    algorithms.Median: sorting.median,
}
MAX_ROWS_FOR_FEW_LANES = 12  # a larger matrix fills vectors with its own columns, unless there are many
MIN_ROWS_FOR_TWO_VECTORS = 8  # the sums of a solver are then long enough for their latency to show


class _Layout(NamedTuple):
    dtype: torch.dtype
    batch_strides: tuple[int, ...]
    shape: tuple[int, ...]  # of one item
    strides: tuple[int, ...]


class RoutineKernel(NamedTuple):
    """It computes `lanes` items at once, which are neighbours in the last dimension of the batch."""

    algorithm: algorithms.Algorithm
    batch: tuple[int, ...]
    layouts: tuple[_Layout, ...]
    lanes: int
    sizes: int
    parallel: bool
    target: Target

    def emit(self) -> Code:
        code = Procedure(len(self.layouts), self.sizes)

        def group(indices: list[Index]) -> None:
            operands = [self._operand(code, number, indices) for number in range(len(self.layouts))]
            with code.scope():
                _WRITERS[type(self.algorithm)](code, self.algorithm, self.target, *operands)

        code.tasks(_groups(self.batch, self.lanes), group, self.parallel)
        return code.finish()

    def tasks(self) -> int:
        return 0  # if threads may share it, its launch says how

    def _operand(self, code: Procedure, number: int, indices: list[Index]) -> Operand:
        """Lanes that would lie beyond the batch repeat earlier items."""
        layout, lanes, count = self.layouts[number], self.lanes, self.batch[-1]
        *outer, step = layout.batch_strides
        first = code.linear([(indices[-1], lanes)])
        is_whole = lanes == 1 or (type(count) is int and count >= lanes)
        if same(step, 0):
            positions, lanes = [first], 1
        elif is_whole:
            first = code.smaller(first, count - lanes) if lanes > 1 else first
            positions = [first] if same(step, 1) else [code.linear([(first, 1)], i) for i in range(lanes)]
        else:
            positions = [code.smaller(code.linear([(first, 1)], i), count - 1) for i in range(lanes)]
        start = code.linear(list(zip(indices[:-1], outer, strict=True)))
        item = f"[{layout.dtype.itemsize} x i8]"
        pointers = [code.at(code.pointers[number], code.linear([(i, step)], start), item) for i in positions]
        items = [Array(code, pointer, layout.dtype) for pointer in pointers]
        return Operand(items, lanes, list(map(code.size, layout.shape)), list(map(code.size, layout.strides)))


def _groups(batch: tuple[int, ...], lanes: int) -> list[int]:
    return [*batch[:-1], (batch[-1] + lanes - 1) // lanes]


def _lanes(statement: Routine, size: int, shares_matrix: bool, target: Target) -> int:
    """How many items to compute at once, along a dimension of this size."""
    algorithm, rows = statement.algorithm, hint(statement.ins[0].shape[-1])
    most = target.vector_bytes // matrices.WIDE.itemsize
    if isinstance(algorithm, algorithms.Ordering):
        return 1
    if isinstance(algorithm, algorithms.Factorisation):
        most = most if rows <= MAX_ROWS_FOR_FEW_LANES or hint(size) >= most else 1
    elif rows >= MIN_ROWS_FOR_TWO_VECTORS and shares_matrix:
        most *= 2
    return most if type(size) is Size else lanes_for(size, most)


def _cost(statement: Routine, size: int, lanes: int, strides: list[int]) -> float:
    """An estimate for one item, if lanes run along a dimension of this size with these strides."""
    size = TYPICAL_SIZE if type(size) is Size else size
    each = statement.algorithm.work(hint(statement.ins[0].shape[-1]))
    for view, stride in zip(statement.views, strides, strict=True):
        is_one_access = same(stride, 0) or same(stride, 1)
        each += math.prod(hints(view.shape[statement.batch_rank :])) * (1 if is_one_access else lanes)
    return each * math.ceil(size / lanes) / size


def describe(statement: Routine, target: Target) -> Launch:
    views, rank = statement.views, statement.batch_rank
    batch, rows = simplify(statement.batch, [view.strides[:rank] for view in views])
    if not batch:
        batch, rows = (1,), [(0,)] * len(views)
    matrix_strides = rows[len(statement.outs)]
    lanes = [_lanes(statement, n, same(s, 0), target) for n, s in zip(batch, matrix_strides, strict=True)]
    costs = [_cost(statement, batch[d], lanes[d], [row[d] for row in rows]) for d in range(len(batch))]
    inner = min(reversed(range(len(batch))), key=lambda dim: costs[dim] if lanes[dim] > 1 else math.inf)
    order = [*(dim for dim in range(len(batch)) if dim != inner), inner]
    batch, *rows = (tuple([numbers[dim] for dim in order]) for numbers in (batch, *rows))
    stand_ins = StandIns(lambda _: TYPICAL_SIZE)
    layouts = tuple(
        _Layout(view.dtype, *map(stand_ins.each, (row, view.shape[rank:], view.strides[rank:])))
        for view, row in zip(views, rows, strict=True)
    )
    tasks, surplus = math.prod(_groups(batch, lanes[inner])), statement.work - PARALLEL_WORK
    parallel = not same(tasks, 1) and (is_symbolic(surplus) or surplus >= 0)
    counts = stand_ins.each(batch)
    kernel = RoutineKernel(
        statement.algorithm, counts, layouts, lanes[inner], len(stand_ins.sizes), parallel, target
    )
    threads = Threads(tasks, surplus) if parallel else None
    return Launch(kernel, [view.start for view in views], [], stand_ins.sizes, threads)
