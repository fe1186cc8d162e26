"""`scan`: a loop whose body is traced once."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from .. import _torch
from ..cache import Cache, Options
from ..spec import significant_strides
from ..trace import loops as recording
from . import checks, trees
from .routine import Scan
from .trees import Structure

Carry = TypeVar("Carry")
Step = Callable[[Any, Any], Any]
Shape = tuple[Structure, Structure]  # of the carry and of `xs`
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Loop(NamedTuple):
    """A step that stands for all that follow. It has not run."""

    run: Scan
    captured: tuple[Any, ...]
    y_structure: Structure


class _Ran(NamedTuple):
    """A step that has run by itself. With `may_settle`, a later one may stand for the rest."""

    carry: list[Any]
    y_structure: Structure
    y: list[torch.Tensor]
    may_settle: bool = False


def scan(
    step: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """Run `step` along the first dimension of `xs`. Returns the final carry and the stacked outputs.

    It equals this loop, where the carry, `xs` and `y` may be nested, and `xs` or `y` may be None::

        carry, ys = init, []
        for x in (reversed(xs) if reverse else xs):
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys[::-1] if reverse else ys)

    Raises:
        ValueError: `step` is not callable, the leading sizes differ, there is neither `xs` nor `length`,
            or a step changes the carry's structure, shapes or dtypes.
    """
    if not callable(step):
        raise ValueError(f"step must be callable, but is a {type(step).__name__}")
    carry: list[Any] = []
    given: list[Any] = []
    shape = trees.flatten(init, carry), trees.flatten(xs, given)
    count = checks.count_steps(given, shape[1], length)
    may_settle = not torch.compiler.is_compiling() and all([type(leaf) in _PLAIN for leaf in carry + given])
    sequences = [_row_after_row(sequence) for sequence in given] if may_settle else given
    done: list[_Ran] = []
    for index in range(count - 1, -1, -1) if reverse else range(count):
        row = [sequence[index] for sequence in sequences]
        outcome = (
            _try_step(step, shape, carry, row, bool(reverse))
            if may_settle
            else _run_step(step, shape, carry, row)
        )
        if isinstance(outcome, _Loop):
            rest = [s[: index + 1] if reverse else s[index:] for s in sequences] if done else sequences
            results = recording.record_call(outcome.run, count - len(done), *carry, *rest, *outcome.captured)
            carry, ys = list(results[: len(carry)]), list(results[len(carry) :])
            if done:
                ys = [
                    torch.cat(parts[::-1] if reverse else parts)
                    for parts in zip(_stacked(done, reverse), ys, strict=True)
                ]
            return trees.rebuild(shape[0], iter(carry)), trees.rebuild(outcome.y_structure, iter(ys))
        done.append(outcome)
        checks.same_kind("y", outcome.y_structure, outcome.y, done[0].y_structure, done[0].y)
        carry, may_settle = outcome.carry, outcome.may_settle
    for original, copy in zip(given, sequences, strict=True):
        if copy is not original and recording.unrecorded(_was_written, original, copy):
            original.copy_(copy)
    stacked = trees.rebuild(done[0].y_structure, iter(_stacked(done, reverse))) if done else None
    return trees.rebuild(shape[0], iter(carry)), stacked


def _stacked(done: list[_Ran], reverse: bool) -> list[torch.Tensor]:
    return [
        torch.stack(rows[::-1] if reverse else rows) for rows in zip(*[ran.y for ran in done], strict=True)
    ]


def _row_after_row(sequence: torch.Tensor) -> torch.Tensor:
    """A copy, if need be, whose rows are dense and follow each other. Each keeps the order of its strides."""
    if sequence.is_contiguous():
        return sequence
    strides = [sequence.stride(dim) or sequence.numel() for dim in range(sequence.dim())]
    order = [0, *sorted(range(1, sequence.dim()), key=lambda dim: -strides[dim])]
    return sequence.permute(order).contiguous().permute([order.index(dim) for dim in range(sequence.dim())])


def _was_written(original: torch.Tensor, copy: torch.Tensor) -> bool:
    if _torch.storage_id(copy) == _torch.storage_id(original):
        return False
    version = _torch.version(copy)
    return not torch.equal(original, copy) if version is None else version > 0


def _run_step(step: Step, shape: Shape, carry: list[Any], row: list[Any]) -> _Ran:
    result = step(trees.rebuild(shape[0], iter(carry)), trees.rebuild(shape[1], iter(row)))
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise ValueError(f"step must return a pair (carry, y), but returned a {type(result).__name__}")
    new: list[Any] = []
    y: list[Any] = []
    checks.same_kind("carry", trees.flatten(result[0], new, shape[0]), new, shape[0], carry)
    y_structure = trees.flatten(result[1], y)
    checks.all_tensors("y", y_structure, y)
    return _Ran(new, y_structure, y)


def _try_step(step: Step, shape: Shape, carry: list[Any], row: list[Any], reverse: bool) -> _Loop | _Ran:
    arguments: tuple[Any, ...] = step, shape, len(carry), reverse, *carry, *row
    mark = recording.begin_step()
    if mark is None:
        return _steps.call(arguments, {})
    # Inside a jitted call. A recording of its own shows whether the step has effects, even on objects
    # that the caller made. If it has none it can run again, for the caller to guard what it reads.
    _steps.insist()  # the caller's budget has allowed this recording, and other steps' misses do not count
    alone = recording.unrecorded(_steps.call, arguments, {})
    if isinstance(alone, _Ran) and not alone.may_settle:
        recording.give_up("a scan's step cannot be traced, as explain(jitspec.scan) shows")
        return alone
    recording.unrecorded(mark.restore_random_state)
    inside = _trace_step(*arguments)
    if isinstance(alone, _Loop) and isinstance(inside, _Loop) and len(alone.captured) == len(inside.captured):
        return (
            alone if all(map(operator.is_, alone.captured, inside.captured)) else inside
        )  # it may be compiled
    return inside


def _layout(tensor: torch.Tensor) -> list[int]:
    return significant_strides(tensor.shape, tensor.stride())


def _trace_step(step: Step, shape: Shape, carried: int, reverse: bool, *leaves: torch.Tensor) -> _Loop | _Ran:
    inputs = [leaf[...] for leaf in leaves]  # distinct objects, even if the caller's are not
    mark = recording.begin_step()
    ran = _run_step(step, shape, inputs[:carried], inputs[carried:])
    if not recording.is_repeatable(mark):
        return ran
    carry = [leaf.clone() for leaf in ran.carry]
    # The next step does the same only if its carry looks the same, as far as this one could tell.
    is_settled = [_layout(leaf) for leaf in carry] == [_layout(leaf) for leaf in inputs[:carried]]
    if recording.has_read_requires_grad():
        is_settled &= [leaf.requires_grad for leaf in carry] == [
            leaf.requires_grad for leaf in inputs[:carried]
        ]
    if not is_settled:
        return _Ran(carry, ran.y_structure, ran.y, may_settle=True)
    outputs = carry + [leaf.clone(memory_format=torch.contiguous_format) for leaf in ran.y]
    cut = recording.cut_step(mark, inputs, outputs, Scan, carried, len(leaves) - carried, reverse)
    if cut is None:
        return ran
    run, captured = cut
    return _Loop(run, captured, ran.y_structure)


# Keyed, like any call, on what the step reads: its code, its captured values, and the specs of one row.
_steps = Cache(_trace_step, "scan", Options(maxsize=512), ("step", "structure", "carried", "reverse"))
scan.jitspec_cache = _steps  # type: ignore[attr-defined]
