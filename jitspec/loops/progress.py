"""Takes one call of `scan` from its first step to its last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from .. import compiler
from ..core import trees
from ..core.trees import Structure
from ..frontend.precision import observers
from ..host import torch_private
from ..trace import loops as recording
from . import checks
from .carry import Location, mutable_containers, reordered, unflatten_into
from .tracing import StepFunction, StepResult, TracedStep, run_step, run_traceable_step, try_step

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def run_scan(
    step: StepFunction, init: Any, xs: Any, length: int | None, reverse: bool, copies_carry: bool = False
) -> tuple[Any, Any]:
    """`scan`. With `copies_carry` the final carry is only a copy of the plain loop's, which can be faster."""
    if not callable(step):
        raise ValueError(f"step must be callable, but is a {type(step).__name__}")
    progress = _Progress(step, init, xs, length, reverse)
    traced = progress.trace_step()
    if traced:
        progress.run_loop(traced, copies_carry)
    while progress.remaining:
        progress.run_single_step(run_traceable_step if traced else run_step)
    return progress.result()


class _Progress:
    """One call of `scan`: single steps until one can be traced, a loop over that one, and single steps."""

    def __init__(self, step: StepFunction, init: Any, xs: Any, length: int | None, reverse: bool) -> None:
        self.step, self.init, self.reverse = step, init, reverse
        self.carry: list[Any] = []
        self.xs: list[Any] = []
        self.carry_structure = self.init_structure = trees.flatten(init, self.carry)
        self.x_structure = trees.flatten(xs, self.xs)
        self.count = self.remaining = checks.count_steps(self.xs, self.x_structure, length)
        self.loop_carry, self.loop_xs = self.carry, self.xs  # or copies, in the layout that a loop takes
        self.reused: tuple[Location, ...] = ()  # the containers of `init` that every step has returned
        self.y_structure: Structure = None
        self.first_y: list[torch.Tensor] | None = None  # of the first step that ran by itself
        self.blocks: list[list[torch.Tensor]] = []  # stacked parts of `ys`, in the order of their steps
        self.rows: list[list[torch.Tensor]] = []  # the `y` of each single step since the last block

    def _next_row(self, xs: list[Any]) -> list[Any]:
        index = self.remaining - 1 if self.reverse else self.count - self.remaining
        return [sequence.select(0, index) for sequence in xs]

    def trace_step(self) -> TracedStep | None:
        """Run single steps until the carry keeps its layout. None if the rest must run one by one too."""
        if is_compiling() or recording.unrolls():
            return None
        for leaf in self.carry + self.xs:
            if type(leaf) not in _PLAIN:
                return None
        self.loop_xs = [_with_dense_rows(sequence) for sequence in self.xs]
        while self.remaining:
            structures = self.carry_structure, self.x_structure
            row = self._next_row(self.loop_xs)
            outcome = observers.suspended(
                try_step, self.step, structures, self.loop_carry, row, self.reverse, self.remaining
            )
            if isinstance(outcome, TracedStep):
                return outcome
            self._advance(outcome.as_if_given(self.carry, self.loop_carry, outcome.may_settle))
            if not outcome.may_settle:
                break
            self.loop_carry = [leaf.clone() for leaf in self.carry]
        for original, copy in zip(self.xs, self.loop_xs, strict=True):
            if copy is not original and recording.unrecorded(_was_written, original, copy):
                original.copy_(copy)  # the step wrote to its row
        return None

    def run_single_step(self, run: Callable[..., StepResult]) -> None:
        structures = self.carry_structure, self.x_structure
        self._advance(run(self.step, structures, self.carry, self._next_row(self.xs)))

    def _advance(self, result: StepResult) -> None:
        if self.remaining == self.count:
            self.y_structure = result.y_structure
        y_structure, y = reordered(result.y_structure, result.y, self.y_structure)
        if self.first_y is None:
            self.first_y = y
        checks.same_kind("y", y_structure, y, self.y_structure, self.first_y)
        self.rows.append(y)
        self._note_reuse(result.reused)
        self.carry_structure, self.carry = result.structure, result.carry
        self.remaining -= 1

    def run_loop(self, traced: TracedStep, copies_carry: bool) -> None:
        length = self.remaining
        if not copies_carry and (traced.ending.has_aliases or torch.is_grad_enabled()):
            operands = [*self.loop_carry, *self.loop_xs, *traced.captured]
            singles = recording.unrecorded(traced.ending.single_steps, operands)
            length = 0 if singles is None else length - singles
        if length <= 0:
            return
        xs = self.loop_xs
        if length < self.count:
            first = self.remaining - length if self.reverse else self.count - self.remaining
            xs = [sequence.narrow(0, first, length) for sequence in xs]
        operands = [*self.loop_carry, *xs, *traced.captured]
        results = observers.suspended(
            recording.record_call, traced.scan, compiler.ScanRunner.of, length, *operands
        )
        carry, ys = list(results[: len(self.carry)]), list(results[len(self.carry) :])
        if not copies_carry:
            for position in traced.ending.constant:
                carry[position] = self.carry[position]
        if self.remaining == self.count:
            self.y_structure = traced.y_structure
        else:
            self._stack_rows()
            _, ys = reordered(traced.y_structure, ys, self.y_structure)
        self.blocks.append(ys)
        self._note_reuse(traced.reused)
        self.carry, self.remaining = carry, self.remaining - length

    def _note_reuse(self, reused: tuple[Location, ...]) -> None:
        if self.remaining == self.count:
            self.reused = reused
        else:
            self.reused = tuple([location for location in self.reused if location in reused])

    def _stack_rows(self) -> None:
        if len(self.rows) == 1 and self.blocks:  # the usual end under autograd. `cat` will copy it.
            self.blocks.append([leaf.unsqueeze(0) for leaf in self.rows[0]])
        else:
            self.blocks.append([torch.stack(column) for column in self._columns(self.rows)])
        self.rows = []

    def _columns(self, parts: list[list[torch.Tensor]]) -> list[Any]:
        """For each leaf of `y`, its parts in the order of `xs`."""
        return list(zip(*(parts[::-1] if self.reverse else parts), strict=True))

    def result(self) -> tuple[Any, Any]:
        if self.rows:
            self._stack_rows()
        ys = self.blocks[0] if len(self.blocks) == 1 else [torch.cat(c) for c in self._columns(self.blocks)]
        if self.reused:
            containers = mutable_containers(self.init, self.init_structure)
            reused = {location: containers[location] for location in self.reused}
            carry = unflatten_into(reused, self.carry_structure, iter(self.carry))
        else:
            carry = trees.unflatten(self.carry_structure, iter(self.carry))
        return carry, trees.unflatten(self.y_structure, iter(ys))


def _with_dense_rows(sequence: torch.Tensor) -> torch.Tensor:
    """A copy, if need be, whose rows are dense and follow each other. Each keeps the order of its strides."""
    if sequence.is_contiguous():
        return sequence
    order, inverse = recording.unrecorded(_row_order, sequence)  # to sort strides would pin those that vary
    return sequence.permute(order).contiguous().permute(inverse)


def _row_order(sequence: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    dims = range(sequence.dim())
    strides = [sequence.stride(dim) or sequence.numel() for dim in dims]  # an expanded one goes outermost
    order = (0, *sorted(dims[1:], key=lambda dim: -strides[dim]))
    return order, tuple(map(order.index, dims))


def _was_written(original: torch.Tensor, copy: torch.Tensor) -> bool:
    if torch_private.storage_id(copy) == torch_private.storage_id(original):
        return False
    version = torch_private.version(copy)
    if version is None:  # inference mode keeps no version counter
        return not torch.equal(original, copy)
    return version > 0
