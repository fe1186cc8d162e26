"""Copies, joins and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import sizes
from ..tensor_spec import TensorSpec, is_channels_last, significant_strides
from . import views
from .elementwise import require_expands
from .results import FromData, Strided, axis, keep, require, require_shape, resized, size_of_tensor


def cat(tensors: Sequence[TensorSpec], dim: int) -> list[int]:
    joined = [x for x in tensors if x.shape != (0,)] or tensors[:1]  # torch skips these, whatever the rank
    for x in joined[1:]:
        require_shape(x, resized(joined[0].shape, dim, x.shape[dim]))
    return resized(joined[0].shape, dim, sum(x.shape[dim] for x in joined))


def stack(tensors: Sequence[TensorSpec], dim: int) -> list[int]:
    shape = list(tensors[0].shape)
    for x in tensors[1:]:
        require_shape(x, shape)
    shape.insert(axis(dim, len(shape) + 1), len(tensors))
    return shape


def repeat(x: TensorSpec, repeats: Sequence[int]) -> list[int]:
    require(all(size_of_tensor(count) >= 0 for count in repeats))  # kernels loop over each count
    shape = (1,) * (len(repeats) - len(x.shape)) + x.shape
    return [size * count for size, count in zip(shape, repeats, strict=True)]


def roll(x: TensorSpec, shifts: Sequence[int], dims: Sequence[int]) -> list[int]:
    if is_channels_last(x.shape, x.strides):  # it joins two slices, and an empty one has no memory format
        for shift, dim in zip(shifts, dims, strict=False):
            keep(shift % x.shape[dim])
    return list(x.shape)


def pixel_shuffle(x: TensorSpec, factor: int) -> list[int]:
    *batch, channels, height, width = x.shape
    require(channels % factor**2 == 0)
    return [*batch, channels // factor**2, height * factor, width * factor]


def pixel_unshuffle(x: TensorSpec, factor: int) -> list[int]:
    *batch, channels, height, width = x.shape
    require(height % factor == 0 and width % factor == 0)
    return [*batch, channels * factor**2, height // factor, width // factor]


def channel_shuffle(x: TensorSpec, groups: int) -> list[int]:
    require(groups > 0 and x.shape[1] % groups == 0)
    return list(x.shape)


def diag_embed(x: TensorSpec, offset: int, first: int, second: int) -> list[int]:
    shape = list(x.shape[:-1])
    for dim in sorted(axis(dim, len(x.shape) + 1) for dim in (first, second)):
        shape.insert(dim, x.shape[-1] + abs(offset))
    return shape


def diagonal_copy(x: TensorSpec, *options: int) -> list[int]:
    return list(views.diagonal(x, *options).shape)


def pack_padded(x: TensorSpec, lengths: TensorSpec, batch_first: bool) -> tuple[list[Any], list[Any]]:
    require_shape(lengths, [x.shape[0 if batch_first else 1]])
    return [FromData(), *x.shape[2:]], [FromData()]


# Padding


def _pads(x: TensorSpec, pads: Sequence[int]) -> list[tuple[int, int, int]]:
    """The size of each dimension, and how much it gains before and after."""
    pairs = list(zip(pads[::2], pads[1::2], strict=True))
    pairs += [(0, 0)] * (len(x.shape) - len(pairs))
    return [(size, *pair) for size, pair in zip(x.shape, reversed(pairs), strict=True)]


def pad(x: TensorSpec, pads: Sequence[int]) -> list[int]:
    return [before + size + after for size, before, after in _pads(x, pads)]


def constant_pad(x: TensorSpec, pads: Sequence[int], value: Any) -> list[int]:
    for size, before, after in _pads(x, pads):
        require(size + before >= 0 and size + after >= 0)
    strides = sizes.hints(significant_strides(x.shape, x.strides))
    if strides != sorted(strides, reverse=True):  # if it only crops, it keeps the order of the dimensions
        keep(any(amount > 0 for amount in pads))
    return pad(x, pads)


def reflection_pad(x: TensorSpec, pads: Sequence[int]) -> list[int]:
    padded = _pads(x, pads)[-(len(pads) // 2) :]
    require(all(before < size and after < size for size, before, after in padded))
    return pad(x, pads)


def pad_backward(grad: TensorSpec, x: TensorSpec, pads: Sequence[int]) -> list[int]:
    require_shape(grad, pad(x, pads))
    return list(x.shape)


def reflection_pad_backward(grad: TensorSpec, x: TensorSpec, pads: Sequence[int]) -> list[int]:
    require_shape(grad, reflection_pad(x, pads))
    return list(x.shape)


# Writes into a view of a new tensor


def _view_backward(view: Any) -> Any:
    def rule(grad: TensorSpec, shape: Sequence[int], *options: int) -> list[int]:
        whole = grad._replace(shape=tuple(shape), strides=(0,) * len(shape))
        require_expands(grad, view(whole, *options).shape)
        return list(shape)

    return rule


def _view_scatter(view: Any) -> Any:
    def rule(x: TensorSpec, source: TensorSpec, *options: int) -> Strided:
        require_shape(source, view(x, *options).shape)
        return views.alias(x)  # torch keeps even the gaps between its elements

    return rule


select_backward = _view_backward(views.select)
slice_backward = _view_backward(views.slice_dim)
diagonal_backward = _view_backward(views.diagonal)
unfold_backward = _view_backward(views.unfold)
select_scatter = _view_scatter(views.select)
slice_scatter = _view_scatter(views.slice_dim)
diagonal_scatter = _view_scatter(views.diagonal)
