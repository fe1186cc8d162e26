"""Common composites whose C++ cannot take symbolic sizes. Each function says what that C++ does with them.

It gets the call's arguments, with sizes for the ints that vary, and the nodes that the call dispatched. It
returns whether it has derived those nodes. An operator's row names its function as `derives`.
"""

from __future__ import annotations

from typing import Any

import torch

from ...core import ir, sizes
from ...core.ir import Node
from ...host import torch_private
from .table import SizeTable

aten = torch.ops.aten


def cell(table: SizeTable, args: list[Any], nodes: list[Node]) -> bool:
    """It splits its gates by their width. Its operators need all that it checks of the batch."""
    batched, parameters = ir.values_in(args[:2]), ir.values_in(args[2:])
    table.pin((parameters, [table.spec(value).shape[1:] for value in batched]))
    for node in nodes:
        table.derive(node, node.args, node.kwargs)
    return True


def upsample(table: SizeTable, args: list[Any], nodes: list[Node]) -> bool:
    """It takes a size or a scale, and hands the operator of the same name both."""
    if len(nodes) != 1 or len(args) < 3:
        return False
    (node,), (x, wanted, *_, scales) = nodes, args
    if wanted is None:
        if not all(float(scale).is_integer() for scale in scales):
            return False
        wanted = [size * int(scale) for size, scale in zip(table.spec(x).shape[2:], scales, strict=True)]
    if type(wanted) not in (tuple, list) or sizes.hints(list(wanted)) != node.args[1]:
        return False
    table.derive(node, (x, list(wanted), *node.args[2:]), node.kwargs)
    return True


def stft(table: SizeTable, args: list[Any], nodes: list[Node]) -> bool:
    """It takes its frames with `as_strided`. `unfold` gives the same view, from no sizes."""
    framing = [node for node in nodes if node.op is aten.as_strided.default]
    if len(framing) != 1 or len(args) != 9 or args[-1] or sizes.is_symbolic(args):  # the last aligns frames
        return False
    (frames,), (_, size, hop, _, window, *_) = framing, args
    frames.op, frames.args = aten.unfold.default, (frames.args[0], 1, size, size // 4 if hop is None else hop)
    table.pin(window)
    for node in nodes:
        table.derive(node, node.args, node.kwargs)
    return True


def istft(table: SizeTable, args: list[Any], nodes: list[Node]) -> bool:
    """It adds up the frames, and as many squared windows, with `unfold_backward`, and trims both sums."""
    if sizes.is_symbolic(args[:8]):
        return False
    named = torch_private.bind(aten.istft.default, tuple(args), {})
    spectrum, size, hop, _, window, center, _, _, wanted, _ = named.values()
    *_, bins, frames = table.spec(spectrum).shape
    table.pin((window, bins))
    with table.conditions:
        length = size + (size // 4 if hop is None else hop) * (frames - 1)
        start = size // 2 if center else 0
        end = length - start if wanted is None else start + wanted
        if end > length:  # it pads, and warns
            return False
    sums = [node.results for node in nodes if node.op is aten.unfold_backward.default]
    for node in nodes:
        first, *rest = node.args
        if node.op is aten.unfold_backward.default:
            rest[0] = [table.spec(first).shape[0], length]
        elif node.op is aten.expand.default:
            rest[0] = [1, frames, size]
        elif node.op is aten.slice.Tensor and first in sums and rest[2] >= 0:
            rest[2] = end
        table.derive(node, (first, *rest), node.kwargs)
    return True


def literal(table: SizeTable, size: Any, nodes: list[Node]) -> bool:
    """`torch.tensor(size)` or `torch.tensor([size])`, which C++ fills unseen, is the same as `full`."""
    if len(nodes) != 1 or nodes[0].op is not ir.literal or nodes[0].args[0].numel() != 1:
        return False
    (node,) = nodes
    (tensor,) = node.args
    if tensor.dtype is torch.bool or tensor.requires_grad:
        return False
    shape, options = list(tensor.shape), {"dtype": tensor.dtype, "device": tensor.device}
    node.op, node.args, node.kwargs = aten.full.default, (shape, sizes.hint(size)), options
    table.derive(node, (shape, size), options)
    return True
