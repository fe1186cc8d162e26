"""The distances between all pairs of rows: `cdist`, and its backward pass."""

from __future__ import annotations

import torch

from .....core.ir import need
from .....core.sizes import hint, hints
from ...ir.expressions import INF, Expr, load, where
from ...ir.views import View
from ..builder import Builder
from .reductions import store_kept

MAX_WIDENED, MAX_WIDENED_WORK = 64, 1 << 18  # coordinates, or else products, for which float64 still wins
FLOAT64_NOISE = 2.0**-42  # relative: above the rounding of a long sum, and far below what float32 resolves
# Kernels do a longer sum in float64, and then lose to torch once that fills vectors with the coordinates.
MAX_SUMMED_ROWS, MIN_VECTORISED = 64, 16
_ORDERS = (1, 2, INF)


def _check_dtypes(left: View, right: View) -> None:
    need(left.dtype is right.dtype and left.dtype in (torch.float32, torch.float64), f"it uses {left.dtype}")


def _differences(left: View, right: View) -> Expr:
    """In the shape [..., rows of left, rows of right, coordinates]."""
    _check_dtypes(left, right)
    return load(left.unsqueeze(-2)) - load(right.unsqueeze(-3))


def lower_cdist(builder: Builder, out: View, left: View, right: View, order: float, _: int | None) -> None:
    need(order in _ORDERS, "it is a norm of unusual order")
    difference = _differences(left, right)
    if order == 2:
        store_kept(builder, out, load(builder.reduce("sum", difference * difference, [-1])).apply("sqrt"))
    elif order == 1:
        builder.reduce("sum", abs(difference), [-1], out)
    else:  # torch's maximum skips NaN
        builder.reduce("max", where(difference.is_nan(), 0, abs(difference)), [-1], out)


def lower_euclidean(builder: Builder, out: View, left: View, right: View) -> None:
    """`|a|² + |b|² - 2 a·b`, as in torch. It cancels for points that are close, so it is done in float64."""
    _check_dtypes(left, right)
    coordinates = hint(left.shape[-1])
    is_small = coordinates <= MAX_WIDENED or coordinates * hint(out.numel) <= MAX_WIDENED_WORK
    need(
        is_small or out.dtype is torch.float64,
        "torch's matmul in float32 is as fast on this many coordinates",
    )
    left, right = (builder.compute(load(x).to(torch.float64)) for x in (left, right))
    a, b = (builder.reduce("sum", load(x) * load(x), [-1]) for x in (left, right))
    products = builder.temp(out.shape, torch.float64)
    builder.matmul(products, left, right.transpose())
    squares = load(a) + load(b.transpose())
    total = load(products) * -2 + squares
    # The backward pass divides by each distance but zero, so equal points must not be left with noise.
    noise = squares * FLOAT64_NOISE if out.dtype is torch.float32 else 0
    builder.store(out, where(total < noise, 0, total).to(out.dtype).apply("sqrt"))


def lower_cdist_backward(
    builder: Builder, out: View, grad: View, left: View, right: View, order: float, distances: View
) -> None:
    need(order in _ORDERS, "it is a norm of unusual order")
    difference = _differences(left, right)
    weight, distance = load(grad.unsqueeze(-1)), load(distances.unsqueeze(-1))
    if order == 2:
        rows, coordinates = hints(right.shape[-2:])
        need(rows <= MAX_SUMMED_ROWS or coordinates < MIN_VECTORISED, "torch is as fast on this many points")
        scale = load(builder.compute(where(distance.eq(0), 0, weight / distance)))
        terms = difference * scale
    else:
        terms = weight * _unless_nan(difference, difference.like(difference > 0) - (difference < 0))
        if order == INF:
            gap = abs(difference) - distance
            terms = terms * _unless_nan(gap, gap.eq(0))
    builder.reduce("sum", terms, [-2], out)


def _unless_nan(x: Expr, value: Expr) -> Expr:
    return where(x.is_nan(), x, value)
