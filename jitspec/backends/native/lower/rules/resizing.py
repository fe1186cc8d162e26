"""`interpolate` in its nearest and linear modes, one dimension after the other.

Source positions are computed with the roundings of `ATen/native/UpSample.h`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .....core.ir import need
from .....core.sizes import exact_quotient, hint, is_symbolic, same
from ...ir.expressions import Expr, at_least, at_most, constant, fma, index, load
from ...ir.views import View
from ..builder import Builder
from . import movement

FEW_CHANNELS = 4  # fewer are not worth a vector
# From this many rows, two transpositions cost less than the gathers that stretch each row.
MANY_ROWS = 32


class _Tap(NamedTuple):
    """For each position of the result, one position of the source, and its weight."""

    position: Expr
    weight: Expr | None


# From a dimension, counted from the first that is resized, and its old and new size.
Taps = Callable[[int, int, int], list[_Tap]]


def _step(old: int, new: int, scale: float | None, dtype: torch.dtype) -> Expr:
    return constant(1 / scale, dtype) if scale and scale > 0 else constant(old, dtype) / constant(new, dtype)


def _nearest(dtype: torch.dtype, scales: Sequence[float | None]) -> Taps:
    def taps(dim: int, old: int, new: int) -> list[_Tap]:
        # Some of torch's kernels ignore the scale at these sizes, and some compute positions in float64.
        scale = scales[dim]
        is_ignored = scale is not None and any(scale != factor and new == factor * old for factor in (1, 2))
        is_ambiguous = dtype is torch.float64 or is_ignored
        need(not is_ambiguous, "torch's kernels disagree on its positions")
        position = index((new,), 0).to(torch.float32) * _step(old, new, scale, torch.float32)
        return [_Tap(at_most(position.to(torch.int64), old - 1), None)]

    return taps


def _linear(dtype: torch.dtype, align_corners: bool, scales: Sequence[float | None]) -> Taps:
    need(dtype in (torch.float32, torch.float64), "torch rounds its weights")

    def taps(dim: int, old: int, new: int) -> list[_Tap]:
        count = index((new,), 0)
        if old == new:
            return [_Tap(count, constant(weight, dtype)) for weight in (1, 0)]
        if align_corners:
            place = count.to(dtype) * (_step(old - 1, new - 1, None, dtype) if new > 1 else 0)
        else:
            place = at_least(fma(count.to(dtype) + 0.5, _step(old, new, scales[dim], dtype), -0.5), 0)
        first = at_most(place.to(torch.int64), old - 1)
        share = at_most(place - first.to(dtype), 1)
        return [_Tap(first, 1 - share), _Tap(at_most(first + 1, old - 1), share)]

    return taps


def _tabulated(builder: Builder, taps: list[_Tap], view: View, dim: int, new: int) -> list[_Tap]:
    """Compute the taps once, and lay them along `dim`. Positions become offsets in `view`."""

    def table(expr: Expr) -> Expr:
        values = builder.temp((new,), expr.dtype)
        builder.store(values, expr)
        return load(values.unsqueeze(1, view.rank - 1 - dim))

    stride = view.strides[dim]
    return [_Tap(table(at * stride), None if weight is None else table(weight)) for at, weight in taps]


def _weighted(value: Expr, tap: _Tap) -> Expr:
    return value if tap.weight is None else value * tap.weight


def _resized(x: View, dim: int, size: int) -> View:
    """A temporary with another size along `dim`."""
    return x.narrow(dim, 0, size).dense_like()


def _steps(out: View, x: View) -> list[int]:
    """The order of the dimensions. The last one takes gathers, so it comes when the others are smallest."""
    *others, last = range(2, x.rank)
    shrinking = [dim for dim in others if hint(out.shape[dim]) < hint(x.shape[dim])]
    return [*shrinking, last, *(dim for dim in others if dim not in shrinking)]


def _resize(builder: Builder, out: View, x: View, taps: Taps, blends: bool) -> None:
    need(not x.is_empty, "it is empty")
    # With channels last no dimension takes gathers, so one pass serves them all.
    dims = _steps(out, x)
    passes = [dims] if same(x.strides[1], 1) and hint(x.shape[1]) >= FEW_CHANNELS else [[dim] for dim in dims]
    for together in passes:
        first = together[0]
        result = out if together is passes[-1] else _resized(x, first, out.shape[first])
        if blends and together == [x.rank - 1] and _is_better_transposed(result, x):
            _resize_transposed(builder, result, x, taps)
        else:
            _resize_along(builder, result, x, taps, together)
        x = result


def _resize_along(builder: Builder, out: View, x: View, taps: Taps, dims: list[int]) -> None:
    source, tables = x, []
    for dim in dims:
        old, new = x.shape[dim], out.shape[dim]
        tables.append(_tabulated(builder, taps(dim - 2, old, new), x, dim, new))
        source = source.replace_dim(dim, [new], [0])
    builder.store(out, _blend(source, tables, None))


def _is_better_transposed(out: View, x: View) -> bool:
    if is_symbolic((x.shape[1:], out.shape[1:])) or not same(x.strides[-1], 1):
        return False
    return math.prod(x.shape[1:-1]) >= MANY_ROWS and x.shape[-1] <= 2 * out.shape[-1]


def _resize_transposed(builder: Builder, out: View, x: View, taps: Taps) -> None:
    """Resize the last dimension in a copy whose columns are contiguous."""
    last = x.rank - 1
    kept = 2 if math.prod(x.shape[2:-1]) >= MANY_ROWS else 1  # one plane at a time stays in the cache
    order = [*range(kept), last, *range(kept, last)]
    columns, resized = x.dense_like(order), out.dense_like(order)
    builder.store(columns, x)
    _resize_along(builder, resized, columns, taps, [last])
    builder.store(out, resized)


def _blend(source: View, tables: list[list[_Tap]], offset: Expr | None) -> Expr:
    if not tables:
        return load(source, offset)
    terms = [
        _weighted(_blend(source, tables[1:], tap.position if offset is None else offset + tap.position), tap)
        for tap in tables[0]
    ]
    return functools.reduce(operator.add, terms)


def _resize_backward(builder: Builder, out: View, grad: View, taps: Taps) -> None:
    need(not grad.is_empty and grad.dtype in (torch.float32, torch.float64), "torch rounds each of its sums")
    dims = _steps(out, grad)
    for dim in dims:
        old, new = out.shape[dim], grad.shape[dim]
        result = out if dim == dims[-1] else _resized(grad, dim, old)
        builder.store(result, 0)
        order = result.memory_order()  # a scatter runs in the order of its indices
        target, terms = result.permute(*order), load(grad.permute(*order))
        along = order.index(dim)
        tables = _tabulated(builder, taps(dim - 2, old, new), target, along, new)
        target = target.replace_dim(along, [new], [0])
        for tap in tables:
            builder.store(target, load(target, tap.position) + _weighted(terms, tap), at=tap.position)
        grad = result


def _whole_factors(small: View, large: View, scales: Sequence[float | None]) -> list[int] | None:
    """For each dimension, how often each element is repeated, if no rounding can change that."""
    factors = [exact_quotient(new, old) for new, old in zip(large.shape[2:], small.shape[2:], strict=True)]
    exact = [
        factor
        for factor, scale in zip(factors, scales, strict=True)
        if type(factor) is int and factor in (1, 2, 4, 8) and scale in (None, factor)
    ]
    return exact if len(exact) == len(factors) else None


def lower_nearest(builder: Builder, out: View, x: View, _: list[int], *scales: float | None) -> None:
    if _whole_factors(x, out, scales):
        movement.tile(builder, out, x, inner=True)
    else:
        _resize(builder, out, x, _nearest(x.dtype, scales), blends=False)


def lower_nearest_backward(builder: Builder, out: View, grad: View, *args: Any) -> None:
    scales = args[2:]
    factors = _whole_factors(out, grad, scales)
    if not factors or grad.dtype not in (torch.float32, torch.float64):
        return _resize_backward(builder, out, grad, _nearest(grad.dtype, scales))
    for dim, factor in enumerate(factors, 2):
        terms = [load(grad.narrow(dim, start, out.shape[dim], factor)) for start in range(factor)]
        grad = out if dim == out.rank - 1 else _resized(grad, dim, out.shape[dim])
        builder.store(grad, functools.reduce(operator.add, terms))


def lower_linear(
    builder: Builder, out: View, x: View, _: list[int], align_corners: bool, *scales: Any
) -> None:
    _resize(builder, out, x, _linear(x.dtype, align_corners, scales), blends=True)


def lower_linear_backward(builder: Builder, out: View, grad: View, *args: Any) -> None:
    align_corners, *scales = args[2:]
    _resize_backward(builder, out, grad, _linear(grad.dtype, align_corners, scales))
