"""Native loops. The backward pass of a scan is another scan, over the step's backward graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch, effects, ir
from ..backends import native
from ..ir import Graph, Node, Value
from ..spec import extent
from ..training import joint
from ..training.joint import NO_GRAD
from ..training.nodes import Start, dense, take_start
from ..training.pieces import passes_gradient
from ..training.sums import product_behind
from .routine import Scan

aten = torch.ops.aten


class Forward:
    """A scan that autograd does not see. If torch must do part of the step, each step is one native call."""

    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self._rows = [value.tensor[1:4] for value in scan.body.outputs[scan.carried :]]
        self._rows = [
            (shape, (extent(shape, strides), *strides), dtype) for shape, strides, dtype in self._rows
        ]
        try:
            self.program = native.compile_loop(scan.body, scan.carried, scan.scanned, scan.reverse)
            self.is_loop = True
        except native.Unsupported:
            self.program, self.is_loop = native.compile_graph(scan.body), False

    def __call__(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        stacks = [
            _torch.empty_strided((length, *shape), strides, dtype) for shape, strides, dtype in self._rows
        ]
        restore = effects.checkpoint((), self.scan.draws) if self.scan.draws else None
        try:
            if self.is_loop:
                return *self.program.run((length, *args, *stacks), None), *stacks
            carry, rows = self.scan.steps(lambda *inputs: self.program.run(inputs, None), length, args)
        except ir.Diverged:  # torch raises the right error, or copes with a tensor that kernels cannot take
            if restore:
                restore()
            return self.scan.replay(length, *args)
        for stack, column in zip(stacks, zip(*rows, strict=True), strict=True):
            stack.copy_(torch.stack(column))
        return *carry, *stacks


def _with_gradients(body: Graph, needs_grad: Sequence[bool]) -> Graph:
    """The body as it would have been recorded, had exactly these inputs needed a gradient."""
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


class Differentiable:
    """A scan as one autograd node. The forward loop stacks what the step's backward graph needs."""

    def __init__(self, scan: Scan, needs_grad: tuple[bool, ...]) -> None:
        self.scan, self.needs_grad = scan, needs_grad
        carried, flags, self.min_length = scan.carried, list(needs_grad), 1
        while True:  # a gradient may take several steps to reach every part of the carry
            body = _with_gradients(scan.body, flags)
            recorded = joint.record(body, whole=True)
            self.has_history = [value in recorded.differentiable for value in body.outputs]
            spread = [old or new for old, new in zip(flags[:carried], self.has_history, strict=False)]
            if spread == flags[:carried]:
                break
            flags[:carried], self.min_length = spread, self.min_length + 1
        (backward,) = recorded.backwards
        holders = {value: (value.base, value.offset or 0) for value in backward.saved}
        bases = list(dict.fromkeys(base for base, _ in holders.values()))
        stacked = [base for base in bases if base not in body.inputs[carried:]]
        outputs = [recorded.renamed[value] for value in body.outputs] + stacked
        forward = dataclasses.replace(body, nodes=recorded.forward, outputs=outputs, mode=NO_GRAD)
        self.forward = Forward(Scan(forward, carried, scan.scanned, scan.reverse))
        # What the backward loop takes: rows first, then whole tensors, by position in (*args, *results).
        captured = body.inputs[carried + scan.scanned :]
        places = [*body.inputs, *body.outputs, *stacked]
        ordered = sorted(bases, key=lambda base: base in captured)
        self.saved = [len(places) - 1 - places[::-1].index(base) for base in ordered]
        graph = joint.rebased(backward.graph, len(backward.exits), holders)
        given = dict(zip([*backward.exits, *bases], graph.inputs, strict=True))
        found = dict(zip(backward.entries, graph.outputs, strict=True))
        rows = [given[base] for base in ordered if base not in captured]
        self._plan_backward(
            body, flags, graph, given, found, rows, [given[b] for b in ordered if b in captured]
        )

    def _plan_backward(
        self,
        body: Graph,
        flags: list[bool],
        graph: Graph,
        given: dict[Value, Value],
        found: dict[Value, Value],
        rows: list[Value],
        whole: list[Value],
    ) -> None:
        """`given` has the backward graph's input for each output's gradient, `found` its output for each input's."""
        scan, nodes = self.scan, list(graph.nodes)
        carried, split = scan.carried, scan.carried + scan.scanned
        makers = {value: node for node in nodes for value in node.outputs}

        def fresh(value: Value) -> Value:
            return Value(joint.gradient_spec(value.tensor))

        def emit(op: Any, like: Value, *args: Any, **kwargs: Any) -> Value:
            nodes.append(Node(op, args, kwargs, fresh(like), NO_GRAD))
            return nodes[-1].results

        self.carries = [i for i in range(carried) if flags[i]]
        self.ys = [i for i in range(carried, len(body.outputs)) if body.outputs[i] in given]
        self.xs = [i for i in range(carried, split) if body.inputs[i] in found]
        weights = [i for i in range(split, len(body.inputs)) if body.inputs[i] in found]
        # A weight's gradient is a sum of products. Their factors are stacked, and multiplied once at the end.
        products = {i: p for i in weights if (p := product_behind(found[body.inputs[i]], makers))}
        self.products = {i: is_transposed for i, (_, _, is_transposed) in products.items()}
        self.sums = [i for i in weights if i not in products]
        carry_in = [given.get(body.outputs[i]) or fresh(body.inputs[i]) for i in self.carries]
        sums_in = [fresh(body.inputs[i]) for i in self.sums]
        carry_out = [
            emit(aten.clone.default, value, found[value], memory_format=torch.contiguous_format)
            if value in found
            else emit(aten.zeros.default, value, value.tensor.shape, dtype=value.tensor.dtype)
            for value in (body.inputs[i] for i in self.carries)
        ]
        sums_out = [
            emit(aten.add.Tensor, total, total, found[body.inputs[i]])
            for i, total in zip(self.sums, sums_in, strict=True)
        ]
        stacked = [found[body.inputs[i]] for i in self.xs] + [
            f for a, b, _ in products.values() for f in (a, b)
        ]
        scanned = [given[body.outputs[i]] for i in self.ys] + rows
        step = dataclasses.replace(
            graph,
            inputs=carry_in + sums_in + scanned + whole,
            nodes=nodes,
            outputs=carry_out + sums_out + stacked,
        )
        self.backward = Forward(Scan(step, len(carry_in + sums_in), len(scanned), not scan.reverse))
        self._specs = [value.tensor for value in body.outputs], [value.tensor for value in sums_in]
        depends = {given[value]: {i} for i, value in enumerate(body.outputs) if value in given}
        for node in graph.nodes:
            sources = set().union(*(depends.get(v, depends.get(v.base, ())) for v in node.inputs))
            for value in (*node.outputs, *(v.base for v in node.writes)):
                depends[value] = depends.get(value, set()) | sources
        self._depends = {
            i: depends.get(found[value], set()) for i, value in enumerate(body.inputs) if value in found
        }

    def reached(self, outputs: frozenset[int]) -> frozenset[int]:
        """The inputs that get a gradient from these outputs. As in eager, the others get None."""
        inputs = frozenset(i for i, sources in self._depends.items() if sources & outputs)
        more = outputs | {i for i in inputs if i < self.scan.carried}
        return inputs if more == outputs else self.reached(more)

    def __call__(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        if length < self.min_length or _torch.saved_tensor_hooks_active():
            return self.scan.replay(length, *args)
        return _apply(self, length, *args)

    def gradients(self, length: int, tangents: Sequence[Any], saved: Sequence[torch.Tensor]) -> list[Any]:
        outputs, sums = self._specs

        def tangent(i: int, *leading: int) -> torch.Tensor:
            spec = outputs[i]
            return _zeros((*leading, *spec.shape), spec.dtype) if tangents[i] is None else dense(tangents[i])

        carry = [tangent(i) for i in self.carries] + [_zeros(spec.shape, spec.dtype) for spec in sums]
        results = iter(self.backward(length, *carry, *(tangent(i, length) for i in self.ys), *saved))
        found = {i: next(results) for i in (*self.carries, *self.sums, *self.xs)}
        for i, is_transposed in self.products.items():
            a, b = next(results).transpose(0, 1).flatten(1), next(results).flatten(0, 1)
            found[i] = torch.mm(b.t(), a.t()) if is_transposed else torch.mm(a, b)
        return [found.get(i) for i in range(len(self.needs_grad))]

    def differentiable_gradients(self, length: int, tangents: Sequence[Any], args: list[Any]) -> list[Any]:
        entries = {i: arg.view_as(arg) for i, arg in enumerate(args) if self.needs_grad[i]}
        results = self.scan.replay(length, *(entries.get(i, arg) for i, arg in enumerate(args)))
        pairs = [(r, t) for r, t in zip(results, tangents, strict=True) if t is not None and r.requires_grad]
        grads = joint.gradients(
            [r for r, _ in pairs], list(entries.values()), [t for _, t in pairs], create=True
        )
        return list(map(dict(zip(entries, grads, strict=True)).get, range(len(args))))


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu")


class ScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Differentiable, length: int, *args: Any) -> Any:
        unsaved = tuple([arg for i, arg in enumerate(args) if i not in loop.saved and type(arg) is not float])
        ctx.start = Start(args, unsaved, torch.default_generator.get_state() if loop.scan.draws else None)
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
        reached = loop.reached(frozenset([i for i, tangent in enumerate(tangents) if tangent is not None]))
        if not reached:
            return (None,) * (2 + len(loop.needs_grad))
        if torch.is_grad_enabled():
            grads = start.recompute(lambda args: loop.differentiable_gradients(length, tangents, args))
        else:
            with _torch.without_autocast():
                grads = loop.gradients(length, tangents, saved)
        return (
            None,
            None,
            *[grad if i in reached and loop.needs_grad[i] else None for i, grad in enumerate(grads)],
        )


_apply = _torch.direct_apply(ScanFunction)
