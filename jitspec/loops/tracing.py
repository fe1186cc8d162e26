"""Runs one step of a scan, and traces it into a loop's body if every later step would do the same."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import compiler
from ..cache import Cache, Options
from ..core import passes, trees
from ..core.ir import Graph, Scan
from ..core.trees import Structure
from ..frontend.precision import observers
from ..host import torch_private
from ..trace import loops as recording
from . import checks
from .carry import Location, mutable_containers, reordered
from .ending import Ending

StepFunction = Callable[[Any, Any], Any]
Structures = tuple[Structure, Structure]  # of the carry and of `xs`

# Entries for all the scans of a process. A larger number keeps more compiled loops in memory, and a smaller
# one traces steps again.
MAX_ENTRIES = 512


class TracedStep(NamedTuple):
    """A step as the body of a loop. Tracing it had no effect, so the loop starts with this step."""

    scan: Scan
    ending: Ending
    captured: tuple[Any, ...]  # the body's inputs after the carry and the row
    y_structure: Structure
    reused: tuple[Location, ...]  # as in `StepResult`


class StepResult(NamedTuple):
    """What a step returned when it ran by itself."""

    structure: Structure  # of the carry, whose dicts may have their keys in a new order
    carry: list[Any]
    y_structure: Structure
    y: list[torch.Tensor]
    reused: tuple[Location, ...]  # the mutable containers that the step got in its carry and returned
    may_settle: bool = False  # only the carry's layout changed, so a later step may still be traced

    def as_if_given(self, originals: Sequence[Any], copies: Sequence[Any], may_settle: bool) -> StepResult:
        """The step was given `copies`, or views. Where it returned one, put the original in its place."""
        carry = [_original(leaf, originals, copies) for leaf in self.carry]
        return StepResult(self.structure, carry, self.y_structure, self.y, self.reused, may_settle)


def _original(leaf: Any, originals: Sequence[Any], copies: Sequence[Any]) -> Any:
    for original, copy in zip(originals, copies, strict=True):
        if copy is leaf:
            return original
    return leaf


def run_step(step: StepFunction, structures: Structures, carry: list[Any], row: list[Any]) -> StepResult:
    old_structure, x_structure = structures
    old_tree = trees.unflatten(old_structure, iter(carry))
    given = mutable_containers(old_tree, old_structure)
    result = step(old_tree, trees.unflatten(x_structure, iter(row)))
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise ValueError(f"step must return a pair (carry, y), but returned a {type(result).__name__}")
    new_tree, y_tree = result
    new: list[Any] = []
    y: list[Any] = []
    structure = trees.flatten(new_tree, new)
    checks.same_kind("carry", *reordered(structure, new, old_structure), old_structure, carry)
    y_structure = trees.flatten(y_tree, y)
    checks.all_tensors("y", y_structure, y)
    returned = mutable_containers(new_tree, structure)
    reused = tuple([location for location, container in given.items() if returned[location] is container])
    return StepResult(structure, new, y_structure, y, reused)


def run_traceable_step(
    step: StepFunction, structures: Structures, carry: list[Any], row: list[Any]
) -> StepResult:
    """`run_step` for a step that is known to trace: a jitted call, or a part of the one around it."""
    if recording.current() is not None or torch_private.dispatch_depth():  # nothing hits under a mode
        return run_step(step, structures, carry, row)
    return _single_steps.call((step, structures, carry, row), {})


def try_step(
    step: StepFunction, structures: Structures, carry: list[Any], row: list[Any], reverse: bool, length: int
) -> TracedStep | StepResult:
    """Trace the step, or find it in the cache. If neither can be done, it runs."""
    arguments: tuple[Any, ...] = step, structures, len(carry), reverse, *carry, *row
    mark = recording.begin_step()
    if mark is None:
        step_cache.budget.repeats = length
        return step_cache.call(arguments, {})
    # Inside a jitted call. A recording of its own shows whether the step has effects, even on objects
    # that the caller made. If it has none it can run again, for the caller to guard what it reads.
    alone = recording.unrecorded(step_cache.call_or_record, arguments, {})
    if isinstance(alone, StepResult) and not alone.may_settle:
        recording.give_up("a scan's step cannot be traced, as explain(jitspec.scan) shows")
        return alone
    recording.unrecorded(mark.restore_random_state)
    inside = _trace_step(*arguments)
    if not isinstance(alone, TracedStep) or not isinstance(inside, TracedStep):
        return inside
    if inside.scan.body.is_general or len(alone.captured) != len(inside.captured):
        return inside
    is_same = all(a is b for a, b in zip(alone.captured, inside.captured, strict=True))
    return alone if is_same else inside  # the cached one may be compiled already


def _trace_step(
    step: StepFunction, structures: Structures, carried: int, reverse: bool, *leaves: torch.Tensor
) -> TracedStep | StepResult:
    def run(given: Sequence[torch.Tensor]) -> StepResult:
        return observers.resumed(run_step, step, structures, list(given[:carried]), list(given[carried:]))

    if recording.current() is None:
        return run(leaves)
    inputs = [leaf[...] for leaf in leaves]  # distinct objects, even if the caller's are not
    mark = recording.begin_step()
    result = run(inputs)
    if not recording.is_repeatable(mark):
        return result.as_if_given(leaves, inputs, may_settle=False)
    if recording.undo_if_identity_matters(mark, _could_be_same, leaves, inputs, result.carry):
        return run(leaves)
    carry = [leaf.clone() for leaf in result.carry]
    old_structure, _ = structures
    if not _look_alike(carry, inputs[:carried]) or result.structure != old_structure:
        return result.as_if_given(leaves, inputs, may_settle=True)
    outputs = carry + [leaf.clone(memory_format=torch.contiguous_format) for leaf in result.y]
    cut = recording.cut_step(mark, inputs, outputs, _make_loop, carried, len(leaves) - carried, reverse)
    if cut is None:
        return result.as_if_given(leaves, inputs, may_settle=False)
    (scan, ending), captured = cut
    return TracedStep(scan, ending, captured, result.y_structure, result.reused)


def _could_be_same(
    a: torch.Tensor, b: torch.Tensor, leaves: Sequence[Any], inputs: list[Any], new_carry: list[Any]
) -> bool:
    """Whether the plain loop would have one object for both, in its first step or in a later one."""
    old_carry = inputs[: len(new_carry)]
    for _ in range(len(new_carry) + 1):
        if _original(a, leaves, inputs) is _original(b, leaves, inputs):
            return True
        a, b = _original(a, new_carry, old_carry), _original(b, new_carry, old_carry)
    return False


def _look_alike(new: list[torch.Tensor], old: list[torch.Tensor]) -> bool:
    """Whether the step could not tell the two carries apart, so that the next one would trace the same."""
    if not recording.are_laid_out_alike(new, old):
        return False
    if not recording.has_read_requires_grad():
        return True
    return [leaf.requires_grad for leaf in new] == [leaf.requires_grad for leaf in old]


def _make_loop(body: Graph, carried: int, scanned: int, reverse: bool) -> tuple[Scan, Ending]:
    scan = Scan(passes.optimise(body), carried, scanned, reverse)
    # This builds its replay now, while a failure can still mean the plain loop.
    compiler.ScanRunner.of(scan, "auto")
    return scan, Ending(body, carried)


class _SharedCache(Cache):
    """Its calls take a step first. Each step in the source is granted a start-up allowance of its own."""

    def _reset(self) -> None:
        super()._reset()
        self._steps: set[tuple[object, ...]] = set()

    def _miss(self, args: tuple[Any, ...], *more: Any, **keywords: Any) -> Any:
        step = args[0].func if type(args[0]) is functools.partial else args[0]
        if type(step) in (types.FunctionType, types.MethodType) and hasattr(step, "__code__"):
            source: tuple[object, ...] = step.__code__.co_filename, step.__code__.co_firstlineno
        else:
            source = type(step).__module__, type(step).__qualname__
        if source not in self._steps and len(self._steps) < MAX_ENTRIES:
            self._steps.add(source)
            self.budget.start_afresh()
        return super()._miss(args, *more, **keywords)


# A step is often a new closure on each call, so it cannot own a cache, and all scans share these two. They
# are keyed like any call: on the step's code, on what it reads, and on the specs of the carry and one row.
step_cache = _SharedCache(
    _trace_step,
    "scan",
    Options(maxsize=MAX_ENTRIES, dynamic=False),
    ("step", "structure", "carried", "reverse"),
)
_single_steps = _SharedCache(
    run_step, "scan", Options(maxsize=MAX_ENTRIES, dynamic=False), ("step", "structure", "carry", "x")
)
