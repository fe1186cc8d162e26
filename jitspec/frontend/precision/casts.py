"""The copies of stored tensors that one call computes with, and the writes that go back from them."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from . import aliases
from .writes import Writes


class Casts:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.writes = dtype, Writes()
        self._grad = torch.is_grad_enabled()
        self._copies: dict[Tensor, Tensor] = {}  # by stored tensor
        self._before: dict[Tensor, Tensor] = {}  # a trace drops those that nothing writes to
        self._joined: set[Tensor] = set()  # the stored tensors that overlap another

    def of(self, stored: Tensor) -> Tensor:
        """A floating tensor in the policy's type. It is cast once, however often it is read."""
        if stored.dtype is self.dtype:
            return stored
        if stored not in self._copies:
            # A first read inside `no_grad` must not cut the gradient of the later ones.
            with torch.set_grad_enabled(self._grad or torch.is_grad_enabled()):
                self._keep(stored, stored.to(self.dtype))
        return self._copies[stored]

    def _keep(self, stored: Tensor, copy: Tensor) -> None:
        self._copies[stored], self._before[stored] = copy, copy.detach().clone()
        self.writes.add(stored, copy)

    def existing(self, stored: Tensor) -> Tensor | None:
        return self._copies.get(stored)

    def join_aliases(self) -> bool:
        """Make the copies overlap as the stored tensors do. Returns whether any do."""
        for members in aliases.overlapping(list(self._copies)):
            size = max([offset + aliases.length(stored) for stored, offset in members])
            memory = torch.empty(size, dtype=self.dtype, device=members[0][0].device)
            copies = [self._copy_into(memory, stored, offset) for stored, offset in members]
            for (stored, _), copy in zip(members, copies, strict=True):
                self._keep(stored, copy)
                self._joined.add(stored)
        return bool(self._joined)

    def _copy_into(self, memory: Tensor, stored: Tensor, offset: int) -> Tensor:
        copy = memory.as_strided(stored.shape, stored.stride(), offset)
        if self._grad and stored.requires_grad:
            copy = copy.data  # with a history of its own, or the last one would get all the gradient
        aliases.fill(copy, stored)
        return copy

    def write_back(self) -> None:
        """Store the elements that the call changed in place. The others keep their full precision."""
        copies, self._copies = self._copies, {}
        before, self._before = self._before, {}
        written = self.writes.written(list(copies.values()), list(before.values()))
        if self._joined or True in written:
            aliases.guard_overlaps(list(copies))
        for (stored, copy), is_written in zip(copies.items(), written, strict=True):
            if is_written:
                with torch.set_grad_enabled(self._takes_history(stored, copy)):
                    result = copy.to(stored.dtype)
                    with torch.no_grad():  # the gradient goes through the copy, even where its value does not
                        untouched = self.writes.untouched(stored, copy, before[stored])
                        result.copy_(torch.where(untouched, stored, result))
                    if stored in self._joined:
                        aliases.fill(stored, result)
                    else:
                        stored.copy_(result)

    def _takes_history(self, stored: Tensor, copy: Tensor) -> bool:
        if not self._grad or type(stored) is nn.Parameter:
            return False
        # It may be a leaf that was written only through an alias or `.data`.
        return not stored.requires_grad or self.writes.has_new_version(copy)
