"""The copies of stored tensors that one call computes with, and the writes that go back from them."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .. import _torch
from .._writes import recorded_writes


class Casts:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._grad = torch.is_grad_enabled()
        self._copies: dict[Tensor, Tensor] = {}  # by stored tensor
        self._before: dict[Tensor, Tensor] = {}  # a trace drops those that nothing writes to

    def of(self, stored: Tensor) -> Tensor:
        """A floating tensor in the policy's type. It is cast once, however often it is read."""
        if stored.dtype is self.dtype:
            return stored
        if stored not in self._copies:
            # A first read inside `no_grad` must not cut the gradient of the later ones.
            with torch.set_grad_enabled(self._grad or torch.is_grad_enabled()):
                self._copies[stored] = stored.to(self.dtype)
            self._before[stored] = self._copies[stored].detach().clone()
        return self._copies[stored]

    def existing(self, stored: Tensor) -> Tensor | None:
        return self._copies.get(stored)

    def write_back(self) -> None:
        """Store the elements that the call changed in place. The others keep their full precision."""
        copies, self._copies = self._copies, {}
        before, self._before = self._before, {}
        written = recorded_writes(list(copies.values()))
        if written is None:
            written = [_has_changed(copy, before[stored]) for stored, copy in copies.items()]
        for (stored, copy), is_written in zip(copies.items(), written, strict=True):
            if is_written:
                with torch.set_grad_enabled(self._grad and type(stored) is not nn.Parameter):
                    stored.copy_(torch.where(copy == before[stored], stored, copy))


def _has_changed(copy: Tensor, before: Tensor) -> bool:
    if copy.layout is not torch.strided or copy.is_meta or _torch.foreign_mode():  # no values to compare
        return bool(_torch.version(copy))
    return not (torch.equal(copy, before) or torch.allclose(copy, before, rtol=0, atol=0, equal_nan=True))
