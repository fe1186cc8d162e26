"""Finds the stored tensors that share memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import trace
from ...core import ir
from ...core.tensor_spec import extent
from ...host import torch_private

__unwatched__ = True  # the policy calls it during a recorded call, and it adds what it needs to the graph

Group = tuple[tuple[int, int], ...]  # for each tensor, its position in the list and its offset in bytes


def has_memory(tensor: Tensor) -> bool:
    """Whether it is an ordinary strided tensor with an address."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_nested or torch_private.is_wrapper(tensor)) and tensor.data_ptr() != 0


def span(tensor: Tensor) -> int:
    """How many elements of memory lie between its first and its last, inclusive."""
    return tensor.numel() if tensor.is_contiguous() else extent(tensor.shape, tensor.stride())


def fill(view: Tensor, source: Tensor) -> None:
    """`view.copy_(source)`, also where both are expanded along the same dimensions."""
    if 0 in view.stride():
        once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in view.stride())
        view, source = view[once], source[once]
    view.copy_(source)


def _sizes(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(span(tensor) * tensor.itemsize for tensor in tensors)


def _groups(tensors: Sequence[Tensor], sizes: tuple[int, ...]) -> tuple[Group, ...]:
    """The groups whose ranges of memory overlap. Sizes and offsets count bytes."""
    groups: dict[int, list[tuple[int, int]]] = {}  # by the position of their first tensor
    first = origin = end = 0  # of the group so far: its first tensor, and its range of addresses
    for start, position in sorted([(tensor.data_ptr(), i) for i, tensor in enumerate(tensors)]):
        if start >= end:
            first, origin, end = position, start, start + sizes[position]
        else:
            groups.setdefault(first, [(first, 0)]).append((position, start - origin))
            end = max(end, start + sizes[position])
    return tuple(sorted(map(tuple, groups.values())))


def overlapping(tensors: Sequence[Tensor]) -> list[list[tuple[Tensor, int]]]:
    """The groups of one dtype that overlap. Each tensor comes with its offset in elements."""
    tensors = [tensor for tensor in tensors if has_memory(tensor)]
    return [
        [(tensors[position], offset // tensors[position].itemsize) for position, offset in group]
        for group in _groups(tensors, _sizes(tensors))
        if len({tensors[position].dtype for position, _ in group}) == 1
    ]


def expect_overlaps(sizes: tuple[int, ...], expected: tuple[Group, ...], *tensors: Tensor) -> None:
    """An operator: the rest of the graph is right only if the tensors overlap as they did."""
    if _groups(tensors, sizes) != expected:
        raise ir.Diverged
    if (recording := trace.current()) is not None:
        operators = recording.operators
        operators.emit(expect_overlaps, sizes, expected, *map(operators.value, tensors), may_fail=True)


def guard_overlaps(tensors: Sequence[Tensor]) -> None:
    """Make each hit of the recording in progress, if any, check that these tensors overlap as they do now.

    It checks the graph's inputs that they are views of, since the views that the graph takes cannot vary.
    """
    if (recording := trace.current()) is None:
        return
    operators = recording.operators
    bases = {value.base for tensor in tensors if (value := operators.lookup(tensor))}
    alive = operators.tensors()
    inputs = [alive[value] for value in operators.inputs if value in bases and value in alive]
    owners = [tensor for tensor in inputs if has_memory(tensor)]
    if len(owners) > 1:
        sizes = _sizes(owners)
        expect_overlaps(sizes, _groups(owners, sizes), *owners)
