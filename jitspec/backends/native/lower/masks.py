"""Splits `x[mask]`, `masked_select` and `nonzero` into steps that kernels can take.

    count, positions = find_true(mask)
    n = count.item()
    result = take_positions(x, positions)

`n` defines the variable in the result's shape. If the result has a fixed shape, `n` is checked in its place.
Tensors that are indexed by one mask share the first two steps. The operators of the other two are rules.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ....core import ir
from ....core.ir import Graph, Node, Value
from ....core.sizes import Size, hint, surely_equal
from ....core.tensor_spec import TensorSpec, contiguous_strides
from ....host import torch_private
from ..ir.expressions import DTYPES, Expr, index, load
from ..ir.views import View
from .builder import Builder

aten = torch.ops.aten
MAX_MASK = 1 << 15  # `find_true` uses one thread, and torch several past this size, its `GRAIN_SIZE`
# A call whose mask has grown past this is replayed. `find_true` takes 16 bytes for each element, which here
# makes the 64 MB that the machine keeps, while torch takes memory only for those that are true.
MAX_GROWN_MASK = 1 << 22


def find_true(builder: Builder, out: tuple[View, View], mask: View) -> None:
    """`positions[k]` becomes the flat index of the k-th true element, with k counted from 1."""
    count, positions = out
    flat = builder.compute(load(mask).to(torch.bool))._replace(shape=(mask.numel,), strides=(1,))
    running = builder.temp(flat.shape, torch.int64)
    builder.accumulate("sum", running, load(flat).to(torch.int64), 0)
    # Both results come from `running`, so they agree even if another thread changes the mask meanwhile.
    builder.store(count, running.select(0, mask.numel - 1))
    # From last to first, so that of the elements with one running count, the true one is stored last.
    backwards = load(index(flat.shape, 0).view.flip(0))
    builder.store(positions.select(0, 0).expand(flat.shape), backwards, at=load(running.flip(0)))


def _coordinates(position: Expr, shape: Sequence[int]) -> list[Expr]:
    inner = []
    for size in reversed(shape[1:]):
        inner.append(position % size)
        position = position / size
    return [position, *reversed(inner)]


def take_positions(builder: Builder, out: View, x: View, positions: View, dim: int, end: int) -> None:
    """The mask covers the dimensions of `x` from `dim` up to `end`."""
    shape, strides = x.shape[dim:end], x.strides[dim:end]
    position = load(positions.narrow(0, 1, out.shape[dim]).unsqueeze(1, x.rank - end))
    if all(surely_equal(s, t * strides[-1]) for s, t in zip(strides, contiguous_strides(shape), strict=True)):
        offset = position * strides[-1]
    else:
        first, *others = (i * s for i, s in zip(_coordinates(position, shape), strides, strict=True))
        offset = sum(others, first)
    rows = View(x.buffer, x.offset, out.shape, (*x.strides[:dim], 0, *x.strides[end:]))
    builder.store(out, load(rows, offset))


def unravel_positions(builder: Builder, out: View, positions: View, shape: tuple[int, ...]) -> None:
    for dim, coordinate in enumerate(_coordinates(load(positions.narrow(0, 1, out.shape[0])), shape)):
        builder.store(out.select(1, dim), coordinate)


RULES = (find_true, take_positions, unravel_positions)


class _Selection(NamedTuple):
    mask: Value
    source: Value | None  # None for `nonzero`
    dim: int = 0  # the first that the mask covers


def _selection(node: Node) -> _Selection | None:
    if node.op is aten.nonzero.default:
        return _Selection(node.args[0], None)
    if node.op is aten.masked_select.default:
        source, mask = node.args
        return _Selection(mask, source) if len(source.spec.shape) == len(mask.spec.shape) else None
    if node.op is aten.index.Tensor:
        source, indices = node.args
        given = [_Selection(mask, source, dim) for dim, mask in enumerate(indices) if mask is not None]
        return given[0] if len(given) == 1 else None
    return None


def _suits_kernels(selection: _Selection) -> bool:
    mask = selection.mask.tensor
    source = mask if selection.source is None else selection.source.tensor
    if not all(spec.device.type == "cpu" and spec.dtype in DTYPES for spec in (mask, source)):
        return False
    if selection.source is not None and mask.dtype is not torch.bool:
        return False
    is_same_shape = all(map(surely_equal, mask.shape, source.shape[selection.dim :]))
    count = math.prod(mask.shape)
    if not (mask.shape and is_same_shape and 0 < hint(count) <= MAX_MASK):
        return False
    return count <= MAX_GROWN_MASK  # if it varies, this adds a condition


class _Found(NamedTuple):
    total: Value
    positions: Value
    checked: set[int]  # the sizes that the count is known to equal


def open_masks(graph: Graph) -> Graph:
    nodes: list[Node] = []
    found: dict[Value, _Found] = {}  # by mask
    for node in graph.nodes:
        selection = _selection(node) if node.unsure else None
        if selection is not None and _suits_kernels(selection):
            nodes += _steps(node, selection, found)
            continue
        nodes.append(node)
        if found and (node.writes or (node.has_effect and not torch_private.is_aten(node.op))):
            found.clear()  # a mask may have changed
    return dataclasses.replace(graph, nodes=nodes)


def _steps(node: Node, selection: _Selection, found: dict[Value, _Found]) -> list[Node]:
    mask, source, dim = selection
    shape, steps = mask.tensor.shape, []

    def emit(op: Any, *args: Any, results: Any = None, may_fail: bool = False) -> None:
        steps.append(Node(op, args, {}, results, node.mode, node.place, may_fail=may_fail))

    def integers(*shape: int) -> Value:
        return Value(TensorSpec(torch.Tensor, shape, (1,) * len(shape), torch.int64, mask.tensor.device))

    if mask not in found:
        found[mask] = _Found(integers(), integers(math.prod(shape) + 1), set())
        emit(find_true, mask, results=(found[mask].total, found[mask].positions))
    total, positions, checked = found[mask]
    size, number = node.results.spec.shape[dim], Value()
    if size not in checked:
        checked.add(size)
        emit(aten._local_scalar_dense.default, total, results=number, may_fail=True)
        if type(size) is Size:
            number.integer = size
        else:
            emit(ir.expect, number, size, may_fail=True)
    if source is None:
        emit(unravel_positions, positions, shape, results=node.results)
    else:
        emit(take_positions, source, positions, dim, dim + len(shape), results=node.results)
    return steps
