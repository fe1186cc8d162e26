"""The operator that a `scan` becomes. It replays at first, and then compiles."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch

from ..cache.lock import lock
from ..guards import Permanent
from ..ir import Graph
from .steps import Steps

WARMUP_CALLS = 2
WARMUP_STEPS = 4000  # a loop this long pays for its compile at once
_logger = logging.getLogger("jitspec")


class Scan(Steps, Permanent):
    __name__ = "scan"

    def __init__(self, body: Graph, carried: int, scanned: int, reverse: bool) -> None:
        super().__init__(body, carried, scanned, reverse)
        self.compiled: dict[tuple[bool, ...], Callable[..., Any]] = {}  # by which arguments need a gradient
        self._calls = 0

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
        loop: Callable[..., Any]
        with lock:
            try:
                from . import backward, forward  # these load LLVM

                loop = backward.Differentiable(self, needs_grad) if needs_grad else forward.Forward(self)
            except Exception as error:
                _logger.info("a scan stays on the replay back end", exc_info=error)
                loop = self.replay
            return self.compiled.setdefault(needs_grad, loop)
