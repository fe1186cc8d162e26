"""Writes the loops of a `Fourier` statement's kernel.

Every lane of a vector runs a transform of its own, so butterflies need no shuffles. If lanes run along the
batch, that is all. Otherwise one row is read as a matrix, as in the four-step algorithm: transform its
columns, multiply by twiddle factors, transpose, and transform the columns again. All that stays on the stack.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from ....core.sizes import same
from ..ir.complex_numbers import Complex
from ..ir.expressions import INF, Expr, in_order
from . import butterflies
from .contract_emitter import READ_INTO_L2
from .fourier_plan import GRID, ROOTS, UNTANGLE, FourierSpec, Signal
from .text import Code, Index
from .vectors import FAILED, Kernel, Vector, stored_type

Reader = Callable[[Index], Complex]
Writer = Callable[[Index, Complex], None]
TileCopy = Callable[[list[str], list[str]], None]  # takes where its rows start, and its columns


class _Array(NamedTuple):
    """Complex numbers in memory. Positions are `step` elements apart, and lanes `lane_step`.

    Lanes that are two apart are read with both parts at once, if those are interleaved.
    """

    real: str
    imag: str
    step: int
    lane_step: int = 1
    is_interleaved: bool = False


def _swapped(z: Complex) -> Complex:
    return Complex(z.imag, z.real)


class FourierEmitter:
    def __init__(self, kernel: FourierSpec) -> None:
        self.kernel, self.length, self.lanes = kernel, kernel.length, kernel.plan.lanes
        self.dtype = kernel.source.real.dtype
        self.code = Kernel(operands=5, parameters=1, sizes=kernel.sizes)
        self.values: dict[Expr, Vector] = {}

    def run(self) -> Code:
        self.code.tasks(task_counts(self.kernel), self._task, self.kernel.parallel)
        return self.code.finish()

    def _task(self, indices: list[Index]) -> None:
        code, kernel, vector = self.code, self.kernel, self.kernel.plan.vector
        count: Index = 1  # of the transforms that this task computes
        if vector is not None:
            indices[vector], count = self._block(indices[vector], kernel.batch[vector])
        source, result = (self._operand(signal, indices) for signal in (kernel.source, kernel.result))
        if kernel.source.is_transposed:
            source = self._transposed_in(source, kernel.length + (kernel.is_real and kernel.inverse), count)
        length = kernel.length + (kernel.is_real and not kernel.inverse)
        target, result = result, self._staging(result, length) if kernel.result.is_transposed else result
        scale = code.parameter(0, self.dtype).expr if kernel.is_scaled else None
        spectrum = (
            self._stack(self.length + 1, 1 if vector is None else self.lanes) if kernel.is_real else None
        )
        if spectrum is None:
            self._transform(source, result, count, scale)
        elif kernel.inverse:
            self._tangle(source, spectrum, count)
            self._transform(spectrum, result, count, scale)
        else:
            self._transform(source, spectrum, count, None)
            self._untangle(spectrum, result, count, scale)
        if kernel.result.is_transposed:
            self._transpose_out(target, result, length, count)
        total = self._read(result, 0, count)
        is_finite = (abs(total.real) < INF) & (abs(total.imag) < INF)
        with code.when(code.any_lane(self._emit(~is_finite)), rarely=True):
            code.store("i64", 1, "%context", FAILED)

    # Memory

    def _emit(self, root: Expr) -> Vector:
        """As `Kernel.evaluate`, but what the results of a butterfly have in common is emitted once."""
        for expr in in_order([root]) if root not in self.values else ():
            if expr not in self.values:
                args = [self.values[arg] for arg in expr.args]
                self.values[expr] = self.code.operation(expr.op, expr.dtype, args, expr.detail)
        return self.values[root]

    def _at(self, pointer: str, offset: Index) -> str:
        return self.code.at(pointer, offset, stored_type(self.dtype))

    def _operand(self, signal: Signal, indices: list[Index]) -> _Array:
        real, imag = (self.code.address(access, [*indices, 0]) for access in (signal.real, signal.imag))
        strides, vector = signal.real.strides, self.kernel.plan.vector
        return _Array(
            real, imag, strides[-1], strides[-1 if vector is None else vector], signal.is_interleaved
        )

    def _stack(self, positions: int, step: int) -> _Array:
        size = self._padded(positions * step)
        start = self.code.stack(f"[{2 * size} x {stored_type(self.dtype)}]")
        return _Array(start, self._at(start, size), step)

    def _padded(self, size: int) -> int:
        return size + -size % self.lanes

    def _table(self, row: int, lane_step: int) -> _Array:
        real, imag = (self._at(self.code.pointers[4], (2 * row + part) * self.length) for part in (0, 1))
        return _Array(real, imag, 1, lane_step)

    def _moved(self, array: _Array, start: Index, step: int = 1) -> _Array:
        """`array[start::step]`"""
        offset = self.code.linear([(start, array.step)])
        real, imag = self._at(array.real, offset), self._at(array.imag, offset)
        return array._replace(real=real, imag=imag, step=array.step * step)

    def _read(self, array: _Array, position: Index, count: Index) -> Complex:
        code, (real, imag, _, lane_step, is_interleaved) = self.code, self._moved(array, position)
        if is_interleaved and same(lane_step, 2):
            both = code.read(real, self.dtype, 1, code.linear([(count, 2)]), 2 * self.lanes)
            parts = [code.shuffle(both, None, range(part, 2 * self.lanes, 2)) for part in (0, 1)]
        else:
            parts = [code.read(part, self.dtype, lane_step, count, self.lanes) for part in (real, imag)]
        return Complex(parts[0].expr, parts[1].expr)

    def _write(self, array: _Array, position: Index, z: Complex, count: Index) -> None:
        code, array = self.code, self._moved(array, position)
        real, imag = (code.widen(self._emit(part), self.lanes) for part in (z.real, z.imag))
        if array.is_interleaved and same(array.lane_step, 2):
            code.write_pairs(real, imag, array.real, self.dtype, count)
        else:
            code.write(real, array.real, self.dtype, array.lane_step, count)
            code.write(imag, array.imag, self.dtype, array.lane_step, count)

    def _block(self, number: Index, size: int) -> tuple[Index, Index]:
        """Where a vector starts, and its count of lanes. If it can, a last one overlaps the one before."""
        code = self.code
        start = code.linear([(number, self.lanes)])
        if type(size) is not int:
            return start, code.smaller(code.linear([(start, -1)], size), self.lanes)
        if size % self.lanes:
            start = code.smaller(start, max(size - self.lanes, 0))
        return start, min(size, self.lanes)

    def _each_block(self, size: int, body: Callable[[Index, Index], None]) -> None:
        self.code.loop(0, -(-size // self.lanes), lambda number, _: body(*self._block(number, size)))

    # Short rows, which lanes take one each. They are transposed on their way to the stack and back.

    def _staging(self, rows: _Array, length: int) -> _Array:
        if not rows.is_interleaved:
            return self._stack(length, self.lanes)
        start = self._stack(length, self.lanes).real
        return _Array(start, self._at(start, self.lanes), 2 * self.lanes)

    def _each_tile(self, rows: _Array, staged: _Array, length: int, count: Index, copy: TileCopy) -> None:
        """Lanes beyond the count get the last row."""
        code, last = self.code, self.code.linear([(count, 1)], -1)
        offsets = [code.linear([(code.smaller(lane, last), rows.lane_step)]) for lane in range(self.lanes)]

        def tile(row: str, stack: str, start: Index, width: Index) -> None:
            corner, first = self._at(row, start), self._at(stack, code.linear([(start, self.lanes)]))
            columns = [self._at(first, column * self.lanes) for column in range(int(width))]
            # Tiles run down the rows, which the processor's own prefetcher cannot follow.
            following = self._at(corner, code.linear([(self.lanes, rows.lane_step)]))
            for offset in offsets:
                code.call("void", "llvm.prefetch.p0", ("ptr", self._at(following, offset)), *READ_INTO_L2)
            copy([self._at(corner, offset) for offset in offsets], columns)

        parts = [(rows.real, staged.real), (rows.imag, staged.imag)]
        for row, stack in parts[:1] if rows.is_interleaved else parts:
            self._each_block(length * (1 + rows.is_interleaved), functools.partial(tile, row, stack))

    def _transposed_in(self, rows: _Array, length: int, count: Index) -> _Array:
        code, lanes, staged = self.code, self.lanes, self._staging(rows, length)

        def copy(starts: list[str], columns: list[str]) -> None:
            vectors = code.transpose(
                [code.read(start, self.dtype, 1, len(columns), lanes) for start in starts]
            )
            for vector, column in zip(vectors, columns, strict=False):
                code.write(vector, column, self.dtype, 1, lanes)

        self._each_tile(rows, staged, length, count, copy)
        return staged

    def _transpose_out(self, rows: _Array, staged: _Array, length: int, count: Index) -> None:
        code, lanes = self.code, self.lanes

        def copy(starts: list[str], columns: list[str]) -> None:
            vectors = [code.read(column, self.dtype, 1, count, lanes) for column in columns]
            vectors = code.transpose(vectors + vectors[:1] * (lanes - len(vectors)))
            stores = list(zip(vectors, starts, strict=True))
            # Backwards where lanes may share the last row, so that its own lane is stored last.
            for vector, start in stores[:count] if isinstance(count, int) else stores[::-1]:
                code.write(vector, start, self.dtype, 1, len(columns))

        self._each_tile(rows, staged, length, count, copy)

    # Complex transforms

    def _transform(self, source: _Array, result: _Array, count: Index, scale: Expr | None) -> None:
        """The inverse transform is the forward one, with the two parts swapped at both ends."""
        inverse = self.kernel.inverse

        def read(array: _Array, count: Index, position: Index) -> Complex:
            z = self._read(array, position, count)
            return _swapped(z) if inverse else z

        def write(array: _Array, count: Index, position: Index, z: Complex) -> None:
            z = z if scale is None else z.scaled(scale)
            self._write(array, position, _swapped(z) if inverse else z, count)

        if self.kernel.plan.vector is not None:
            reader, writer = functools.partial(read, source, count), functools.partial(write, result, count)
            return self._passes(self.length, reader, writer)
        rows, columns = self.kernel.plan.rows, self.length // self.kernel.plan.rows
        matrix = self._stack(rows * self._padded(columns), 1)
        transposed = self._stack(self._padded(columns), self.lanes)

        def first_step(column: Index, count: Index) -> None:
            grid = self._moved(self._table(GRID, 1), column, columns)
            target = self._moved(matrix, column, self._padded(columns))

            def twiddle(row: Index, z: Complex) -> None:
                self._write(target, row, butterflies.rotated(z, self._read(grid, row, count)), count)

            self._passes(rows, functools.partial(read, self._moved(source, column, columns), count), twiddle)

        def second_step(row: Index, count: Index) -> None:
            self._transpose(self._moved(matrix, self.code.linear([(row, self._padded(columns))])), transposed)
            reader = functools.partial(self._read, transposed, count=self.lanes)
            self._passes(columns, reader, functools.partial(write, self._moved(result, row, rows), count))

        self._each_block(columns, first_step)
        self._each_block(rows, second_step)

    def _transpose(self, source: _Array, target: _Array) -> None:
        """Copy the next rows of the matrix, so that each lies in one lane of the target."""
        code, lanes, rows = self.code, self.lanes, self.kernel.plan.rows
        width = self._padded(self.length // rows)

        def tile(indices: list[Index], _: list[str]) -> None:
            part, block = indices
            corner = self._at(source.real, code.linear([(part, rows * width), (block, lanes)]))
            start = self._at(target.real, code.linear([(part, width * lanes), (block, lanes * lanes)]))
            vectors = [
                code.read(self._at(corner, row * width), self.dtype, 1, lanes, lanes)
                for row in range(min(rows, lanes))
            ]
            columns = code.transpose(vectors + vectors[:1] * (lanes - len(vectors)))
            for column, vector in enumerate(columns[: self.length // rows]):
                code.write(vector, self._at(start, column * lanes), self.dtype, 1, lanes)

        code.nest([2, width // lanes], tile)

    def _passes(self, length: int, first: Reader, last: Writer) -> None:
        """Stockham's algorithm, which leaves the results in order."""
        *radices, final = butterflies.radices(length, self.kernel.max_radix)
        buffers = [self._stack(length, self.lanes) for _ in radices[:2]]
        read, done = first, 1
        for number, radix in enumerate(radices):
            buffer = buffers[number % 2]
            self._pass(length, radix, done, read, functools.partial(self._write, buffer, count=self.lanes))
            read, done = functools.partial(self._read, buffer, count=self.lanes), done * radix
        self._pass(length, final, done, read, last)

    def _pass(self, length: int, radix: int, done: int, read: Reader, write: Writer) -> None:
        """Combine each `radix` transforms of `done` elements into one."""
        code, roots = self.code, self._table(ROOTS, 0)

        def butterfly(indices: list[Index], _: list[str]) -> None:
            group, k = indices
            start, end = (code.linear([(group, size), (k, 1)]) for size in (done, done * radix))
            xs = [read(code.linear([(i, length // radix)], start)) for i in range(radix)]
            for i in range(1, radix if done > 1 else 0):
                root = self._read(roots, code.linear([(k, i * self.length // (done * radix))]), 1)
                xs[i] = butterflies.rotated(xs[i], root)
            for i, z in enumerate(butterflies.butterfly(xs)):
                write(code.linear([(i, done)], end), z)

        code.nest([length // (done * radix), done], butterfly)

    # Real transforms. The even and odd samples are transformed together, as the parts of a complex signal.

    def _tangle(self, source: _Array, spectrum: _Array, count: Index) -> None:
        self._mix_with_mirror(source, spectrum, count, None)
        first, last = (self._read(source, k, count).real for k in (0, self.length))
        self._write(spectrum, 0, Complex(first + last, first - last), count)

    def _untangle(self, spectrum: _Array, result: _Array, count: Index, scale: Expr | None) -> None:
        first = self._read(spectrum, 0, count)
        self._write(spectrum, self.length, first, count)
        self._mix_with_mirror(spectrum, result, count, first.real.like(0.5) if scale is None else scale * 0.5)
        for k, real in ((0, first.real + first.imag), (self.length, first.real - first.imag)):
            self._write(result, k, Complex(real if scale is None else real * scale, real.like(0)), count)

    def _mix_with_mirror(self, source: _Array, target: _Array, count: Index, scale: Expr | None) -> None:
        """Compute element k of the target from elements k and `length - k` of the source."""
        code, along_row = self.code, self.kernel.plan.vector is None
        factors = self._table(UNTANGLE, int(along_row))

        def backwards(part: Expr, count: int) -> Expr:
            order = [*reversed(range(count)), *range(count, self.lanes)]
            return code.shuffle(code.widen(self._emit(part), self.lanes), None, order).expr

        def mix(k: Index, count: Index) -> None:
            span = int(count) if along_row else 1
            mirror = self._read(source, code.linear([(k, -1)], self.length + 1 - span), count)
            if along_row:
                mirror = mirror.map(functools.partial(backwards, count=span))
            a, b = self._read(source, k, count), mirror.conj()
            z = a + b + butterflies.rotated(a - b, self._read(factors, k, count))
            self._write(target, k, z if scale is None else z.scaled(scale), count)

        if along_row:
            self._each_block(self.length, mix)
        else:
            code.loop(0, self.length, lambda k, _: mix(k, count))


def task_counts(kernel: FourierSpec) -> list[int]:
    vector, _, lanes = kernel.plan
    return [(size + (lanes - 1)) // lanes if dim == vector else size for dim, size in enumerate(kernel.batch)]
