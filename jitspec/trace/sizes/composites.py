"""Common composites whose C++ cannot take symbolic sizes. Each function says what that C++ does with them.

It gets the call's arguments, with sizes for the ints that vary, and the nodes that the call dispatched. It
returns whether it has derived those nodes. An operator's row names its function as `derives`.
"""

from __future__ import annotations

from typing import Any

import torch

from ...core import ir, sizes
from ...core.ir import Node
from .table import SizeTable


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


def literal(table: SizeTable, size: Any, nodes: list[Node]) -> bool:
    """`torch.tensor(size)` or `torch.tensor([size])`, which C++ fills unseen, is the same as `full`."""
    if len(nodes) != 1 or nodes[0].op is not ir.literal or nodes[0].args[0].numel() != 1:
        return False
    (node,) = nodes
    (tensor,) = node.args
    if tensor.dtype is torch.bool or tensor.requires_grad:
        return False
    shape, options = list(tensor.shape), {"dtype": tensor.dtype, "device": tensor.device}
    node.op, node.args, node.kwargs = torch.ops.aten.full.default, (shape, sizes.hint(size)), options
    table.derive(node, (shape, size), options)
    return True
