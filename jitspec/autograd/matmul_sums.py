"""Turns a weight's gradient over many time steps, a sum of thin matmuls, into one matmul.

`a1 @ b1 + a2 @ b2` equals `cat([a1, a2], 1) @ cat([b1, b2], 0)`, which writes the result only once.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, NamedTuple

import torch

from ..core import passes, sizes
from ..core.ir import Graph, Node, Value
from .builder import NodeBuilder, contiguous

aten = torch.ops.aten
MIN_TERMS = 3  # with fewer, copying the factors together saves too little


class Matmul(NamedTuple):
    """`a @ b`, or its transpose."""

    a: Value
    b: Value
    is_transposed: bool


def matmul_behind(value: Value, makers: dict[Value, Node]) -> Matmul | None:
    is_transposed = False
    while value in makers and makers[value].op is aten.t.default:
        value, is_transposed = makers[value].args[0], not is_transposed
    if value not in makers or makers[value].op is not aten.mm.default:
        return None
    a, b = makers[value].args
    return Matmul(a, b, is_transposed)


def merge_matmul_sums(graph: Graph) -> Graph:
    terms = _terms(graph)
    nodes: list[Node] = []
    for node in graph.nodes:
        matmuls = terms.get(node.results, []) if node.op is aten.add.Tensor else []
        kinds = {(matmul.a.tensor.dtype, matmul.is_transposed) for matmul in matmuls}
        nodes += _as_one_matmul(node, matmuls) if len(matmuls) >= MIN_TERMS and len(kinds) == 1 else [node]
    return passes.drop_unused(dataclasses.replace(graph, nodes=nodes))


def _terms(graph: Graph) -> dict[Value, list[Matmul]]:
    """The values that are sums of matmuls, with their terms. A partial sum gives way to the whole."""
    makers = {value: node for node in graph.nodes for value in node.outputs}
    uses = collections.Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs])
    written = {value.base for node in graph.nodes for value in node.writes}
    terms: dict[Value, list[Matmul]] = {}

    def is_term(operand: Any, total: Value) -> bool:
        return (
            operand in terms and uses[operand] == 1 and sizes.same(operand.tensor.shape, total.tensor.shape)
        )

    for node in graph.nodes:
        for value in node.outputs:
            matmul = matmul_behind(value, makers)
            if matmul and written.isdisjoint([value.base, matmul.a.base, matmul.b.base]):
                terms[value] = [matmul]
        is_sum = node.op is aten.add.Tensor and not node.kwargs and node.results not in written
        if is_sum and all(is_term(operand, node.results) for operand in node.args):
            left, right = node.args
            terms[node.results] = terms.pop(left) + terms.pop(right)
    return terms


def _as_one_matmul(total: Node, matmuls: list[Matmul]) -> list[Node]:
    builder, spec = NodeBuilder(total.mode), total.results.tensor
    left = builder.transpose(builder.cat_rows([builder.transpose(matmul.a) for matmul in matmuls]))
    right = builder.cat_rows([matmul.b for matmul in matmuls])
    shape = left.tensor.shape[0], right.tensor.shape[1]
    result = builder.emit(aten.mm.default, (left, right), contiguous(spec, shape))
    if matmuls[0].is_transposed:
        result = builder.transpose(result)
    # The sum had memory of its own, in this layout. Fusion has the matmul write straight into it.
    empty = dataclasses.replace(
        total, op=aten.empty_strided.default, args=(spec.shape, spec.strides), kwargs={"dtype": spec.dtype}
    )
    copy = dataclasses.replace(
        total, op=aten.copy_.default, args=(total.results, result), results=None, writes=(total.results,)
    )
    return [*builder.nodes, empty, copy]
