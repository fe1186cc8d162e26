"""What the emitters of convolutions share: padded loads, sums in registers, and the epilogue."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...ir.expressions import Expr, constant, fma
from ..contract_emitter import READ_INTO_L1
from ..contract_plan import Epilogue, count_parts
from ..contract_stores import apply_epilogue, epilogue_parameters
from ..target import LINE
from ..text import Index
from ..vectors import FAILED, Access, Kernel, Vector
from .plan import ITEM, Geometry, Method

FLOAT = torch.float32
Position = tuple[int, int, int, int]  # image, channel, row and column


class ConvolutionSpec(NamedTuple):
    method: Method
    images: int
    out: Access
    x: Access
    filters: Access | None
    workspace: int | None  # its number as an operand
    epilogue: Epilogue
    operands: int
    sizes: int
    workers: int  # 0 if one thread runs it
    declines: bool


class TiledKernel(Kernel):
    """Hides from LLVM how an address depends on the loops, so each is one register and a displacement.

    Its strength reduction would search the combinations of a tile's many addresses in a deep nest of loops,
    which can take longer than all the rest of the compilation.
    """

    def moved(self, pointer: str, offset: Index, kind: str) -> str:
        return pointer if offset == 0 else self.pure(f"freeze ptr {self.at(pointer, offset, kind)}")


def pitch(workspace: int) -> int:
    """From one worker's workspace to the next."""
    return count_parts(workspace * ITEM, LINE) * LINE // ITEM


class Emitter:
    # Additions in a row before a sum starts afresh. Eager's are about this long: with 256, the error was
    # up to twice as large as its own.
    max_chain = 144

    def __init__(self, kernel: ConvolutionSpec, code: Kernel, geometry: Geometry, lanes: int) -> None:
        self.kernel, self.code, self.geometry, self.lanes = kernel, code, geometry, lanes
        self.zero = self.filled(0, lanes)
        self.parameters = epilogue_parameters(code, kernel.epilogue)

    # Work

    def own_workspace(self) -> str:
        """A thread's tasks are a range, so no other thread has the same first task."""
        if self.kernel.workspace is None:
            return "null"
        start = self.code.pointers[self.kernel.workspace]
        return (
            self.at(start, ("%begin", pitch(self.kernel.method.workspace))) if self.kernel.workers else start
        )

    def share(self, items: Index) -> tuple[Index, Index]:
        code, workers = self.code, self.kernel.workers
        if not workers:
            return 0, code.integer(items)
        first, end = (self.divide(code.product([items, task]), workers) for task in ("%begin", "%end"))
        return first, end

    def each_band(self, bands: Index, parts: int, body: Callable[[Index, Index, Index], None]) -> None:
        """Call `body(band, first, end)` with this thread's range of each band's parts."""
        code = self.code
        first, end = self.share(code.product([bands, parts]))

        def band(number: Index, _: list[str]) -> None:
            low, high = (code.linear([(number, -parts)], item) for item in (first, end))
            body(
                number,
                *((code.larger(low, 0), code.smaller(high, parts)) if self.kernel.workers else (0, parts)),
            )

        with code.when(code.test("slt", first, end)):
            code.loop(self.divide(first, parts), self.divide(code.linear([(end, 1)], parts - 1), parts), band)

    def divide(self, number: Index, by: int) -> Index:
        return number // by if isinstance(number, int) else self.code.pure(f"udiv i64 {number}, {by}")

    def repeat(self, count: Index, body: Callable[[Index], None]) -> None:
        self.code.loop(0, count, lambda index, _: body(index))

    def moved_back(self, number: Index, size: int, length: int) -> Index:
        """Where a piece starts. A last one that would stick out moves back."""
        start = self.code.linear([(number, size)])
        return self.code.smaller(start, max(length - size, 0)) if length % size else start

    # Memory

    def at(self, pointer: str, *terms: tuple[Index, int]) -> str:
        return self.code.address(
            Access(0, FLOAT, tuple(step for _, step in terms)), [i for i, _ in terms], pointer
        )

    def filled(self, value: float, lanes: int) -> Vector:
        """A literal, which instruction selection sees in every block."""
        number = self.code.evaluate(constant(value, FLOAT)).name.strip("<>")
        return Vector(f"<{', '.join([number] * lanes)}>" if value else "zeroinitializer", FLOAT, lanes)

    def load(self, pointer: str, *terms: tuple[Index, int]) -> Vector:
        return self.code.read(self.at(pointer, *terms), FLOAT, 1, self.lanes, self.lanes)

    def save(self, vector: Vector, pointer: str, *terms: tuple[Index, int]) -> None:
        self.code.write(vector, self.at(pointer, *terms), FLOAT, 1, vector.lanes)

    def prefetch(self, pointer: str) -> None:
        self.code.call("void", "llvm.prefetch.p0", ("ptr", pointer), *READ_INTO_L1)

    def row_width(self, row: Index) -> Index:
        """How many elements a row of the input has: none, if it is padding."""
        height, width = self.geometry.source
        if isinstance(row, int):
            return width if 0 <= row < height else 0
        return self.code.select(self.code.test("ult", row, height), width, 0)

    def padded(self, row: str, width: Index, first: Index, fill: Vector) -> Vector:
        """Elements of a row from column `first`, with `fill` outside it. It touches nothing outside."""
        code, lanes = self.code, fill.lanes
        start, limit = (code.from_index(index).expr.to(torch.int32) for index in (first, width))
        offsets = Vector(f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>", torch.int32, lanes)
        columns, end = code.evaluate(start + offsets.expr), code.widen(code.evaluate(limit), lanes)
        inside = f"<{lanes} x i1>", code.pure(f"icmp ult {columns}, {end.name}")
        name, source = f"llvm.masked.load.v{lanes}f32.p0", ("ptr", self.at(row, (first, 1)))
        return fill._replace(name=code.call(fill.type, name, source, inside, fill.typed))

    def taps(
        self,
        row: str,
        width: Index,
        left: Index,
        columns: Sequence[Index],
        fill: float,
        lanes: int,
        used: int,
    ) -> list[Vector]:
        """What these columns of the window see in a row of the input, for `used` outputs from `left`."""
        code, across, vectors = self.code, self.geometry.across, []
        start, span = code.linear([(left, across.stride)], -across.padding), lanes * across.stride
        wide, first = None, 0
        for column in columns:
            shift = code.product([column, across.dilation])
            if not isinstance(shift, int):
                loaded = self.padded(row, width, code.linear([(shift, 1)], start), self.filled(fill, span))
                vectors.append(self.pick(loaded, across.stride, 0))
                continue
            # Neighbours share a load as far as it reaches: a shuffle is cheaper than an unaligned load.
            if wide is None or shift - first + (used - 1) * across.stride >= span:
                first = shift - shift % across.stride
                wide = self.padded(row, width, code.linear([(first, 1)], start), self.filled(fill, span))
            vectors.append(self.pick(wide, across.stride, shift - first))
        return vectors

    def pick(self, wide: Vector, step: int, phase: int) -> Vector:
        """Every step-th lane from `phase`. Those that would lie beyond the end are of no use."""
        lanes = [(phase + i) % wide.lanes for i in range(0, wide.lanes, step)]
        return wide if (step, phase) == (1, 0) else self.code.shuffle(wide, None, lanes)

    # Sums

    def loop(
        self,
        first: Index,
        end: Index,
        step: Callable[[Index, list[Vector]], list[Vector]],
        sums: list[Vector],
    ) -> list[Vector]:
        def body(index: Index, names: list[str]) -> list[str]:
            return [total.name for total in step(index, [sums[0]._replace(name=name) for name in names])]

        names = self.code.loop(first, end, body, [total.typed for total in sums])
        return [sums[0]._replace(name=name) for name in names]

    def accumulate(
        self, steps: int, terms: int, step: Callable[[Index, list[Vector]], list[Vector]], count: int
    ) -> list[Vector]:
        """`count` sums, to which each step adds `terms` terms. A long one starts afresh now and then."""
        code, zeros = self.code, [self.zero] * count
        chains = count_parts(steps, max(1, self.max_chain // terms))
        if chains == 1:
            return self.loop(0, steps, step, zeros)
        length = count_parts(steps, chains)

        def chain(number: Index, sums: list[Vector]) -> list[Vector]:
            first = code.linear([(number, length)])
            parts = self.loop(first, code.smaller(code.linear([(first, 1)], length), steps), step, zeros)
            return [code.evaluate(total.expr + part.expr) for total, part in zip(sums, parts, strict=True)]

        return self.loop(0, count_parts(steps, length), chain, zeros)

    def outer_product(
        self, numbers: Sequence[str], vectors: Sequence[Vector], sums: list[Vector]
    ) -> list[Vector]:
        """Add each of the numbers at these addresses times each vector. `sums` has a row for each number."""
        code = self.code
        results: list[Vector] = []
        for pointer in numbers:
            number = code.read(pointer, FLOAT).expr
            for vector in vectors:
                results.append(code.evaluate(fma(number, vector.expr, sums[len(results)].expr)))
        return results

    def evaluate(self, exprs: Sequence[Expr]) -> list[Vector]:
        return [self.code.evaluate(expr) for expr in exprs]

    # Results

    def check_weights(self, sums: Sequence[Vector]) -> None:
        """Takes one sum of each filter. A weight that is not finite spoils them all, also at the padding."""
        if self.kernel.declines:
            code, total = self.code, functools.reduce(operator.add, [vector.expr for vector in sums])
            with code.when(code.any_lane(code.evaluate((total - total).is_nan())), rarely=True):
                code.store("i64", 1, "%context", FAILED)

    def finish(
        self, totals: dict[Position, Vector], corner: Sequence[Index], count: Index, dim: int = 3
    ) -> None:
        """Store vectors that lie along `dim`, through the epilogue. The keys are positions from `corner`."""
        code, out, loaded = self.code, self.kernel.out, {}
        start = functools.cache(lambda access: code.address(access, corner))

        def address(access: Access, position: Position) -> str:
            return code.address(access, position, start(access))

        for position, total in totals.items():

            def read(access: Access, position: Position = position, lanes: int = total.lanes) -> Vector:
                pointer, stride = address(access, position), access.strides[dim]
                if (pointer, stride) not in loaded:
                    loaded[pointer, stride] = code.read(pointer, access.dtype, stride, count, lanes)
                return loaded[pointer, stride]

            result = apply_epilogue(code, self.kernel.epilogue, self.parameters, total, read)
            code.write(result, address(out, position), out.dtype, out.strides[dim], count)
