"""Gives a convolution of small images to the filterwise kernel, where a count of cycles favours that."""

from __future__ import annotations

import dataclasses
import math

import torch

from .....core.ir import Node
from .....core.sizes import hint, is_symbolic, same
from ...codegen import target
from ...codegen.contract_plan import count_parts
from ...codegen.convolution.filterwise_plan import plan_filterwise
from ...codegen.convolution.plan import FMA, ITEM, Direct, Winograd, is_worth_a_kernel, plan
from ...ir.convolve import CHANNELS_LAST, MAX_POOL, Convolve
from ...ir.views import View
from ..builder import Builder
from ..lookahead import Lookahead
from .movement import pad
from .windows import Windows

aten = torch.ops.aten
# With the number of dimensions that each one pools.
POOLS = {aten.max_pool2d_with_indices.default: 2, aten.avg_pool2d.default: 2, aten.max_pool1d.default: 1}
MIN_PIXELS = 16  # With fewer, a contraction's vectors are better off along the sum.
MAX_BYTES = 1 << 17  # of one image's input, or of the weights. The kernel does not block for the cache.
# Cycles for one vector, measured with AVX-512.
TRANSPOSE, PAD = 4, 5
POOL_PASS, POOL_EPILOGUE = 4, 1  # for a pool, with the batch norm and the activation before it
UNFOLD = 1  # to copy a part of a row for one tap
# How many times longer than its multiply-adds a contraction takes, and if its pixels are not neighbours.
OVERHEAD, STRIDED = 1.1, 1.4
DOUBLING = 4  # times longer to pack weights if each takes two lanes
SETUP = 150  # cycles for the kernel calls that pack the weights and transpose the result
MARGINS = {1: 1.03, 2: 1.12}  # for error in the estimates, by the columns in each vector


def convolve_filterwise(builder: Builder, out: View, x: View, weight: View, windows: Windows) -> View | None:
    """Returns the result without its bias, or None if another kernel is better."""
    if is_symbolic(x.strides[1:]):  # as the stride of a single channel is, if the batch varies
        x = x.with_unit_dims(x.shape)
    usual, lookahead = windows.convolve(out, x, weight), builder.lookahead
    if usual is None or usual.filters is None or target.host().vector_bytes < 32:
        return None
    x, filters, (down, across) = usual.x, usual.filters, usual.axes
    if filters.shape[1] != x.shape[1] and not usual.is_depthwise:
        return None
    padded, shape = x, windows.padded_shape(x.shape)
    if not same(shape, x.shape) or (usual.is_depthwise and x.strides[1] != 1):
        order = CHANNELS_LAST if usual.is_depthwise else x.memory_order()
        padded = View.new(shape, x.dtype).dense_like(order)
    has_neighbours = padded.strides[3] == across.stride == 1 and usual.out.shape[3] > 1
    packed = _packed(filters, may_spread=has_neighbours and not usual.is_depthwise)
    axes = down._replace(padding=0), across._replace(padding=0)
    result = usual.out.dense_like(CHANNELS_LAST)
    statement = Convolve(result, padded, packed.select(-1, 0), axes, is_filterwise=True)
    if not is_faster(statement, usual, lookahead):
        return None
    if padded is not x:
        pad(builder, padded, x, [0, 0, down.padding, across.padding], 0)
    builder.store(packed, filters.unsqueeze(-1))
    builder.statements.append(statement)
    lookahead.give_channels_last(_destination(lookahead)[0])
    return result


def _packed(filters: View, may_spread: bool) -> View:
    """A temporary for the weights, with the filters innermost. A last dimension counts each one's lanes."""
    count, lanes = filters.shape[0], target.host().vector_bytes // ITEM
    spread = 2 if may_spread and 2 * count <= lanes else 1
    unit = lanes // spread
    pitch = count if unit % count == 0 else count_parts(count, unit) * unit  # keeps each vector in one line
    wider = View.new((pitch, *filters.shape[1:], spread), filters.dtype)
    return wider.dense_like([*(dim for dim in filters.memory_order() if dim), 0, 4]).narrow(0, 0, count)


def _destination(lookahead: Lookahead) -> tuple[list[Node], int]:
    """The layers that read what the epilogue stores, and how many sums it pools into each element."""
    layers = lookahead.next_layers()
    if len(layers) == 1 and (window := _plain_window(layers[0])):
        return lookahead.layers_after(layers[0]), window
    return layers, 1


def _plain_window(node: Node) -> int:
    """The elements of a window, if the node is a pool whose windows are small, unpadded and adjacent."""
    if node.op not in POOLS:
        return 0
    shape = node.outputs[0].tensor.shape[-POOLS[node.op] :]
    size, stride, padding, *_ = *node.args[1:], (), ()  # the last two are optional
    if is_symbolic((size, stride, padding)):
        return 0
    windows = Windows(shape, size, stride, padding or [0])
    is_plain = windows.size == windows.stride and not any(windows.padding)
    return math.prod(windows.size) if is_plain and math.prod(windows.size) <= MAX_POOL else 0


def _is_depthwise(node: Node) -> bool:
    return same(node.args[1].tensor.shape[1], 1)


def _suits_channels_last(node: Node) -> bool:
    """Whether it is a convolution whose filters fill vectors about as well as its rows do."""
    if node.op is not aten.convolution.default:
        return False
    _, _, _, stride, _, _, is_transposed, _, groups = node.args
    _, filters, *plane = map(hint, node.outputs[0].tensor.shape)
    if is_transposed or math.prod(plane) < MIN_PIXELS or not (same(groups, 1) or _is_depthwise(node)):
        return False
    along_rows = _share_of_lanes(plane[-1]) / (STRIDED if hint(stride[-1]) > 1 else OVERHEAD)
    return _share_of_lanes(filters) >= along_rows


def _share_of_lanes(count: int) -> float:
    lanes = target.host().vector_bytes // ITEM
    return count / (count_parts(count, lanes) * lanes)


def is_faster(statement: Convolve, usual: Convolve, lookahead: Lookahead) -> bool:
    """Whether `statement` beats `usual`, with the changes of layout that each one brings."""
    assert usual.filters is not None
    host, weights, (images, _, rows, columns) = target.host(), usual.filters.numel, usual.out.shape
    inputs, results = (math.prod(view.shape[1:]) for view in (statement.x, usual.out))
    if ITEM * max(weights, inputs) > MAX_BYTES or rows * columns < MIN_PIXELS:
        return False
    (layers, pool), transpose = _destination(lookahead), TRANSPOSE * ITEM / host.vector_bytes
    may_follow = bool(layers) and ITEM * results <= MAX_BYTES * pool  # or else they are too large for it
    stays_last = may_follow and all(map(_suits_channels_last, layers))
    if lookahead.gets_channels_last and statement.spread == 1:  # as `fuse_filterwise` will lay it out
        statement = dataclasses.replace(statement, x=statement.x.dense_like(CHANNELS_LAST))
    method = plan_filterwise(statement, host)
    ours = method.cycles + transpose * (0 if stays_last else results / pool)
    if pool > 1:
        ours += POOL_EPILOGUE * math.prod(method.tiles) * math.prod(method.grid)
    theirs = _usual_cycles(usual, pool > 1)
    if lookahead.gets_channels_last:
        theirs += transpose * inputs
    elif usual.is_depthwise:
        ours += transpose * inputs
    elif statement.x.buffer is not usual.x.buffer and is_worth_a_kernel(usual, host):  # which pads for free
        ours += PAD * inputs * ITEM / host.vector_bytes
    if stays_last and any(map(_is_depthwise, layers)):  # whose short rows are dear to transpose
        theirs += transpose * results * (1 / _share_of_lanes(columns) - 1)
    packing = transpose * weights * (DOUBLING if statement.spread > 1 else 1)
    return SETUP + packing < hint(images) * (theirs - MARGINS[statement.spread] * ours)


def _usual_cycles(usual: Convolve, is_pooled: bool) -> float:
    """For one image, with vectors along its pixels."""
    assert usual.filters is not None
    host, (filters, rows, columns), (down, across) = target.host(), usual.out.shape[1:], usual.axes
    lanes, terms = host.vector_bytes // ITEM, usual.filters.numel // filters
    if down.size == across.size == down.stride == across.stride == 1:
        rows, columns = 1, rows * columns
    vectors = filters * rows * count_parts(columns, lanes)
    method = plan(usual, host) if is_worth_a_kernel(usual, host) else None
    if isinstance(method, Winograd):
        return 0  # it saves more than full lanes could
    sums = FMA * vectors * terms * (STRIDED if across.stride > 1 else OVERHEAD)
    if isinstance(method, Direct):
        sums = method.cycles
    elif not usual.is_depthwise:  # a contraction may unfold its input, and then fills its vectors
        unfolded = OVERHEAD * FMA * filters * count_parts(rows * columns, lanes) * terms
        sums = min(sums, unfolded + UNFOLD * terms * vectors / filters)
    return sums + (POOL_PASS * vectors if is_pooled else 0)
