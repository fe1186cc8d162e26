"""What a kernel computes for one element.

Half-precision data is computed as float32, so an expression's dtype is never a half type.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ....core.sizes import Size, same
from .views import Buffer, Nowhere, View, printed

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)
INF = float("inf")

# The buffer whose element i is i. Indices and `arange` are views of it, and so move as loads do.
COUNTING = Buffer(torch.int64, 1 << 63, Nowhere())


def working(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def _binary(op: str, swap: bool = False, compares: bool = False) -> Callable[..., Expr]:
    def method(self: Expr, other: Any) -> Expr:
        operands = (self.like(other), self) if swap else (self, self.like(other))
        return Expr(op, torch.bool if compares else self.dtype, operands)

    return method


class Emitted(NamedTuple):
    """A vector that code generation has already computed."""

    name: str
    lanes: int


class Table(NamedTuple):
    """Floats that a "lookup" picks from. Only code generation makes one."""

    entries: tuple[float, ...]


# What an operation needs besides its arguments. The operation says which it is:
#   load: View      constant: float or int      round_to: a half dtype      vector: Emitted
#   function, libm, libm_if: the function's name      lookup: Table
Detail = View | float | torch.dtype | Emitted | str | Table | None


class Expr:
    """`op` applied to `args`. A "load" with an argument reads that many elements further on."""

    __slots__ = ("args", "detail", "dtype", "op")

    def __init__(
        self, op: str, dtype: torch.dtype, args: tuple[Expr, ...] = (), detail: Detail = None
    ) -> None:
        self.op, self.dtype, self.args, self.detail = op, dtype, args, detail

    def __repr__(self) -> str:
        return printed(self)

    @property
    def view(self) -> View:
        """What a load reads."""
        assert type(self.detail) is View
        return self.detail

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_size(self) -> bool:
        """Whether it is the load that `constant` makes of a `Size`."""
        if self.op != "load" or self.view.buffer is not COUNTING:
            return False
        return type(self.view.offset) is Size and all(same(stride, 0) for stride in self.view.strides)

    def like(self, value: Any) -> Expr:
        return value.to(self.dtype) if type(value) is Expr else constant(value, self.dtype)

    def to(self, dtype: torch.dtype) -> Expr:
        """Convert as torch does. For a half type that means rounding to it."""
        if dtype in HALVES:
            is_rounded = (self.op == "round_to" and self.detail is dtype) or (
                self.op == "load" and self.view.dtype is dtype
            )
            return self if is_rounded else Expr("round_to", torch.float32, (self.to(torch.float32),), dtype)
        return self if dtype is self.dtype else Expr("convert", dtype, (self,))

    def bits_as(self, dtype: torch.dtype) -> Expr:
        return Expr("bitcast", dtype, (self,))

    def apply(self, op: str, *others: Any, detail: Detail = None) -> Expr:
        return Expr(op, self.dtype, (self, *map(self.like, others)), detail)

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)  # truncates integers
    __mod__ = _binary("rem")  # has the sign of the dividend
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt", compares=True), _binary("lt", swap=True, compares=True)
    __le__, __ge__ = _binary("le", compares=True), _binary("le", swap=True, compares=True)
    eq, ne = _binary("eq", compares=True), _binary("ne", compares=True)

    def __neg__(self) -> Expr:
        return self.apply("neg") if self.is_float else 0 - self

    def __invert__(self) -> Expr:
        return self ^ -1

    def __abs__(self) -> Expr:
        return self.apply("abs") if self.is_float else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value before it runs")

    def is_nan(self) -> Expr:
        return self.ne(self)


def constant(value: Any, dtype: torch.dtype) -> Expr:
    """A number in this dtype. A `Size` is not in the kernel's code, but comes with each launch."""
    if type(value) is Size:
        return load(View(COUNTING, value, (), ())).to(dtype)
    # Zeros bypass `_rounded`, whose cache takes -0.0 for 0.0.
    if dtype in HALVES:
        value = _rounded(float(value), dtype) if value else float(value)
    elif dtype is torch.float32:
        value = float(value) if value == 0 or value != value else _rounded(float(value), dtype)
    elif dtype is torch.float64:
        value = float(value)
    elif dtype is torch.bool:
        value = int(bool(value))
    else:
        half = 1 << (8 * dtype.itemsize - 1)
        value = (int(value) + half) % (2 * half) - half  # wraps to the signed range, as LLVM wants
    return Expr("constant", working(dtype), (), value)


@functools.lru_cache(maxsize=1024)
def _rounded(value: float, dtype: torch.dtype) -> float:
    if dtype is torch.float32 and abs(value) < 3e38:
        return struct.unpack("f", struct.pack("f", value))[0]
    return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()


def load(view: View, offset: Expr | None = None) -> Expr:
    return Expr("load", working(view.dtype), () if offset is None else (offset,), view)


def total(dtype: torch.dtype, position: int | None = None) -> Expr:
    """In a contraction's epilogue, the sum. One that pools gives its position in the window, row by row."""
    return Expr("total", dtype, (), position)


def index(shape: tuple[int, ...], dim: int) -> Expr:
    """Each element's position along one dimension."""
    dim %= len(shape)
    return load(View(COUNTING, 0, shape, tuple(int(i == dim) for i in range(len(shape)))))


def where(condition: Expr, a: Any, b: Any) -> Expr:
    model = a if type(a) is Expr else b
    return Expr("where", model.dtype, (condition, model.like(a), model.like(b)))


def fma(a: Expr, b: Any, c: Any) -> Expr:
    """`a * b + c`, with one rounding where the processor can."""
    return a.apply("fma", b, c) if a.is_float else a * b + c


def at_least(x: Expr, low: Any) -> Expr:
    """A NaN in `x` passes through."""
    return where(x < low, low, x)


def at_most(x: Expr, high: Any) -> Expr:
    return where(x > high, high, x)


def maximum(a: Expr, b: Any) -> Expr:
    """NaN if either is."""
    b = a.like(b)
    return where(b.is_nan(), b, at_least(a, b)) if a.is_float else at_least(a, b)


def minimum(a: Expr, b: Any) -> Expr:
    b = a.like(b)
    return where(b.is_nan(), b, at_most(a, b)) if a.is_float else at_most(a, b)


def in_order(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression under `roots` once, arguments first."""
    done: dict[Expr, None] = {}
    pending = list(roots)[::-1]
    while pending:
        expr = pending[-1]
        waiting = [arg for arg in expr.args if arg not in done]
        if waiting:
            pending += waiting[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def rewrite_loads(order: list[Expr], change: Callable[[Expr], Expr]) -> dict[Expr, Expr]:
    """Copy the expressions in `order` with each load changed. Returns the new one for each old one."""
    new: dict[Expr, Expr] = {}
    for expr in order:
        copy = (
            Expr(expr.op, expr.dtype, tuple([new[arg] for arg in expr.args]), expr.detail)
            if expr.args
            else expr
        )
        new[expr] = change(copy) if expr.op == "load" else copy
    return new
