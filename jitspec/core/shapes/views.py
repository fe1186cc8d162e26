"""Views. Each has exact strides, and says how far after its operand it starts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .. import sizes
from ..tensor_spec import TensorSpec, contiguous_strides, extent
from .results import Strided, axis, larger, require, resized, size_of_tensor, smaller, steps_in

_NO_END = 2**62  # `x[a:]` arrives with the largest int64 as its end. No tensor is as long as this.


def alias(x: TensorSpec) -> Strided:
    return Strided(x.shape, x.strides)


def _select_dims(x: TensorSpec, dims: Sequence[int], shift: int = 0) -> Strided:
    return Strided([x.shape[dim] for dim in dims], [x.strides[dim] for dim in dims], shift)


def _other_dims(x: TensorSpec, *dims: int) -> list[int]:
    return [dim for dim in range(len(x.shape)) if dim not in dims]


# Reshaping


def view(x: TensorSpec, shape: Sequence[int] | torch.dtype) -> Strided:
    if isinstance(shape, torch.dtype):
        require(shape.itemsize == x.dtype.itemsize)  # else it depends on the storage offset
        return alias(x)
    count = math.prod(x.shape)
    given = [size if size >= 0 else int(size) for size in shape]
    known = math.prod(size for size in given if size >= 0)
    shape = [size_of_tensor(size if size >= 0 else count // known) for size in given]
    require(math.prod(shape) == count)
    return Strided(shape, _view_strides(x, shape) if count > 1 else contiguous_strides(shape))


def _view_strides(x: TensorSpec, shape: Sequence[int]) -> list[int]:
    """Torch's `computeStride`, but only dimensions that merge have their strides compared."""
    old = [(size, stride) for size, stride in zip(x.shape, x.strides, strict=True) if size != 1]
    pending, strides = list(shape), []
    old_count = new_count = 1  # of the dimensions in this group, which starts with a stride of `step`
    step = old[-1][1]
    while old:
        old_count *= old.pop()[0]
        while pending and (sizes.hint(new_count) < sizes.hint(old_count) or pending[-1] == 1):
            strides.append(new_count * step)
            new_count *= pending.pop()
        if not old:
            break
        outer = old[-1][1]
        if sizes.same(old_count, new_count) or sizes.hint(outer) != sizes.hint(old_count * step):
            require(old_count == new_count)
            old_count, new_count, step = 1, 1, outer
        else:
            require(outer == old_count * step)
    return strides[::-1]


def as_strided(
    x: TensorSpec, shape: Sequence[int], strides: Sequence[int], storage_offset: int | None = None
) -> Strided:
    """The storage is known to reach only as far as `x` does."""
    start = 0 if storage_offset is None else storage_offset
    require(start >= 0 and all(stride >= 0 for stride in strides))
    require(start + extent(shape, strides) <= extent(x.shape, x.strides))
    return Strided(shape, strides, start, from_storage=storage_offset is not None)


def expand(x: TensorSpec, shape: Sequence[int], implicit: bool = False) -> Strided:
    added = len(shape) - len(x.shape)
    new_shape: list[int] = []
    strides: list[int] = []
    for dim in reversed(range(len(shape))):
        if dim >= added:
            size, stride = x.shape[dim - added], x.strides[dim - added]
        else:
            size, stride = 1, new_shape[0] * strides[0] if strides else 0
        if shape[dim] != -1 and shape[dim] != size:
            size, stride = shape[dim], 0
        new_shape.insert(0, size)
        strides.insert(0, stride)
    return Strided(new_shape, strides)


def squeeze(x: TensorSpec, dims: int | Sequence[int] | None = None) -> Strided:
    rank = len(x.shape)
    listed = range(rank) if dims is None else dims if isinstance(dims, Sequence) else [dims]
    dropped = [axis(dim, rank) for dim in listed if rank and x.shape[dim] == 1]
    return _select_dims(x, _other_dims(x, *dropped))


def unsqueeze(x: TensorSpec, dim: int) -> Strided:
    dim = axis(dim, len(x.shape) + 1)
    stride = x.shape[dim] * x.strides[dim] if dim < len(x.shape) else 1
    return Strided((*x.shape[:dim], 1, *x.shape[dim:]), (*x.strides[:dim], stride, *x.strides[dim:]))


def view_as_real(x: TensorSpec) -> Strided:
    return Strided((*x.shape, 2), (*(2 * stride for stride in x.strides), 1))


def view_as_complex(x: TensorSpec) -> Strided:
    require(x.shape[-1] == 2 and x.strides[-1] == 1)
    require(all(size == 1 or stride % 2 == 0 for size, stride in zip(x.shape, x.strides[:-1], strict=False)))
    return Strided(x.shape[:-1], [stride // 2 for stride in x.strides[:-1]])


# Reordering dimensions


def permute(x: TensorSpec, dims: Sequence[int]) -> Strided:
    return _select_dims(x, dims)


def transpose(x: TensorSpec, first: int = 0, second: int = -1) -> Strided:
    dims = list(range(len(x.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _select_dims(x, dims)


# Parts


def _narrow(x: TensorSpec, dim: int, start: int, length: int) -> Strided:
    return Strided(resized(x.shape, dim, length), x.strides, start * x.strides[dim])


def _bound(index: int, size: int) -> int:
    """An end of a slice, clamped as in Python."""
    if type(index) is int and abs(index) >= _NO_END:
        return size if index > 0 else 0
    if index < 0:
        return larger(index + size, 0)
    return smaller(index, size)


def slice_range(size: int, start: int | None, end: int | None, step: int) -> tuple[int, int]:
    """The first index of a slice, and its length."""
    require(step > 0)
    first = 0 if start is None else _bound(start, size)
    last = size if end is None else _bound(end, size)
    return first, steps_in(larger(last - first, 0), step)


def slice_dim(x: TensorSpec, dim: int, start: int | None, end: int | None, step: int) -> Strided:
    first, length = slice_range(x.shape[dim], start, end, step)
    return _narrow(x, dim, first, length)._replace(strides=resized(x.strides, dim, x.strides[dim] * step))


def select(x: TensorSpec, dim: int, index: int) -> Strided:
    dim = axis(dim, len(x.shape))
    if index < 0:
        index += x.shape[dim]
    require(0 <= index < x.shape[dim])
    return _select_dims(x, _other_dims(x, dim), index * x.strides[dim])


def unbind(x: TensorSpec, dim: int) -> tuple[Strided, ...]:
    return tuple(select(x, dim, index) for index in range(x.shape[dim]))


def split(x: TensorSpec, length: int, dim: int) -> tuple[Strided, ...]:
    """The number of pieces is a constant."""
    size = x.shape[dim]
    if size == 0:
        require(length >= 0)
        return (alias(x),)
    whole = (sizes.hint(size) - 1) // sizes.hint(length)
    require(0 < size - whole * length <= length)
    return split_with_sizes(x, [length] * whole + [size - whole * length], dim)


def split_with_sizes(x: TensorSpec, lengths: Sequence[int], dim: int) -> tuple[Strided, ...]:
    pieces, start = [], 0
    for length in lengths:
        pieces.append(_narrow(x, dim, start, length))
        start += length
    require(start == x.shape[dim])
    return tuple(pieces)


def unfold(x: TensorSpec, dim: int, length: int, step: int) -> Strided:
    size, stride = (x.shape[dim], x.strides[dim]) if x.shape else (1, 1)
    require(length <= size and step > 0)
    windows = resized(x.shape, dim, (size - length) // step + 1)
    return Strided((*windows, length), (*resized(x.strides, dim, stride * step), stride))


def diagonal(x: TensorSpec, offset: int, first: int, second: int) -> Strided:
    first, second = axis(first, len(x.shape)), axis(second, len(x.shape))
    row, column = (0, offset) if offset >= 0 else (-offset, 0)
    length = larger(smaller(x.shape[first] - row, x.shape[second] - column), 0)
    shift = row * x.strides[first] + column * x.strides[second] if length else 0
    rest = _select_dims(x, _other_dims(x, first, second))
    return Strided((*rest.shape, length), (*rest.strides, x.strides[first] + x.strides[second]), shift)
