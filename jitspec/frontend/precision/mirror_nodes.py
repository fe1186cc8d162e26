"""Adds to a recording the nodes that repeat its writes to casts on their mirrors. See `mirrors`.

This waits until the call is over. Until then the tracer may replace the operators that it saw, as it does
for `cache[n] = x` with a tensor `n`.
"""

from __future__ import annotations

import types
from typing import Any

import torch

from ...core.ir import Node, Value
from ...core.tensor_spec import contiguous_strides
from ...host import torch_private
from ...trace import Refusal

aten = torch.ops.aten
_BUILTINS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def can_repeat(op: torch_private.Operator) -> bool:
    """Whether it writes only to its first argument, and would do the same a second time."""
    signature = torch_private.signature(op)
    is_random = "nondeterministic_seeded" in signature.tags
    return signature.is_aten and signature.written == (0,) and not is_random


def with_mirror(nodes: list[Node], memory: Value, mirror: Value, setup: list[Node]) -> list[Node] | Refusal:
    """`nodes`, with each write to the cast in `memory` followed by one to `mirror`, which `setup` makes."""
    twins = _Twins(memory, mirror, setup)
    try:
        for node in nodes:
            twins.follow(node)
    except Refusal as refusal:
        return refusal
    return twins.finish()


class _Twins:
    """The twin of a view of the cast is the same view of the mirror."""

    def __init__(self, memory: Value, mirror: Value, setup: list[Node]) -> None:
        self._memory, self._mirror = memory, mirror
        self._setup = setup
        self._nodes: list[Node] = []
        self._twins: dict[Value, Value] = {}

    def follow(self, node: Node) -> None:
        self._nodes.append(node)
        targets = [value for value in node.writes if self._is_cast(value)]
        if targets:
            self._follow_write(node, targets)
        elif _is_torch_call(node) and any(self._is_cast(v) and not _is_strided(v) for v in node.outputs):
            # A view at an index that a tensor holds. Its twin is taken now, as the index may change later.
            self._repeat(node)

    def finish(self) -> list[Node]:
        return self._nodes + self._setup

    def _is_cast(self, value: Any) -> bool:
        is_view = type(value) is Value and value.base is self._memory
        return is_view and value.tensor.dtype is self._memory.tensor.dtype

    def _follow_write(self, node: Node, targets: list[Value]) -> None:
        if isinstance(node.op, torch_private.Operator):
            if not torch_private.signature(node.op).written:
                return  # batch norm, whose writes show only in the values
            is_repeatable = can_repeat(node.op)
        elif _is_torch_call(node):
            is_repeatable = not node.draws and "out" not in node.kwargs
        else:
            raise _refusal(node.name)
        if is_repeatable and self._is_cast(node.args[0]) and len(targets) == len(node.writes):
            self._repeat(node)
            return
        for twin in map(self._twin, targets):  # NaN differs from every stored value
            self._add(Node(aten.fill_.Scalar, (twin, torch.nan), writes=(twin,)))

    def _repeat(self, node: Node) -> None:
        new = {value: self._widened(value) for value in (*node.inputs, *node.writes)}
        twin = node.copy(new)
        for value in filter(self._is_cast, node.outputs):
            new[value].spec = value.tensor._replace(dtype=self._mirror.tensor.dtype, requires_grad=False)
            self._twins[value] = new[value]
        self._add(twin)

    def _widened(self, value: Value) -> Value:
        """What the twin of a node takes in place of this operand."""
        if self._is_cast(value):
            return self._twin(value)
        if value.spec is None or value.spec.dtype is not self._memory.tensor.dtype:
            return value
        wide = Value(
            self._mirror.tensor._replace(shape=value.spec.shape, strides=contiguous_strides(value.spec.shape))
        )
        options = {"dtype": wide.tensor.dtype, "memory_format": torch.contiguous_format}
        self._add(Node(aten._to_copy.default, (value,), options, wide))
        return wide

    def _twin(self, view: Value) -> Value:
        if view not in self._twins:
            if view.offset is None or view.is_reinterpreted:
                raise _refusal("a view that jitspec cannot follow")
            shape, strides = view.tensor.shape, view.tensor.strides
            twin = self._twins[view] = Value(self._mirror.tensor._replace(shape=shape, strides=strides))
            twin.view_of(self._mirror, view.offset)
            self._add(
                Node(aten.as_strided.default, (self._mirror, [*shape], [*strides], view.offset), {}, twin)
            )
        return self._twins[view]

    def _add(self, node: Node) -> None:
        """The mirror is made just before its first use."""
        followed = self._nodes[-1]
        node.mode, node.place, node.tracked = followed.mode._replace(grad=False), followed.place, False
        self._nodes += [*self._setup, node]
        self._setup = []


def _is_strided(view: Value) -> bool:
    """Whether `as_strided` gives it, with the same arguments on each call."""
    return view.offset is not None and not view.is_reinterpreted


def _is_torch_call(node: Node) -> bool:
    """An operator, or a call into torch that was recorded whole. Not an `autograd.Function`."""
    return isinstance(node.op, (torch_private.Operator, *_BUILTINS)) and node.name != "apply"


def _refusal(writer: str) -> Refusal:
    return Refusal(f"under a precision policy, it writes in place through {writer}", "Assign to an index.")
