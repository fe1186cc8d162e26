"""Memory as kernels see it: buffers, and strided views of them.

Any offset, size or stride may be a `Size`. A question about views then gets the answer that is safe for all
values, and adds no condition.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from ....core.ir import Value
from ....core.sizes import divide, exact_quotient, hint, same, surely_at_most, surely_equal
from ....core.tensor_spec import contiguous_strides, extent

if TYPE_CHECKING:
    from .printer import Printable


@dataclasses.dataclass(slots=True)
class InScratch:
    """Private to the call, so fusion may remove it."""


@dataclasses.dataclass(slots=True)
class InTensor:
    """A real tensor, which torch or the caller gets to see."""

    value: Value


@dataclasses.dataclass(slots=True)
class InConstant:
    """A tensor that the program owns."""

    tensor: torch.Tensor


@dataclasses.dataclass(slots=True)
class InFloat:
    """The C double inside a Python float."""

    value: Value


@dataclasses.dataclass(slots=True)
class InBuffer:
    """Part of another buffer, from `offset` elements into it."""

    parent: Buffer
    offset: int


@dataclasses.dataclass(slots=True)
class InSequence:
    """The current row of a scan's tensor, which has `length` rows that each look like `row`."""

    row: Value
    length: Value
    reverse: bool


@dataclasses.dataclass(slots=True)
class InWindow:
    """Moves through another buffer as a loop runs. The loop's `Window` says how."""


@dataclasses.dataclass(slots=True)
class Nowhere:
    """Takes no memory, because its elements are computed."""


Home = InScratch | InTensor | InConstant | InFloat | InBuffer | InSequence | InWindow | Nowhere
_SCRATCH = InScratch()


class Buffer:
    """`size` elements in a row. Passes assume that different buffers do not overlap."""

    __slots__ = ("dtype", "home", "size")

    def __init__(self, dtype: torch.dtype, size: int, home: Home = _SCRATCH) -> None:
        self.dtype, self.size, self.home = dtype, size, home

    @property
    def is_scratch(self) -> bool:
        return type(self.home) is InScratch

    @property
    def holder(self) -> Buffer:
        """The outermost buffer that this is part of, or else itself."""
        return self.home.parent.holder if type(self.home) is InBuffer else self

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class FloatBuffer(Buffer):
    """Holds a Python float, which takes part in type promotion as no tensor does. It is written only once."""

    __slots__ = ()

    def __init__(self, home: Home = _SCRATCH) -> None:
        super().__init__(torch.float64, 1, home)


def printed(item: Printable) -> str:
    """The `repr` of the IR's classes."""
    from .printer import show  # not at the top, because the printer imports those classes

    return show(item)


class View(NamedTuple):
    """Offsets and strides count elements."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __repr__(self) -> str:
        return printed(self)

    def __eq__(self, other: object) -> bool:
        """Whether they are written alike. The hashes go first, because to compare sizes adds conditions."""
        return type(other) is View and hash(self) == hash(other) and tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return tuple.__hash__(self)

    @staticmethod
    def new(shape: Sequence[int], dtype: torch.dtype) -> View:
        return View(Buffer(dtype, math.prod(shape)), 0, tuple(shape), contiguous_strides(shape))

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def is_python_float(self) -> bool:
        return type(self.buffer) is FloatBuffer

    @property
    def start(self) -> tuple[Buffer, int]:
        return self.buffer, self.offset

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_empty(self) -> bool:
        return any(same(size, 0) for size in self.shape)

    def wide_dims(self) -> list[tuple[int, int]]:
        """The size and the stride of each dimension that may have more than one element."""
        return [(n, s) for n, s in zip(self.shape, self.strides, strict=True) if type(n) is not int or n > 1]

    def span(self) -> tuple[int, int]:
        """The first element that it touches, and the one past the last."""
        low = high = self.offset
        for size, stride in self.wide_dims():
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, low if self.is_empty else high + 1

    def is_dense(self) -> bool:
        """Whether it surely touches each element of its span exactly once."""
        step = 1
        for size, stride in sorted(self.wide_dims(), key=lambda dim: (hint(dim[1]), hint(dim[0]))):
            if not surely_equal(stride, step):
                return False
            step *= size
        return True

    def is_contiguous(self) -> bool:
        return same_elements(self, self._replace(strides=contiguous_strides(self.shape)))

    def covers_buffer(self) -> bool:
        return same(self.offset, 0) and surely_equal(self.numel, self.buffer.size) and self.is_dense()

    def memory_order(self) -> list[int]:
        """Its dimensions, from the outermost to the innermost."""
        return sorted(range(self.rank), key=lambda dim: -hint(self.strides[dim]))

    def contiguous_dim(self) -> int | None:
        return next(
            (d for d in range(self.rank) if same(self.strides[d], 1) and hint(self.shape[d]) > 1), None
        )

    def dense_like(self, order: Sequence[int] | None = None) -> View:
        """A temporary of the same shape, whose dimensions lie in this order or else in the same one."""
        order = order or self.memory_order()
        dense = View.new([self.shape[dim] for dim in order], self.dtype)
        return dense.permute(*map(order.index, range(self.rank)))

    def expand(self, shape: Sequence[int]) -> View:
        if type(shape) is tuple and same(self.shape, shape):
            return self
        strides = [
            s if type(n) is not int or n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True)
        ]
        return View(self.buffer, self.offset, tuple(shape), (0,) * (len(shape) - self.rank) + tuple(strides))

    def moves(self, dim: int) -> bool:
        """Whether it may address other elements along this dimension."""
        return not same(self.strides[dim], 0)

    def own(self) -> View:
        """The view without the dimensions that it is broadcast along."""
        return self._replace(
            shape=tuple([1 if same(s, 0) else n for n, s in zip(self.shape, self.strides, strict=True)])
        )

    def permute(self, *order: int) -> View:
        shape, strides = (tuple([part[dim] for dim in order]) for part in (self.shape, self.strides))
        return View(self.buffer, self.offset, shape, strides)

    def transpose(self, first: int = -2, second: int = -1) -> View:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(*order)

    def replace_dim(self, dim: int, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> View:
        dim %= self.rank
        return View(
            self.buffer,
            self.offset + shift,
            (*self.shape[:dim], *shape, *self.shape[dim + 1 :]),
            (*self.strides[:dim], *strides, *self.strides[dim + 1 :]),
        )

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> View:
        return self.replace_dim(dim, [length], [self.strides[dim] * step], start * self.strides[dim])

    def select(self, dim: int, index: int) -> View:
        return self.replace_dim(dim, [], [], index * self.strides[dim])

    def flip(self, dim: int) -> View:
        return self.narrow(dim, self.shape[dim] - 1, self.shape[dim], -1)

    def chunks(self, count: int, dim: int = -1) -> list[View]:
        size = self.shape[dim] // count
        return [self.narrow(dim, i * size, size) for i in range(count)]

    def split(self, dim: int, *sizes: int) -> View:
        """Turn one dimension into several."""
        return self.replace_dim(dim, sizes, [self.strides[dim] * s for s in contiguous_strides(sizes)])

    def unsqueeze(self, dim: int, count: int = 1) -> View:
        dim %= self.rank + 1
        shape, strides = self.shape, self.strides
        return View(
            self.buffer,
            self.offset,
            shape[:dim] + (1,) * count + shape[dim:],
            strides[:dim] + (0,) * count + strides[dim:],
        )

    def with_unit_dims(self, shape: Sequence[int]) -> View:
        """The same elements under a shape that differs only in dimensions of size one."""
        strides = iter([s for n, s in zip(self.shape, self.strides, strict=True) if not same(n, 1)])
        return View(
            self.buffer, self.offset, tuple(shape), tuple([0 if same(n, 1) else next(strides) for n in shape])
        )


def constant_view(tensor: torch.Tensor) -> View:
    """A real tensor that the program owns."""
    shape, strides = tuple(tensor.shape), tensor.stride()
    return View(Buffer(tensor.dtype, extent(shape, strides), InConstant(tensor)), 0, shape, strides)


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if not same(size, 1):
                result[dim] = size
    return tuple(result)


def footprint(view: View) -> int:
    """The bytes that a view touches at the hints."""
    view = View(view.buffer, 0, tuple(map(hint, view.shape)), tuple(map(hint, view.strides)))
    low, high = view.span()
    return min(high - low, view.own().numel) * view.dtype.itemsize


def same_elements(a: View, b: View) -> bool:
    """Whether two views of one shape surely address the same element at every index."""
    if a.buffer is not b.buffer or not surely_equal(a.offset, b.offset):
        return False
    return all(
        same(n, 1) or surely_equal(s, t) for n, s, t in zip(a.shape, a.strides, b.strides, strict=True)
    )


def may_overlap(a: View, b: View) -> bool:
    if a.buffer is not b.buffer:
        return False
    (a_low, a_high), (b_low, b_high) = a.span(), b.span()
    if surely_at_most(a_high, b_low) or surely_at_most(b_high, a_low):
        return False
    for period in {abs(s) for s in a.strides if hint(s)}:  # such as different columns of the same rows
        a_start, a_length = _within_period(a, period)
        b_start, b_length = _within_period(b, period)
        _, gap = divide(b_start - a_start, period)
        if surely_at_most(a_length, gap) and surely_at_most(gap, period - b_length):
            return False
    return True


def _within_period(view: View, period: int) -> tuple[int, int]:
    strides = tuple(s if exact_quotient(s, period) is None else 0 for s in view.strides)
    low, high = view._replace(strides=strides).span()
    return low, high - low


def simplify(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """Drop dimensions of size one, order the rest by their strides, and merge neighbours where all allow."""
    dims = [
        (column, size)
        for column, size in zip(zip(*strides, strict=True), shape, strict=True)
        if not same(size, 1)
    ]
    dims.sort(key=lambda dim: [-abs(hint(stride)) for stride in dim[0]])
    sizes: list[int] = []
    columns: list[tuple[int, ...]] = []  # for each dimension, its stride in each view
    for column, size in dims:
        if columns and all(
            surely_equal(outer, inner * size) for outer, inner in zip(columns[-1], column, strict=True)
        ):
            size *= sizes.pop()
            columns.pop()
        sizes.append(size)
        columns.append(column)
    return tuple(sizes), [tuple([column[i] for column in columns]) for i in range(len(strides))]
