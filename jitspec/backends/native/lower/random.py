"""Splits random operators into one call to the RNG and arithmetic, as torch itself does inside them.

The RNG call stays with torch, but no longer depends on any data. So it can run first, and does not divide
the native code in two.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from ....core import ops, sizes
from ....core.ir import Graph, Node, Value
from ....core.tensor_spec import contiguous_strides
from ....host import torch_private

aten = torch.ops.aten


def open_draws(graph: Graph) -> Graph:
    return dataclasses.replace(graph, nodes=[part for node in graph.nodes for part in _parts(node)])


def _parts(node: Node) -> list[Node]:
    fill = ops.of(node.op).filled_by if node.draws and torch_private.is_aten(node.op) else None
    if fill is not None and torch_private.overload_name(node.op) == "default":
        empty = dataclasses.replace(node, op=aten.empty_like.default, draws=())
        return [empty, _draw(node, fill, node.results)]
    return _one_category(node) if _samples_one_category(node) else [node]


def _samples_one_category(node: Node) -> bool:
    if node.op is not aten.multinomial.default:
        return False
    named = torch_private.bind(node.op, node.args, node.kwargs)
    weights = named["self"].tensor
    is_plain = weights.device.type == "cpu" and sizes.same(weights.strides, contiguous_strides(weights.shape))
    return named["num_samples"] == 1 and is_plain and weights.dtype.itemsize >= 4


def _draw(node: Node, op: Any, target: Value) -> Node:
    return Node(op, (target,), {}, None, node.mode, node.place, writes=(target,), draws=node.draws)


def _one_category(node: Node) -> list[Node]:
    """The category whose weight is largest after each is divided by exponential noise."""
    weights, parts = node.args[0], []

    def emit(
        op: Any, *args: Any, shape: tuple[int, ...] = weights.spec.shape, dtype: Any = torch.bool
    ) -> Value:
        spec = node.results.spec._replace(shape=shape, strides=contiguous_strides(shape), dtype=dtype)
        parts.append(Node(op, args, {}, Value(spec), node.mode, node.place))
        return parts[-1].results

    is_valid = emit(
        aten.logical_and.default, emit(aten.ge.Scalar, weights, 0), emit(aten.lt.Scalar, weights, math.inf)
    )
    has_weight = emit(aten.any.dim, emit(aten.gt.Scalar, weights, 0), -1, shape=weights.spec.shape[:-1])
    for condition in (is_valid, has_weight):
        holds = emit(aten.all.default, condition, shape=())
        parts.append(
            Node(aten._assert_async.default, (holds,), {}, None, node.mode, node.place, may_fail=True)
        )
    noise = emit(aten.empty_like.default, weights, dtype=weights.spec.dtype)
    parts.append(_draw(node, aten.exponential_.default, noise))
    scores = emit(aten.div.Tensor, weights, noise, dtype=weights.spec.dtype)
    return [*parts, Node(aten.argmax.default, (scores, -1, True), {}, node.results, node.mode, node.place)]
