"""The distances between all pairs of rows: `cdist`, and its backward pass."""

from __future__ import annotations

import torch

from .....core.ir import need
from .....core.sizes import Size, hints
from ...ir.expressions import INF, Expr, at_least, constant, load, where
from ...ir.views import View
from ..builder import Builder
from .reductions import store_kept

MAX_DIRECT = 3  # coordinates. With more, a matmul is faster than to subtract them.
# Kernels do a longer sum in float64, and then lose to torch once that fills vectors with the coordinates.
MAX_SUMMED_ROWS, MIN_VECTORISED = 64, 16
_ORDERS = (1, 2, INF)


def _differences(left: View, right: View) -> Expr:
    """In the shape [..., rows of left, rows of right, coordinates]."""
    need(left.dtype is right.dtype and left.dtype in (torch.float32, torch.float64), "of its dtypes")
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
    """Torch computes `|a|² + |b|² - 2 a·b`, which is NaN where a term overflows. Eager gets those calls."""
    _differences(left, right)
    a, b = (load(builder.reduce("sum", load(x) * load(x), [-1])) for x in (left, right))
    for squares in (a, b):
        builder.require(~(squares > torch.finfo(out.dtype).max / 4))
    if type(left.shape[-1]) is not Size and left.shape[-1] <= MAX_DIRECT:
        return lower_cdist(builder, out, left, right, 2, None)
    products = builder.temp(out.shape, out.dtype)
    builder.matmul(products, left, right.transpose())
    total = load(products) * -2 + a + load(b.view.transpose())
    builder.store(out, at_least(total, 0).apply("sqrt"))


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
        builder.require(distance < INF)  # torch's sign of NaN differs between its scalar and vector loops
        sign = where(
            difference > 0, constant(1, out.dtype), where(difference < 0, constant(-1, out.dtype), 0)
        )
        terms = weight * sign
        if order == INF:
            terms = terms * abs(difference).eq(distance)
    builder.reduce("sum", terms, [-2], out)
