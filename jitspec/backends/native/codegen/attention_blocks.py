"""The steps that attention's two kernels take with one block of queries.

Lanes run along the queries. A *sheet* is a matrix on the stack with one such vector in each row: the
transposed queries, or the scores of a block of keys. A softmax then needs no shuffles, and keys and values
are read where they lie, one broadcast element at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ....core.sizes import same
from ..ir.expressions import INF, Expr, constant, fma, where, working
from ..ir.functions import rsqrt
from ..ir.statements import MAX_HEAD_SIZE
from .contract_plan import count_parts, is_multiple
from .target import Target
from .text import Index
from .vectors import Access, Kernel, Vector

KEY_BLOCK = 64  # keys whose scores are held at once. They and a head of usual size stay in L1.
# Torch multiplies values by zero weights up to a multiple of this many keys, so a NaN among them spreads.
TORCH_KEY_BLOCK = 512


class AttentionSpec(NamedTuple):
    batch: tuple[int, ...]
    queries: int
    keys: int
    key_size: int
    value_size: int
    accesses: tuple[tuple[str, Access], ...]  # by their names in the statement
    scale: float | None
    is_causal: bool
    is_safe: bool
    sizes: int
    target: Target

    @property
    def dtype(self) -> torch.dtype:
        return working(dict(self.accesses)["q"].dtype)

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.dtype.itemsize

    @property
    def width(self) -> int:
        """Queries in a block. With two vectors of them, each broadcast serves two multiply-adds."""
        return self.lanes if type(self.queries) is int and self.queries <= self.lanes else 2 * self.lanes


class Range(NamedTuple):
    first: Index
    length: Index


class Matrix(NamedTuple):
    start: str
    dtype: torch.dtype
    strides: tuple[int, ...]

    def transposed(self) -> Matrix:
        return self._replace(strides=self.strides[::-1])


class Blocks:
    def __init__(self, spec: AttentionSpec) -> None:
        self.spec, self.accesses = spec, dict(spec.accesses)
        self.dtype, self.lanes, self.width = spec.dtype, spec.lanes, spec.width
        self.code = code = Kernel(len(spec.accesses), sizes=spec.sizes)
        self.height = spec.target.registers // 4  # of a tile of sums, unless `height_for` knows better
        self.zero = self.filled(0)
        self.scale = constant(spec.scale or 0, self.dtype)
        if spec.scale is None:
            size = code.from_index(spec.key_size).expr
            self.scale = code.evaluate(rsqrt(size.to(torch.float64)).to(self.dtype)).expr
        self.q, self.scores = self.sheet(spec.key_size), self.sheet(KEY_BLOCK)
        self.skips_keys = spec.is_causal and "mask" not in self.accesses
        self.batch: Sequence[Index] = ()  # the current indices

    def filled(self, value: float) -> Vector:
        return self.code.widen(self.code.evaluate(constant(value, self.dtype)), self.width)

    def height_for(self, rows: Index) -> int:
        """Of the tiles that take the fewest loads for this many rows. Each row and each tile takes one."""
        if type(rows) is not int:
            return self.height
        most = self.spec.target.registers * 3 // 4 * self.lanes // self.width
        heights = range(self.height // 2, most + 1)
        return min(heights, key=lambda height: count_parts(rows, height) * (height + 1))

    def part(self, index: Index, each: int, size: int, end: Index | None = None) -> Range:
        """One of the blocks that a dimension is cut into, up to `end`."""
        code = self.code
        first = code.linear([(index, each)])
        if end is None and is_multiple(size, each):
            return Range(first, each)
        return Range(first, code.smaller(code.linear([(first, -1)], size if end is None else end), each))

    def parts(self, length: Index, each: int) -> Index:
        """How many blocks it takes. `each` is a power of two, unless `length` is a number."""
        if isinstance(length, int):
            return count_parts(length, each)
        return self.code.pure(
            f"lshr i64 {self.code.linear([(length, 1)], each - 1)}, {each.bit_length() - 1}"
        )

    def indices(self, tile: Index, each: int, length: Index) -> list[Index]:
        """Those of one tile. Any beyond the end repeat the last, so that no access needs a mask."""
        indices = [self.code.linear([(tile, each)], i) for i in range(each)]
        if isinstance(length, int) and is_multiple(length, each):
            return indices
        return [self.code.smaller(index, self.code.linear([(length, 1)], -1)) for index in indices]

    # Memory

    def matrix(self, name: str, row: Index = 0, column: Index = 0) -> Matrix:
        access = self.accesses[name]
        return Matrix(
            self.code.address(access, [*self.batch, row, column]), access.dtype, access.strides[-2:]
        )

    def at(self, matrix: Matrix, row: Index, column: Index = 0) -> str:
        return self.code.address(Access(-1, matrix.dtype, matrix.strides), [row, column], matrix.start)

    def sheet(self, rows: int) -> Matrix:
        """With room for whole tiles, and for whole squares of a transposition."""
        units = self.height, self.height_for(rows), self.lanes
        rows = max(count_parts(rows, unit) * unit for unit in units) if type(rows) is int else MAX_HEAD_SIZE
        return Matrix(self.code.stack(f"[{rows} x {self.zero.type}]"), self.dtype, (self.width, 1))

    def row(self, matrix: Matrix, row: Index, length: Index | None = None) -> Vector:
        length = self.width if length is None else length
        vector = self.code.read(self.at(matrix, row), matrix.dtype, matrix.strides[1], length, self.width)
        return self.code.widen(vector, self.width)

    def set_row(self, matrix: Matrix, row: Index, value: Expr, length: Index | None = None) -> None:
        vector = self.code.widen(self.code.evaluate(value), self.width)
        length = self.width if length is None else length
        self.code.write(vector, self.at(matrix, row), matrix.dtype, matrix.strides[1], length)

    def clear(self, sheet: Matrix, rows: int) -> None:
        self.code.loop(0, rows, lambda row, _: self.set_row(sheet, row, self.zero.expr))

    def load_sheet(self, sheet: Matrix, source: Matrix, queries: Index, columns: Index) -> None:
        """Transpose a matrix that has a row for each query."""
        code, lanes = self.code, self.lanes
        if same(source.strides[0], 1):
            source = source.transposed()
            code.loop(0, columns, lambda i, _: self.set_row(sheet, i, self.row(source, i, queries).expr))
            return

        def square(corner: list[Index], _: list[str]) -> None:
            left, length = self._columns(corner[1], columns)
            pointers = [self.at(source, row, left) for row in self.indices(corner[0], lanes, queries)]
            rows = [
                code.read(pointer, source.dtype, source.strides[1], length, lanes) for pointer in pointers
            ]
            rows = [code.widen(code.evaluate(row.expr.to(self.dtype)), lanes) for row in rows]
            first = sheet._replace(start=self.at(sheet, left, code.linear([(corner[0], lanes)])))
            for i, vector in enumerate(code.transpose(rows)):
                code.write(vector, self.at(first, i), self.dtype, 1, lanes)

        code.nest([self.width // lanes, self.parts(columns, lanes)], square)

    def store_sheet(self, sheet: Matrix, out: Matrix, queries: Index, columns: Index) -> None:
        """The inverse of `load_sheet`."""
        code, lanes = self.code, self.lanes
        if same(out.strides[0], 1):
            out = out.transposed()
            code.loop(0, columns, lambda i, _: self.set_row(out, i, self.row(sheet, i).expr, queries))
            return

        def square(corner: list[Index], _: list[str]) -> None:
            left, length = self._columns(corner[1], columns)
            first = sheet._replace(start=self.at(sheet, left, code.linear([(corner[0], lanes)])))
            rows = code.transpose(
                [code.read(self.at(first, i), self.dtype, 1, lanes, lanes) for i in range(lanes)]
            )
            # Backwards, so that the last row ends up with its own values and not with those of a spare lane.
            for row, vector in reversed(
                list(zip(self.indices(corner[0], lanes, queries), rows, strict=True))
            ):
                code.write(vector, self.at(out, row, left), out.dtype, out.strides[1], length)

        code.nest([self.parts(queries, lanes), self.parts(columns, lanes)], square)

    def _columns(self, index: Index, columns: Index) -> Range:
        if isinstance(columns, int):
            return self.part(index, self.lanes, columns)
        return self.part(index, self.lanes, 0, end=columns)

    # Arithmetic

    def tile(self, a: Matrix, rows: list[Index], terms: Index, b: Callable[[Index], Vector]) -> list[Expr]:
        """These rows of `a @ b`."""
        code = self.code
        starts = [a._replace(start=self.at(a, row)) for row in rows]

        def step(term: Index, totals: list[str]) -> list[str]:
            vector = b(term).expr
            factors = [code.read(self.at(start, 0, term), a.dtype).expr for start in starts]
            pairs = zip(factors, self.vectors(totals), strict=True)
            return [code.evaluate(fma(vector, factor, total)).name for factor, total in pairs]

        return self.vectors(code.loop(0, terms, step, [self.zero.typed] * len(rows)))

    def vectors(self, names: Sequence[str]) -> list[Expr]:
        return [self.zero._replace(name=name).expr for name in names]

    def add_product(
        self, sheet: Matrix, size: int, factor: Expr | None, a: Matrix, b: Matrix, terms: Index
    ) -> None:
        """`sheet = sheet * factor + a @ b`, or only the product. It has `size` rows. `b` is a sheet too."""
        height = self.height_for(size)

        def add(tile: Index, _: list[str]) -> None:
            rows = self.indices(tile, height, size)
            for i, total in enumerate(self.tile(a, rows, terms, lambda term: self.row(b, term))):
                row = self.code.linear([(tile, height)], i)  # a sheet has room for whole tiles
                value = total if factor is None else fma(self.row(sheet, row).expr, factor, total)
                self.set_row(sheet, row, value)

        self.code.loop(0, self.parts(size, height), add)

    def compute_scores(self, queries: Range, keys: Range) -> Expr:
        """Fill `scores`, scaled and masked. Returns the largest of each query, apart from NaN."""
        code, k = self.code, self.matrix("k", keys.first)
        mask = self._mask(queries, keys)
        hide, height = self.causal_mask(queries, keys), self.height_for(keys.length)

        def add(tile: Index, peaks: list[str]) -> list[str]:
            rows = self.indices(tile, height, keys.length)
            (peak,) = self.vectors(peaks)
            sums = self.tile(k, rows, self.spec.key_size, lambda term: self.row(self.q, term))
            for row, total in zip(rows, sums, strict=True):
                score = hide(row, total * self.scale, -INF)
                if mask and self.accesses["mask"].dtype is torch.bool:
                    score = where(self.row(mask, row).expr.ne(0), -INF, score)
                elif mask:
                    score += self.row(mask, row).expr
                score = code.evaluate(score).expr
                self.set_row(self.scores, row, score)
                peak = where(score > peak, score, peak)
            return [code.evaluate(peak).name]

        tiles = self.parts(keys.length, height)
        return self.vectors(code.loop(0, tiles, add, [self.filled(-INF).typed]))[0]

    def causal_mask(self, queries: Range, keys: Range) -> Callable[[Index, Expr, float], Expr]:
        """A function of a key in the block, its row, and what to put where a query comes before that key."""
        if not self.spec.is_causal:
            return lambda key, row, fill: row
        code, dtype = self.code, self.dtype
        # Counted from the first key, so that the positions near a key are exact as floats.
        first = code.from_index(code.linear([(keys.first, -1)], queries.first)).expr.to(dtype)
        positions = code.evaluate(code.counting(0, 1, self.width).expr.to(dtype) + first).expr
        return lambda key, row, fill: where(positions < code.from_index(key).expr.to(dtype), fill, row)

    def _mask(self, queries: Range, keys: Range) -> Matrix | None:
        """With a row for each key."""
        if "mask" not in self.accesses:
            return None
        mask = self.matrix("mask", queries.first, keys.first)
        if same(mask.strides[0], 0):
            return mask.transposed()
        sheet = self.sheet(KEY_BLOCK)
        self.load_sheet(sheet, mask, queries.length, keys.length)
        return sheet

    def keys_that_torch_reads(self, queries: Range) -> Index:
        """Under a causal mask."""
        blocks = self.parts(self.code.linear([(queries.first, 1)], 1), TORCH_KEY_BLOCK)
        return self.code.smaller(self.code.linear([(blocks, TORCH_KEY_BLOCK)]), self.spec.keys)
