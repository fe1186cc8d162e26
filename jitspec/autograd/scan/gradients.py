"""The backward pass of a scan as a compiled loop.

It is a scan over the step's backward graph in the other direction. Its carry holds the gradients of the
forward carry, and the running sums of the weights' gradients. A weight's gradient that is a matmul is not
summed step by step: the loop stacks the factors, and one large matmul follows it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...backends import Backend
from ...backends.loop import CompiledLoop
from ...core import general, passes, sizes
from ...core.ir import Graph, Scan, Value, need
from ...core.tensor_spec import TensorSpec
from ..builder import NodeBuilder, contiguous
from ..matmul_sums import Matmul, matmul_behind
from ..recorder import NO_GRAD

aten = torch.ops.aten
# The stacked factors are multiplied this many rows at a time, so that one kernel serves every length.
BLOCK_ROWS = 64
# Multiplications. Below about this many, setting up the blocks cost more than it saved (measured on an LSTM).
MIN_BLOCKED_WORK = 1 << 21


class StepGradients(NamedTuple):
    """One step's backward graph. Its dicts are keyed by position among the step's inputs or outputs."""

    graph: Graph
    tangents: dict[int, Value]  # the graph's input for the gradient of each output that has one
    saved_rows: list[Value]  # its inputs for the saved tensors that differ from step to step
    saved_whole: list[Value]  # and for those that are the same in each
    gradients: dict[int, Value]  # its output for each input that gets a gradient


class BackwardLoop:
    def __init__(self, forward: Scan, step: StepGradients, backend: Backend) -> None:
        inputs, carried, split = forward.body.inputs, forward.carried, forward.first_captured
        makers = {value: node for node in step.graph.nodes for value in node.outputs}
        weights = [position for position in step.gradients if position >= split]
        matmuls = {i: matmul for i in sorted(weights) if (matmul := matmul_behind(step.gradients[i], makers))}
        self._forward = forward
        self._matmuls = {i: _StackedMatmul(matmul, backend) for i, matmul in matmuls.items()}
        # Positions among the step's inputs, and for `_ys` among its outputs.
        self.carry = [i for i in range(carried) if inputs[i].tensor.requires_grad]
        self._summed = sorted(set(weights).difference(matmuls))
        self._xs = [i for i in range(carried, split) if i in step.gradients]
        self._ys = [i for i in sorted(step.tangents) if i >= carried]
        with sizes.Conditions(step.graph.conditions) as found:
            scan = self._scan(step, list(matmuls.values()))
        if step.graph.is_general:
            _give_conditions(scan.body, (*step.graph.conditions, *found.added))
        scan.body = passes.optimise(scan.body)
        self.loop = CompiledLoop(scan, backend)
        self._variables = [variable for variable, _, _ in general.scan_fields(forward)]
        self._sources = _sources(step)
        self._reached: dict[tuple[frozenset[int], int], frozenset[int]] = {}

    def _scan(self, step: StepGradients, matmuls: list[Matmul]) -> Scan:
        inputs, builder = self._forward.body.inputs, NodeBuilder(NO_GRAD)
        carry_in, carry_out = [], []
        for i in self.carry:
            carry_in.append(step.tangents.get(i) or Value(contiguous(inputs[i].tensor)))
            gradient = step.gradients.get(i)
            carry_out.append(builder.zeros(inputs[i].tensor) if gradient is None else builder.copy(gradient))
        for i in self._summed:
            total = Value(contiguous(inputs[i].tensor))
            carry_in.append(total)
            carry_out.append(builder.emit(aten.add.Tensor, (total, step.gradients[i]), total.tensor))
        factors = [factor for matmul in matmuls for factor in (matmul.a, matmul.b)]
        rows_out = [step.gradients[i] for i in self._xs] + factors
        rows_out = [builder.copy(row) if 0 in row.tensor.strides else row for row in rows_out]  # if expanded
        rows_in = [step.tangents[i] for i in self._ys] + step.saved_rows
        nodes = step.graph.nodes + builder.nodes
        body = Graph(
            carry_in + rows_in + step.saved_whole, nodes, carry_out + rows_out, NO_GRAD, autocast=True
        )
        return Scan(body, len(carry_in), len(rows_in), not self._forward.reverse)

    def reached(self, outputs: frozenset[int], length: int) -> frozenset[int]:
        """The inputs that get a gradient from these outputs. As in eager, the others get None."""
        key = outputs, min(length, len(self.carry) + 1)  # by then a gradient has spread through the carry
        if key not in self._reached:
            for _ in range(key[1]):
                inputs = frozenset(i for i, sources in self._sources.items() if sources & outputs)
                outputs |= inputs.intersection(self.carry)
            self._reached[key] = inputs
        return self._reached[key]

    def __call__(
        self,
        length: int,
        tangents: dict[int, torch.Tensor],
        saved: Sequence[torch.Tensor],
        variables: Sequence[int],
    ) -> dict[int, torch.Tensor]:
        """The gradients of the forward loop's arguments. Zeros stand in for missing tangents."""
        body = self._forward.body

        def zeros(spec: TensorSpec, *leading: int) -> torch.Tensor:
            values = dict(zip(self._variables, variables, strict=True))
            shape = [sizes.evaluate(size, values) for size in spec.shape]
            return torch.zeros((*leading, *shape), dtype=spec.dtype, device="cpu")

        def tangent(position: int, *leading: int) -> torch.Tensor:
            if position in tangents:
                return tangents[position].contiguous()
            return zeros(body.outputs[position].tensor, *leading)

        carry = [tangent(i) for i in self.carry] + [zeros(body.inputs[i].tensor) for i in self._summed]
        results = iter(self.loop(length, *carry, *(tangent(i, length) for i in self._ys), *saved))
        gradients = {i: next(results) for i in (*self.carry, *self._summed, *self._xs)}
        for i, matmul in self._matmuls.items():
            gradients[i] = matmul(next(results), next(results))
        return gradients


def _give_conditions(body: Graph, conditions: Sequence[sizes.Condition]) -> None:
    """Make it a general body. The forward loop has checked the conditions on the other variables."""
    shown = {size.variable for size in sizes.sizes_in([value.spec for value in body.inputs])}
    used = [(node.args, node.kwargs, [value.spec for value in node.outputs]) for node in body.nodes]
    need(shown.issuperset(sizes.variables_in(used)), "its gradients have sizes that no saved tensor has")
    body.is_general = True
    body.conditions = tuple(c for c in conditions if shown.issuperset(sizes.variables_in(c.size)))


def _sources(step: StepGradients) -> dict[int, set[int]]:
    """For each input of the step, the outputs whose tangents its gradient is computed from."""
    sources = {tangent: {position} for position, tangent in step.tangents.items()}
    for node in step.graph.nodes:
        read = [*node.inputs, *(value.base for value in node.inputs)]
        found = set().union(*(sources.get(value, ()) for value in read))
        for value in (*node.outputs, *(target.base for target in node.writes)):
            sources[value] = sources.get(value, set()) | found
    return {position: sources.get(gradient, set()) for position, gradient in step.gradients.items()}


class _StackedMatmul:
    """The sum of a matmul over all steps, from its stacked factors."""

    def __init__(self, matmul: Matmul, backend: Backend) -> None:
        self._is_transposed, spec = matmul.is_transposed, matmul.a.tensor
        height, width = spec.shape[0], matmul.b.tensor.shape[1]
        if matmul.is_transposed:
            height, width = width, height
        self._add_blocks: CompiledLoop | None = None
        # A half type would be rounded after each block.
        if spec.dtype.itemsize >= 4 and not sizes.is_symbolic((height, width)):
            shapes = (height, width), (BLOCK_ROWS, height), (BLOCK_ROWS, width)
            total, left, right = (Value(contiguous(spec, shape)) for shape in shapes)
            builder = NodeBuilder(NO_GRAD)
            result = builder.emit(aten.addmm.default, (total, builder.transpose(left), right), total.tensor)
            body = Graph([total, left, right], builder.nodes, [result], NO_GRAD)
            self._add_blocks = CompiledLoop(Scan(body, carried=1, scanned=2, reverse=False), backend)

    def __call__(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        left, right = a.mT.flatten(0, 1), b.flatten(0, 1)
        if self._is_transposed:
            left, right = right, left
        blocks, rest = divmod(left.shape[0], BLOCK_ROWS)
        if self._add_blocks is None or not blocks or left.numel() * right.shape[1] < MIN_BLOCKED_WORK:
            return torch.mm(left.t(), right)
        start = torch.mm(left[:rest].t(), right[:rest])
        in_blocks = [factor[rest:].contiguous().view(blocks, BLOCK_ROWS, -1) for factor in (left, right)]
        (total,) = self._add_blocks(blocks, start, *in_blocks)
        return total
