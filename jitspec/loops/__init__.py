"""`scan`: a loop whose body is traced once."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _torch, trace
from ..cache import Cache, Options
from ..spec import dtype_name
from ..trace import loops as recording
from . import trees
from .routine import Scan

Carry = TypeVar("Carry")
Step = Callable[[Any, Any], Any]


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
    sequences: list[Any] = []
    shape = trees.flatten(init, carry), trees.flatten(xs, sequences)
    count = _count(sequences, shape[1], length)
    order = range(count - 1, -1, -1) if reverse else range(count)
    if (
        not count
        or torch.compiler.is_compiling()
        or not all([type(leaf) in _PLAIN for leaf in carry + sequences])
    ):
        return _plain_loop(step, shape, carry, sequences, order, [])
    dense = [tensor.contiguous() for tensor in carry + sequences]
    first = dense[: len(carry)] + [sequence[order[0]] for sequence in dense[len(carry) :]]
    arguments: tuple[Any, ...] = step, shape, len(carry), bool(reverse), *first
    loop, outputs, y_structure = recording.unrecorded(_bodies.call, arguments, {})
    if loop is None:  # the first step has really run
        recording.give_up("a scan's step cannot be traced")
        done = [(y_structure, outputs[len(carry) :])]
        result = _plain_loop(step, shape, outputs[: len(carry)], dense[len(carry) :], order, done)
        for original, copy in zip(carry + sequences, dense, strict=True):
            if copy is not original and _was_written(original, copy):
                original.copy_(copy)
        return result
    if trace.current() is not None:
        # The step has no effects, so it can run once more, for the caller's recording to guard what it reads.
        own, captured, _ = _trace_step(*arguments)
        if own is not None and not (
            len(captured) == len(outputs) and all(map(operator.is_, captured, outputs))
        ):
            loop, outputs = own, captured
    results = iter(recording.record_call(loop, count, *dense, *outputs))
    return trees.rebuild(shape[0], results), trees.rebuild(y_structure, results)


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _was_written(original: torch.Tensor, copy: torch.Tensor) -> bool:
    version = _torch.version(copy)
    return not torch.equal(original, copy) if version is None else version > 0


def _count(sequences: list[Any], structure: trees.Structure, length: int | None) -> int:
    if length is not None and (type(length) is not int or length < 0):
        raise ValueError(f"length must be a whole number that is not negative, but is {length!r}")
    count, source = length, "length is"
    for position, sequence in enumerate(sequences):
        if not isinstance(sequence, torch.Tensor) or not sequence.dim():
            raise ValueError(
                f"{trees.paths(structure, 'xs')[position]} must be a tensor with a leading dimension"
            )
        if count is None:
            count = sequence.shape[0]
        elif count != sequence.shape[0]:
            names = trees.paths(structure, "xs")
            source = source if length is not None else f"{names[0]} has"
            raise ValueError(f"{names[position]} has leading size {sequence.shape[0]}, but {source} {count}")
    if count is None:
        raise ValueError("scan needs xs or length to know how many steps to take")
    return count


def _kind(leaf: Any) -> str:
    return (
        f"{dtype_name(leaf.dtype)}{list(leaf.shape)}"
        if isinstance(leaf, torch.Tensor)
        else f"a {type(leaf).__name__}"
    )


def _check_like(
    name: str, structure: trees.Structure, leaves: list[Any], model: trees.Structure, old: list[Any]
) -> None:
    if structure != model:
        raise ValueError(
            f"a step changed the structure of the {name}: {trees.difference(model, structure, name)}"
        )
    for position, (after, before) in enumerate(zip(leaves, old, strict=True)):
        if isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor):
            is_alike = after.shape == before.shape and after.dtype is before.dtype
        else:
            is_alike = type(after) is type(before)
        if not is_alike:
            path = trees.paths(structure, name)[position]
            raise ValueError(f"a step changed the {name}: {path} is {_kind(after)}, was {_kind(before)}")


def _one_step(
    step: Step, shape: Any, carry: list[Any], row: list[Any]
) -> tuple[list[Any], trees.Structure, list[Any]]:
    """The new carry's leaves, and the structure and leaves of `y`."""
    result = step(trees.rebuild(shape[0], iter(carry)), trees.rebuild(shape[1], iter(row)))
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise ValueError(f"step must return a pair (carry, y), but returned a {type(result).__name__}")
    new: list[Any] = []
    y: list[Any] = []
    _check_like("carry", trees.flatten(result[0], new), new, shape[0], carry)
    structure = trees.flatten(result[1], y)
    for position, leaf in enumerate(y):
        if not isinstance(leaf, torch.Tensor):
            raise ValueError(
                f"{trees.paths(structure, 'y')[position]} must be a tensor or None, but is {_kind(leaf)}"
            )
    return new, structure, y


def _plain_loop(
    step: Step, shape: Any, carry: Any, sequences: list[Any], order: range, done: list[Any]
) -> tuple[Any, Any]:
    """`done` holds the structure and leaves of `y` for each step that has run."""
    for index in order[len(done) :]:
        carry, structure, y = _one_step(step, shape, list(carry), [sequence[index] for sequence in sequences])
        done.append((structure, y))
        _check_like("y", structure, y, *done[0])
    columns = zip(*[y for _, y in done[:: order.step]], strict=True)
    ys = trees.rebuild(done[0][0], iter([torch.stack(column) for column in columns])) if done else None
    return trees.rebuild(shape[0], iter(carry)), ys


def _trace_step(
    step: Step, shape: Any, carried: int, reverse: bool, *leaves: torch.Tensor
) -> tuple[Any, Any, Any]:
    """Returns the loop, what it captures, and the structure of `y`.

    If the step cannot be traced, it has run for real, and its results take the place of what is captured.
    """
    inputs = [leaf.view(leaf.shape) for leaf in leaves]  # distinct objects, even if the caller's are not
    mark = recording.begin_step()
    carry, structure, y = _one_step(step, shape, inputs[:carried], inputs[carried:])
    if trace.current() is not None:
        outputs = [leaf.clone(memory_format=torch.contiguous_format) for leaf in carry + y]
        cut = recording.cut_step(mark, inputs, outputs, Scan, carried, len(leaves) - carried, reverse)
        if cut is not None:
            return cut[0], cut[1], structure
    return None, carry + y, structure


# Keyed, like any call, on what the step reads: its code, its captured values, and the specs of one row.
_bodies = Cache(_trace_step, "scan", Options(maxsize=512), ("step", "structure", "carried", "reverse"))
scan.jitspec_cache = _bodies  # type: ignore[attr-defined]
