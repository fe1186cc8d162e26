"""The casts of stored tensors that one call computes with, and the writes that go back from them."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from . import aliases
from .writes import Writes


class Casts:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.writes = dtype, Writes()
        self._grad_enabled = torch.is_grad_enabled()  # as the call began
        self._casts: dict[Tensor, Tensor] = {}  # by stored tensor
        self._overlapping: set[Tensor] = set()  # the stored tensors that share memory with another

    def of(self, stored: Tensor) -> Tensor:
        """A floating tensor in the policy's type. It is cast once, however often it is read."""
        if stored.dtype is self.dtype:
            return stored
        if stored in self._casts:
            return self._casts[stored]
        if self._grad_enabled and not torch.is_grad_enabled():
            with torch.enable_grad():  # a first read inside `no_grad` must not cut the later ones' gradient
                return self._keep(stored, stored.to(dtype=self.dtype))
        return self._keep(stored, stored.to(dtype=self.dtype))

    def _keep(self, stored: Tensor, cast: Tensor) -> Tensor:
        self._casts[stored] = cast
        self.writes.add(cast, stored)
        return cast

    def existing(self, stored: Tensor) -> Tensor | None:
        return self._casts.get(stored)

    def join_aliases(self) -> bool:
        """Replace casts so that they overlap as the stored tensors do. Returns whether any do."""
        for members in aliases.overlapping(list(self._casts)):
            size = max([offset + aliases.span(stored) for stored, offset in members])
            first, _ = members[0]
            memory = torch.empty(size, dtype=self.dtype, device=first.device)
            casts = [self._cast_into(memory, stored, offset) for stored, offset in members]
            for (stored, _), cast in zip(members, casts, strict=True):
                self._keep(stored, cast)
                self._overlapping.add(stored)
        return bool(self._overlapping)

    def _cast_into(self, memory: Tensor, stored: Tensor, offset: int) -> Tensor:
        cast = memory.as_strided(stored.shape, stored.stride(), offset)
        if self._grad_enabled and stored.requires_grad:
            cast = cast.data  # with a history of its own, or the last one would get all the gradient
        aliases.fill(cast, stored)
        return cast

    def write_back(self) -> None:
        """Store what the call changed in place."""
        casts, self._casts = self._casts, {}
        written = self.writes.written(list(casts.values()))
        if self._overlapping or True in written:
            aliases.guard_overlaps(list(casts))
        for (stored, cast), is_written in zip(casts.items(), written, strict=True):
            if is_written:
                with torch.set_grad_enabled(self._takes_history(stored, cast)):
                    self._store(stored, cast)

    def _store(self, stored: Tensor, cast: Tensor) -> None:
        """The elements that were left alone keep their full precision."""
        result = cast.to(stored.dtype)
        with torch.no_grad():  # the gradient goes through the cast, even where its value does not
            result.copy_(torch.where(self.writes.untouched(cast, stored), stored, result))
        if stored in self._overlapping:
            aliases.fill(stored, result)
        else:
            stored.copy_(result)

    def _takes_history(self, stored: Tensor, cast: Tensor) -> bool:
        """Whether autograd is to record the write to `stored`."""
        if not self._grad_enabled or type(stored) is nn.Parameter:
            return False
        # It may be a leaf that was written only through an alias or `.data`.
        return not stored.requires_grad or self.writes.has_new_version(cast)
