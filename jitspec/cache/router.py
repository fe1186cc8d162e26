"""Narrows a cache down to the entries that could serve a call, in time that does not grow with it.

Recording is deterministic, so two entries have the same guards up to the first read that came out
differently. The tree forks on that read. It only routes: each entry still checks all its guards.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends import replay
from ..core import constants, guards, spec, tensor_spec
from ..core.guards import Guard
from ..core.paths import Path
from ..host import building, signals
from .entry import Entry

__unwatched__ = True

Probe = tuple[Path, Callable[[Any], Any]]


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
_DESCRIPTIONS = (guards.IS, guards.EQUALS, guards.TYPE, spec.TENSOR, spec.ARRAY)


def _key_order(obj: Any) -> Any:
    return constants.constant_key(guards.raw_keys(obj))


def _tensor_key(tensor: torch.Tensor) -> Any:
    return tensor_spec.TensorSpec.of(tensor).key()


# For each test, a function from an object to the key of the guard that it passes.
_OBSERVERS: dict[guards.Test, Callable[[Any], Any]] = {
    guards.EQUALS: constants.constant_key,
    guards.IS: id,
    guards.LENGTH: guards.raw_length,
    guards.KEYS: _key_order,
    spec.ARRAY: spec.ARRAY.observe,
    spec.STRIDES: spec.Geometry.of,
    spec.STRIDE_ORDER: lambda tensor: spec.Geometry.of(tensor).order_key(),
}


def _class_of(guard: Guard) -> type:
    if guard.test is spec.TENSOR:
        return guard.expected.type
    if guard.test is spec.ARRAY:
        return np.ndarray
    return guard.expected if guard.test is guards.TYPE else type(guard.expected)


def _telling(group: list[Guard]) -> tuple[Callable[[Any], Any], list[Any]] | None:
    """A cheap observation that tells differing guards on one path apart, and its result for each."""
    tests = {guard.test for guard in group}
    options: list[tuple[Any, list[Any]]] = []
    if tests <= set(_DESCRIPTIONS):
        options.append((type, [_class_of(guard) for guard in group]))
    if tests <= {guards.LENGTH, guards.KEYS}:
        options.append(
            (guards.raw_length, [g.expected if g.test is guards.LENGTH else len(g.expected) for g in group])
        )
    if tests == {spec.TENSOR}:
        if all(guard.expected.is_plain for guard in group):
            options += [
                (read, [getattr(g.expected, name) for g in group]) for name, read in _TENSOR_FIELDS.items()
            ]
            if not any(guard.expected.has_free_strides for guard in group):
                options.append((torch.Tensor.stride, [guard.expected.strides for guard in group]))
        options.append((_tensor_key, [guard.key for guard in group]))
    elif len(tests) == 1:
        test = group[0].test
        observe = _OBSERVERS.get(test)
        options += [(observe, [guard.key for guard in group])] if observe else []
    return next((option for option in options if len(set(option[1])) > 1), None)


class Router:
    def __init__(self) -> None:
        self._tree: Tree = []
        self._readers: dict[Probe, replay.Run] = {}

    def rebuild(self, entries: list[Entry]) -> None:
        readers, self._readers = self._readers, {}
        # An eager entry's guards stop early, so it must not stand before a trace that they also admit.
        entries = sorted(entries, key=lambda entry: entry.refusal is None)
        if len(entries) < 2:
            self._tree = entries
            return
        tree = building.attempt("building the router", lambda: self._build(entries, 0, readers))
        self._tree = entries if isinstance(tree, building.Failure) else tree

    def _build(self, entries: list[Entry], start: int, readers: dict[Probe, replay.Run]) -> Tree:
        if len(entries) < 2:
            return entries
        for position in range(start, min(len(entry.marks) for entry in entries)):
            mark = entries[0].marks[position]
            if all(entry.marks[position] == mark for entry in entries):
                continue
            group = [entry.assumptions.guards[position] for entry in entries]
            if any(guard.path != group[0].path for guard in group):
                break
            if (telling := _telling(group)) is None:
                continue
            probe = group[0].path, telling[0]
            self._readers[probe] = (
                readers.get(probe) or self._readers.get(probe) or replay.compile_probe(*probe)
            )
            members: dict[Any, list[Entry]] = {}
            for key, entry in zip(telling[1], entries, strict=True):
                members.setdefault(key, []).append(entry)
            branches = {key: self._build(some, position, readers) for key, some in members.items()}
            return Fork(self._readers[probe], branches)
        return entries

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Entry]:
        """The candidates for a call, the likeliest last."""
        node = self._tree
        try:
            while isinstance(node, Fork):
                node = node.branches.get(node.read(args, kwargs), [])
        except Exception as error:  # the call differs earlier, where all entries agree
            signals.pass_on(error)
            return []
        return node

    def nearest(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry | None:
        """The entry that agrees with a call for longest."""
        node = self._tree
        while isinstance(node, Fork):
            latest = next(reversed(node.branches.values()))
            try:
                node = node.branches.get(node.read(args, kwargs), latest)
            except Exception as error:
                signals.pass_on(error)
                node = latest
        return node[-1] if node else None
