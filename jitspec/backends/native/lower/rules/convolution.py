"""Convolution of any rank, as a contraction over a view of overlapping windows."""

from __future__ import annotations

from typing import Any

import torch

from .....core.ir import need
from ...ir.expressions import load
from ...ir.views import View
from ..builder import Builder
from .movement import pad
from .windows import Windows

NARROW = 12
MAX_COPIED = 1 << 17  # elements
MAX_TRANSPOSED_WORK = 1 << 24  # multiplications; beyond it torch's blocked kernels win


def _grouped(view: View, dim: int, groups: int) -> View:
    return view.split(dim, groups, view.shape[dim] // groups)


def _aligned(builder: Builder, y: View, x: View, filters: View, windows: Windows) -> tuple[View, View, View]:
    """The three tensors over the dimensions batch, group, output channel, input channel, position and window.

    `filters` comes grouped.
    """
    rank, groups = windows.rank, filters.shape[0]
    seen = _grouped(windows.over(windows.padded(builder, x, 0)), 1, groups).unsqueeze(2)
    return (
        _grouped(y, 1, groups).unsqueeze(3).unsqueeze(-1, rank),
        seen,
        filters.unsqueeze(3, rank).unsqueeze(0),
    )


def _channels_last(builder: Builder, shape: tuple[int, ...], dtype: torch.dtype, dim: int) -> View:
    order = [*range(dim), *range(dim + 1, len(shape)), dim]
    return builder.temp([shape[d] for d in order], dtype).permute(*map(order.index, range(len(shape))))


def _convolve(builder: Builder, out: View, x: View, filters: View, bias: View | None, *geometry: Any) -> None:
    windows, groups = Windows(out.shape[2:], filters.shape[3:], *geometry), filters.shape[0]
    init = bias and _grouped(bias, 0, groups).unsqueeze(2, 1 + 2 * windows.rank)
    result, is_awkward = out, out.shape[-1] < NARROW or windows.stride[-1] * x.strides[-1] > 1
    if groups == out.shape[1] == x.shape[1] and groups >= 8 and is_awkward:
        # Depthwise, with rows that do not fill a vector: run the vectors across the channels instead.
        need(x.strides[1] != 1 or x.numel <= MAX_COPIED, "torch pads a large input without copying it")
        result = _channels_last(builder, out.shape, out.dtype, 1)
        padded = _channels_last(builder, windows.padded_shape(x.shape), x.dtype, 1)
        pad(builder, padded, x, [0, 0, *windows.padding], 0)
        weights = _channels_last(builder, filters.shape, filters.dtype, 0)
        builder.store(weights, filters)
        x, filters, windows = (
            padded,
            weights,
            Windows(windows.counts, windows.size, windows.stride, [0], windows.dilation),
        )
    builder.contract(*_aligned(builder, result, x, filters, windows), init)
    if result is not out:
        builder.store(out, result)


def _spread(builder: Builder, out: View, x: View, filters: View, bias: View | None, *geometry: Any) -> None:
    """The transposed convolution: an ordinary one with mirrored filters, over an input spaced by zeros."""
    need(out.numel * filters.numel // out.shape[1] <= MAX_TRANSPOSED_WORK, "it is large and transposed")
    windows, filters = Windows(x.shape[2:], filters.shape[3:], *geometry), filters.transpose(1, 2)
    reaches = [(size - 1) * gap for size, gap in zip(windows.size, windows.dilation, strict=True)]
    if max(windows.stride) > 1:
        sizes = [(count - 1) * step + 1 for count, step in zip(windows.counts, windows.stride, strict=True)]
        spaced = places = builder.temp((*x.shape[:2], *sizes), x.dtype)
        for dim, (count, step) in enumerate(zip(windows.counts, windows.stride, strict=True), 2):
            places = places.narrow(dim, 0, count, step)
        builder.store(spaced, 0)
        builder.store(places, x)
        x = spaced
    padded = builder.temp(
        (*x.shape[:2], *(n + r for n, r in zip(out.shape[2:], reaches, strict=True))), x.dtype
    )
    pad(builder, padded, x, [0, 0, *(r - p for r, p in zip(reaches, windows.padding, strict=True))], 0)
    for dim in windows.axes:
        filters = filters.flip(dim)
    _convolve(builder, out, padded, filters, bias, [1], [0], windows.dilation)


def lower_convolution(
    builder: Builder, out: View, x: View, weight: View, bias: View | None, *options: Any
) -> None:
    *geometry, transposed, _, groups = options
    need(out.dtype.is_floating_point and weight.numel and x.numel and out.numel, "it is empty or on integers")
    (_spread if transposed else _convolve)(builder, out, x, _grouped(weight, 0, groups), bias, *geometry)


def lower_convolution_backward(
    builder: Builder, out: Any, grad: View, x: View, weight: View, *options: Any
) -> None:
    _, *geometry, transposed, _, groups, _ = options
    need(weight.numel and x.numel and grad.numel, "it is empty")
    need(grad.numel * weight.numel // grad.shape[1] <= MAX_TRANSPOSED_WORK, "it is large")
    if out[0]:
        (_convolve if transposed else _spread)(
            builder, out[0], grad, _grouped(weight, 0, groups), None, *geometry
        )
    if out[1]:
        y, source = (x, grad) if transposed else (grad, x)
        windows = Windows(y.shape[2:], weight.shape[2:], *geometry)
        y, seen, filters = _aligned(builder, y, source, _grouped(out[1], 0, groups), windows)
        builder.contract(filters, y, seen)
    if out[2]:
        builder.reduce("sum", load(grad), [0, *range(2, grad.rank)], out[2])
