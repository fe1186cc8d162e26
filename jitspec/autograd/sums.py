"""Turns a weight's gradient over many time steps, a sum of thin products, into one product."""

from __future__ import annotations

import collections
import dataclasses

import torch

from ..core import passes
from ..core.ir import Graph, Node, Value
from ..core.tensor_spec import contiguous_strides

aten = torch.ops.aten
MIN_TERMS = 3


def product_behind(value: Value, makers: dict[Value, Node]) -> tuple[Value, Value, bool] | None:
    """`(a, b, is_transposed)` if the value is `a @ b` or its transpose."""
    is_transposed = False
    while value in makers and makers[value].op is aten.t.default:
        value, is_transposed = makers[value].args[0], not is_transposed
    if value not in makers or makers[value].op is not aten.mm.default:
        return None
    a, b = makers[value].args
    return a, b, is_transposed


def merge_product_sums(graph: Graph) -> Graph:
    makers = {value: node for node in graph.nodes for value in node.outputs}
    uses = collections.Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs])
    written = {value.base for node in graph.nodes for value in node.writes}
    terms: dict[Value, list[tuple[Value, Value, bool]]] = {}
    for node in graph.nodes:
        for value in node.outputs:
            if (product := product_behind(value, makers)) and written.isdisjoint(
                v.base for v in (value, *product[:2])
            ):
                terms[value] = [product]
        is_sum = node.op is aten.add.Tensor and not node.kwargs and node.results not in written
        if is_sum and all(
            arg in terms and uses[arg] == 1 and arg.spec.shape == node.results.spec.shape for arg in node.args
        ):
            terms[node.results] = terms.pop(node.args[0]) + terms.pop(node.args[1])
    nodes: list[Node] = []
    for node in graph.nodes:
        products = terms.get(node.results, []) if node.op is aten.add.Tensor else []
        if len(products) >= MIN_TERMS and len({(a.tensor.dtype, flag) for a, _, flag in products}) == 1:
            _write_product(nodes, node, products)
        else:
            nodes.append(node)
    return passes.drop_unused(dataclasses.replace(graph, nodes=nodes))


def _write_product(nodes: list[Node], total: Node, products: list[tuple[Value, Value, bool]]) -> None:
    def emit(
        op: object, *args: object, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
    ) -> Value:
        value = Value(total.results.spec._replace(shape=shape, strides=strides or contiguous_strides(shape)))
        nodes.append(Node(op, args, {}, value, total.mode, total.place))
        return value

    def transposed(matrix: Value) -> Value:
        view = emit(
            aten.t.default, matrix, shape=matrix.tensor.shape[::-1], strides=matrix.tensor.strides[::-1]
        )
        view.view_of(matrix, 0)
        return view

    def joined(parts: list[Value]) -> Value:
        return emit(
            aten.cat.default, parts, shape=(sum(p.tensor.shape[0] for p in parts), parts[0].tensor.shape[1])
        )

    left, right = (
        transposed(joined([transposed(a) for a, _, _ in products])),
        joined([b for _, b, _ in products]),
    )
    product = emit(aten.mm.default, left, right, shape=(left.tensor.shape[0], right.tensor.shape[1]))
    result, spec = transposed(product) if products[0][2] else product, total.results.spec
    # The sum had storage of its own, in this layout. Fusion writes the product straight into it.
    layout = spec.shape, spec.strides
    nodes.append(Node(aten.empty_strided.default, layout, {"dtype": spec.dtype}, total.results, total.mode))
    nodes.append(
        Node(aten.copy_.default, (total.results, result), {}, None, total.mode, total.place, (total.results,))
    )
