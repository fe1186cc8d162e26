"""A decision tree over the guards of some entries. Its depth does not grow with their number.

Recording is deterministic, so two entries have the same guards up to the first read that came out
differently. The tree forks on that read. It only narrows the choice: each entry still checks all its guards.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends import replay
from ..core import constants, guards, object_guards, sizes, tensor_spec
from ..core.guards import Guard
from ..core.paths import Path
from ..core.tensor_spec import coarse_shape
from ..host import signals
from .entry import Entry

Probe = tuple[Path, Callable[[Any], Any]]  # an object, and what to observe of it


class Fork(NamedTuple):
    read: replay.Run
    branches: dict[Any, Tree]


Tree = Fork | list[Entry]
_TENSOR_FIELDS: dict[str, Any] = {
    "shape": operator.attrgetter("shape"),
    "dtype": operator.attrgetter("dtype"),
    "requires_grad": operator.attrgetter("requires_grad"),
    "device": operator.attrgetter("device"),
}
_TENSORS = {object_guards.TENSOR, object_guards.GENERAL_TENSOR}
_DESCRIPTIONS = {guards.IS, guards.EQUALS, guards.TYPE, object_guards.ARRAY, *_TENSORS}


def _key_order(obj: Any) -> Any:
    return constants.constant_key(guards.raw_keys(obj))


def _tensor_key(tensor: torch.Tensor) -> Any:
    return tensor_spec.TensorSpec.of(tensor).key()


def _coarse_shape(tensor: torch.Tensor) -> Any:
    return coarse_shape(tensor.shape)


@functools.cache  # compiled probes are found by their function
def _size_reader(dim: int) -> Callable[[torch.Tensor], int]:
    return lambda tensor: tensor.shape[dim]


# For each test, a function from an object to the key of the guard that it passes.
_OBSERVERS: dict[guards.Test, Callable[[Any], Any]] = {
    guards.EQUALS: constants.constant_key,
    guards.IS: id,
    guards.LENGTH: guards.raw_length,
    guards.KEYS: _key_order,
    object_guards.TENSOR: _tensor_key,
    object_guards.ARRAY: object_guards.ARRAY.observe,
    object_guards.STRIDES: object_guards.Geometry.of,
    object_guards.STRIDE_ORDER: lambda tensor: object_guards.Geometry.of(tensor).order_key(),
}


def _class_of(guard: Guard) -> type:
    if guard.test in _TENSORS:
        return guard.expected.type
    if guard.test is object_guards.ARRAY:
        return np.ndarray
    return guard.expected if guard.test is guards.TYPE else type(guard.expected)


class _Split(NamedTuple):
    observe: Callable[[Any], Any]
    results: list[Any]  # what it returns for an object that passes each guard


def _splits(group: list[Guard]) -> Iterator[_Split]:
    """The observations that may tell differing guards on one path apart, the cheapest first."""
    tests = {guard.test for guard in group}
    if tests <= _DESCRIPTIONS:
        yield _Split(type, [_class_of(guard) for guard in group])
    if tests <= {guards.LENGTH, guards.KEYS}:
        lengths = [guard.expected if guard.test is guards.LENGTH else len(guard.expected) for guard in group]
        yield _Split(guards.raw_length, lengths)
    if tests == {object_guards.TENSOR} and all(guard.expected.is_plain for guard in group):
        for name, read in _TENSOR_FIELDS.items():
            yield _Split(read, [getattr(guard.expected, name) for guard in group])
        if not any(guard.expected.has_free_strides for guard in group):
            yield _Split(torch.Tensor.stride, [guard.expected.strides for guard in group])
    elif tests <= _TENSORS and all(guard.expected.is_plain for guard in group):
        yield from _general_splits([guard.expected for guard in group])
    if len(tests) == 1 and group[0].test in _OBSERVERS:
        yield _Split(_OBSERVERS[group[0].test], [guard.key for guard in group])


def _general_splits(specs: list[tensor_spec.TensorSpec]) -> Iterator[_Split]:
    """Entries that differ only in their conditions stay together, and are tried in turn."""
    yield _Split(_coarse_shape, [coarse_shape(sizes.hints(spec.shape)) for spec in specs])
    for name in ("dtype", "requires_grad", "device"):
        yield _Split(_TENSOR_FIELDS[name], [getattr(spec, name) for spec in specs])
    for dim, column in enumerate(zip(*(spec.shape for spec in specs), strict=False)):
        if not sizes.is_symbolic(column):
            yield _Split(_size_reader(dim), list(column))


def build(entries: list[Entry], compile_probe: Callable[[Probe], replay.Run], start: int = 0) -> Tree:
    """The tree for entries that cannot be told apart by their guards before `start`."""
    if len(entries) < 2:
        return entries
    for position in range(start, min(len(entry.guard_hashes) for entry in entries)):
        first = entries[0].guard_hashes[position]
        if all(entry.guard_hashes[position] == first for entry in entries):
            continue
        group = [entry.assumptions.guards[position] for entry in entries]
        if any(guard.path != group[0].path for guard in group):
            break
        split = next((split for split in _splits(group) if len(set(split.results)) > 1), None)
        if split is None:
            continue
        members: dict[Any, list[Entry]] = {}
        for result, entry in zip(split.results, entries, strict=True):
            members.setdefault(result, []).append(entry)
        branches = {result: build(some, compile_probe, position) for result, some in members.items()}
        return Fork(compile_probe((group[0].path, split.observe)), branches)
    return entries


def find(tree: Tree, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Entry]:
    """The entries that could serve a call."""
    try:
        while isinstance(tree, Fork):
            tree = tree.branches.get(tree.read(args, kwargs), [])
    except Exception as error:  # the call differs earlier, where all entries agree
        signals.pass_on(error)
        return []
    return tree


def nearest(tree: Tree, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry | None:
    """The entry that agrees with a call for longest. Of several, it is the one that was listed first."""
    while isinstance(tree, Fork):
        default = next(iter(tree.branches.values()))
        try:
            tree = tree.branches.get(tree.read(args, kwargs), default)
        except Exception as error:
            signals.pass_on(error)
            tree = default
    return tree[0] if tree else None
