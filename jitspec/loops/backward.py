"""A scan as one autograd node.

The forward loop stacks what the step's backward graph needs. The backward pass is a scan over that
graph in the other direction, whose carry holds the carry's gradients and the running sums of the weights'.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch
from ..backends.native.builder import need
from ..ir import Graph, Node, Value
from ..spec import TensorSpec
from ..training import joint
from ..training.joint import NO_GRAD, gradient_spec
from ..training.nodes import Start, dense, fresh_entry, take_start
from ..training.pieces import passes_gradient
from ..training.sums import product_behind
from .forward import Forward
from .steps import Steps

aten = torch.ops.aten
BLOCK_ROWS = 64


def _with_gradients(body: Graph, needs_grad: Sequence[bool]) -> Graph:
    """A copy of the body in which exactly these inputs need a gradient. The step did not look at that."""
    graph = body.copy()
    flowing = {value for value, needed in zip(graph.inputs, needs_grad, strict=True) if needed}
    changed: set[Value] = set()  # bases that a gradient flows into through a write
    for value in graph.inputs:
        value.spec = value.spec and value.spec._replace(requires_grad=value in flowing)
    for node in graph.nodes:
        made = [v for v in (*node.outputs, *node.writes) if v.spec and v.spec.dtype.is_floating_point]
        is_reached = any(value in flowing or value.base in changed for value in node.inputs)
        node.tracked = bool(made) and is_reached and passes_gradient(node)
        if node.tracked:
            flowing.update(made)
            changed.update(value.base for value in node.writes)
    return graph


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu")


class ProductSum:
    """The sum over all steps of `a @ b`, or of its transpose, from the stacked factors."""

    def __init__(self, a: TensorSpec, b: TensorSpec, is_transposed: bool) -> None:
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
            self.loop = Forward(Steps(Graph([total, left, right], nodes, [result], NO_GRAD), 1, 2, False))

    def __call__(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        left, right = (a.mT.flatten(0, 1), b.flatten(0, 1))[:: -1 if self.is_transposed else 1]
        blocks, rest = divmod(left.shape[0], BLOCK_ROWS)
        if self.loop is None or not blocks:
            return torch.mm(left.t(), right)
        total = torch.mm(left[:rest].t(), right[:rest])
        return self.loop(
            blocks, total, *(x[rest:].contiguous().view(blocks, BLOCK_ROWS, -1) for x in (left, right))
        )[0]


class Backward:
    """Inputs and outputs of the forward body are known by their positions.

    `graph` takes `given[value]`, the gradient of an output or a saved tensor, to `found[input]`.
    """

    def __init__(
        self, steps: Steps, body: Graph, graph: Graph, given: dict[Value, Value], found: dict[Value, Value]
    ) -> None:
        carried, split = steps.carried, steps.carried + steps.scanned
        inputs, outputs = body.inputs, body.outputs
        self._nodes = list(graph.nodes)
        makers = {value: node for node in graph.nodes for value in node.outputs}
        self.carries = [i for i in range(carried) if inputs[i].tensor.requires_grad]
        self.ys = [i for i in range(carried, len(outputs)) if outputs[i] in given]
        self.xs = [i for i in range(carried, split) if inputs[i] in found]
        weights = [i for i in range(split, len(inputs)) if inputs[i] in found]
        # A weight's gradient is a sum of thin products. Their factors are stacked, and multiplied at the end.
        products = {i: product for i in weights if (product := product_behind(found[inputs[i]], makers))}
        self.products = {i: ProductSum(a.tensor, b.tensor, flag) for i, (a, b, flag) in products.items()}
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
        self.loop = Forward(Steps(step, len(carry_out), len(scanned), not steps.reverse))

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
            return _zeros((*leading, *spec.shape), spec.dtype) if tangents[i] is None else dense(tangents[i])

        carry = [tangent(i) for i in self.carries] + [
            _zeros(spec.shape, spec.dtype) for spec in self.sum_specs
        ]
        results = iter(self.loop(length, *carry, *(tangent(i, length) for i in self.ys), *saved))
        found = {i: next(results) for i in (*self.carries, *self.sums, *self.xs)}
        return found | {i: product(next(results), next(results)) for i, product in self.products.items()}


class Differentiable:
    def __init__(self, steps: Steps, needs_grad: tuple[bool, ...]) -> None:
        self.steps, self.needs_grad = steps, needs_grad
        carried, flags, self.min_length = steps.carried, list(needs_grad), 1
        while True:  # a gradient may take several steps to reach every part of the carry
            body = _with_gradients(steps.body, flags)
            recorded = joint.record(body, whole=True)
            self.has_history = [value in recorded.differentiable for value in body.outputs]
            spread = [old or new for old, new in zip(flags[:carried], self.has_history, strict=False)]
            need(spread == self.has_history[:carried], "part of its carry needs a gradient only at times")
            if spread == flags[:carried]:
                break
            flags[:carried], self.min_length = spread, self.min_length + 1
        (piece,) = recorded.backwards
        holders = {value: (value.base, value.offset or 0) for value in piece.saved}
        bases = list(dict.fromkeys(base for base, _ in holders.values()))
        stacked = [base for base in bases if base not in body.inputs[carried:]]
        outputs = [recorded.renamed[value] for value in body.outputs] + stacked
        forward = dataclasses.replace(body, nodes=recorded.forward, outputs=outputs, mode=NO_GRAD)
        self.forward = Forward(Steps(forward, carried, steps.scanned, steps.reverse))
        # Where the saved tensors are among the arguments and results. Those with rows come first.
        captured = body.inputs[carried + steps.scanned :]
        places = {value: i for i, value in enumerate([*body.inputs, *body.outputs, *stacked])}
        self.saved = [places[b] for b in bases if b not in captured] + [
            places[v] for v in captured if v in bases
        ]
        graph = joint.rebased(piece.graph, len(piece.exits), holders)
        given = dict(zip([*piece.exits, *bases], graph.inputs, strict=True))
        self.backward = Backward(
            steps, body, graph, given, dict(zip(piece.entries, graph.outputs, strict=True))
        )

        reaches = [self.backward.reached({i}, len(flags)) for i, has in enumerate(self.has_history) if has]
        carries = [reach.intersection(self.backward.carries) for reach in reaches]
        need(all(a & b for a, b in itertools.combinations(carries, 2)), "its outputs are independent")

    def __call__(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        if length < self.min_length or _torch.saved_tensor_hooks_active():
            return self.steps.replay(length, *args)
        return _apply(self, length, *args)

    def replayed_gradients(self, length: int, tangents: Sequence[Any], args: list[Any]) -> dict[int, Any]:
        """The gradients by autograd, through a second run of the loop."""
        create = torch.is_grad_enabled()
        with torch.enable_grad():
            entries = {i: fresh_entry(arg) for i, arg in enumerate(args) if self.needs_grad[i]}
            results = self.steps.replay(length, *(entries.get(i, arg) for i, arg in enumerate(args)))
        given = {r: t for r, t in zip(results, tangents, strict=True) if t is not None and r.requires_grad}
        grads = _torch.gradients(list(given), list(entries.values()), list(given.values()), create)
        return dict(zip(entries, grads, strict=True))


class ScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Differentiable, length: int, *args: Any) -> Any:
        unsaved = tuple([arg for i, arg in enumerate(args) if i not in loop.saved and type(arg) is not float])
        ctx.start = Start(args, unsaved, torch.default_generator.get_state() if loop.steps.draws else None)
        ctx.loop, ctx.length = loop, length
        results = loop.forward(length, *args)
        everything = *args, *results
        ctx.save_for_backward(*[everything[i] for i in loop.saved])
        ctx.set_materialize_grads(False)
        if not all(loop.has_history):
            ctx.mark_non_differentiable(
                *[r for r, has in zip(results, loop.has_history, strict=False) if not has]
            )
        return results[: len(loop.has_history)]

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        loop, length, (saved, start) = ctx.loop, ctx.length, take_start(ctx)
        live = {i for i, tangent in enumerate(tangents) if tangent is not None}
        reached = loop.backward.reached(live, length)
        grads: dict[int, torch.Tensor] | None = None
        if not reached:
            grads = {}
        elif not torch.is_grad_enabled() and not any(_torch.is_wrapper(tangents[i]) for i in live):
            with _torch.without_autocast():
                grads = loop.backward(length, tangents, saved)
            # Zeros stood in for the outputs without a gradient. Eager skips them, and 0 * inf would show it.
            if (
                len(live) < sum(loop.has_history)
                and math.isnan(sum(grad.sum().item() for grad in grads.values()))
                and start.is_intact()
            ):
                grads = None
        if grads is None:
            grads = start.recompute(lambda args: loop.replayed_gradients(length, tangents, args))
        return (
            None,
            None,
            *[grads.get(i) if wanted and i in reached else None for i, wanted in enumerate(loop.needs_grad)],
        )


_apply = _torch.direct_apply(ScanFunction)
