"""Takes one call of `scan` from its first step to its last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import compiler
from ..host import torch_private
from ..trace import loops as recording
from . import checks, trees
from .tracing import Loop, Ran, Step, run_repeatable_step, run_step, try_step
from .trees import Paths, Structure

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def run_scan(
    step: Step, init: Any, xs: Any, length: int | None, reverse: bool, copies_carry: bool = False
) -> tuple[Any, Any]:
    """`scan`. With `copies_carry` the final carry is only a copy of the plain loop's, which can be faster."""
    if not callable(step):
        raise ValueError(f"step must be callable, but is a {type(step).__name__}")
    progress = _Progress(step, init, xs, length, reverse)
    if loop := progress.find_loop():
        progress.run_loop(loop, copies_carry)
    while progress.remaining:
        progress.run_single_step(run_repeatable_step if loop else run_step)
    return progress.result()


class _Progress:
    """One call of `scan`: single steps until one stands for the rest, a loop, and single steps to end."""

    def __init__(self, step: Step, init: Any, xs: Any, length: int | None, reverse: bool) -> None:
        self.step, self.init, self.reverse = step, init, reverse
        self.carry: list[Any] = []
        self.given: list[Any] = []
        self.shape = trees.flatten(init, self.carry), trees.flatten(xs, self.given)
        self.count = self.remaining = checks.count_steps(self.given, self.shape[1], length)
        self.sequences = self.given  # `xs` in the layout that a loop takes
        self.start = self.carry  # and the carry
        self.reused: Paths = ()  # by every step so far, which so are still those of `init`
        self.y_structure: Structure = None
        self.first_y: list[torch.Tensor] = []
        self.stacks: list[list[torch.Tensor]] = []  # the parts of `ys`, in the order that they were computed
        self.rows: list[list[torch.Tensor]] = []  # the `y` of each single step since the last of those

    def _next_row(self, sequences: list[Any]) -> list[Any]:
        index = self.remaining - 1 if self.reverse else self.count - self.remaining
        return [sequence[index] for sequence in sequences]

    def find_loop(self) -> Loop | None:
        """Run single steps while a later one may stand for the rest."""
        if torch.compiler.is_compiling() or any([type(x) not in _PLAIN for x in self.carry + self.given]):
            return None
        self.sequences = [_row_after_row(sequence) for sequence in self.given]
        while self.remaining:
            outcome = try_step(
                self.step, self.shape, self.start, self._next_row(self.sequences), self.reverse
            )
            if isinstance(outcome, Loop):
                return outcome
            self._advance(outcome.traded(self.start, self.carry))
            if not outcome.may_settle:
                break
            self.start = [leaf.clone() for leaf in self.carry]
        for original, copy in zip(self.given, self.sequences, strict=True):
            if copy is not original and recording.unrecorded(_was_written, original, copy):
                original.copy_(copy)
        return None

    def run_single_step(self, run: Callable[..., Ran]) -> None:
        self._advance(run(self.step, self.shape, self.carry, self._next_row(self.given)))

    def _advance(self, ran: Ran) -> None:
        if self.remaining == self.count:
            self.y_structure, self.first_y = ran.y_structure, ran.y
        y_structure, y = trees.reordered(ran.y_structure, ran.y, self.y_structure)
        checks.same_kind("y", y_structure, y, self.y_structure, self.first_y)
        self.rows.append(y)
        self._note_reuse(ran.reused)
        self.shape, self.carry = (ran.structure, self.shape[1]), ran.carry
        self.remaining -= 1

    def run_loop(self, loop: Loop, copies_carry: bool) -> None:
        length = self.remaining
        if not copies_carry and (loop.ending.has_aliases or torch.is_grad_enabled()):
            operands = [*self.start, *self.sequences, *loop.captured]
            length = recording.unrecorded(loop.ending.loop_length, length, operands)
        if not length:
            return
        sequences = self.sequences
        if length < self.count:
            first = self.remaining - length if self.reverse else self.count - self.remaining
            sequences = [sequence[first : first + length] for sequence in sequences]
        results = recording.record_call(
            loop.run, compiler.Loop.of, length, *self.start, *sequences, *loop.captured
        )
        carry, ys = list(results[: len(self.start)]), list(results[len(self.start) :])
        for position in () if copies_carry else loop.ending.constant:
            carry[position] = self.carry[position]
        if self.remaining == self.count:
            self.y_structure = loop.y_structure
            self.first_y = [stack[0] for stack in ys] if length < self.remaining else []
        else:
            self._stack_rows()
            ys = trees.reordered(loop.y_structure, ys, self.y_structure)[1]
        self.stacks.append(ys)
        self._note_reuse(loop.reused)
        self.carry, self.remaining = carry, self.remaining - length

    def _note_reuse(self, reused: Paths) -> None:
        is_first = self.remaining == self.count
        self.reused = reused if is_first else tuple([path for path in self.reused if path in reused])

    def _stack_rows(self) -> None:
        if self.rows:
            self.stacks.append([torch.stack(column) for column in self._columns(self.rows)])
            self.rows = []

    def _columns(self, parts: list[list[torch.Tensor]]) -> list[Any]:
        """For each leaf of `y`, its parts in the order of `xs`."""
        return list(zip(*(parts[::-1] if self.reverse else parts), strict=True))

    def result(self) -> tuple[Any, Any]:
        self._stack_rows()
        ys = self.stacks[0] if len(self.stacks) == 1 else [torch.cat(c) for c in self._columns(self.stacks)]
        carry = trees.rebuild(self.shape[0], iter(self.carry))
        if self.reused:
            originals = trees.mutable_parts(self.init, self.shape[0])
            carry = trees.refilled(carry, self.shape[0], {path: originals[path] for path in self.reused})
        return carry, trees.rebuild(self.y_structure, iter(ys))


def _row_after_row(sequence: torch.Tensor) -> torch.Tensor:
    """A copy, if need be, whose rows are dense and follow each other. Each keeps the order of its strides."""
    if sequence.is_contiguous():
        return sequence
    strides = [sequence.stride(dim) or sequence.numel() for dim in range(sequence.dim())]
    order = [0, *sorted(range(1, sequence.dim()), key=lambda dim: -strides[dim])]
    return sequence.permute(order).contiguous().permute([order.index(dim) for dim in range(sequence.dim())])


def _was_written(original: torch.Tensor, copy: torch.Tensor) -> bool:
    if torch_private.storage_id(copy) == torch_private.storage_id(original):
        return False
    version = torch_private.version(copy)
    return not torch.equal(original, copy) if version is None else version > 0
