"""Convolution of any rank, as a contraction over a view of overlapping windows.

Kernels multiply weights by the zeros of the padding, and by those between the inputs of a transposed
convolution. Torch does so or not depending on the sizes and the processor, and some of its own kernels
multiply inputs by zeros. That shows only in NaN and infinities, so those are declined where it matters.
"""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, NamedTuple

import torch

from .....core.ir import need
from .....core.sizes import hint, is_symbolic, same
from ...ir.convolve import Convolve
from ...ir.expressions import INF, load
from ...ir.views import View
from ..builder import Builder
from .convolution_costs import leave_if_slower
from .movement import pad
from .small_convolutions import convolve_filterwise
from .windows import Windows

# A depthwise convolution is vectorised across its channels if its rows are shorter than `NARROW`, and so
# would leave most lanes idle, and it has `MIN_CHANNELS`, which fill one 256-bit vector of float32.
NARROW = 12
MIN_CHANNELS = 8
MAX_COPIED = 1 << 17  # elements of a channels-last input that are worth copying in order to pad them
MAX_PHASES = 4  # of a transposed convolution. Each is a kernel to compile.
MAX_TRANSPOSED_WORK = 1 << 24  # multiplications; beyond it torch's blocked kernels win


class WindowOptions(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]


def _grouped(view: View, dim: int, groups: int) -> View:
    return view.split(dim, groups, view.shape[dim] // groups)


def _ungrouped(filters: View) -> View | None:
    """None if the groups are not evenly spaced filters, as in a transposed convolution."""
    (groups, each), (group_step, step) = filters.shape[:2], filters.strides[:2]
    if same(each, 1):
        return filters.select(1, 0)
    is_even = same(groups, 1) or same(group_step, each * step)
    return filters.select(0, 0).replace_dim(0, [groups * each], [step]) if is_even else None


def _work(y: View, filters: View) -> int:
    """The multiplications that it takes to compute `y`, at the hints."""
    return hint(y.numel) * hint(filters.numel) // hint(y.shape[1])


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


def _convolve(
    builder: Builder, out: View, x: View, filters: View, bias: View | None, geometry: WindowOptions
) -> None:
    windows, groups = Windows(out.shape[2:], filters.shape[3:], *geometry), filters.shape[0]
    weight = _ungrouped(filters)
    sums = weight and convolve_filterwise(builder, out, x, weight, windows)
    if weight and not sums and (statement := windows.as_statement(out, x, weight)):
        builder.statements.append(statement)
        sums = statement.out
    if sums:
        total = load(sums.with_unit_dims(out.shape))
        return builder.store(out, total + load(bias.unsqueeze(1, windows.rank)) if bias else total)
    init = bias and _grouped(bias, 0, groups).unsqueeze(2, 1 + 2 * windows.rank)
    result = out
    wastes_lanes = hint(out.shape[-1]) < NARROW or hint(windows.stride[-1] * x.strides[-1]) > 1
    if groups == out.shape[1] == x.shape[1] and groups >= MIN_CHANNELS and wastes_lanes:
        # Depthwise, with rows that do not fill a vector: run the vectors across the channels instead.
        need(
            hint(x.strides[1]) != 1 or hint(x.numel) <= MAX_COPIED,
            "torch pads a large input without copying it",
        )
        result = _channels_last(builder, out.shape, out.dtype, 1)
        padded = _channels_last(builder, windows.padded_shape(x.shape), x.dtype, 1)
        pad(builder, padded, x, [0, 0, *windows.padding], 0)
        weights = _channels_last(builder, filters.shape, filters.dtype, 0)
        builder.store(weights, filters)
        x, filters = padded, weights
        windows = Windows(windows.counts, windows.size, windows.stride, [0], windows.dilation)
    elif windows.is_pointwise and is_symbolic(x.shape[2:]) and max(map(hint, windows.stride)) > 1:
        # Once the pixels that it reads are gathered, they are one long row of a matmul.
        seen = windows.over(x)
        x = builder.contiguous(seen.with_unit_dims(seen.shape[: x.rank]))
        windows = Windows(windows.counts, [1], [1], [0])
    builder.contract(*_aligned(builder, result, x, filters, windows), init)
    if result is not out:
        builder.store(out, result)


def _convolve_by_phases(
    builder: Builder, out: View, x: View, filters: View, bias: View | None, windows: Windows
) -> bool:
    """A transposed convolution without zeros. Returns whether `Convolve`'s kernels can serve.

    A *phase* is the outputs whose positions are equal modulo the stride. Every stride-th tap reaches them,
    so each is an ordinary convolution.
    """
    weight, strides, rank = _ungrouped(filters), windows.stride, windows.rank
    if weight is None or is_symbolic(
        (out.shape[1:], windows.size, strides, windows.padding, windows.dilation)
    ):
        return False
    if (
        math.prod(strides) > MAX_PHASES
        or max(windows.dilation) > 1
        or any(map(operator.lt, windows.size, strides))
    ):
        return False
    counts = [-(-size // step) for size, step in zip(out.shape[2:], strides, strict=True)]
    phases, statements = builder.temp((*out.shape[:2], *strides, *counts), out.dtype), []
    for phase in itertools.product(*map(range, strides)):
        taps, result, padding = weight, phases, []
        for dim, (place, step, before) in enumerate(zip(phase, strides, windows.padding, strict=True), 2):
            shift, first = divmod(place + before, step)
            count = len(range(first, weight.shape[dim], step))
            taps, result = taps.narrow(dim, first, count, step).flip(dim), result.select(2, place)
            padding.append(count - 1 - shift)
        statement = Windows(counts, taps.shape[2:], [1], padding).as_statement(result, x, taps)
        if statement is None or min(padding) < 0:
            return False
        statement.out = result.unsqueeze(2, 2 - rank)
        statements.append(statement)
    builder.statements += statements
    interleaved = builder.temp((*out.shape[:2], *map(operator.mul, counts, strides)), out.dtype)
    places, order = interleaved, [0, 1]
    for dim in range(rank):
        places = places.split(2 + 2 * dim, counts[dim], strides[dim])
        order += [2 + rank + dim, 2 + dim]
    sources = phases.permute(*order)
    if strides[-1] == 2:  # two stores are paired and shuffled together, where one would be scalar code
        for place in range(2):
            builder.store(places.select(-1, place), sources.select(-1, place))
    else:
        builder.store(places, sources)
    total = load(interleaved._replace(shape=out.shape))
    builder.store(out, total + load(bias.unsqueeze(1, rank)) if bias else total)
    return True


def _convolve_transposed(
    builder: Builder, out: View, x: View, filters: View, bias: View | None, geometry: WindowOptions
) -> None:
    """The transposed convolution: an ordinary one with mirrored filters, over an input spaced by zeros."""
    windows, filters = Windows(x.shape[2:], filters.shape[3:], *geometry), filters.transpose(1, 2)
    if _convolve_by_phases(builder, out, x, filters, bias, windows):
        return
    need(_work(out, filters) <= MAX_TRANSPOSED_WORK, "it is large and transposed")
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
    _convolve(builder, out, padded, filters, bias, WindowOptions([1], [0], windows.dilation))


def _require_finite(builder: Builder, view: View) -> None:
    builder.require(abs(load(view)) < INF, declines=True)


def _require_finite_weights(builder: Builder, out: View, weight: View) -> None:
    """Follows the convolution, whose result shows such a weight too."""
    if statement := next((s for s in builder.statements if isinstance(s, Convolve)), None):
        statement.declines = True
    else:
        _require_finite(builder, min(weight, out, key=lambda view: hint(view.numel)))


def lower_convolution(
    builder: Builder,
    out: View,
    x: View,
    weight: View,
    bias: View | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> None:
    need(out.dtype.is_floating_point and weight.numel and x.numel and out.numel, "it is empty or on integers")
    if not transposed:
        windows = Windows(out.shape[2:], weight.shape[2:], stride, padding, dilation)
        leave_if_slower(builder, out, x, weight, windows)
    convolve = _convolve_transposed if transposed else _convolve
    convolve(builder, out, x, _grouped(weight, 0, groups), bias, WindowOptions(stride, padding, dilation))
    if x.dtype.itemsize == 2:  # torch multiplies pairs of channels, and fills up an odd one from a neighbour
        _require_finite(builder, x)
    if transposed:
        _require_finite(builder, out)
    elif not all(same(amount, 0) for amount in padding):
        _require_finite_weights(builder, out, weight)


def lower_convolution_backward(
    builder: Builder,
    out: Any,
    grad: View,
    x: View,
    weight: View,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    output_mask: list[bool],
) -> None:
    need(weight.numel and x.numel and grad.numel, "it is empty")
    need(_work(grad, weight) <= MAX_TRANSPOSED_WORK, "it is large")
    grad_x, grad_weight, grad_bias = out
    geometry = WindowOptions(stride, padding, dilation)
    if grad_x:
        convolve = _convolve if transposed else _convolve_transposed
        convolve(builder, grad_x, grad, _grouped(weight, 0, groups), None, geometry)
    if grad_weight:
        y, source = (x, grad) if transposed else (grad, x)
        windows = Windows(y.shape[2:], weight.shape[2:], *geometry)
        y, seen, filters = _aligned(builder, y, source, _grouped(grad_weight, 0, groups), windows)
        builder.contract(filters, y, seen)
    is_pointwise = Windows(grad.shape[2:], weight.shape[2:], *geometry).is_pointwise
    if not (is_pointwise and same(math.prod(stride), 1)):
        for result in filter(None, (grad_x, grad_weight)):
            _require_finite(builder, result)
    if grad_bias:
        builder.reduce("sum", load(grad), [0, *range(2, grad.rank)], grad_bias)
