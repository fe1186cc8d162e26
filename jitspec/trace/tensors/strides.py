"""Guards on the strides of dimensions of size 1, which a tensor's key leaves free."""

from __future__ import annotations

import torch

from ...core import object_guards, ops, tensor_spec
from ...core.guards import Guard
from ...core.ir import Node, Value
from ..state import State


def guard_free_strides(state: State, nodes: list[Node]) -> None:
    if state.questions.strides_read_at or any(ops.of(node.op).reads_strides for node in nodes):
        test, sources = object_guards.STRIDES, set(state.sources.values())
    else:
        test, sources = object_guards.STRIDE_ORDER, _format_sources(nodes)
    for record in list(state.known.values()):
        value = state.sources.get(record.path)
        if value in sources and value.spec is not None and value.spec.has_free_strides:
            guard = Guard(record.path, test, object_guards.Geometry(value.spec.shape, value.spec.strides))
            state.add(guard)
            guard.place = state.questions.strides_read_at


def _format_sources(nodes: list[Node]) -> set[Value]:
    """The values whose free strides may decide another's layout, as in `x.permute(0, 3, 1, 2)`."""
    sources: set[Value] = set()
    for node in reversed(nodes):
        if not sources.isdisjoint(node.outputs) or _sorts_by_free_strides(node):
            sources.update(value for value in node.inputs if value.spec and value.spec.has_free_strides)
        if ops.of(node.op).follows_format:
            ambiguous = [value for value in node.inputs if value.spec and value.spec.has_ambiguous_format]
            # The key of an input already holds its own format.
            sources.update(value for value in ambiguous if not value.name)
    return sources


def _sorts_by_free_strides(node: Node) -> bool:
    """Torch lays a result out by its operands' strides. Free ones settle what others leave open."""
    made = [v.spec for v in node.outputs if v.spec and v.base is v and v.spec.has_free_strides]
    results = [strides for strides in map(_significant, made) if len(strides) > 1]
    if not results:
        return False
    operands = [_significant(value.spec) for value in node.inputs if value.spec]
    is_permuted = any(strides != sorted(strides, reverse=True) for strides in results)
    is_expanded = any(0 in strides for strides in operands) or node.op is torch.ops.aten.index.Tensor
    return is_expanded or (is_permuted and len(operands) > 1)


def _significant(tensor: tensor_spec.TensorSpec) -> list[int]:
    return tensor_spec.significant_strides(tensor.shape, tensor.strides) if tensor.strides else []
