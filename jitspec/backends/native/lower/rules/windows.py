"""Pooling. It reads a padded input through a view of overlapping windows, as convolution does."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .....core.ir import need
from .....core.sizes import Size, exact_quotient, hint, is_symbolic, same, surely_at_most
from .....core.tensor_spec import contiguous_strides
from ...codegen import target
from ...codegen.convolution.plan import is_worth_a_kernel
from ...ir.convolve import Axis, Convolve
from ...ir.expressions import COUNTING, INF, Expr, at_least, at_most, index, load, maximum, where, working
from ...ir.views import View
from ..builder import Builder
from .movement import pad

MAX_UNROLLED = 9  # elements of a window, as in 3 x 3. A larger one is a reduction, which is less code.
MAX_BACKWARD_WINDOW = 27  # elements of a window. Each takes a statement in the backward pass.
MAX_UNEVEN = 4096  # elements of an input with uneven windows, whose kernel computes each element's address
_NO_POSITION = 1 << 62  # larger than any position
Sizes = Sequence[int]  # one for each dimension, or one for all


def _for_each_dim(numbers: int | Sequence[int], rank: int) -> list[int]:
    return [numbers] * rank if isinstance(numbers, (int, Size)) else list(numbers) * (rank // len(numbers))


class Windows:
    """The geometry of a sliding window over the last `len(counts)` dimensions."""

    def __init__(
        self,
        counts: Sequence[int],
        size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes = (1,),
        ceil_mode: bool = False,
    ) -> None:
        self.counts, self.rank, self.ceil_mode = tuple(counts), len(counts), ceil_mode
        self.size, self.stride, self.padding, self.dilation = (
            _for_each_dim(part, self.rank) for part in (size, stride or size, padding, dilation)
        )
        self.axes = range(-self.rank, 0)

    @property
    def is_pointwise(self) -> bool:
        """Whether each window is one element, and none of them is padding."""
        return all(same(k, 1) for k in self.size) and all(same(before, 0) for before in self.padding)

    def trimmed(self, shape: Sequence[int]) -> Windows:
        """Without the taps that lie beyond the input for every window. `ceil_mode` allows any number."""
        need(math.prod(shape), "it is empty")
        sizes = []
        for n, k, before, gap in zip(
            shape[-self.rank :], self.size, self.padding, self.dilation, strict=True
        ):
            most = (n + before - 1) // gap + 1
            # A size that varies gets a condition only where the saving is large.
            sizes.append(most if 2 * hint(most) < hint(k) and most < k else k)
        return Windows(self.counts, sizes, self.stride, self.padding, self.dilation, self.ceil_mode)

    def padded_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        parts = zip(
            shape[-self.rank :], self.padding, self.counts, self.stride, self.size, self.dilation, strict=True
        )
        sizes = []
        for n, before, count, step, k, gap in parts:
            after = (count - 1) * step + (k - 1) * gap + 1 - before - n
            if type(after) is Size:  # the most that the last window can overhang, whatever `n % step` is
                after = before + (step - 1 if self.ceil_mode else 0)
            sizes.append(before + n + max(after, 0))
        return (*shape[: -self.rank], *sizes)

    def padded(self, builder: Builder, x: View, value: float) -> View:
        need(x.numel, "it is empty")
        shape = self.padded_shape(x.shape)
        if same(shape, x.shape):
            return x
        out = builder.temp(shape, x.dtype)
        pad(builder, out, x, [0] * (x.rank - self.rank) + self.padding, value)
        return out

    def as_statement(self, out: View, x: View, filters: View | None) -> Convolve | None:
        """The statement that pads by masks and reads weights where they lie, if its kernels can serve."""
        statement = self.convolve(out, x, filters)
        return statement if statement and is_worth_a_kernel(statement, target.host()) else None

    def convolve(self, out: View, x: View, filters: View | None) -> Convolve | None:
        """None if a `Convolve` cannot express it. Its result is a new temporary, in two dimensions."""
        views = [view.unsqueeze(2, 2 - self.rank) for view in (out, x, filters) if view]
        parts = self.size, self.stride, self.padding, self.dilation
        if (
            self.rank > 2
            or x.rank != self.rank + 2
            or is_symbolic(parts)
            or (filters and is_symbolic(filters.shape))
        ):
            return None
        if any(v.dtype is not torch.float32 or is_symbolic((v.shape[1:], v.strides[1:])) for v in views):
            return None
        *_, down, across = Axis(1, 1, 0, 1), *map(Axis, *parts)
        result, x = View.new(views[0].shape, out.dtype), views[1]
        return Convolve(result, x, views[2] if filters else None, (down, across))

    def over(self, padded: View) -> View:
        """A view of shape (..., *counts, *size)."""
        lead, steps = padded.rank - self.rank, padded.strides[-self.rank :]
        strides = [*map(operator.mul, steps, self.stride), *map(operator.mul, steps, self.dilation)]
        shape = (*padded.shape[:lead], *self.counts, *self.size)
        return View(padded.buffer, padded.offset, shape, (*padded.strides[:lead], *strides))

    def taps(self, view: View) -> list[View]:
        """The view that each position of the window sees."""
        views = [view]
        for size in self.size:
            views = [each.select(view.rank - self.rank, i) for each in views for i in range(size)]
        return views

    def fold(self, builder: Builder, op: str, view: View) -> Expr:
        if not is_symbolic(self.size) and math.prod(self.size) <= MAX_UNROLLED:
            return functools.reduce(maximum if op == "max" else operator.add, map(load, self.taps(view)))
        return load(builder.reduce(op, load(view), self.axes).with_unit_dims(view.shape[: -self.rank]))

    def scatter_back(self, builder: Builder, out: View, share: Callable[[int], Expr]) -> None:
        """Add up in `out` what each window hands to its elements. `share(i)` is that for position `i`."""
        need(not is_symbolic(self.size), "its window varies")
        need(math.prod(self.size) <= MAX_BACKWARD_WINDOW and out.numel, "its window is large")
        total = builder.temp(self.padded_shape(out.shape), working(out.dtype))
        builder.store(total, 0)
        for position, tap in enumerate(self.taps(self.over(total))):
            builder.store(tap, load(tap) + share(position))
        pad(builder, out, total, [0] * (out.rank - self.rank) + [-before for before in self.padding], 0)

    def positions(self, shape: Sequence[int]) -> View:
        """For each element of each window, its flat position in an input of this shape."""
        plane = tuple(shape[-self.rank :])
        strides = contiguous_strides(plane)
        return self.over(View(COUNTING, -sum(map(operator.mul, strides, self.padding)), plane, strides))

    def divisor(self, shape: Sequence[int], include_padding: bool) -> Any:
        """How many elements each window averages."""
        total: Any = 1
        for dim, size in enumerate(shape[-self.rank :]):
            slack = self.padding[dim] if include_padding else 0
            last = (self.counts[dim] - 1) * self.stride[dim] - self.padding[dim] + self.size[dim]
            if slack == self.padding[dim] and (not self.ceil_mode or surely_at_most(last, size + slack)):
                total = total * self.size[dim]
            else:
                start = index(self.counts, dim) * self.stride[dim] - self.padding[dim]
                total = (at_most(start + self.size[dim], size + slack) - at_least(start, -slack)) * total
        return total


def _store_position(builder: Builder, out: View, key: Expr, axes: Sequence[int]) -> None:
    """Torch takes the first maximum but the last NaN, so `key` is `~position` at a NaN."""
    least = load(builder.reduce("min", key, axes))
    builder.store(out.unsqueeze(-1, 2), where(least < 0, ~least, least))


def lower_max_pool(
    builder: Builder,
    out: Any,
    x: View,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> None:
    need(x.dtype.is_floating_point, "it pools integers")
    windows = Windows(out[0].shape[-2:], size, stride, padding, dilation, ceil_mode).trimmed(x.shape)
    seen = windows.over(windows.padded(builder, x, -INF))
    # Without padding, the windows are better fused with what computes `x`.
    if any(hint(amount) for amount in windows.padding) and (
        statement := windows.as_statement(out[0], x, None)
    ):
        builder.statements.append(statement)
        peak = statement.out
    else:
        peak = builder.compute(windows.fold(builder, "max", seen), x.dtype)
    builder.store(out[0], peak)
    real = builder.temp(x.shape[-2:], torch.bool)  # padding is never the maximum, even beside -inf
    builder.store(real, True)
    is_real = load(windows.over(windows.padded(builder, real, False)))
    position = load(windows.positions(x.shape))
    is_peak = load(seen).eq(load(peak.unsqueeze(-1, 2))) & is_real
    key = where(load(seen).is_nan(), ~position, where(is_peak, position, _NO_POSITION))
    _store_position(builder, out[1], key, windows.axes)


def lower_max_pool1d(
    builder: Builder,
    out: View,
    x: View,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> None:
    need(x.dtype.is_floating_point, "it pools integers")
    windows = Windows(out.shape[-1:], size, stride, padding, dilation, ceil_mode)
    builder.store(out, windows.fold(builder, "max", windows.over(windows.padded(builder, x, -INF))))


def lower_max_pool_backward(
    builder: Builder,
    out: View,
    grad: View,
    x: View,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: View,
) -> None:
    windows, chosen = Windows(grad.shape[-2:], size, stride, padding, dilation, ceil_mode), load(indices)
    need(
        max(windows.padding) == 0 or x.shape[-1] >= windows.size[1] * windows.dilation[1], "its window wraps"
    )
    places = windows.taps(windows.positions(x.shape))
    windows.scatter_back(builder, out, lambda i: where(chosen.eq(load(places[i])), load(grad), 0))


def lower_avg_pool(
    builder: Builder,
    out: View,
    x: View,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    include_padding: bool,
    divisor: int | None,
) -> None:
    need(x.dtype.is_floating_point, "it pools integers")
    windows = Windows(out.shape[-2:], size, stride, padding, ceil_mode=ceil_mode)
    inside = windows.trimmed(x.shape)
    total = inside.fold(builder, "sum", inside.over(inside.padded(builder, x, 0)))
    builder.store(out, total / (divisor or windows.divisor(x.shape, include_padding)))


def lower_avg_pool_backward(
    builder: Builder,
    out: View,
    grad: View,
    x: View,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    include_padding: bool,
    divisor: int | None,
) -> None:
    windows = Windows(grad.shape[-2:], size, stride, padding, ceil_mode=ceil_mode)
    windows.scatter_back(
        builder, out, lambda _: load(grad) / (divisor or windows.divisor(x.shape, include_padding))
    )


def _even_window(x: View, pooled: View) -> list[int]:
    """The window size of adaptive pooling if all windows are alike, or else an empty list."""
    need(x.numel and pooled.numel, "it is empty")
    quotients = map(exact_quotient, x.shape[-2:], pooled.shape[-2:])
    sizes = [size for size in quotients if size is not None]
    return sizes if len(sizes) == 2 else []


def _bins(x: View, pooled: View) -> tuple[View, Expr, Expr, Expr]:
    """Uneven windows, as a view of shape (..., rows, columns, height, width) that is padded to the largest.

    Also returns the offset of each element, its flat position, and the size of its window. The padding
    repeats a window's last element, and has a position of -1.
    """
    longest = [-(-n // m) + 1 for n, m in zip(x.shape[-2:], pooled.shape[-2:], strict=True)]
    shape = (*pooled.shape[-2:], *longest)
    places, lengths = [], []
    for dim in (0, 1):
        size, count = x.shape[dim - 2], shape[dim]
        start, end = index(shape, dim) * size / count, ((index(shape, dim) + 1) * size + count - 1) / count
        places.append(at_most(start + index(shape, dim + 2), end - 1))
        lengths.append(end - start)
    is_real = (index(shape, 2) < lengths[0]) & (index(shape, 3) < lengths[1])
    view = x.select(-1, 0).replace_dim(-1, shape, [0] * 4)
    offset = places[0] * x.strides[-2] + places[1] * x.strides[-1]
    return view, offset, where(is_real, places[0] * x.shape[-1] + places[1], -1), lengths[0] * lengths[1]


def lower_adaptive_avg_pool(builder: Builder, out: View, x: View, _: Any) -> None:
    if size := _even_window(x, out):
        return lower_avg_pool(builder, out, x, size, size, [0], False, True, None)
    need(not is_symbolic(x.shape) and x.numel <= MAX_UNEVEN, "its windows are uneven")
    view, offset, position, count = _bins(x, out)
    builder.reduce("sum", where(position < 0, 0, load(view, offset) / count), [-2, -1], out)


def lower_adaptive_avg_pool_backward(builder: Builder, out: View, grad: View, x: View) -> None:
    size = _even_window(x, grad)
    need(size, "its windows are uneven")
    lower_avg_pool_backward(builder, out, grad, x, size, size, [0], False, True, None)


def lower_adaptive_max_pool(builder: Builder, out: Any, x: View, _: Any) -> None:
    if size := _even_window(x, out[0]):
        return lower_max_pool(builder, out, x, size, size, [0], [1], False)
    need(not is_symbolic(x.shape) and x.numel <= MAX_UNEVEN, "its windows are uneven")
    view, offset, position, _ = _bins(x, out[0])
    seen = load(view, offset)
    peak = load(builder.reduce("max", seen, [-2, -1], out[0]))
    key = where(seen.is_nan(), ~position, where(seen.eq(peak), position, _NO_POSITION))
    _store_position(builder, out[1], where(position < 0, _NO_POSITION, key), [-2, -1])


def lower_adaptive_max_pool_backward(builder: Builder, out: View, grad: View, x: View, indices: View) -> None:
    size = _even_window(x, grad)
    need(size, "its windows are uneven")
    lower_max_pool_backward(builder, out, grad, x, size, size, [0], [1], False, indices)
