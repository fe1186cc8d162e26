"""Sorting, selecting and searching."""

from __future__ import annotations

from typing import Any

import torch

from .....core.ir import need
from .....core.sizes import is_symbolic, same
from .....host import torch_sorting
from ...ir.algorithms import Median, Ordering, Sort, TopK
from ...ir.expressions import constant, load, where
from ...ir.views import View
from ..builder import Builder

MAX_LENGTH = 1 << 30  # kernels count positions in 32 bits
MIN_RADIX_SORTED = 1 << 15  # from this many integers, torch may sort by radix
_OTHER_TIES = "this build of torch puts equal elements in another order"


def _along(builder: Builder, how: Ordering, out: tuple[View, View], x: View, dim: int) -> None:
    need(x.rank and not x.is_empty and not out[0].is_empty, "it orders a scalar or an empty tensor")
    need(x.shape[dim] <= MAX_LENGTH, "its rows are too long")
    values, indices, rows = (view.transpose(dim, -1) for view in (*out, x))
    builder.run(how, x.rank - 1, [values, indices], [rows])


def lower_sort(builder: Builder, out: tuple[View, View], x: View, *options: Any) -> None:
    *stable, dim, descending = options  # only one overload takes `stable`
    need(any(stable) or torch_sorting.breaks_ties_as_libstdcxx(x.dtype), _OTHER_TIES)
    need(x.rank and (same(x.shape[dim], 1) or x.strides[dim] != 0), "it sorts copies of one element")
    if x.rank == 1 and not descending and not x.dtype.is_floating_point:
        need(x.numel < MIN_RADIX_SORTED, "torch sorts this many integers by radix")
    _along(builder, Sort(descending, any(stable)), out, x, dim)


def lower_topk(
    builder: Builder, out: tuple[View, View], x: View, count: int, dim: int, largest: bool, is_sorted: bool
) -> None:
    need(torch_sorting.breaks_ties_as_libstdcxx(x.dtype), _OTHER_TIES)
    _along(builder, TopK(largest, is_sorted), out, x, dim)


def lower_median(builder: Builder, out: Any, x: View, dim: int | None = None, keepdim: bool = False) -> None:
    need(x.rank, "it orders a scalar")
    if dim is None:  # torch selects in a clone, and its order decides between 0.0 and -0.0
        need(torch_sorting.breaks_ties_as_libstdcxx(x.dtype) or not x.dtype.is_floating_point, _OTHER_TIES)
        flat = builder.contiguous(x.permute(*x.memory_order()))._replace(shape=(x.numel,), strides=(1,))
        results = out.unsqueeze(0), builder.temp((1,), torch.int64)
        return _along(builder, Median(descending=False, stable=False), results, flat, 0)
    values, indices = (view if keepdim else view.unsqueeze(dim % x.rank) for view in out)
    _along(builder, Median(descending=False, stable=True), (values, indices), x, dim)


def lower_searchsorted(
    builder: Builder, out: View, boundaries: View, x: Any, _: bool, right: bool, side: Any, sorter: Any
) -> None:
    """Torch's binary search, step for step, so that unsorted boundaries and NaN give the same results."""
    need(type(x) is View and x.dtype is boundaries.dtype and sorter is None, "it converts or permutes first")
    count, step = boundaries.shape[-1], boundaries.strides[-1]
    need(not is_symbolic(count) and count, "its number of boundaries varies or is zero")
    need(all(map(_is_contiguous, (x, boundaries))), "torch warns that it has to copy")
    value, first = load(x), boundaries.select(-1, 0)
    first = first.unsqueeze(-1) if first.rank else first
    low, high = constant(0, torch.int64), constant(count, torch.int64)
    for _step in range(count.bit_length()):
        middle = (low + high) >> 1
        boundary = load(first, where(middle < count, middle, 0) * step)
        is_before = (boundary > value if right or side == "right" else boundary >= value) | (low >= high)
        low, high = where(is_before, low, middle + 1), where(is_before, middle, high)
    builder.store(out, low)


def _is_contiguous(view: View) -> bool:
    return same(view.wide_dims(), View.new(view.shape, view.dtype).wide_dims())


def lower_bucketize(builder: Builder, out: View, x: Any, boundaries: View, narrow: bool, right: bool) -> None:
    lower_searchsorted(builder, out, boundaries, x, narrow, right, None, None)
