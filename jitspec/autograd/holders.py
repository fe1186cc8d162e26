"""Chooses the tensors that hold what a backward pass needs.

Memory that the caller can reach is held through a tensor that shares its version counter, so that a later
write is noticed. Other intermediates are packed into one tensor if the same parts need them, so that they
are freed as early as in eager.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ..core import ir
from ..core.ir import Node, Value, need
from ..core.tensor_spec import extent
from .builder import contiguous, untracked
from .partition import Part
from .recorder import NO_GRAD
from .saved import Location, SavedLayout
from .tape import SavedTensor, Tape, versioned_writes

ALIGNMENT = 16  # elements


@dataclasses.dataclass
class Keeping:
    """A holder is `how(value)`, or without `how` the very tensor that the caller gets for the value."""

    value: Value
    how: Callable[[torch.Tensor], torch.Tensor] | None
    late_writes: dict[Value, None] = dataclasses.field(default_factory=dict)  # other inputs, written later


@dataclasses.dataclass
class _Pack:
    value: Value
    offsets: dict[Value, int] = dataclasses.field(default_factory=dict)
    size: int = 0

    def add(self, base: Value) -> None:
        if base not in self.offsets:
            size = _extent(base)
            self.offsets[base] = self.size
            self.size += (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
            self.value.spec = contiguous(base.tensor, (self.size,))


class Holders:
    """`outputs` begins with the tensors that the caller can see, and grows by those that are only held.

    `saved` has each part's saved tensors. They are packed where they can be. A loop allocates its own.
    """

    def __init__(
        self, tape: Tape, inputs: list[Value], computed: list[Value], saved: list[list[int]]
    ) -> None:
        self.tape, self._inputs = tape, set(inputs)
        self.outputs = list(dict.fromkeys(computed))
        self._visible: dict[Value, list[Value]] = collections.defaultdict(list)  # by base
        for value in (*inputs, *self.outputs):
            self._visible[value.base].append(value)
        self._last_writes = {
            value.base: position
            for position, node in enumerate(tape.nodes)
            for value in versioned_writes(node)
            if value.base in self._inputs
        }
        users: dict[Value, set[int]] = collections.defaultdict(set)
        for part, indices in enumerate(saved):
            for value in (tape.saved[index].value for index in indices):
                if value.base not in self._visible and not value.is_reinterpreted:
                    users[value.base].add(part)
        packs: dict[Any, _Pack] = collections.defaultdict(lambda: _Pack(Value()))
        self._pack_of = {base: packs[base.tensor.dtype, frozenset(parts)] for base, parts in users.items()}
        for base, pack in self._pack_of.items():
            pack.add(base)
        self._packs = list(packs.values())
        self.outputs += [pack.value for pack in self._packs]

    def packing(self) -> list[Node]:
        return [
            Node(
                ir.pack,
                (pack.size, list(pack.offsets), tuple(pack.offsets.values())),
                {},
                pack.value,
                NO_GRAD,
            )
            for pack in self._packs
        ]

    def place(self, part: Part, indices: list[int], layout: SavedLayout) -> list[Keeping]:
        """Fill in where a part's saved tensors lie. Returns their holders."""
        positions: dict[Any, int] = {}
        kept: list[Keeping] = []
        for index in indices:
            saved = self.tape.saved[index]
            keeping, offset = self._holder(saved, part)
            position = positions.setdefault((keeping.value, keeping.how), len(kept))
            if position == len(kept):
                kept.append(keeping)
                layout.holders.append(untracked(keeping.value.tensor))
            layout.locations[index] = Location(position, offset)
            if keeping.value is saved.value and keeping.how is None:
                layout.originals.add(index)
            if saved.value.base in self._inputs:  # they may be views of one tensor
                later = [value for value, last in self._last_writes.items() if last >= saved.position]
                kept[position].late_writes.update((v, None) for v in later if v is not saved.value.base)
        return kept

    def _holder(self, saved: SavedTensor, part: Part) -> tuple[Keeping, int]:
        value, histories = saved.value, self.tape.histories
        offset, visible = value.offset or 0, self._visible.get(value.base, [])
        need(not value.tensor.trait, "it saves a conjugate")
        if not value.is_reinterpreted and (pack := self._pack_of.get(value.base)):
            return Keeping(pack.value, None), pack.offsets[value.base] + offset
        # A tensor whose history leads to this node would keep it alive in a cycle.
        if value in visible and histories[value].edge == saved.edge and saved.edge not in part.outputs:
            return Keeping(value, None), 0
        for other in visible:
            if histories[other].counter == saved.counter and _contains(other, value):
                return Keeping(other, torch.Tensor.detach), offset - (other.offset or 0)
        if value.base in self._inputs and not value.is_reinterpreted:
            need(_contains(value.base, value), "it saves memory outside an input")
            return Keeping(value.base, ir.data_of), offset
        if value not in self.outputs:
            self.outputs.append(value)
        return Keeping(value, torch.Tensor.detach if visible else None), 0


def _extent(value: Value) -> int:
    return extent(value.tensor.shape, value.tensor.strides)


def _contains(outer: Value, inner: Value) -> bool:
    start, offset = outer.offset or 0, inner.offset or 0
    is_alike = outer.tensor.dtype is inner.tensor.dtype and not outer.tensor.trait
    return is_alike and start <= offset and offset + _extent(inner) <= start + _extent(outer)
