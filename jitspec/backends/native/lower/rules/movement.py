"""Copies, factories, joins and padding."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from .....core.ir import need
from .....core.shapes.views import diagonal, slice_range
from .....core.sizes import Size, is_symbolic, largest, same
from .....core.tensor_spec import TensorSpec
from ...ir.expressions import HALVES, constant, fma, index, load, where, working
from ...ir.views import View
from ..builder import MANY_ELEMENTS, Builder, Rule

_SHORT_WINDOW = 8  # lanes run across shorter windows, not along them
_CPU = torch.device("cpu")


def lower_clone(builder: Builder, out: View, x: View, *_: Any) -> None:
    builder.store(out, x)


def lower_copy(builder: Builder, out: View, _: View, source: View, non_blocking: bool) -> None:
    builder.store(out, source)


def lower_empty(builder: Builder, out: View, *_: Any) -> None:
    """Nothing to compute: lowering has already made its buffer."""


def _fill(value: int | None = None, position: int = 0) -> Rule:
    """Fill with `value`, or else with the argument at `position`."""

    def lower(builder: Builder, out: View, *args: Any) -> None:
        filler = args[position] if value is None else value
        need(type(filler) is not complex, "it fills with a complex number")
        if type(filler) is View and filler.is_python_float:  # a tensor is copied, unchecked
            builder.require_fits(filler, out.dtype)
        builder.store(out, filler)

    return lower


lower_zeros = _fill(value=0)
lower_ones = _fill(value=1)
lower_scalar_tensor = _fill(position=0)
lower_full = _fill(position=1)
lower_new_full = _fill(position=2)


def lower_arange(builder: Builder, out: View, *args: Any) -> None:
    numbers = list(itertools.takewhile(lambda arg: type(arg) in (int, float, Size), args))
    start = numbers[0] if len(numbers) > 1 else 0  # the overloads take (end), (start, end), and a step too
    step = numbers[2] if len(numbers) > 2 else 1
    has_fractions = any(type(number) is float and not number.is_integer() for number in numbers)
    is_exact = float not in map(type, numbers) or (out.dtype is torch.int64 and not has_fractions)
    need(out.dtype.is_floating_point or is_exact, "it counts in fractions")
    position = index(out.shape, 0)
    wide = position.to(torch.float64) if out.dtype.is_floating_point else position
    builder.store(out, wide if same((start, step), (0, 1)) else fma(wide, step, start))


def lower_eye(builder: Builder, out: View, *_: Any) -> None:
    builder.store(out, index(out.shape, 0).eq(index(out.shape, 1)))


def lower_cat(builder: Builder, out: View, parts: list[View], dim: int) -> None:
    if out.rank > 1 and dim % out.rank:  # torch fills the result in order, and kernels a part at a time
        builder.leave_if_alone(out.numel, 4 * MANY_ELEMENTS)
    start = 0
    for part in parts:
        if part.numel:
            builder.store(out.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]


def lower_stack(builder: Builder, out: View, parts: list[View], dim: int) -> None:
    for position, part in enumerate(parts):
        builder.store(out.select(dim, position), part)


def _kept(size: int, padded: int, before: int) -> tuple[int, int, int]:
    """What padding keeps of a dimension: its start in the input and in the result, and its length."""
    after = padded - size - before
    if is_symbolic((before, after)) and (same(before, 0) or same(after, 0)):  # it may pad or crop that end
        length = -largest(-size, -padded)
        return (0, 0, length) if same(before, 0) else (size - length, padded - length, length)
    cropped, start = (0, before) if before >= 0 else (-before, 0)
    return cropped, start, max(size - cropped if after >= 0 else padded - start, 0)


def pad(builder: Builder, out: View, x: View, before: list[int], value: Any) -> None:
    """Put `x` into `out`, `before[dim]` elements in, with `value` around it. Negative amounts crop."""
    inside = out
    for dim, amount in enumerate(before):
        cropped, start, length = _kept(x.shape[dim], out.shape[dim], amount)
        x, inside = x.narrow(dim, cropped, length), inside.narrow(dim, start, length)
    if not same(inside.shape, out.shape):
        builder.store(out, value)
    builder.store(inside, x)


def lower_constant_pad(builder: Builder, out: View, x: View, amounts: list[int], value: Any) -> None:
    need(type(value) is not complex, "it pads with a complex number")
    before = [0] * x.rank
    for back, amount in enumerate(amounts[::2], 1):  # torch lists (before, after) from the last dimension
        before[-back] = amount
    pad(builder, out, x, before, value)


def _edge_pad(reflects: bool) -> Rule:
    def lower(builder: Builder, out: View, x: View, amounts: list[int]) -> None:
        need(not is_symbolic(amounts), "its amounts vary")
        need(min(amounts) >= 0, "it crops")
        for back, (left, right) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
            dim, size = x.rank - back, x.shape[-back]
            is_last = back == len(amounts) // 2
            wider = out if is_last else builder.temp((*x.shape[:dim], *out.shape[dim:]), x.dtype)
            left_start, right_start, step = (left, size - 2, -1) if reflects else (0, size - 1, 0)
            builder.store(wider.narrow(dim, 0, left), x.narrow(dim, left_start, left, step))
            builder.store(wider.narrow(dim, left, size), x)
            builder.store(wider.narrow(dim, left + size, right), x.narrow(dim, right_start, right, step))
            x = wider

    return lower


lower_reflection_pad = _edge_pad(reflects=True)
lower_replication_pad = _edge_pad(reflects=False)


def lower_reflection_pad_backward(
    builder: Builder, out: View, grad: View, _: View, amounts: list[int]
) -> None:
    need(not is_symbolic(amounts), "its amounts vary")
    need(min(amounts) >= 0, "it crops")
    need(grad.dtype not in HALVES, "torch rounds each of its sums")
    for back, (left, right) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        dim, size = out.rank - back, out.shape[-back]
        is_last = back == len(amounts) // 2
        narrower = out if is_last else builder.temp((*grad.shape[:dim], *out.shape[dim:]), out.dtype)
        builder.store(narrower, grad.narrow(dim, left, size))
        for start, margin in (
            (1, grad.narrow(dim, 0, left)),
            (size - 1 - right, grad.narrow(dim, left + size, right)),
        ):
            edge = narrower.narrow(dim, start, margin.shape[dim])
            builder.store(edge, load(edge) + load(margin.flip(dim)))
        grad = narrower


def lower_unfold_backward(
    builder: Builder, out: View, grad: View, _: list[int], dim: int, size: int, step: int
) -> None:
    """Adds up windows that overlap, as `istft` does."""
    need(out.rank and not grad.is_empty, "it has no dimensions or no elements")
    need(grad.dtype in (torch.float32, torch.float64), "torch rounds each of its sums")
    dim %= out.rank
    builder.store(out, 0)
    if type(size) is int and size < _SHORT_WINDOW:
        for place in range(size):
            sums = out.narrow(dim, place, grad.shape[dim], step)
            builder.store(sums, load(sums) + load(grad.select(-1, place)))
        return
    # A scatter takes the windows in turn. Each lies right after its number, so that lanes run along it.
    grad = grad.permute(*range(dim + 1), out.rank, *range(dim + 1, out.rank))
    windows = out.replace_dim(dim, [grad.shape[dim], size], [0, out.strides[dim]])
    start = index(grad.shape, dim) * (step * out.strides[dim])
    builder.store(windows, load(windows, start) + load(grad), at=start)


def lower_flip(builder: Builder, out: View, x: View, dims: list[int]) -> None:
    for dim in dims if x.rank else ():
        x = x.flip(dim)
    builder.store(out, x)


def lower_roll(builder: Builder, out: View, x: View, shifts: list[int], dims: list[int]) -> None:
    need((len(dims) == 1 or (not dims and x.rank == 1)) and x.numel and x.rank, "it rolls several dimensions")
    dim = dims[0] if dims else 0
    size = x.shape[dim]
    shift = shifts[0] % size
    if is_symbolic((size, shift)):  # either piece may be empty
        spread = x.replace_dim(dim, [size], [0])
        position = index((size, *[1] * (x.rank - 1 - dim % x.rank)), 0) - shift
        return builder.store(
            out, load(spread, where(position < 0, position + size, position) * x.strides[dim])
        )
    builder.store(out.narrow(dim, shift, size - shift), x.narrow(dim, 0, size - shift))
    builder.store(out.narrow(dim, 0, shift), x.narrow(dim, size - shift, shift))


def tile(builder: Builder, out: View, x: View, inner: bool) -> None:
    """Repeat `x` to the shape of `out`: each element in turn if `inner`, or else the whole."""
    x = x.unsqueeze(0, out.rank - x.rank)
    for dim in reversed(range(out.rank)) if out.numel else ():
        size, repeats = x.shape[dim], out.shape[dim] // x.shape[dim]
        if inner:
            out, x = out.split(dim, size, repeats), x.unsqueeze(dim + 1)
        else:
            out, x = out.split(dim, repeats, size), x.unsqueeze(dim)
    builder.store(out, x)


def lower_repeat(builder: Builder, out: View, x: View, _: list[int]) -> None:
    tile(builder, out, x, inner=False)


def _triangle(is_upper: bool) -> Rule:
    def lower(builder: Builder, out: View, x: View, diagonal: int) -> None:
        distance = index(x.shape[-2:], 1) - index(x.shape[-2:], 0)
        is_kept = distance >= diagonal if is_upper else distance <= diagonal
        builder.store(out, where(is_kept, load(x), constant(0, working(x.dtype))))

    return lower


lower_triu = _triangle(is_upper=True)
lower_tril = _triangle(is_upper=False)


def lower_pixel_shuffle(builder: Builder, out: View, x: View, factor: int) -> None:
    need(x.numel, "it is empty")
    blocks = out.split(-1, x.shape[-1], factor).split(-3, x.shape[-2], factor)
    lead = x.rank - 2  # up to and with the channels
    builder.store(
        blocks.permute(*range(lead), lead + 1, lead + 3, lead, lead + 2),
        x.split(-3, out.shape[-3], factor, factor),
    )


def lower_select_backward(
    builder: Builder, out: View, grad: View, _: list[int], dim: int, position: int
) -> None:
    builder.store(out, 0)
    builder.store(out.select(dim, position if position >= 0 else position + out.shape[dim]), grad)


def _diagonal(x: View, offset: int, first: int, second: int) -> View:
    found = diagonal(TensorSpec(torch.Tensor, x.shape, x.strides, x.dtype, _CPU), offset, first, second)
    return View(x.buffer, x.offset + found.shift, tuple(found.shape), tuple(found.strides))


def lower_diag_embed(builder: Builder, out: View, x: View, offset: int, first: int, second: int) -> None:
    builder.store(out, 0)
    builder.store(_diagonal(out, offset, first, second), x)


def lower_diagonal_backward(builder: Builder, out: View, grad: View, _: list[int], *options: int) -> None:
    lower_diag_embed(builder, out, grad, *options)


def lower_trace(builder: Builder, out: View, x: View) -> None:
    need(x.dtype.is_floating_point, "it sums integers")
    builder.reduce("sum", load(_diagonal(x, 0, 0, 1)), [0], out)


def lower_slice_backward(
    builder: Builder, out: View, grad: View, _: list[int], dim: int, start: int, end: int, step: int
) -> None:
    start, _length = slice_range(out.shape[dim], start, end, step)
    builder.store(out, 0)
    builder.store(out.narrow(dim, start, grad.shape[dim], step), grad)
