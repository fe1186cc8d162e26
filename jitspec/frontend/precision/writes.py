"""Finds out which casts a call wrote to in place, and which of their elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import trace
from ...host import torch_private
from .aliases import has_memory
from .mirrors import Mirrors
from .observers import observed

__unwatched__ = True  # the policy calls it during a recorded call, for bookkeeping that no hit repeats


class _Before(NamedTuple):
    """A cast as the call got it."""

    values: Tensor  # a trace drops this clone if nothing writes to the cast
    version: int | None


class Writes:
    """The in-place writes of one call."""

    def __init__(self) -> None:
        self._before: dict[Tensor, _Before] = {}  # by cast
        self._mirrors = Mirrors()
        self._first_node = 0  # of the call, in the recording

    def add(self, cast: Tensor, stored: Tensor) -> None:
        self._before[cast] = _Before(cast.detach().clone(), torch_private.version(cast))
        self._mirrors.add(cast, stored)

    def watch(self, call: Callable[[], Any]) -> Any:
        """Make the call, and return its result."""
        recording = trace.current()
        if recording is not None:
            self._first_node = len(recording.operators.nodes)
        elif not self._mirrors.narrowed:
            return call()
        return observed([self._mirrors.observe], call)

    def written(self, casts: list[Tensor]) -> list[bool]:
        """Whether the call has written to each cast."""
        from_graph = self._written_in_graph(casts)
        if from_graph is not None:
            return from_graph
        return [self._has_changed(cast) for cast in casts]

    def _written_in_graph(self, casts: list[Tensor]) -> list[bool] | None:
        """The answer that follows from the recording, if there is one, and so holds for every hit."""
        recording = trace.current()
        if recording is None:
            return None
        operators = recording.operators
        values = [value for cast in casts if (value := operators.lookup(cast)) is not None]
        if len(values) != len(casts):
            return None
        written = {value.base for node in operators.nodes[self._first_node :] for value in node.writes}
        self._mirrors.record(recording, self._first_node)
        return [value.base in written for value in values]

    def _has_changed(self, cast: Tensor) -> bool:
        if self.has_new_version(cast) or self._mirrors.of(cast) is not None:
            return True
        if cast.layout is not torch.strided or cast.is_meta:
            return False
        if torch_private.foreign_mode() and not has_memory(cast):
            return False  # under `vmap` or a fake mode there are no values
        # Writes through `.data` or NumPy, in batch norm and in inference mode skip the version counter.
        old = self._before[cast].values
        with torch_private.outside_transforms():
            return not (torch.equal(cast, old) or torch.allclose(cast, old, rtol=0, atol=0, equal_nan=True))

    def has_new_version(self, cast: Tensor) -> bool:
        return torch_private.version(cast) != self._before[cast].version

    def untouched(self, cast: Tensor, stored: Tensor) -> Tensor:
        """Which elements of a written cast still stand for what is stored."""
        is_same = cast == self._before[cast].values
        mirror = self._mirrors.of(cast)
        return is_same if mirror is None else is_same & (mirror == stored)
