"""A scan's backward pass through autograd nodes for each step, made from what the forward loop saved.

It serves what one native loop cannot: second derivatives, batched tangents, and a pass over a loop that
has been freed or changed in part.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...core.ir import Scan, Value
from ...core.tensor_spec import TensorSpec
from ...host import torch_autograd, torch_private
from .. import function
from ..partition import partition
from ..piece import Piece
from ..saved import STALE, Layout, Saved
from ..tape import linked


class Pass(NamedTuple):
    """A backward pass: the positions of the results that it came through, and of the arguments it wants."""

    results: list[int]
    arguments: list[int]


class UnrolledGraph(NamedTuple):
    """The autograd graph of one call, between tensors without data."""

    arguments: list[Any]
    results: list[torch.Tensor]

    def gradients(self, which: Pass, tangents: Sequence[Any], keep: bool, create: bool) -> dict[int, Any]:
        live = [i for i in which.results if self.results[i].requires_grad]
        if not live or not which.arguments:
            return {}
        outputs, inputs = [self.results[i] for i in live], [self.arguments[i] for i in which.arguments]
        grads = torch_autograd.gradients(outputs, inputs, [tangents[i] for i in live], keep, create)
        return dict(zip(which.arguments, grads, strict=True))


class _Step(NamedTuple):
    """What one piece saved in one step, and the loop's holder that each of its holders is part of."""

    saved: Saved
    sources: list[int]


class Unrolled:
    """The loop has a holder for each of `bases`, then one for each part of the first carry that is saved."""

    def __init__(self, scan: Scan, inputs: list[Value], layout: Layout, bases: list[Value]) -> None:
        self.scan, self.inputs, self.layout, self.bases = scan, inputs, layout, bases
        self.saved_carry = [i for i, value in enumerate(inputs[: scan.carried]) if value in bases]
        self._captured = [i for i, base in enumerate(bases) if base in inputs[scan.first_captured :]]
        self._edges = [layout.tape.histories[value].edge for value in layout.tape.outputs]

    @functools.cached_property
    def _pieces(self) -> list[Piece]:
        parts = partition(list(filter(None, self._edges)), set(self.layout.tape.starts.values()), {})
        return [Piece(part, self.layout) for part in parts]

    def graph(
        self, length: int, saved: Saved, histories: dict[int, torch.Tensor], earlier: list[Pass]
    ) -> UnrolledGraph:
        """The `earlier` passes are made again, to free what they freed."""
        with (
            torch_autograd.outside_func_transforms(),
            torch_autograd.unfrozen(histories.values()),
            torch.enable_grad(),
        ):
            arguments = [self._argument(i, length, histories.get(i)) for i in range(len(self.inputs))]
            results, steps = self._attach(length, arguments, self.in_recorded_layout(saved.holders))
        graph = UnrolledGraph(arguments, results)
        for step in steps:
            step.saved.is_shared = True  # a pass may meet these nodes both here and in a second derivative
        for done in earlier:
            graph.gradients(done, [torch.zeros_like(result) for result in results], keep=False, create=False)
        changed = saved.changed()
        for step in steps:
            for index, source in enumerate(step.sources if step.saved.holders else ()):
                if source in changed:
                    step.saved.versions[index] = STALE
        return graph

    def in_recorded_layout(self, holders: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """A captured tensor may have been given `.data` with other strides since the call."""
        found = list(holders)
        for index in self._captured:
            spec, holder = self.layout.holders[index], holders[index]
            if not spec.is_strided_like(holder):
                found[index] = torch_private.empty_strided(spec.shape, spec.strides, spec.dtype).copy_(
                    holder.detach()
                )
        return found

    def _argument(self, position: int, length: int, history: torch.Tensor | None) -> Any:
        """A tensor without data, whose gradient is the argument's."""
        spec = self.inputs[position].spec
        if spec is None:
            return None
        if 0 <= position - self.scan.carried < self.scan.scanned:
            spec = spec._replace(shape=(length, *spec.shape))
        return _placeholder(spec) if history is None else linked(_placeholder(spec), history)

    def _attach(
        self, length: int, arguments: list[Any], holders: Sequence[torch.Tensor]
    ) -> tuple[list[torch.Tensor], list[_Step]]:
        tape, carried, split = self.layout.tape, self.scan.carried, self.scan.first_captured
        carry, sequences = arguments[:carried], [sequence.unbind(0) for sequence in arguments[carried:split]]
        times = range(length)[::-1] if self.scan.reverse else range(length)
        rows: list[Any] = [None] * length
        steps = []
        for time in times:
            inputs = [*carry, *(sequence[time] for sequence in sequences), *arguments[split:]]
            tensors = {
                tape.starts[v]: t for v, t in zip(self.inputs, inputs, strict=True) if v in tape.starts
            }
            sources, own = self._holders(holders, time, is_first=time == times[0])
            for piece in self._pieces:
                entries = [tensors[edge] for edge in piece.part.entries]
                exits = tuple(
                    torch_private.empty_strided(*function.placeholder(edge)) for edge in piece.part.exits
                )
                exits = function.attach(piece, exits, own, entries)
                tensors.update(zip(piece.part.exits, exits, strict=True))
                if exits[0].grad_fn is not None:
                    steps.append(_Step(exits[0].grad_fn.saved, sources))  # type: ignore[attr-defined]
            outputs = [
                tensors[edge] if edge else _placeholder(value.tensor)
                for value, edge in zip(tape.outputs, self._edges, strict=True)
            ]
            carry, rows[time] = outputs[:carried], outputs[carried:]
        return [*carry, *map(torch.stack, zip(*rows, strict=True))], steps

    def _holders(
        self, holders: Sequence[torch.Tensor], time: int, is_first: bool
    ) -> tuple[list[int], list[torch.Tensor]]:
        """One step's holders, and the loop's holder behind each."""
        captured = self.inputs[self.scan.first_captured :]
        first = {self.inputs[i]: len(self.bases) + n for n, i in enumerate(self.saved_carry) if is_first}
        sources = [first.get(base, index) for index, base in enumerate(self.bases)]
        return sources, [
            holders[source].detach() if base in captured or base in first else holders[source].detach()[time]
            for base, source in zip(self.bases, sources, strict=True)
        ]


def _placeholder(spec: TensorSpec) -> torch.Tensor:
    return torch_private.empty_strided(spec.shape, (0,) * len(spec.shape), spec.dtype)
