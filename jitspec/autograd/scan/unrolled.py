"""A scan's backward pass through autograd nodes for each step, made from what the forward loop saved.

It serves what one compiled loop cannot: second derivatives, batched tangents, and a pass over a loop that
has been freed or changed in part.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...core.ir import Scan
from ...core.tensor_spec import TensorSpec
from ...host import torch_autograd
from .. import function
from ..backward import tangent_spec
from ..compiled_part import CompiledPart
from ..function import placeholder
from ..partition import partition
from ..saved import STALE, SavedTensors
from ..tape import Edge, linked
from .holders import LoopHolders


class BackwardPass(NamedTuple):
    """By position, the results whose gradients it brings and the arguments whose gradients it wants."""

    given: list[int]
    wanted: list[int]


class Unrolled(NamedTuple):
    """The autograd graph of one call, between tensors without data."""

    arguments: list[Any]
    results: list[torch.Tensor]

    def gradients(self, which: BackwardPass, tangents: Any, keep: bool, create: bool) -> dict[int, Any]:
        given = [i for i in which.given if self.results[i].requires_grad]
        if not given or not which.wanted:
            return {}
        outputs, inputs = [self.results[i] for i in given], [self.arguments[i] for i in which.wanted]
        gradients = torch_autograd.gradients(outputs, inputs, [tangents[i] for i in given], keep, create)
        return dict(zip(which.wanted, gradients, strict=True))


class _SavedInStep(NamedTuple):
    saved: SavedTensors
    behind: list[int]  # the loop's holder behind each of its own


class Unroller:
    def __init__(self, scan: Scan, holders: LoopHolders) -> None:
        self._scan, self._holders, self._tape = scan, holders, holders.layout.tape

    @functools.cached_property
    def _parts(self) -> list[CompiledPart]:
        ends, starts = list(filter(None, self._tape.output_edges)), set(self._tape.starts.values())
        return [CompiledPart(part, self._holders.layout) for part in partition(ends, starts)]

    def unroll(
        self,
        length: int,
        saved: SavedTensors,
        histories: dict[int, torch.Tensor],
        earlier: list[BackwardPass],
    ) -> Unrolled:
        """The `earlier` passes are made again, to free what they would have freed in eager."""
        with torch_autograd.building_nodes(histories.values()):
            count = len(self._scan.body.inputs)
            arguments = [self._argument(i, length, histories.get(i), saved.variables) for i in range(count)]
            results, steps = self._attach_steps(length, arguments, saved)
        unrolled = Unrolled(arguments, results)
        for step in steps:
            step.saved.is_shared = True  # a pass may meet these nodes both here and in a second derivative
        for done in earlier:
            unrolled.gradients(done, list(map(torch.zeros_like, results)), keep=False, create=False)
        changed = saved.changed()
        for step in steps:
            if step.saved.holders:
                for index, holder in enumerate(step.behind):
                    if holder in changed:
                        step.saved.versions[index] = STALE
        return unrolled

    def _argument(
        self, position: int, length: int, history: torch.Tensor | None, variables: Sequence[int]
    ) -> torch.Tensor | None:
        """A tensor without data, whose gradient is the argument's."""
        spec = self._tape.evaluate(self._scan.body.inputs[position].spec, variables)
        if spec is None:
            return None
        if self._scan.carried <= position < self._scan.first_captured:
            spec = spec._replace(shape=(length, *spec.shape))
        return placeholder(spec) if history is None else linked(placeholder(spec), history)

    def _attach_steps(
        self, length: int, arguments: list[Any], saved: SavedTensors
    ) -> tuple[list[torch.Tensor], list[_SavedInStep]]:
        tape, scan, steps = self._tape, self._scan, []
        times = list(reversed(range(length)) if scan.reverse else range(length))
        upcoming, holders = iter(times), self._holders.in_recorded_layout(saved)

        def empty(spec: TensorSpec) -> torch.Tensor:
            return placeholder(tape.evaluate(spec, saved.variables))

        def attach_step(*inputs: Any) -> list[torch.Tensor]:
            time = next(upcoming)
            behind = self._holders.behind_step(is_first=time == times[0])
            own = self._holders.for_step(holders, behind, time)
            given = dict(zip(scan.body.inputs, inputs, strict=True))
            tensors: dict[Edge, Any] = {edge: given[value] for value, edge in tape.starts.items()}
            for compiled in self._parts:
                part = compiled.part
                outputs = tuple(empty(tangent_spec(edge)) for edge in part.outputs)
                sources = [tensors[edge] for edge in part.inputs]  # they have no data, so they can be kept
                histories = [sources[index] for index in compiled.history_inputs]
                outputs = function.attach(compiled, outputs, own, sources, histories, (), saved.variables)
                tensors.update(zip(part.outputs, outputs, strict=True))
                if (node := outputs[0].grad_fn) is not None:
                    steps.append(_SavedInStep(vars(node)["saved"], behind))
            pairs = zip(tape.outputs, tape.output_edges, strict=True)
            return [tensors[edge] if edge else empty(value.tensor) for value, edge in pairs]

        return list(scan.run(attach_step, length, *arguments)), steps
