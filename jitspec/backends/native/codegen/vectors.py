"""Vector code for expressions, loads and stores. A scalar is a vector of one lane."""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ..ir.expressions import Detail, Emitted, Expr, Table, constant, in_order, where, working
from ..ir.functions import DEFINITIONS
from ..ir.views import Buffer
from . import stand_ins
from .tabulated import ENTRIES, TABULATED
from .target import lanes_for
from .text import Code, Function, Index, Typed

MAX_SHUFFLED_STRIDE = 4  # up to here, a few wide loads and a shuffle take fewer instructions than a gather
SHARES = 1024  # tasks for `Kernel.share`: a power of two, and many more than there are threads
# Byte offsets into the context that the machine hands to a kernel. A failed check sets FAILED, and a kernel
# that goes back and forth flips TURN.
SLOTS, OPERANDS, FAILED, TURN = 0, 8, 16, 24

_FLOAT_TYPES = {torch.float16: "half", torch.bfloat16: "i16", torch.float32: "float", torch.float64: "double"}
_DEFINITIONS = DEFINITIONS | TABULATED
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64"}
_INTRINSICS = {
    "abs": "fabs",
    "fma": "fmuladd",
    **{n: n for n in "sqrt floor ceil trunc roundeven copysign".split()},
}
_ON_SIGN_BIT: dict[str, Callable[..., Expr]] = {
    "neg": lambda x: x ^ 0x8000,
    "abs": lambda x: x & 0x7FFF,
    "copysign": lambda x, sign: x & 0x7FFF | sign & 0x8000,
}
_FLOAT_OPS = {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_SIGNED_OPS = {
    "lt": "icmp slt",
    "le": "icmp sle",
    "eq": "icmp eq",
    "ne": "icmp ne",
    "div": "sdiv",
    "rem": "srem",
    "shr": "ashr",
}
_UNSIGNED_OPS = {
    **_SIGNED_OPS,
    "lt": "icmp ult",
    "le": "icmp ule",
    "div": "udiv",
    "rem": "urem",
    "shr": "lshr",
}


class Access(NamedTuple):
    """How a kernel addresses one of its operands."""

    operand: int
    dtype: torch.dtype
    strides: tuple[int, ...]


class KernelSpec(Hashable, Protocol):
    """Everything that a kernel's code depends on. Equal ones share their machine code."""

    def emit(self) -> Code: ...

    def tasks(self) -> int:
        """How many parts threads share it in, or 0 if one thread runs it."""


class Threads(NamedTuple):
    """The kernel has `tasks` parts. Threads share them if `surplus >= 0`, or else one call runs them all."""

    tasks: int
    surplus: int


class Launch(NamedTuple):
    """A kernel, the buffer and offset of each of its operands, and its parameters.

    `sizes` are the values of the kernel's stand-ins. Offsets may be sizes too. If `threads`
    is given, it decides on each call whether threads share the kernel, in the place of `kernel.tasks()`.
    """

    kernel: KernelSpec
    operands: list[tuple[Buffer, int]]
    parameters: list[int]
    sizes: tuple[int, ...] = ()
    threads: Threads | None = None


class Vector(NamedTuple):
    name: str
    dtype: torch.dtype
    lanes: int

    @property
    def type(self) -> str:
        return vector_type(self.dtype, self.lanes)

    @property
    def expr(self) -> Expr:
        return Expr("vector", self.dtype, (), Emitted(self.name, self.lanes))

    @property
    def typed(self) -> Typed:
        return self.type, self.name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def stored_type(dtype: torch.dtype) -> str:
    return _FLOAT_TYPES.get(dtype) or f"i{8 * dtype.itemsize}"


def _lane_type(dtype: torch.dtype) -> str:
    return "i1" if dtype is torch.bool else stored_type(dtype)


def vector_type(dtype: torch.dtype, lanes: int) -> str:
    return f"<{lanes} x {_lane_type(dtype)}>"


def _suffix(scalar: str, lanes: int) -> str:
    return f"v{lanes}{_SUFFIXES.get(scalar, scalar)}"


def _constants(kind: str, values: Sequence[Any]) -> str:
    return f"<{', '.join(f'{kind} {value}' for value in values)}>"


def _literal(number: Detail) -> str:
    return f"0x{struct.pack('>d', number).hex()}"


def _integers(values: Sequence[int], dtype: torch.dtype = torch.int64) -> Vector:
    return Vector(_constants(stored_type(dtype), values), dtype, len(values))


def _signature(arguments: Sequence[Typed]) -> str:
    return ", ".join(["i64 %begin, i64 %end, ptr %context", *map(" ".join, arguments)])


class Kernel(Function):
    """`void kernel(begin, end, context)`, the signature that `torch_parallel_for` calls.

    The context points at the call's slots, and at a (slot, byte offset) pair for each operand, which
    the kernel's parameters follow, and then the slot of each of its sizes. Those are the arrays of the
    machine's `kernel` instruction.
    """

    def __init__(
        self, operands: int, parameters: int = 0, sizes: int = 0, arguments: Sequence[Typed] = ()
    ) -> None:
        """With further `arguments`, it is a subroutine for other kernels to `run`."""
        super().__init__("void", _signature(arguments))
        self._slots, self._table = self.load("ptr", "%context", SLOTS), self.load("ptr", "%context", OPERANDS)
        self.pointers = []
        self._unconverted: dict[tuple[str, torch.dtype], str] = {}  # the half floats that a vector came from
        for operand in range(operands):
            slot, offset = (self.load("i64", self._table, 16 * operand + 8 * part) for part in (0, 1))
            self.pointers.append(self.at(self.load("ptr", self.at(self._slots, slot, "ptr")), offset))
        for number in range(sizes):
            slot = self.load("i64", self._table, 16 * operands + 8 * (parameters + number))
            self.add(f"{stand_ins.name(number)} = load i64, ptr {self.at(self._slots, slot, 'ptr')}")

    def finish(self) -> Code:
        self.add("ret void")
        return super().finish()

    def run(self, subroutine: Code, arguments: Sequence[Typed]) -> None:
        """Its text is a declaration, so the kernels that are compiled together have one copy of it."""
        name = f"@subroutine.{hashlib.sha256(subroutine.text.encode()).hexdigest()}"
        for line in (
            *subroutine.declarations,
            subroutine.text.replace("void @NAME", f"internal void {name}"),
        ):
            self.declare(line)
        self.add(f"call void {name}({_signature(arguments)})")

    def parameter(self, number: int, dtype: torch.dtype) -> Vector:
        address = self.at(self._table, 16 * len(self.pointers) + 8 * number)
        return Vector(self.do(f"load {vector_type(dtype, 1)}, ptr {address}"), dtype, 1)

    def tasks(self, sizes: Sequence[Index], body: Callable[[list[Index]], None], parallel: bool) -> None:
        """Run `body` for each index of `sizes`: for this thread's share of them if `parallel`."""
        if parallel:
            self.loop("%begin", "%end", lambda flat, _: body(self.unravel(flat, sizes)))
        else:
            self.nest(sizes, lambda indices, _: body(indices))

    def share(self, counts: Sequence[Index], weights: Sequence[Index]) -> list[tuple[Index, Index]]:
        """This thread's range of each count, in a kernel of `SHARES` tasks. A range may be empty.

        Only the count with the greatest weight is divided. Unlike `tasks` this takes no division, which a
        size that comes at run time would make slow.
        """
        ranges: list[tuple[Index, Index]] = []
        shift = SHARES.bit_length() - 1
        chosen: Index = 0
        greatest = weights[0]
        for number, weight in enumerate(weights[1:], 1):
            chosen = self.select(self.test("sgt", weight, greatest), number, chosen)
            greatest = self.larger(weight, greatest)
        for number, count in enumerate(counts):
            first, end = (
                self.pure(f"lshr i64 {self.product([count, n])}, {shift}") for n in ("%begin", "%end")
            )
            if len(counts) > 1:
                is_chosen = self.test("eq", chosen, number)
                first, end = self.select(is_chosen, first, 0), self.select(is_chosen, end, count)
            ranges.append((first, end))
        return ranges

    # Lanes

    def shuffle(self, a: Vector, b: Vector | None, lanes: Sequence[int]) -> Vector:
        picks = f"<{len(lanes)} x i32> {_constants('i32', lanes)}"
        return Vector(
            self.pure(f"shufflevector {a}, {b or f'{a.type} poison'}, {picks}"), a.dtype, len(lanes)
        )

    def widen(self, vector: Vector, lanes: int) -> Vector:
        if vector.lanes == lanes:
            return vector
        if vector.dtype is torch.bool:  # LLVM spreads a flag with a branch, which it cannot hoist from a loop
            return self.evaluate(self.widen(self.evaluate(vector.expr.to(torch.int32)), lanes).expr.ne(0))
        return self.shuffle(vector, None, [0] * lanes)

    def scalar(self, vector: Vector, lane: int = 0) -> str:
        return self.pure(f"extractelement {vector}, i32 {lane}")

    def from_index(self, index: Index) -> Vector:
        inserted = self.pure(f"insertelement <1 x i64> poison, i64 {self.integer(index)}, i32 0")
        return Vector(inserted, torch.int64, 1)

    def counting(self, start: Index, step: Index, lanes: int) -> Vector:
        first = self.from_index(start).expr
        if type(step) is int:
            return self.evaluate(first + _integers([lane * step for lane in range(lanes)]).expr)
        return self.evaluate(first + _integers(range(lanes)).expr * self.from_index(step).expr)

    def first_lanes(self, count: Index, lanes: int) -> Vector:
        """A mask. The count may be negative, or more than `lanes`, if it fits in 32 bits."""
        return self._below(range(lanes), count)

    def _below(self, numbers: Sequence[int], limit: Index) -> Vector:
        if type(limit) is int:
            return Vector(_constants("i1", [int(n < limit) for n in numbers]), torch.bool, len(numbers))
        return self.evaluate(
            _integers(numbers, torch.int32).expr < self.from_index(limit).expr.to(torch.int32)
        )

    def transpose(self, rows: list[Vector]) -> list[Vector]:
        """Swap off-diagonal blocks of halving size. There are as many rows as lanes."""
        size, rows = len(rows), list(rows)
        for block in (size >> level for level in range(1, size.bit_length())):
            for upper in (row for row in range(size) if not row & block):
                a, b = rows[upper], rows[upper + block]
                rows[upper] = self.shuffle(a, b, [size + i - block if i & block else i for i in range(size)])
                rows[upper + block] = self.shuffle(
                    a, b, [size + i if i & block else i + block for i in range(size)]
                )
        return rows

    # Expressions

    def evaluate(self, root: Expr) -> Vector:
        values: dict[Expr, Vector] = {}
        for expr in in_order([root]):
            values[expr] = self.operation(
                expr.op, expr.dtype, [values[arg] for arg in expr.args], expr.detail
            )
        return values[root]

    def operation(self, op: str, dtype: torch.dtype, args: list[Vector], detail: Detail = None) -> Vector:
        if isinstance(detail, Emitted):
            return Vector(detail.name, dtype, detail.lanes)
        if op == "constant":
            literal = _literal(detail) if dtype.is_floating_point else detail
            return Vector(_constants(_lane_type(dtype), [literal]), dtype, 1)
        if op == "function":
            lanes, definition = max(arg.lanes for arg in args), _DEFINITIONS[str(detail)]
            return self.evaluate(definition(*(self.widen(arg, lanes).expr for arg in args)))
        if op == "lookup":
            assert isinstance(detail, Table)
            return self._lookup(detail.entries, args[0])
        if op == "round_to":
            assert isinstance(detail, torch.dtype)
            return self._from_stored(self._to_stored(args[0], detail), detail, args[0].lanes)
        lanes = max(arg.lanes for arg in args)
        if op in _ON_SIGN_BIT and all((arg.name, torch.bfloat16) in self._unconverted for arg in args):
            halves = [Vector(self._unconverted[a.name, torch.bfloat16], torch.int16, a.lanes) for a in args]
            bits = self.evaluate(_ON_SIGN_BIT[op](*(half.expr for half in halves)))
            return self._from_stored(bits.name, torch.bfloat16, lanes)  # and so it needs no rounding
        return Vector(
            self._instruction(op, dtype, [self.widen(arg, lanes) for arg in args], detail), dtype, lanes
        )

    def _instruction(self, op: str, dtype: torch.dtype, args: list[Vector], detail: Detail) -> str:
        x = args[0]
        kind = vector_type(dtype, x.lanes)
        if op == "convert":
            return self._convert(x, dtype)
        if op == "bitcast":
            return self.pure(f"bitcast {x} to {kind}")
        if op == "where":
            return self.pure(f"select {x}, {args[1]}, {args[2]}")
        if op == "neg":
            return self.pure(f"fneg {x}")
        if op == "libm":
            return self._libm(str(detail), args)
        if op == "libm_if":
            return self._libm_if(str(detail), *args)
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{_suffix(stored_type(dtype), x.lanes)}"
            return self.call(kind, name, *((kind, arg.name) for arg in args), pure=True)
        if x.dtype.is_floating_point:
            return self.pure(f"{_FLOAT_OPS.get(op, 'f' + op)} {x}, {args[1].name}")
        instructions = _SIGNED_OPS if x.dtype.is_signed else _UNSIGNED_OPS
        return self.pure(f"{instructions.get(op, op)} {x}, {args[1].name}")

    def _lookup(self, table: Sequence[float], indices: Vector) -> Vector:
        """The entries that the low four bits of the indices pick. See `Target.has_lookups`."""
        lanes = indices.lanes
        if lanes > ENTRIES:
            halves = range(lanes // 2), range(lanes // 2, lanes)
            low, high = (self._lookup(table, self.shuffle(indices, None, half)) for half in halves)
            return self.shuffle(low, high, range(lanes))
        literals = [_literal(constant(entry, torch.float32).detail) for entry in table]
        entries = Vector(_constants("float", literals), torch.float32, ENTRIES)
        padded = self.shuffle(indices, None, [lane % lanes for lane in range(ENTRIES)])
        found = self.call(entries.type, "llvm.x86.avx512.permvar.sf.512", entries.typed, padded.typed)
        return self.shuffle(entries._replace(name=found), None, range(lanes))

    def any_lane(self, flags: Vector) -> str:
        return self.pure(f"icmp ne i{flags.lanes} {self.pure(f'bitcast {flags} to i{flags.lanes}')}, 0")

    def _libm(self, name: str, args: list[Vector]) -> str:
        x = args[0]
        scalar, result = stored_type(x.dtype), "poison"
        symbol = f"{name}f" if x.dtype is torch.float32 else name
        for lane in range(x.lanes):
            arguments = [(scalar, self.scalar(arg, lane)) for arg in args]
            value = self.call(scalar, symbol, *arguments, pure=True)
            result = self.pure(f"insertelement {x.type} {result}, {scalar} {value}, i32 {lane}")
        return result

    def _libm_if(self, name: str, is_rare: Vector, usual: Vector, *args: Vector) -> str:
        """`usual`, except in the rare lanes, which get the C library's result."""

        def fix_up() -> str:  # in a loop, which takes less time to compile than a call for each lane
            dtype, arrays = usual.dtype, [self.stack(arg.type) for arg in args]
            for arg, array in zip(args, arrays, strict=True):
                self.write(arg, array, dtype, 1, arg.lanes)

            def call(lane: Index, _: list[str]) -> None:
                places = [self.at(array, lane, stored_type(dtype)) for array in arrays]
                result = self._libm(name, [self.read(place, dtype) for place in places])
                self.write(Vector(result, dtype, 1), places[0], dtype)

            self.loop(0, usual.lanes, call)
            exact = self.read(arrays[0], dtype, 1, usual.lanes, usual.lanes)
            return self.do(f"select {is_rare}, {exact}, {usual}")

        return self.either(usual.type, usual.name, self.any_lane(is_rare), fix_up)

    def _convert(self, x: Vector, dtype: torch.dtype) -> str:
        if dtype is torch.bool:
            return self.evaluate(x.expr.ne(0)).name
        if x.dtype.is_floating_point and not dtype.is_floating_point:
            # As in torch's C++: through a wider integer, and whatever the processor gives out of range.
            wide = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
            kind = vector_type(wide, x.lanes)
            whole = Vector(self.pure(f"freeze {kind} {self.pure(f'fptosi {x} to {kind}')}"), wide, x.lanes)
            return self.evaluate(whole.expr.to(dtype)).name
        grows = dtype.itemsize > x.dtype.itemsize or x.dtype is torch.bool
        if x.dtype.is_floating_point:
            op = "fpext" if grows else "fptrunc"
        elif dtype.is_floating_point:
            op = "sitofp" if x.dtype.is_signed else "uitofp"
        elif grows:
            op = "sext" if x.dtype.is_signed else "zext"
        else:
            op = "trunc" if dtype.itemsize < x.dtype.itemsize else "bitcast"
        return self.pure(f"{op} {x} to {vector_type(dtype, x.lanes)}")

    # Memory

    def _from_stored(self, name: str, dtype: torch.dtype, lanes: int) -> Vector:
        if dtype is torch.bool:
            return self.evaluate(Vector(name, torch.uint8, lanes).expr.ne(0))
        if dtype is torch.bfloat16:
            wide = Vector(self.pure(f"zext <{lanes} x i16> {name} to <{lanes} x i32>"), torch.int32, lanes)
            converted = self.evaluate((wide.expr << 16).bits_as(torch.float32)).name
        elif dtype is torch.float16:
            converted = self.pure(f"fpext <{lanes} x half> {name} to <{lanes} x float>")
        else:
            return Vector(name, dtype, lanes)
        self._unconverted[converted, dtype] = name
        return Vector(converted, torch.float32, lanes)

    def _to_stored(self, vector: Vector, dtype: torch.dtype) -> str:
        if (vector.name, dtype) in self._unconverted:
            return self._unconverted[vector.name, dtype]
        x = vector.expr.to(working(dtype))
        if dtype is torch.bfloat16:  # round to nearest, ties to even
            bits = x.bits_as(torch.int32)
            x = where(x.is_nan(), 0x7FC0, (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16).to(torch.int16)
        vector = self.evaluate(x.to(torch.uint8) if dtype is torch.bool else x)
        return (
            self.pure(f"fptrunc {vector} to <{vector.lanes} x half>")
            if dtype is torch.float16
            else vector.name
        )

    def address(self, access: Access, indices: Sequence[Index], start: str | None = None) -> str:
        terms = list(zip(indices, access.strides, strict=True))
        pointer, kind = start or self.pointers[access.operand], stored_type(access.dtype)
        moving = self.linear([(index, stride) for index, stride in terms if isinstance(index, str)])
        fixed = self.linear([(index, stride) for index, stride in terms if not isinstance(index, str)])
        return self.at(self.moved(pointer, moving, kind), fixed, kind)

    def moved(self, pointer: str, offset: Index, kind: str) -> str:
        """The part of an address that depends on indices."""
        return self.at(pointer, offset, kind)

    def _lane_pointers(self, pointer: str, scalar: str, offsets: Vector) -> tuple[str, str]:
        return f"<{offsets.lanes} x ptr>", self.pure(f"getelementptr {scalar}, ptr {pointer}, {offsets}")

    def read(
        self,
        pointer: str,
        dtype: torch.dtype,
        stride: Index = 0,
        count: Index = 1,
        lanes: int = 1,
        offsets: Vector | None = None,
    ) -> Vector:
        """Load `count` elements into the first of `lanes` lanes, and clear the rest.

        No other memory is touched. The count is from 1 to `lanes`. With no offsets and a stride of 0, the
        result has one lane.
        """
        stride, count = self.integer(stride), self.integer(count)
        if offsets is None and stride == 0:
            count = lanes = stride = 1
        if offsets is not None or isinstance(stride, str) or abs(stride) > MAX_SHUFFLED_STRIDE:
            steps = self.counting(0, stride, lanes)
            steps = self.evaluate(steps.expr + offsets.expr) if offsets else steps
            name = self._gather(pointer, stored_type(dtype), steps, count)
        else:
            name = self._load_span(pointer, stored_type(dtype), stride, count, lanes)
        return self._from_stored(name, dtype, lanes)

    def _gather(self, pointer: str, scalar: str, offsets: Vector, count: Index) -> str:
        lanes = offsets.lanes
        kind, mask = f"<{lanes} x {scalar}>", self.first_lanes(count, lanes)
        if isinstance(count, str):  # a mask costs a branch for each lane, unless the processor gathers
            repeated = where(mask.expr, offsets.expr, self.shuffle(offsets, None, [0]).expr)
            loaded = self._gather(pointer, scalar, self.evaluate(repeated), lanes)
            return self.pure(f"select {mask}, {kind} {loaded}, {kind} zeroinitializer")
        return self.call(
            kind,
            f"llvm.masked.gather.{_suffix(scalar, lanes)}.v{lanes}p0",
            self._lane_pointers(pointer, scalar, offsets),
            mask.typed,
            (kind, "zeroinitializer"),
        )

    def _load_span(self, pointer: str, scalar: str, stride: int, count: Index, lanes: int) -> str:
        """Load everything from the first element to the last, and pick the elements out."""
        wanted = [lane * stride for lane in range(count if isinstance(count, int) else lanes)]
        low, span = min(wanted), max(wanted) - min(wanted) + 1
        width = max(lanes, lanes_for(span, 1 << 20))
        wide, start = f"<{width} x {scalar}>", self.at(pointer, low, scalar)
        if span == width and isinstance(count, int):
            name = self.do(f"load {wide}, ptr {start}, align 1")
        else:
            # The first lane whose element lies at or beyond each place.
            needs = [-(-abs(low + place) // abs(stride)) if place < span else lanes for place in range(width)]
            name = self.call(
                wide,
                f"llvm.masked.load.{_suffix(scalar, width)}.p0",
                ("ptr", start),
                self._below(needs, count).typed,
                (wide, "zeroinitializer"),
            )
        if stride == 1:
            return name
        picks = _constants("i32", [place - low for place in wanted] + [width] * (lanes - len(wanted)))
        return self.pure(f"shufflevector {wide} {name}, {wide} zeroinitializer, <{lanes} x i32> {picks}")

    def write(
        self, vector: Vector, pointer: str, dtype: torch.dtype, stride: Index = 1, count: Index = 1
    ) -> None:
        """Store the first `count` lanes."""
        scalar, lanes = stored_type(dtype), vector.lanes
        stride, count = self.integer(stride), self.integer(count)
        kind, mask = f"<{lanes} x {scalar}>", self.first_lanes(count, lanes).typed
        stored = self._to_stored(vector, dtype)
        value = kind, stored
        if stride != 1 and count != 1:
            pointers = self._lane_pointers(pointer, scalar, self.counting(0, stride, lanes))
            self.call(
                "void", f"llvm.masked.scatter.{_suffix(scalar, lanes)}.v{lanes}p0", value, pointers, mask
            )
        elif count == lanes:
            self.add(f"store {kind} {stored}, ptr {pointer}, align 1")
        else:
            self.call("void", f"llvm.masked.store.{_suffix(scalar, lanes)}.p0", value, ("ptr", pointer), mask)

    def write_pairs(
        self, first: Vector, second: Vector, pointer: str, dtype: torch.dtype, count: Index
    ) -> None:
        """Store the first `count` lanes of two vectors in turn, as the parts of complex numbers."""
        lanes = first.lanes
        both = self.shuffle(first, second, [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)])
        self.write(both, pointer, dtype, 1, self.linear([(count, 2)]))


def identity(op: str, dtype: torch.dtype) -> float:
    """What a reduction starts from."""
    if op in ("sum", "prod"):
        return int(op == "prod")
    if dtype is torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min
