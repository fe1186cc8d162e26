"""Matmuls. `einsum`, `linear` and `matmul` reach the dispatcher as these."""

from __future__ import annotations

from typing import Any

from .....core.ir import need
from ...ir.expressions import load, working
from ...ir.views import View
from ..builder import Builder


def lower_mm(builder: Builder, out: View, a: View, b: View) -> None:
    builder.matmul(out, a, b)


def lower_addmm(builder: Builder, out: View, bias: View, a: View, b: View, beta: Any, alpha: Any) -> None:
    need(complex not in (type(beta), type(alpha)) and alpha != 0, "it has an unusual factor")
    if alpha == 1 and beta in (0, 1):
        return builder.matmul(out, a, b, bias.expand(out.shape) if beta else None)
    product = builder.temp(out.shape, working(out.dtype))
    builder.matmul(product, a, b)
    builder.store(out, load(product) * alpha + load(bias) * beta if beta else load(product) * alpha)


def lower_mv(builder: Builder, out: View, matrix: View, vector: View) -> None:
    builder.contract(out.unsqueeze(1), vector, matrix)


def lower_addmv(
    builder: Builder, out: View, bias: View, matrix: View, vector: View, beta: Any, alpha: Any
) -> None:
    row, bias = out.unsqueeze(0), bias.expand(out.shape)
    lower_addmm(builder, row, bias, vector.unsqueeze(0), matrix.transpose(), beta, alpha)


def lower_cross(builder: Builder, out: View, a: View, b: View, dim: int) -> None:
    (a0, a1, a2), (b0, b1, b2) = (map(load, view.chunks(3, dim)) for view in (a, b))
    products = (a1 * b2, a2 * b1), (a2 * b0, a0 * b2), (a0 * b1, a1 * b0)
    for part, (first, second) in zip(out.chunks(3, dim), products, strict=True):
        builder.store(part, first.to(out.dtype) - second.to(out.dtype))  # torch rounds each to a half type


def lower_dot(builder: Builder, out: View, a: View, b: View) -> None:
    builder.reduce("sum", load(a) * load(b), [0], out)
