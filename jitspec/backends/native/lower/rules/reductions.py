"""Reductions, arg-reductions and running sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .....core.ir import need
from .....core.sizes import Size
from .....core.tensor_spec import contiguous_strides
from ...ir.expressions import COUNTING, INF, Expr, constant, in_order, load, rewrite_loads, where, working
from ...ir.functions import exp, log
from ...ir.views import View
from ..builder import Builder, Rule, shape_of


def axes_of(x: View, dims: int | Sequence[int] | None) -> list[int]:
    """No dimensions means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.rank for dim in dims or range(x.rank)) if x.rank else []


def count_of(x: View, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def as_number(count: int) -> Any:
    """A count that can enter arithmetic with floats. If it varies, kernels do that arithmetic."""
    return constant(count, torch.float64) if type(count) is Size else count


def mean(builder: Builder, expr: Expr, axes: Sequence[int]) -> Expr:
    shape = shape_of(expr)
    return _divided(load(builder.reduce("sum", expr, axes)), math.prod(shape[axis] for axis in axes))


def _divided(total: Expr, count: int) -> Expr:
    """By a power of two, a multiplication gives the same result sooner."""
    is_exact = total.is_float and type(count) is int and count.bit_count() == 1
    return total * (1 / count) if is_exact else total / count


def _at_position(expr: Expr, axes: Sequence[int], position: int) -> Expr:
    """`expr` at one position along each of `axes`, which keep a size of one."""
    shape = shape_of(expr)

    def narrowed(e: Expr) -> Expr:
        view = e.view.expand(shape)
        for axis in axes:
            view = view.narrow(axis, position if position >= 0 else position + shape[axis], 1)
        return load(view)

    return rewrite_loads(in_order([expr]), narrowed)[expr]


def centre_of(builder: Builder, expr: Expr, axes: Sequence[int]) -> Expr:
    """A mean that is exact when the values are all equal, as that of torch's Welford algorithm is.

    A norm divides by the spread, which magnifies the rounding error of a plain sum. So this sums the
    distances from the first value, but only if the last is near it: an outlier would cost precision.
    """
    need(0 not in shape_of(expr), "it reduces an empty tensor")
    first, last = _at_position(expr, axes, 0), _at_position(expr, axes, -1)
    is_near = abs(first - last) < abs(first) / 16  # so the subtraction cancels at least four bits
    origin = load(builder.compute(where(is_near, first, 0)))
    return load(builder.compute(origin + mean(builder, expr - origin, axes)))


def store_kept(builder: Builder, out: View, expr: Expr) -> None:
    """Store a result whose reduced dimensions still have size one, as with `keepdim=True`."""
    builder.store(out.with_unit_dims(shape_of(expr)), expr)


def _dims(rest: tuple[Any, ...]) -> Any:
    """The dimensions among the arguments of any overload: a whole-tensor one has at most a dtype."""
    return rest[0] if rest and not isinstance(rest[0], torch.dtype) else None


def _reduction(op: str) -> Rule:
    def lower(builder: Builder, out: View, x: View, *rest: Any) -> None:
        need(out.dtype is not torch.bool or op in ("max", "min"), "it adds booleans")
        builder.reduce(op, load(x).to(out.dtype), axes_of(x, _dims(rest)), out)

    return lower


lower_sum = _reduction("sum")
lower_prod = _reduction("prod")
lower_amax = _reduction("max")
lower_amin = _reduction("min")


def _logical(op: str) -> Rule:
    def lower(builder: Builder, out: View, x: View, dims: Any = None, keepdim: bool = False) -> None:
        builder.reduce(op, load(x).to(torch.bool), [] if dims == [] else axes_of(x, dims), out)

    return lower


lower_any = _logical("max")
lower_all = _logical("min")


def lower_mean(builder: Builder, out: View, x: View, *rest: Any) -> None:
    store_kept(builder, out, mean(builder, load(x).to(working(out.dtype)), axes_of(x, _dims(rest))))


def _first_extreme(
    builder: Builder, op: str, x: View, axes: list[int], out: View, values: View | None
) -> None:
    best = load(builder.reduce(op, load(x), axes, values))
    steps = dict(zip(axes, contiguous_strides([x.shape[axis] for axis in axes]), strict=True))
    position = load(View(COUNTING, 0, x.shape, tuple(steps.get(dim, 0) for dim in range(x.rank))))
    is_extreme = load(x).eq(best) | load(x).is_nan()
    builder.reduce("min", where(is_extreme, position, count_of(x, axes) - 1), axes, out)


def _extreme(op: str) -> Rule:
    def lower(builder: Builder, out: Any, x: View, dim: Any = None, keepdim: bool = False) -> None:
        if dim is None:
            builder.reduce(op, load(x), axes_of(x, None), out)
        else:
            values, positions = out
            _first_extreme(builder, op, x, axes_of(x, dim), positions, values)

    return lower


def _position_of_extreme(op: str) -> Rule:
    def lower(builder: Builder, out: View, x: View, dim: int | None, keepdim: bool) -> None:
        _first_extreme(builder, op, x, axes_of(x, dim), out, None)

    return lower


lower_max = _extreme("max")
lower_min = _extreme("min")
lower_argmax = _position_of_extreme("max")
lower_argmin = _position_of_extreme("min")


def _variance(root: bool) -> Rule:
    def lower(builder: Builder, out: Any, x: View, dims: Any, correction: Any, keepdim: bool) -> None:
        axes, wide = axes_of(x, dims), load(x).to(torch.float64)  # as torch does
        count, correction = count_of(x, axes), 1 if correction is None else correction
        freedom = as_number(count) - correction
        need(
            math.isfinite(correction) and count > math.floor(correction),
            "it has no degrees of freedom, and torch warns",
        )
        centre = centre_of(builder, wide, axes)
        variance = load(builder.reduce("sum", (wide - centre) * (wide - centre), axes)) / freedom
        result, out_mean = (out, None) if type(out) is View else out
        store_kept(builder, result, variance.apply("sqrt") if root else variance)
        if out_mean:
            store_kept(builder, out_mean, centre)

    return lower


lower_var = _variance(root=False)
lower_std = _variance(root=True)


def lower_vector_norm(
    builder: Builder, out: View, view: View, order: Any, dims: Any, keepdim: bool, _: Any
) -> None:
    x, axes = abs(load(view).to(working(out.dtype))), axes_of(view, dims)
    need(order in (1, 2, INF, -INF), "it is a norm of unusual order")
    if order == 2 and count_of(view, axes) > 1:
        store_kept(builder, out, load(builder.reduce("sum", x * x, axes)).apply("sqrt"))
    else:
        builder.reduce({INF: "max", -INF: "min"}.get(order, "sum"), x, axes, out)


def lower_norm(builder: Builder, out: View, view: View, order: Any, *rest: Any) -> None:
    lower_vector_norm(builder, out, view, 2 if order is None else order, _dims(rest), False, None)


def lower_logsumexp(builder: Builder, out: View, view: View, dims: Any, keepdim: bool) -> None:
    x, axes = load(view).to(out.dtype), axes_of(view, dims)
    peak = load(builder.reduce("max", x, axes))
    peak = where(abs(peak).eq(INF), 0, peak)
    store_kept(builder, out, log(load(builder.reduce("sum", exp(x - peak), axes))) + peak)


def _running(op: str) -> Rule:
    def lower(builder: Builder, out: View, x: View, dim: int, dtype: Any) -> None:
        need(out.dtype is not torch.bool, "it adds booleans")
        expr = load(x).to(out.dtype)
        builder.accumulate(op, out, expr.to(torch.float64) if out.dtype is torch.float32 else expr, dim)

    return lower


lower_cumsum = _running("sum")
lower_cumprod = _running("prod")
