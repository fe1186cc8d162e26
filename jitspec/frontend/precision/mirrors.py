"""Mirrors: copies of the casts in the stored precision, on which each in-place write is repeated.

A cast to bfloat16 does not show that 1.003 was overwritten with 1.0. Its mirror does. A mirror has the layout
of the cast's whole storage, and is made at the first write to it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...host import torch_private
from ...trace import Refusal
from ...trace.graph.dispatch import tensors_in
from ...trace.loops import unrecorded
from ...trace.recording import Recording
from . import mirror_nodes
from .aliases import fill, has_memory

__unwatched__ = True  # the policy calls it during a recorded call, and it adds what it needs to the graph


class Mirrors:
    """The mirrors of one call."""

    def __init__(self) -> None:
        # By the id of their storage: the casts that lost precision, each with its stored tensor.
        self.narrowed: dict[int, dict[Tensor, Tensor]] = {}
        self._mirrors: dict[int, Tensor] = {}

    def add(self, cast: Tensor, stored: Tensor) -> None:
        if cast.itemsize <= stored.itemsize and has_memory(cast):  # float16 and bfloat16 each lose something
            self.narrowed.setdefault(torch_private.storage_id(cast), {})[cast] = stored

    def of(self, cast: Tensor) -> Tensor | None:
        """The mirror's elements that stand for a cast, or None if its storage has not been written to."""
        if not self._mirrors or not has_memory(cast):
            return None
        mirror = self._mirrors.get(torch_private.storage_id(cast))
        return None if mirror is None else _same_view(cast, mirror)

    def observe(self, op: torch_private.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Called after each operator."""
        signature = torch_private.signature(op)
        if not signature.written or "inplace_view" in signature.tags:
            return
        named = torch_private.bind(op, args, kwargs)
        for target in tensors_in([named[signature.parameters[i]] for i in signature.written]):
            if self._is_narrowed(target):
                with torch.no_grad():
                    self._repeat(target, op, args, kwargs)

    def _is_narrowed(self, tensor: Tensor) -> bool:
        """Whether it is a view of a cast that lost precision. A view in another dtype does not count."""
        casts = self.narrowed.get(torch_private.storage_id(tensor), ()) if has_memory(tensor) else ()
        return any(cast.dtype is tensor.dtype for cast in casts)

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
            return _same_view(arg, mirror) if is_view else arg.to(mirror.dtype)

        if mirror_nodes.can_repeat(op) and target is args[0]:
            op(*map(widened, args), **{name: widened(arg) for name, arg in kwargs.items()})
        else:
            _same_view(target, mirror).fill_(torch.nan)  # which differs from every stored value

    def _new_mirror(self, storage: int) -> Tensor:
        casts = self.narrowed[storage]
        cast, stored = next(iter(casts.items()))
        size = cast.untyped_storage().nbytes() // cast.itemsize
        dtype = torch.float64 if stored.dtype is torch.float64 else torch.float32
        mirror = torch.empty(size, dtype=dtype, device=cast.device)
        for cast, stored in casts.items():
            fill(_same_view(cast, mirror), stored)
        return mirror

    def record(self, recording: Recording, first_node: int) -> None:
        """Add the mirrors to the nodes from `first_node` on. A recording does not see what observers do."""
        operators = recording.operators
        for storage in self._mirrors:
            if recording.refusal is not None:
                return
            nodes, end = operators.nodes, len(operators.nodes)
            with torch.no_grad():
                mirror = operators.value(self._new_mirror(storage))  # only for the nodes that make it
            operators.bind(self._mirrors[storage], mirror)
            memory = operators.value(next(iter(self.narrowed[storage]))).base
            call, setup = nodes[first_node:end], nodes[end:]
            result = unrecorded(mirror_nodes.with_mirror, call, memory, mirror, setup)
            if isinstance(result, Refusal):
                recording.refuse(result)
            else:
                nodes[first_node:] = result


def _same_view(view: Tensor, mirror: Tensor) -> Tensor:
    """The elements of the mirror that stand for a view of the cast."""
    return mirror.as_strided(view.shape, view.stride(), view.storage_offset())
