"""Batched `matmul` on shadows, for the versions of torch whose C++ reads its sizes as plain ints.

It has to dispatch the same operators as `_matmul_impl` in ATen's `LinearAlgebra.cpp` does under a dispatch
mode. `linear`, attention and many derivatives depend on it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ...host import torch_override, torch_private
from .shadows import size_of, symbolic

aten = torch.ops.aten

IS_NEEDED = torch_private.VERSION < (2, 13)


def symbolic_matmul() -> contextlib.AbstractContextManager[None]:
    return torch_override.overriding(aten.matmul.default, _matmul) if IS_NEEDED else contextlib.nullcontext()


def _matmul(left: Tensor, right: Tensor) -> Any:
    ranks = left.dim(), right.dim()
    if max(ranks) <= 2 or min(ranks) == 0:
        return NotImplemented
    if torch.is_autocast_enabled(left.device.type):
        return NotImplemented  # it converts the operands, and calls `matmul` again
    transposed = right.mT if ranks[0] < ranks[1] else right  # torch takes this view just to look at it
    if ranks[1] <= 2 and (right.requires_grad or _has_even_rows(left)):
        return _folded(left, right)
    if ranks[0] == 2 and left.requires_grad:
        return _folded(right.mT, left.t()).mT.contiguous()
    if ranks[0] == 1 and (left.requires_grad or _has_even_rows(transposed)):
        return _folded(right.mT, left)
    if ranks == (3, 3) and _shape(left)[0] != _shape(right)[0]:
        return left.squeeze(0) @ right if _shape(left)[0] == 1 else left @ right.squeeze(0)
    return _broadcast(left, right)


def _shape(tensor: Tensor) -> list[int]:
    return [size_of(size) for size in tensor.shape]


def _for_torch(*shape: int) -> list[Any]:
    return [symbolic(size) for size in shape]


def _has_even_rows(tensor: Tensor) -> bool:
    """Whether one stride steps through all of its rows, so that it is a matrix without a copy."""
    shape, strides = _shape(tensor), [size_of(stride) for stride in tensor.stride()]
    dims = range(1, len(shape) - 1)
    return 0 in shape or all(strides[dim - 1] == strides[dim] * shape[dim] for dim in dims)


def _folded(batch: Tensor, other: Tensor) -> Tensor:
    """One product for the rows of the whole batch."""
    *outer, depth = _shape(batch)
    rows = batch.reshape(_for_torch(math.prod(outer), depth))
    product = rows.mm(other) if other.dim() == 2 else rows.mv(other)
    return aten._unsafe_view.default(product, _for_torch(*outer, *_shape(other)[1:]))


def _broadcast(left: Tensor, right: Tensor) -> Tensor:
    """One product for each item of the batch."""
    pairs = itertools.zip_longest(_shape(left)[-3::-1], _shape(right)[-3::-1], fillvalue=1)
    batch = [b if a == 1 else a for a, b in pairs][::-1]

    def stacked(tensor: Tensor, *item: int) -> Tensor:
        return tensor.expand(_for_torch(*batch, *item)).reshape(_for_torch(math.prod(batch), *item))

    rows, depth = _shape(left)[-2:-1], _shape(left)[-1]  # a vector has no rows
    lefts, rights = stacked(left, *(rows or [1]), depth), stacked(right, *_shape(right)[-2:])
    if right.dim() == 1:
        product, shape = lefts.bmm(rights.unsqueeze(2)).squeeze(-1), [*batch, *rows]
    else:
        product, shape = lefts.bmm(rights), [*batch, *rows, _shape(right)[-1]]
    return aten._unsafe_view.default(product, _for_torch(*shape))
