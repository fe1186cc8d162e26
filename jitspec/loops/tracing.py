"""Runs one step of a scan, and finds out whether it can stand for all that follow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import compiler
from ..cache import Cache, Options
from ..core import passes
from ..core.ir import Graph, Scan
from ..core.tensor_spec import significant_strides
from ..trace import loops as recording
from . import checks, trees
from .ending import Ending
from .trees import Paths, Structure

Step = Callable[[Any, Any], Any]
Shape = tuple[Structure, Structure]  # of the carry and of `xs`


class Loop(NamedTuple):
    """A step that stands for all that follow. It has not run."""

    run: Scan
    ending: Ending
    captured: tuple[Any, ...]
    y_structure: Structure
    reused: Paths


class Ran(NamedTuple):
    """A step that has run by itself. With `may_settle`, a later one may stand for the rest."""

    structure: Structure  # of the carry. Its dicts may have their keys in a new order.
    carry: list[Any]
    y_structure: Structure
    y: list[torch.Tensor]
    reused: Paths  # the lists, dicts and dataclasses that it was given in the carry, and returned
    may_settle: bool = False

    def traded(self, old: Any, new: Any, may_settle: bool = False) -> Ran:
        """The same result had the step been given `new`, of which `old` are views or copies."""
        pairs = list(zip(old, new, strict=True))
        carry = [([after for before, after in pairs if before is leaf] or [leaf])[0] for leaf in self.carry]
        return Ran(self.structure, carry, self.y_structure, self.y, self.reused, may_settle)


def run_step(step: Step, shape: Shape, carry: list[Any], row: list[Any]) -> Ran:
    given = trees.rebuild(shape[0], iter(carry))
    containers = trees.mutable_parts(given, shape[0])
    result = step(given, trees.rebuild(shape[1], iter(row)))
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise ValueError(f"step must return a pair (carry, y), but returned a {type(result).__name__}")
    new: list[Any] = []
    y: list[Any] = []
    structure = trees.flatten(result[0], new)
    checks.same_kind("carry", *trees.reordered(structure, new, shape[0]), shape[0], carry)
    y_structure = trees.flatten(result[1], y)
    checks.all_tensors("y", y_structure, y)
    returned = trees.mutable_parts(result[0], structure)
    reused = tuple([path for path, container in containers.items() if returned[path] is container])
    return Ran(structure, new, y_structure, y, reused)


def run_repeatable_step(step: Step, shape: Shape, carry: list[Any], row: list[Any]) -> Ran:
    """`run_step` for a step that a loop stands for. It is a jitted call, or a part of the one around it."""
    if recording.current() is not None:
        return run_step(step, shape, carry, row)
    return _single_steps.call((step, shape, carry, row), {})


def try_step(step: Step, shape: Shape, carry: list[Any], row: list[Any], reverse: bool) -> Loop | Ran:
    arguments: tuple[Any, ...] = step, shape, len(carry), reverse, *carry, *row
    mark = recording.begin_step()
    if mark is None:
        return step_cache.call(arguments, {})
    # Inside a jitted call. A recording of its own shows whether the step has effects, even on objects
    # that the caller made. If it has none it can run again, for the caller to guard what it reads.
    step_cache.insist()  # the caller's budget allowed this recording, and other steps' misses do not count
    alone = recording.unrecorded(step_cache.call, arguments, {})
    if isinstance(alone, Ran) and not alone.may_settle:
        recording.give_up("a scan's step cannot be traced, as explain(jitspec.scan) shows")
        return alone
    recording.unrecorded(mark.restore_random_state)
    inside = _trace_step(*arguments)
    if isinstance(alone, Loop) and isinstance(inside, Loop) and len(alone.captured) == len(inside.captured):
        is_same = all(a is b for a, b in zip(alone.captured, inside.captured, strict=True))
        return alone if is_same else inside  # the first may be compiled
    return inside


def _layout(tensor: torch.Tensor) -> list[int]:
    return significant_strides(tensor.shape, tensor.stride())


def _trace_step(step: Step, shape: Shape, carried: int, reverse: bool, *leaves: torch.Tensor) -> Loop | Ran:
    inputs = [leaf[...] for leaf in leaves]  # distinct objects, even if the caller's are not
    mark = recording.begin_step()
    ran = run_step(step, shape, inputs[:carried], inputs[carried:])
    if not recording.is_repeatable(mark):
        return ran.traded(inputs, leaves)
    carry = [leaf.clone() for leaf in ran.carry]
    # The next step does the same only if its carry looks the same, as far as this one could tell.
    is_settled = [_layout(leaf) for leaf in carry] == [_layout(leaf) for leaf in inputs[:carried]]
    if recording.has_read_requires_grad():
        is_settled &= [leaf.requires_grad for leaf in carry] == [
            leaf.requires_grad for leaf in inputs[:carried]
        ]
    if not is_settled or ran.structure != shape[0]:
        return ran.traded(inputs, leaves, may_settle=True)
    outputs = carry + [leaf.clone(memory_format=torch.contiguous_format) for leaf in ran.y]
    cut = recording.cut_step(mark, inputs, outputs, _make_loop, carried, len(leaves) - carried, reverse)
    if cut is None:
        return ran.traded(inputs, leaves)
    (run, ending), captured = cut
    return Loop(run, ending, captured, ran.y_structure, ran.reused)


def _make_loop(body: Graph, carried: int, scanned: int, reverse: bool) -> tuple[Scan, Ending]:
    loop = Scan(passes.optimise(body), carried, scanned, reverse)
    compiler.Loop.of(loop, "auto")  # if its replay cannot be built, there must be no loop
    return loop, Ending(body, carried)


# Keyed, like any call, on what the step reads: its code, its captured values, and the specs of one row.
step_cache = Cache(_trace_step, "scan", Options(maxsize=512), ("step", "structure", "carried", "reverse"))
_single_steps = Cache(run_step, "scan", Options(maxsize=512), ("step", "structure", "carry", "x"))
