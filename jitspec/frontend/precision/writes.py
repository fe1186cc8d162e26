"""Watches one call's in-place writes to the precision policy's casts.

A cast does not show that 1.003 was overwritten with 1.0. So each write is repeated on a *mirror*, which
has the stored tensor's precision and the cast's layout. The tracer does not watch modules named `_*`.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import trace
from ...host import signals, torch_private
from ...trace import Refusal
from ...trace.graph.dispatch import tensors_in
from ...trace.loops import unrecorded
from ...trace.recording import Recording
from . import mirroring
from .aliases import fill, has_memory

__unwatched__ = True


class _Observed(torch_private.DispatchMode):
    def __init__(self, observer: Callable[..., None]) -> None:
        super().__init__()
        self._observer = observer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = torch_private.direct(op)(*args, **kwargs)
        self._observer(op, args, kwargs)
        return result


class Writes:
    def __init__(self) -> None:
        self._recording, self._first_node = trace.current(), 0
        self._versions: dict[Tensor, int | None] = {}  # by cast, from before the call
        # By the id of a cast's storage:
        self._narrowed: dict[int, list[tuple[Tensor, Tensor]]] = collections.defaultdict(list)
        self._mirrors: dict[int, Tensor] = {}

    def add(self, stored: Tensor, cast: Tensor) -> None:
        self._versions[cast] = torch_private.version(cast)
        if cast.itemsize <= stored.itemsize and has_memory(cast):
            self._narrowed[torch_private.storage_id(cast)].append((stored, cast))

    def watch(self, call: Callable[[], Any]) -> Any:
        """Make the call, and return its result."""
        if self._recording is not None:
            operators = self._recording.operators
            self._first_node = len(operators.nodes)
            operators.observers.append(self._observe)
            try:
                return call()
            finally:
                operators.observers.remove(self._observe)
        if not self._narrowed:
            return call()
        mode = _Observed(self._observe)

        def observed() -> Any:
            mode.install()
            return call()

        return signals.with_clean_up(observed, mode.uninstall)

    def _observe(self, op: torch_private.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        known = torch_private.signature(op)
        if not known.written or "inplace_view" in known.tags:
            return
        named = torch_private.bind(op, args, kwargs)
        for target in tensors_in([named[known.parameters[i]] for i in known.written]):
            if self._is_narrowed(target):
                with torch.no_grad():
                    self._repeat(target, op, args, kwargs)

    def _is_narrowed(self, tensor: Tensor) -> bool:
        """Whether it is a view of a cast that has lost precision. A view of its bits does not count."""
        pairs = self._narrowed.get(torch_private.storage_id(tensor)) if has_memory(tensor) else None
        return pairs is not None and tensor.dtype is pairs[0][1].dtype

    def _repeat(
        self, target: Tensor, op: torch_private.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        storage = torch_private.storage_id(target)
        if storage not in self._mirrors:
            self._mirrors[storage] = self._new_mirror(storage)
        mirror = self._mirrors[storage]

        def widened(arg: Any) -> Any:
            if not isinstance(arg, Tensor) or arg.dtype is not target.dtype:
                return arg
            is_view = has_memory(arg) and torch_private.storage_id(arg) == storage
            return _like(arg, mirror) if is_view else arg.to(mirror.dtype)

        if mirroring.can_repeat(op) and target is args[0]:
            op(*map(widened, args), **{name: widened(arg) for name, arg in kwargs.items()})
        else:
            _like(target, mirror).fill_(torch.nan)  # which differs from every stored value

    def _new_mirror(self, storage: int) -> Tensor:
        stored, cast = self._narrowed[storage][0]
        size = cast.untyped_storage().nbytes() // cast.itemsize
        dtype = torch.float64 if stored.dtype is torch.float64 else torch.float32
        mirror = torch.empty(size, dtype=dtype, device=cast.device)
        for stored, cast in self._narrowed[storage]:
            fill(_like(cast, mirror), stored)
        return mirror

    def written(self, casts: list[Tensor], befores: list[Tensor]) -> list[bool]:
        """Whether the call has written to each cast. `befores` are their values from before it."""
        found = self._recorded(casts)
        if found is not None:
            return found
        return [self._has_changed(cast, before) for cast, before in zip(casts, befores, strict=True)]

    def _recorded(self, casts: list[Tensor]) -> list[bool] | None:
        """The answer that follows from the graph, and so holds for every hit."""
        recording = trace.current()
        if recording is None:
            return None
        values = [value for cast in casts if (value := recording.operators.lookup(cast)) is not None]
        if len(values) != len(casts):
            return None
        written = {v.base for node in recording.operators.nodes[self._first_node :] for v in node.writes}
        for storage in self._mirrors:
            if recording.refusal is None:
                self._record_mirror(recording, storage)
        return [value.base in written for value in values]

    def _record_mirror(self, recording: Recording, storage: int) -> None:
        """The recording has seen nothing of the mirror so far."""
        operators = recording.operators
        nodes, end = operators.nodes, len(operators.nodes)
        with torch.no_grad():
            mirror = operators.value(self._new_mirror(storage))
        operators.bind(self._mirrors[storage], mirror)
        memory = operators.value(self._narrowed[storage][0][1]).base
        call, setup = nodes[self._first_node : end], nodes[end:]
        result = unrecorded(mirroring.with_mirror, call, memory, mirror, setup)
        if isinstance(result, Refusal):
            recording.refuse(result)
        else:
            nodes[self._first_node :] = result

    def _is_mirrored(self, cast: Tensor) -> bool:
        return bool(self._mirrors) and has_memory(cast) and torch_private.storage_id(cast) in self._mirrors

    def has_new_version(self, cast: Tensor) -> bool:
        return torch_private.version(cast) != self._versions[cast]

    def _has_changed(self, cast: Tensor, before: Tensor) -> bool:
        """Writes through `.data` or NumPy, in batch norm and in inference mode skip the version counter."""
        if self._is_mirrored(cast) or self.has_new_version(cast):
            return True
        if (
            cast.layout is not torch.strided or cast.is_meta or torch_private.foreign_mode()
        ):  # no values to compare
            return False
        return not (torch.equal(cast, before) or torch.allclose(cast, before, rtol=0, atol=0, equal_nan=True))

    def untouched(self, stored: Tensor, cast: Tensor, before: Tensor) -> Tensor:
        """Which elements of a written cast still stand for what is stored."""
        if self._is_mirrored(cast):
            return (cast == before) & (_like(cast, self._mirrors[torch_private.storage_id(cast)]) == stored)
        return cast == before


def _like(view: Tensor, mirror: Tensor) -> Tensor:
    """The elements of the mirror that stand for a view of the cast."""
    return mirror.as_strided(view.shape, view.stride(), view.storage_offset())
