"""Convolutions, pools and resampling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..tensor_spec import TensorSpec, is_channels_last
from .results import keep, require, require_shape, smaller

Ints = Sequence[int]


def _each(option: Ints | int, rank: int) -> list[int]:
    """An option for each spatial dimension."""
    listed = list(option) if isinstance(option, Sequence) else [option]
    return listed * rank if len(listed) == 1 else listed


def _pinned(option: Ints | int, rank: int) -> list[int]:
    return [int(number) for number in _each(option, rank)]


def _windows(
    lengths: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool = False
) -> list[int]:
    """A window may vary, as it does in `max_pool1d(x, x.size(2))`."""
    counts, rank = [], len(lengths)
    options = _each(stride, rank), _pinned(padding, rank), _pinned(dilation, rank)
    for length, taps, step, pad, gap in zip(lengths, kernel, *options, strict=True):
        require(taps > 0 and step > 0)
        slack = 2 * pad - gap * (taps - 1) - 1
        if ceil_mode:  # the last window may overhang, but must not start in the padding
            slack = smaller(slack + step - 1, pad - 1)
        counts.append((length + slack) // step + 1)
    return counts


# Convolutions


def convolution(x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None, *options: Any) -> list[int]:
    stride, padding, dilation, is_transposed, output_padding, groups = options
    batch, channels, *lengths = x.shape
    first, second, *kernel = weight.shape
    require(first % int(groups) == 0)
    inputs, outputs = (first, second * groups) if is_transposed else (second * groups, first)
    require(channels == inputs)
    require_shape(bias, [outputs])
    stride, output_padding = (_pinned(option, len(lengths)) for option in (stride, output_padding))
    _fix_backend(x, weight)
    if not is_transposed:
        return [batch, outputs, *_windows(lengths, kernel, stride, padding, dilation)]
    each = (_pinned(option, len(lengths)) for option in (stride, padding, dilation, output_padding))
    spread = [
        (length - 1) * step - 2 * pad + gap * (taps - 1) + extra + 1
        for length, taps, step, pad, gap, extra in zip(lengths, kernel, *each, strict=True)
    ]
    return [batch, outputs, *spread]


def _fix_backend(x: TensorSpec, weight: TensorSpec) -> None:
    """Torch picks a kernel by these sizes. NNPACK and some 3D kernels drop the channels-last format."""
    if len(x.shape) < 5 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        return
    if is_channels_last(x.shape, x.strides) or is_channels_last(weight.shape, weight.strides):
        keep(x.shape[0] >= 16)
        keep(x.shape[0] == 1 and math.prod(x.shape[:4]) > 20480)


def convolution_backward(
    grad: TensorSpec, x: TensorSpec, weight: TensorSpec, bias_shape: Any, *options: Any
) -> tuple[list[int], ...]:
    require_shape(grad, convolution(x, weight, None, *options[:-1]))
    return list(x.shape), list(weight.shape), [grad.shape[1]]


def im2col(x: TensorSpec, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> list[int]:
    counts = _windows(x.shape[-2:], kernel, stride, padding, dilation)
    require(all(count >= 1 for count in counts))
    return [*x.shape[:-3], x.shape[-3] * math.prod(kernel), math.prod(counts)]


def col2im(x: TensorSpec, lengths: Ints, kernel: Ints, *options: Ints) -> list[int]:
    shape = [*x.shape[:-2], x.shape[-2] // math.prod(kernel), *lengths]
    require_shape(x, im2col(x._replace(shape=tuple(shape)), kernel, *options))
    return shape


# Pools


def _max_pool(rank: int) -> Callable[..., Any]:
    def rule(x: TensorSpec, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, *rest: Any) -> Any:
        kernel = _each(kernel, rank)
        require(all(2 * pad <= taps for pad, taps in zip(_each(padding, rank), kernel, strict=True)))
        counts = _windows(x.shape[-rank:], kernel, stride or kernel, padding, dilation, rest[0])
        return [*x.shape[:-rank], *counts]

    return rule


def _average_pool(rank: int) -> Callable[..., Any]:
    def rule(x: TensorSpec, kernel: Ints, stride: Ints, padding: Ints, *rest: Any) -> Any:
        if rank == 3:
            require(all(n >= taps for n, taps in zip(x.shape[-3:], _each(kernel, 3), strict=True)))
        return _max_pool(rank)(x, kernel, stride, padding, [1], *rest)

    return rule


def _with_indices(pool: Callable[..., list[int]]) -> Callable[..., Any]:
    return lambda *args: (pool(*args), pool(*args))


def _backward(pool: Callable[..., list[int]]) -> Callable[..., Any]:
    """The gradient has the shape of the pool's result, and so have the indices, if it takes any."""

    def rule(grad: TensorSpec, x: TensorSpec, *rest: Any) -> list[int]:
        require_shape(grad, pool(x, *rest))
        if type(rest[-1]) is TensorSpec:
            require_shape(rest[-1], grad.shape)
        return list(x.shape)

    return rule


def resample(x: TensorSpec, lengths: Ints, *options: Any) -> list[int]:
    return [*x.shape[: -len(lengths)], *lengths]


def adaptive_pool_backward(grad: TensorSpec, x: TensorSpec, indices: TensorSpec | None = None) -> list[int]:
    require(grad.shape[:-2] == x.shape[:-2])
    require_shape(indices, grad.shape)
    return list(x.shape)


def upsample_backward(grad: TensorSpec, lengths: Ints, shape: Ints, *options: Any) -> list[int]:
    require_shape(grad, [*shape[:2], *lengths])
    return list(shape)


def grid_sample(x: TensorSpec, grid: TensorSpec, *options: Any) -> list[int]:
    require(grid.shape[0] == x.shape[0] and grid.shape[-1] == len(x.shape) - 2)
    return [*x.shape[:2], *grid.shape[1:-1]]


def grid_sample_backward(grad: TensorSpec, x: TensorSpec, grid: TensorSpec, *options: Any) -> Any:
    require_shape(grad, grid_sample(x, grid))
    return list(x.shape), list(grid.shape)


max_pool1d = _max_pool(1)
max_pool2d = _with_indices(_max_pool(2))
max_pool3d = _with_indices(_max_pool(3))
max_pool2d_backward = _backward(_max_pool(2))
max_pool3d_backward = _backward(_max_pool(3))
avg_pool2d = _average_pool(2)
avg_pool3d = _average_pool(3)
avg_pool2d_backward = _backward(avg_pool2d)
avg_pool3d_backward = _backward(avg_pool3d)
adaptive_max_pool = _with_indices(resample)
