"""What a `Map`'s kernel depends on, and the choice of its lanes and loops."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch

from ....core.sizes import Size, hint, hints, is_symbolic, same
from ..ir.expressions import Detail
from ..ir.statements import cost_of
from .target import LINE, Target, lanes_for
from .vectors import (
    MAX_SHUFFLED_STRIDE,
    Access,
)

# All are estimates with no measurement on record. Costs are on the scale of `statements.cost`.
CHUNK = 256  # vectors in one parallel task: enough to hide its set-up, and few enough to balance the threads
MANY_ROWS = 16  # a shorter fixed loop is divided among threads only if there is no other
# A cheap reduction down the columns of a tensor that outgrows L2 is bound by memory. It takes up to this
# many vectors of each row at once, so that it uses whole cache lines.
WIDE_VECTORS, WIDE_ELEMENTS, WIDE_COST = 8, 1 << 18, 8
LONG_ROW = 128  # two of the widest vectors of bytes
PAIRED_ELEMENTS = 1 << 13  # with fewer, pairs of vectors save too little to repay twice the code
NARROW_PAIRED_ELEMENTS = 64  # with vectors of less than a line, where pairs gained 3% in recurrent cells
# Cycles for each vector, which choose the dimension that lanes run along.
GATHER, GATHER_LANE = 2, 1.5  # a gather takes the first, and the second for each lane
TRANSPOSE = 5
SHUFFLE = 2  # for each further vector that a strided load spans
FOLD_LEVEL = 3  # to halve the lanes of a result
# Bytes of the narrowest element that AVX2 and AVX-512 load and store under a mask. NEON has no masks.
_NARROWEST_MASKED = {32: 4, 64: 1}


class Operation(NamedTuple):
    """An `Expr` with numbers for its arguments. Two operations are new here:

    "parameter" is a float constant that comes from the table, and "count" is a load of `COUNTING`.
    If the offset of that load varies, `detail` is its stand-in.
    """

    op: str
    dtype: torch.dtype
    args: tuple[int, ...]
    detail: Detail = None
    operand: int = 0  # which operand a "load" reads, or which parameter a "parameter" or "count" does
    strides: tuple[int, ...] = ()  # of a "load" or "count"
    stored: torch.dtype = torch.int64  # the dtype in memory, for a "load"

    @property
    def access(self) -> Access:
        return Access(self.operand, self.stored, self.strides)


class MapSpec(NamedTuple):
    """A `Map` without its addresses and float constants, so that like statements share machine code.

    Sizes and strides that vary are stand-ins.
    """

    shape: tuple[int, ...]
    operations: tuple[Operation, ...]
    result: int
    at: int | None
    out: Access | None
    others: tuple[tuple[Access, int], ...]  # further outputs, each with the number of its result
    reduce: str | None
    along: int | None
    operands: int
    parameters: int
    sizes: int
    in_place: bool
    cost: int
    parallel: bool
    target: Target
    interleaves: bool = False  # it has one further output, whose elements each follow one of `out`


def is_multiple(size: int, factor: int) -> bool:
    return same(size % factor, 0)


class MapPlan:
    """Which dimension the lanes run along (`vector`), and how the others become loops."""

    def __init__(self, kernel: MapSpec) -> None:
        self.kernel = kernel
        shape, out = kernel.shape, kernel.out
        self.typical: tuple[int, ...] = hints(shape)
        self.loads = [o for o in kernel.operations if o.op == "load"]
        dims = range(len(shape))
        self.folded = [
            d for d in dims if out and kernel.reduce and (d == kernel.along or not hint(out.strides[d]))
        ]
        sizes = [o.stored.itemsize for o in self.loads if o.dtype.is_floating_point]
        sizes += [access.dtype.itemsize for access, _ in kernel.others]
        self.most_lanes = kernel.target.vector_bytes // max(4, *sizes, out.dtype.itemsize if out else 0)
        if out and self._fills_or_copies_long_rows():  # nothing is widened to float32
            self.most_lanes = kernel.target.vector_bytes // out.dtype.itemsize
        self.vector: int | None = min([*reversed(dims), None], key=self._cycles)
        self.size = 1 if self.vector is None else shape[self.vector]
        self.lanes = lanes_for(hint(self.size), self.most_lanes)
        folds_columns = self.folded and self.vector not in self.folded and type(self.size) is int
        if folds_columns and kernel.cost <= WIDE_COST:
            may_be_large = is_symbolic(shape) or math.prod(shape) > WIDE_ELEMENTS
            while (
                may_be_large and self.lanes < WIDE_VECTORS * self.most_lanes and 4 * self.lanes <= self.size
            ):
                self.lanes *= 2
        sums_lanes = kernel.reduce == "sum" and self.vector in self.folded
        if sums_lanes and type(self.size) is Size and self.vector_cost() <= WIDE_COST:
            self.lanes *= 2  # two registers of totals hide the latency of an addition
        fewest = NARROW_PAIRED_ELEMENTS if kernel.target.vector_bytes < LINE else PAIRED_ELEMENTS
        is_large = is_symbolic(shape) or math.prod(shape) >= fewest
        if (is_large or self._is_long_chain()) and self._pairs_vectors():
            self.lanes *= 2  # gelu took 23 cycles for 8 elements instead of 30
        self.across = self._across(self.vector)
        # The last vector overlaps the one before, unless computing an element twice would change it.
        self.overlaps = not kernel.in_place and kernel.at is None
        self.outer = [d for d in dims if d not in self.folded and d != self.vector]
        self.counts = [self._vectors_in(shape[d]) if d == self.across else shape[d] for d in self.outer]
        self.steps = 1 if self.vector in self.folded else self._vectors_in(self.size)
        self.chunks = -(-self.steps // CHUNK) if kernel.parallel and not is_symbolic(shape) else 1

    def _fills_or_copies_long_rows(self) -> bool:
        kernel, out, only = self.kernel, self.kernel.out, self.kernel.operations[0]
        if out is None or kernel.reduce or kernel.in_place or len(kernel.operations) > 1 or kernel.others:
            return False
        if not kernel.shape or is_symbolic((kernel.shape, out.strides, only.strides)):
            return False
        is_copy = only.op == "load" and only.stored is out.dtype and only.strides[-1] == 1
        is_long = kernel.shape[-1] >= LONG_ROW and out.strides[-1] == 1
        return is_long and (is_copy or only.op in ("constant", "parameter"))

    def _is_long_chain(self) -> bool:
        """Whether a row of several vectors takes a function of a function, as a GRU's gates do."""
        depths: list[int] = []
        for o in self.kernel.operations:
            depths.append(max((depths[arg] for arg in o.args), default=0) + (o.op == "function"))
        return max(depths) > 1 and hint(self.size) > 2 * self.lanes

    def _pairs_vectors(self) -> bool:
        """A function is a long chain, whose latency a second vector hides. A tail must cost little."""
        ops = {o.op for o in self.kernel.operations}
        if self.vector is None or self.kernel.reduce or "function" not in ops or "libm" in ops:
            return False
        is_long = type(self.size) is int and self.size >= 32 * self.lanes
        return (is_long or is_multiple(self.size, 2 * self.lanes)) and self.masks_well()

    def weights(self) -> list[int]:
        """How many parts each outer loop, and then the loop over vectors, could give to threads."""
        return [*self.counts, self.steps // CHUNK]

    def shared(self) -> list[int]:
        """The loops of which threads divide the longest, if the shape varies. Each takes time to compile."""
        weights = self.weights()
        long = [i for i, weight in enumerate(weights) if type(weight) is Size or weight >= MANY_ROWS]
        return long or [i for i, weight in enumerate(weights) if weight > 1]

    def _vectors_in(self, size: int) -> int:
        return (size + (self.lanes - 1)) // self.lanes

    def varying(self, dim: int | None) -> list[bool]:
        """For each operation, whether it differs along `dim`."""
        flags: list[bool] = []
        for o in self.kernel.operations:
            moves = dim is not None and o.op in ("load", "count") and hint(o.strides[dim]) != 0
            flags.append(moves or any(flags[arg] for arg in o.args))
        return flags

    def vector_cost(self) -> int:
        """Without what is the same along a row, which is computed ahead of it."""
        operations = itertools.compress(self.kernel.operations, self.varying(self.vector))
        return sum(cost_of(o.op) for o in operations)

    def masks_well(self) -> bool:
        """Whether each access of a masked step is one instruction. Otherwise a scalar loop is less code."""
        assert self.vector is not None
        kernel, varying = self.kernel, self.varying(self.vector)
        if any(varying[arg] for load in self.loads for arg in load.args):
            return False
        accesses = [load.access for load in self.loads] + ([kernel.out] if kernel.out else [])
        accesses += [access for access, _ in kernel.others]
        narrowest = _NARROWEST_MASKED.get(kernel.target.vector_bytes, math.inf)
        return all(
            hint(access.strides[self.vector]) == 1 and access.dtype.itemsize >= narrowest
            for access in accesses
            if hint(access.strides[self.vector])
        )

    def is_far(self, load: Operation, dim: int) -> bool:
        return abs(hint(load.strides[dim])) > MAX_SHUFFLED_STRIDE and not load.args

    def _across(self, dim: int | None) -> int | None:
        """A dimension along which far-strided loads are contiguous, so that tiles can be transposed."""
        kernel = self.kernel
        if dim is None or kernel.reduce or kernel.in_place or kernel.at is not None or self.typical[dim] < 4:
            return None
        far = [hints(load.strides) for load in self.loads if self.is_far(load, dim)]
        return next((s.index(1) for s in far if 1 in s and self.typical[s.index(1)] >= 3), None)

    def _cycles(self, dim: int | None) -> float:
        """An estimate for the kernel with its lanes along `dim`, or in scalar code for None."""
        kernel, total = self.kernel, math.prod(self.typical)
        if dim is None:
            return total * (kernel.cost + 2)
        varying, size, out = self.varying(dim), self.typical[dim], kernel.out
        out_stride = hint(out.strides[dim]) if out else 1
        if dim == kernel.along or (kernel.at is not None and (varying[kernel.at] or not out_stride)):
            return math.inf
        lanes, across = lanes_for(size, self.most_lanes), self._across(dim)
        gather, each = GATHER + GATHER_LANE * lanes, kernel.cost + 1.0
        for load in self.loads:
            strides = load.strides
            if self.is_far(load, dim):
                each += TRANSPOSE if across is not None and hint(strides[across]) == 1 else gather
            elif any(varying[arg] for arg in load.args):
                each += gather
            else:
                each += max(abs(hint(strides[dim])) - 1, 0) * SHUFFLE
        terms = math.prod(self.typical[d] for d in self.folded)
        if out_stride not in (0, 1) and not (kernel.interleaves and out_stride == 2):
            each += 2 * gather / (terms if kernel.along is None else 1)  # a scatter for each result
        has_tail = type(kernel.shape[dim]) is Size and not is_multiple(kernel.shape[dim], lanes)
        vectors = total // size * (-(-size // lanes) + has_tail)
        if dim not in self.folded:
            return vectors * each
        return vectors * each + total // terms * FOLD_LEVEL * lanes.bit_length()
