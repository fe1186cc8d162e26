"""Takes back what a hit has done, when a check fails or an operator raises half way.

`writes` saves the elements that a call to torch is about to change, and `draws` lets the next attempt
have the same random numbers. `drafts` does that for Python's and NumPy's. Native kernels have their own
log, in `backends/native/optimise/undo_log.py`.
"""

from __future__ import annotations

import collections
import functools
import operator
import types
from typing import Any, NoReturn

import torch

from ...core.ir import Diverged
from ...host import signals, torch_private
from . import draws, writes

__all__ = ["Log", "draws", "is_failure", "writes"]


def is_failure(error: BaseException, traceback: types.TracebackType | None = None) -> bool:
    """Whether an exception abandons a hit. Any other has to reach the caller."""
    if traceback is not None:  # the machine gets it apart from the exception
        error.__traceback__ = traceback
    return type(error) is Diverged or not signals.is_interruption(error)


class Log(list[writes.Restore]):
    """How to undo one call. Its items put elements back, and are to be called last to first."""

    __slots__ = ("_checkpoint", "_versions")

    def __init__(self, *generators: torch.Generator) -> None:
        self._checkpoint = draws.Checkpoint(generators) if generators else None
        self._versions: list[tuple[torch.Tensor, int, int]] = []

    def before(self, write: writes.Write, target: Any, *operands: Any) -> None:
        """Prepare to undo a write that comes next."""
        if write.save is functools.partial:  # for `ir.on_abandon`, whose first operand is a function
            return self.append(functools.partial(target, *operands))
        if write.save is not None:
            self.append(write.save(target.data, *operands))  # `.data` has a version counter of its own
        if (version := torch_private.version(target)) is not None:
            self._versions.append((target, version, write.bumps))

    def roll_back(self) -> None:
        # This loop runs no bytecode, so no signal handler can stop it half way.
        collections.deque(map(operator.call, reversed(self)), maxlen=0)
        self.clear()
        signals.with_clean_up(self._rewind_counters, self._rewind_counters)

    def _rewind_counters(self) -> None:
        while self._versions:
            tensor, version, bumps = self._versions.pop()
            added = (torch_private.version(tensor) or 0) - version
            # Other threads' writes have to stay counted.
            torch_private.lower_version(tensor, added if draws.is_only_thread() else min(added, bumps))
        if self._checkpoint is not None:
            self._checkpoint.rewind()

    def abandon(self) -> NoReturn:
        self.roll_back()
        raise Diverged from None
