"""The operator that a `scan` becomes. It replays at first, and then compiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import _building
from .._lock import lock
from ..guards import Permanent
from ..ir import Graph
from .steps import Steps

WARMUP_CALLS = 2
WARMUP_STEPS = 4000  # a loop this long pays for its compile at once


class Scan(Steps, Permanent):
    __name__ = "scan"

    def __init__(self, body: Graph, carried: int, scanned: int, reverse: bool) -> None:
        super().__init__(body, carried, scanned, reverse)
        self.compiled: dict[tuple[bool, ...], Callable[..., Any]] = {}  # by which arguments need a gradient
        self.not_native: dict[str, str] = {}  # why a loop replays, by what was to be compiled
        self._calls = 0
        _ = self._replayed_step  # if this cannot be built, there must be no loop

    def __call__(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        needs_grad: tuple[bool, ...] = ()
        if torch.is_grad_enabled():
            needs_grad = tuple([getattr(arg, "requires_grad", False) for arg in args])
            needs_grad = needs_grad if True in needs_grad else ()
        loop = self.compiled.get(needs_grad) or self._compile(needs_grad, length)
        return loop(length, *args)

    def _compile(self, needs_grad: tuple[bool, ...], length: int) -> Callable[..., Any]:
        self._calls += 1
        if self._calls <= WARMUP_CALLS and length < WARMUP_STEPS:
            return self.replay
        what = "loop with its backward pass" if needs_grad else "loop"
        with lock:
            loop = _building.attempt(f"compiling a scan's {what}", lambda: self._native_loop(needs_grad))
            if isinstance(loop, _building.Failure):
                self.not_native[what] = loop.reason
                loop = self.replay
            return self.compiled.setdefault(needs_grad, loop)

    def _native_loop(self, needs_grad: tuple[bool, ...]) -> Callable[..., Any]:
        from . import backward, forward  # these load LLVM

        return backward.Differentiable(self, needs_grad) if needs_grad else forward.Forward(self)
