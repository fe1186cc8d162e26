"""Operators that read or write at positions given by a tensor."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import torch

from .....core.ir import need
from .....core.sizes import hint, same, surely_at_most
from ...ir.expressions import HALVES, Expr, in_order, index, load, where
from ...ir.views import Buffer, View, broadcast, same_elements
from ..builder import Builder, Rule

_MANY_INDICES = 1 << 13  # torch checks each as it uses it, where kernels take a pass of their own
_SHORT_ROW = 8  # a row of fewer elements does not fill a vector


def _offset(builder: Builder, indices: View, x: View, dim: int, wraps: bool = False) -> Expr:
    """The offset in `x` of each index along `dim`. An index that is out of range abandons the hit."""
    size = x.shape[dim]
    need(size and indices.numel and indices.dtype in (torch.int64, torch.int32), "it is empty or uses a mask")
    position = load(indices).to(torch.int64)
    if wraps:
        position = where(position < 0, position + size, position)
    is_valid = (position >= 0) & (position < size)
    builder.require(is_valid)
    # Checked again at the access, since another thread may change the indices in between.
    return where(is_valid, position, 0) * x.strides[dim]


def _along(indices: View, x: View, dim: int) -> tuple[View, View]:
    """The indices, shaped to lie along `dim`, and `x` with a stride of 0 along it."""
    need(x.rank, "it indexes a scalar")
    count = indices.numel
    spread = indices.with_unit_dims([count]).unsqueeze(1, x.rank - 1 - dim % x.rank)
    return spread, x.replace_dim(dim, [count], [0])


def _with_dense_rows(builder: Builder, x: View, out: View) -> View:
    """`x`, whose whole rows go to `out`. Strided ones that are taken repeatedly are first made contiguous."""
    is_strided = hint(x.shape[-1]) >= _SHORT_ROW and hint(x.strides[-1]) > 1 and same(out.strides[-1], 1)
    return builder.contiguous(x) if is_strided and surely_at_most(2 * x.numel, out.numel) else x


def _start_as_copy(builder: Builder, out: View, x: View, *others: Any) -> None:
    """Start `out` as a copy of `x`, unless the operator works in place. It goes on to read `others`."""
    read = [other.buffer for other in others if type(other) is View]
    need(out.buffer not in read, "it reads the tensor that it writes")
    if not same_elements(out, x):
        builder.store(out, x)


def _put(builder: Builder, target: View, offset: Expr, value: Expr, accumulate: bool) -> None:
    builder.store(target, load(target, offset) + value if accumulate else value, at=offset)


def _add_in_float32(builder: Builder, out: View, target: View, offset: Expr, value: Expr) -> None:
    """Accumulate into `target`, a view of `out`, and round a half type once instead of after each term."""
    if out.dtype not in HALVES:
        return _put(builder, target, offset, value, accumulate=True)
    low, high = out.span()
    totals = Buffer(torch.float32, high - low)
    wide_out, wide_target = (view._replace(buffer=totals, offset=view.offset - low) for view in (out, target))
    if hint(target.numel) < hint(out.numel):  # convert only the elements that get a term
        builder.store(wide_target, load(target, offset), at=offset)
        _put(builder, wide_target, offset, value, accumulate=True)
        builder.store(target, load(wide_target, offset), at=offset)
    else:
        builder.store(wide_out, out)
        _put(builder, wide_target, offset, value, accumulate=True)
        builder.store(out, wide_out)


def lower_embedding(builder: Builder, out: View, table: View, indices: View, *_: Any) -> None:
    table = _with_dense_rows(builder, table, out)
    offset = _offset(builder, indices.unsqueeze(-1), table, 0)
    builder.store(out, load(table.select(0, 0), offset))


def lower_embedding_backward(
    builder: Builder, out: View, grad: View, indices: View, _: int, padding: int, scaled: bool
) -> None:
    need(not scaled, "it scales by frequency")
    indices = indices.unsqueeze(-1)
    offset = _offset(builder, indices, out, 0)
    builder.store(out, 0)
    rows = where(load(indices).eq(padding), 0, load(grad))
    _put(builder, out.select(0, 0).expand(grad.shape), offset, rows, accumulate=True)


def lower_one_hot(builder: Builder, out: View, labels: View, classes: int) -> None:
    need(classes > 0, "its number of classes depends on values")
    builder.leave_if_alone(out.numel)
    label = load(labels.unsqueeze(-1))
    builder.require((label >= 0) & (label < classes))
    builder.store(out, label.eq(index(out.shape, -1)))


def lower_index_select(builder: Builder, out: View, x: View, dim: int, indices: View) -> None:
    if x.rank and dim % x.rank < x.rank - 1:
        x = _with_dense_rows(builder, x, out)
    spread, source = _along(indices, x, dim)
    if same(x.strides[dim], 1):
        builder.leave_if_alone(out.numel)
    builder.store(out, load(source, _offset(builder, spread, x, dim)))


def _index_write(accumulate: bool) -> Rule:
    def lower(
        builder: Builder, out: View, x: View, dim: int, indices: View, source: View, alpha: complex = 1
    ) -> None:
        need(source.rank == x.rank and alpha == 1, "it scales its source, or that is a scalar")
        need(not (accumulate and x.dtype is torch.bool), "it adds booleans")
        spread, target = _along(indices, out, dim)
        offset = _offset(builder, spread, out, dim)
        _start_as_copy(builder, out, x, source, indices)
        # Torch hands only this case to `scatter_add`. Its own loop rounds after each term.
        is_outer_dim = x.rank > 1 and dim % x.rank in (0, x.rank - 1)
        if accumulate and is_outer_dim and indices.dtype is torch.int64:
            _add_in_float32(builder, out, target, offset, load(source))
        else:
            _put(builder, target, offset, load(source), accumulate)

    return lower


lower_index_copy = _index_write(accumulate=False)
lower_index_add = _index_write(accumulate=True)


def _gather_base(builder: Builder, x: View, dim: int, indices: View) -> View:
    """For `gather` and `scatter`: `x` in the shape of `indices`, with a stride of 0 along `dim`."""
    need(x.rank and x.rank == indices.rank, "it indexes a scalar")
    if same(x.strides[dim], 1):
        builder.leave_if_alone(indices.numel, _MANY_INDICES)
    return x._replace(shape=indices.shape).replace_dim(dim, [indices.shape[dim]], [0])


def lower_gather(builder: Builder, out: View, x: View, dim: int, indices: View, _: bool) -> None:
    builder.store(out, load(_gather_base(builder, x, dim, indices), _offset(builder, indices, x, dim)))


def _scatter(accumulate: bool) -> Rule:
    def lower(
        builder: Builder, out: View, x: View, dim: int, indices: View, source: Any, reduce: str | None = None
    ) -> None:
        need(reduce is None and type(source) is not complex, "it reduces")
        need(not (accumulate and x.dtype is torch.bool), "it adds booleans")
        builder.leave_if_alone(indices.numel)
        target, offset = _gather_base(builder, out, dim, indices), _offset(builder, indices, out, dim)
        _start_as_copy(builder, out, x, indices, source)
        if type(source) is View:
            need(source.rank == indices.rank, "its source is a scalar")
            source = load(source._replace(shape=indices.shape))
        if accumulate:
            _add_in_float32(builder, out, target, offset, source)
        else:
            builder.store(target, source, at=offset)

    return lower


lower_scatter = _scatter(accumulate=False)
lower_scatter_add = _scatter(accumulate=True)


def _advanced(builder: Builder, x: View, indices: list[View | None]) -> tuple[View, Expr]:
    """`x[indices]` as a view and an offset, with NumPy's placement of the indexed dimensions."""
    given = {dim: view for dim, view in enumerate(indices) if view is not None}
    shape = broadcast(*(view.shape for view in given.values()))
    others = [dim for dim in range(x.rank) if dim not in given]
    are_adjacent = max(given) - min(given) == len(given) - 1
    place = min(given) if are_adjacent else 0
    offsets = [
        _offset(builder, view.unsqueeze(view.rank, len(others) - place), x, dim, wraps=True)
        for dim, view in given.items()
    ]
    base = x.permute(*others).unsqueeze(place).replace_dim(place, shape, [0] * len(shape))
    return base, functools.reduce(operator.add, offsets)


def lower_index(builder: Builder, out: View, x: View, indices: list[View | None]) -> None:
    if len(indices) < x.rank:
        x = _with_dense_rows(builder, x, out)
    builder.store(out, load(*_advanced(builder, x, indices)))


def _keeps_order(target: View, offset: Expr, values: View) -> bool:
    """Whether torch goes through the indices in row-major order, as kernels do.

    It follows the strides of the values and the indices, and that decides which of two equal indices wins.
    """
    indexed = [dim for dim, stride in enumerate(target.strides) if same(stride, 0)]
    for view in (values, *(e.view for e in in_order([offset]) if e.op == "load")):
        view = view.expand(target.shape)
        strides = [hint(view.strides[dim]) for dim in indexed if hint(view.shape[dim]) > 1]
        if any(inner > outer for outer, inner in itertools.pairwise(filter(None, strides))):
            return False
    return True


def lower_index_put(
    builder: Builder, out: View, x: View, indices: list[View | None], values: View, accumulate: bool, *_: Any
) -> None:
    need(not (accumulate and x.dtype is torch.bool), "it adds booleans")
    if values.dtype is not x.dtype:  # torch allows this only where it calls `masked_fill`
        builder.require_fits(values, x.dtype)
    mask = indices[0] if len(indices) == 1 else None
    if mask and mask.dtype is torch.bool and values.numel == 1 and not accumulate:
        chosen = load(mask.unsqueeze(mask.rank, x.rank - mask.rank))
        return builder.store(out, where(chosen, load(values.with_unit_dims([])).to(x.dtype), load(x)))
    target, offset = _advanced(builder, out, indices)
    need(values.rank <= target.rank, "its values have extra dimensions")
    if not (accumulate or same(values.numel, 1)):
        need(_keeps_order(target, offset, values), "its indices or values are transposed")
    _start_as_copy(builder, out, x, values, *indices)
    _put(builder, target, offset, load(values), accumulate)
