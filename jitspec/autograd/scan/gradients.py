"""The backward pass of a scan as a native loop.

It is a scan over the step's backward graph in the other direction, whose carry holds the carry's gradients
and the running sums of the weights'.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...backends import Backend
from ...backends.loop import CompiledLoop
from ...core import passes
from ...core.ir import Graph, Node, Scan, Value
from ...core.tensor_spec import TensorSpec
from ..backward import gradient_spec
from ..recorder import NO_GRAD
from ..sums import product_behind

aten = torch.ops.aten
BLOCK_ROWS = 64


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu")


class ProductSum:
    """The sum over all steps of `a @ b`, or of its transpose, from the stacked factors."""

    def __init__(self, a: TensorSpec, b: TensorSpec, is_transposed: bool, backend: Backend) -> None:
        self.is_transposed, self.loop = is_transposed, None
        sizes = (a.shape[0], b.shape[1])[:: -1 if is_transposed else 1]
        if a.dtype.itemsize >= 4:  # a half type would be rounded after each block
            shapes = sizes, (BLOCK_ROWS, sizes[0]), (BLOCK_ROWS, sizes[1]), sizes
            total, left, right, result = (Value(gradient_spec(a._replace(shape=shape))) for shape in shapes)
            turned = Value(left.tensor._replace(shape=shapes[1][::-1], strides=left.tensor.strides[::-1]))
            turned.view_of(left, 0)
            nodes = [
                Node(aten.t.default, (left,), {}, turned),
                Node(aten.addmm.default, (total, turned, right), {}, result),
            ]
            self.loop = CompiledLoop(
                Scan(Graph([total, left, right], nodes, [result], NO_GRAD), 1, 2, False), backend
            )

    def __call__(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        left, right = (a.mT.flatten(0, 1), b.flatten(0, 1))[:: -1 if self.is_transposed else 1]
        blocks, rest = divmod(left.shape[0], BLOCK_ROWS)
        if self.loop is None or not blocks:
            return torch.mm(left.t(), right)
        total = torch.mm(left[:rest].t(), right[:rest])
        return self.loop(
            blocks, total, *(x[rest:].contiguous().view(blocks, BLOCK_ROWS, -1) for x in (left, right))
        )[0]


class BackwardLoop:
    """Inputs and outputs of the forward body are known by their positions.

    `graph` takes `given[value]`, the gradient of an output or a saved tensor, to `found[input]`.
    """

    def __init__(
        self,
        scan: Scan,
        body: Graph,
        graph: Graph,
        given: dict[Value, Value],
        found: dict[Value, Value],
        backend: Backend,
    ) -> None:
        carried, split = scan.carried, scan.first_captured
        inputs, outputs = body.inputs, body.outputs
        self._nodes = list(graph.nodes)
        makers = {value: node for node in graph.nodes for value in node.outputs}
        self.carries = [i for i in range(carried) if inputs[i].tensor.requires_grad]
        self.ys = [i for i in range(carried, len(outputs)) if outputs[i] in given]
        self.xs = [i for i in range(carried, split) if inputs[i] in found]
        weights = [i for i in range(split, len(inputs)) if inputs[i] in found]
        # A weight's gradient is a sum of thin products. Their factors are stacked, and multiplied at the end.
        products = {i: product for i in weights if (product := product_behind(found[inputs[i]], makers))}
        self.products = {
            i: ProductSum(a.tensor, b.tensor, flag, backend) for i, (a, b, flag) in products.items()
        }
        self.sums = [i for i in weights if i not in products]
        self.output_specs, self.sum_specs = [v.tensor for v in outputs], [inputs[i].tensor for i in self.sums]

        totals = [Value(gradient_spec(spec)) for spec in self.sum_specs]
        carry_in = [given.get(outputs[i]) or Value(gradient_spec(inputs[i].tensor)) for i in self.carries]
        carry_out = [self._copy(found.get(inputs[i]), inputs[i].tensor) for i in self.carries]
        for i, total in zip(self.sums, totals, strict=True):
            carry_out.append(self._emit(aten.add.Tensor, total.tensor, total, found[inputs[i]]))
        stacked = [found[inputs[i]] for i in self.xs] + [v for a, b, _ in products.values() for v in (a, b)]
        stacked = [
            self._copy(value, value.tensor) if 0 in value.tensor.strides else value for value in stacked
        ]
        saved = [new for old, new in given.items() if old not in outputs]
        whole = [given[value] for value in inputs[split:] if value in given]
        scanned = [given[outputs[i]] for i in self.ys] + [value for value in saved if value not in whole]
        step = Graph(
            carry_in + totals + scanned + whole, self._nodes, carry_out + stacked, NO_GRAD, autocast=True
        )
        self.loop = CompiledLoop(
            Scan(passes.optimise(step), len(carry_out), len(scanned), not scan.reverse), backend
        )

        depends = {given[value]: {i} for i, value in enumerate(outputs) if value in given}
        for node in graph.nodes:
            sources = set().union(*(depends.get(v, set()) | depends.get(v.base, set()) for v in node.inputs))
            for value in (*node.outputs, *(v.base for v in node.writes)):
                depends[value] = depends.get(value, set()) | sources
        self._depends = {
            i: depends.get(found[value], set()) for i, value in enumerate(inputs) if value in found
        }

    def _emit(self, op: Any, like: TensorSpec, *args: Any, **kwargs: Any) -> Value:
        self._nodes.append(Node(op, args, kwargs, Value(gradient_spec(like)), NO_GRAD))
        return self._nodes[-1].results

    def _copy(self, value: Value | None, like: TensorSpec) -> Value:
        if value is None:
            return self._emit(aten.zeros.default, like, like.shape, dtype=like.dtype)
        return self._emit(aten.clone.default, like, value, memory_format=torch.contiguous_format)

    def reached(self, outputs: set[int], length: int) -> set[int]:
        """The inputs that get a gradient from these outputs. As in eager, the others get None."""
        inputs = {i for i, sources in self._depends.items() if sources & outputs}
        more = outputs | inputs.intersection(self.carries)
        return inputs if more == outputs or length == 1 else self.reached(more, length - 1)

    def __call__(self, length: int, tangents: Sequence[Any], saved: Sequence[torch.Tensor]) -> dict[int, Any]:
        def tangent(i: int, *leading: int) -> torch.Tensor:
            spec = self.output_specs[i]
            return (
                _zeros((*leading, *spec.shape), spec.dtype)
                if tangents[i] is None
                else tangents[i].contiguous()
            )

        carry = [tangent(i) for i in self.carries] + [
            _zeros(spec.shape, spec.dtype) for spec in self.sum_specs
        ]
        results = iter(self.loop(length, *carry, *(tangent(i, length) for i in self.ys), *saved))
        found = {i: next(results) for i in (*self.carries, *self.sums, *self.xs)}
        return found | {i: product(next(results), next(results)) for i, product in self.products.items()}
