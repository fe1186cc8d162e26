"""Hands floats that vary to the operator that received them, which the dispatcher saw only as numbers."""

from __future__ import annotations

from typing import Any

import torch

from ...core import ir, ops
from ...core.constants import constant_key
from ...core.ir import Node, Value
from ...core.ops import FloatOperand
from ...host import torch_private
from ..state import State

aten = torch.ops.aten


def place_in_call(state: State, start: int, *calls: list[Any]) -> bool:
    """Put the followed floats among a call's arguments into its one operator. False if in doubt.

    Its nodes begin at `start`. A `_foreach_` call has arguments, and an operator, for each element. Torch
    reads a tensor that stands in a number's place, as in `alpha=rate`, before it calls any.
    """
    nodes = state.operators.nodes
    main = [node for node in nodes[start:] if node.op is not aten.detach.default]
    before, operators = main[: -len(calls)], main[-len(calls) :]
    reads = list(zip(before[::2], before[1::2], strict=False))
    if len(main) != 2 * len(reads) + len(calls) or not all(_is_float_read(*pair) for pair in reads):
        return False
    for node, arguments in zip(operators, calls, strict=True):
        numbers = [(number, state.scalars.value(number)) for number in arguments if type(number) is float]
        numbers += [(check.args[1], read.results) for read, check in reads]
        if any(value is not None for _, value in numbers) and not _place(node, numbers):
            return False
    for read, check in reads:
        read.results.is_float = True
        nodes[start:] = [node for node in nodes[start:] if node is not check]
    return True


def place_in_literal(state: State, nodes: list[Node], number: float) -> bool:
    """For `torch.tensor(number)`."""
    main = [node for node in nodes if node.op is not aten.detach.default]
    if len(main) != 1 or main[0].op is not ir.literal:
        return False
    (node,) = main
    spec = node.results.tensor
    if spec.shape or spec.dtype not in (torch.float32, torch.float64) or spec.device.type != "cpu":
        return False
    node.op, node.args = aten.scalar_tensor.default, (state.scalars.value(number),)
    node.kwargs, node.may_fail = {"dtype": spec.dtype, "device": spec.device}, True
    return True


def _is_float_read(read: Node, check: Node) -> bool:
    is_checked = check.op is ir.expect and check.args[0] is read.results and type(check.args[1]) is float
    return read.op is aten._local_scalar_dense.default and is_checked


def _place(node: Node, numbers: list[tuple[float, Value | None]]) -> bool:
    """Each number has the value that stands for it, if it varies. They are told apart by their bits."""
    floats = ops.of(node.op).floats if torch_private.is_aten(node.op) else None
    if floats is None:
        return False
    parameters = torch_private.signature(node.op).parameters
    operands = dict(zip(parameters, node.args, strict=False)) | node.kwargs
    placed: dict[str, Value] = {}
    for number, value in numbers:
        if value is None:
            continue
        key = constant_key(number)
        alike = [other for twin, other in numbers if constant_key(twin) == key]
        names = [name for name, arg in operands.items() if type(arg) is float and constant_key(arg) == key]
        if len(names) != len(alike) or any(other is not value for other in alike):
            return False
        placed |= dict.fromkeys(names, value)
    node.args = tuple(placed.get(name, arg) for name, arg in zip(parameters, node.args, strict=False))
    node.kwargs = {name: placed.get(name, arg) for name, arg in node.kwargs.items()}
    node.may_fail |= bool(placed) and ("alpha" in placed or floats is FloatOperand.MUST_FIT)
    return True
