"""The tensors that hold what the steps of a scan save for their backward pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...backends import Backend
from ...core import general
from ...core.ir import Scan, need
from ...host import torch_private
from ..backward import BackwardGraph
from ..builder import untracked
from ..concrete import ConcreteTapes
from ..saved import Location, SavedLayout, SavedTensors
from ..tape import Tape


class LoopHolders:
    """A step's saved tensors are held by their bases.

    The loop has one holder for each base: first those with a row for each step, which are scanned inputs or
    are `stacked` by the forward loop, and then the captured ones. After these comes each part of the first
    carry that is saved, since eager saves that tensor itself and so notices a write to it.
    """

    def __init__(self, scan: Scan, tape: Tape, recorded: BackwardGraph, backend: Backend) -> None:
        inputs, self._reverse = scan.body.inputs, scan.reverse
        saved = {index: tape.saved[index].value for index in recorded.saved}
        need(not any(v.is_reinterpreted for v in saved.values()), "it saves a part of a complex tensor")
        bases = dict.fromkeys(value.base for value in saved.values())
        captured = [value for value in inputs[scan.first_captured :] if value in bases]
        self.bases = [base for base in bases if base not in captured] + captured
        self.row_count = len(bases) - len(captured)
        self.stacked = [base for base in self.bases if base not in inputs[scan.carried :]]
        locations = {index: Location(self.bases.index(v.base), v.offset or 0) for index, v in saved.items()}
        specs = [untracked(base.tensor) for base in self.bases]
        self.layout = SavedLayout(tape, backend, recorded.saved_by, specs, locations)
        self._sized = {index for index, base in enumerate(self.bases) if general.is_sized(base)}
        if tape.is_general:
            self.layout.concrete = ConcreteTapes(scan.body, tape, lambda *_: None)

        first_carry = [value for value in inputs[: scan.carried] if value in bases]
        # For the holder of a carry's stack, the holder of the first carry.
        self._first = {self.bases.index(value): len(bases) + n for n, value in enumerate(first_carry)}
        position = {value: i for i, value in enumerate([*inputs, *scan.body.outputs, *self.stacked])}
        # Where each holder is among the forward loop's arguments and results.
        self.positions = [position[base] for base in self.bases] + list(map(inputs.index, first_carry))
        saved_itself = {*self.stacked, *set(saved.values()).intersection(captured)}
        self._viewed = [index for index, base in enumerate(self.bases) if base not in saved_itself]

    def kept(self, holders: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Where eager saves views of an argument, they outlive `detach_` and a new `.data` on it."""
        kept = list(holders)
        for index in self._viewed:
            kept[index] = kept[index].detach()
        return kept

    def in_recorded_layout(self, saved: SavedTensors) -> list[torch.Tensor]:
        """A captured tensor may have been given `.data` with other strides since the call."""
        holders, found = saved.holders, list(saved.holders)
        for index in range(self.row_count, len(self.bases)):
            spec = self.layout.holders[index]
            if index in self._sized:
                spec = self.layout.tape.evaluate(spec, saved.variables)
            if not spec.is_strided_like(holders[index]):
                found[index] = torch_private.empty_strided(spec.shape, spec.strides, spec.dtype)
                found[index].copy_(holders[index].detach())
        return found

    def for_loop(self, saved: SavedTensors) -> list[torch.Tensor]:
        """One for each base. Stacks get the first carry again, in case it was written through `.data`."""
        for stack, first in self._first.items():
            saved.holders[stack].data[-1 if self._reverse else 0] = saved.holders[first]
        return self.in_recorded_layout(saved)[: len(self.bases)]

    def behind_step(self, is_first: bool) -> list[int]:
        """For each of a step's holders, the loop's holder that it is or is a row of."""
        return [self._first.get(index, index) if is_first else index for index in range(len(self.bases))]

    def for_step(self, holders: Sequence[torch.Tensor], behind: list[int], time: int) -> list[torch.Tensor]:
        return [holders[i].detach()[time] if i < self.row_count else holders[i].detach() for i in behind]
