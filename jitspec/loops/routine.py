"""Runs a traced step many times: by replay at first, then as a native loop."""

from __future__ import annotations

import logging
from typing import Any

import torch

from .. import passes
from ..backends import replay
from ..cache.cache import _lock as compiling
from ..guards import Permanent
from ..ir import Graph

WARMUP_CALLS = 2
WARMUP_STEPS = 4000  # a loop this long pays for its compile at once
_logger = logging.getLogger("jitspec")


class Scan(Permanent):
    """`scan(length, *carry, *xs, *captured)` returns the final carry, then the stacked outputs.

    `body` takes the carry, one row of each of `xs`, and what is captured. It returns the carry, then its outputs.
    """

    __name__ = "scan"

    def __init__(self, body: Graph, carried: int, scanned: int, reverse: bool) -> None:
        self.body, self.carried, self.scanned, self.reverse = passes.optimise(body), carried, scanned, reverse
        self.draws = body.at_stake(body.nodes)[1]
        self.may_fail = any(node.may_fail for node in body.nodes)
        self.compiled: dict[tuple[bool, ...], Any] = {}  # by which arguments need a gradient
        self._calls = 0
        self._step: Any = None

    def __call__(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        needs_grad: tuple[bool, ...] = ()
        if torch.is_grad_enabled():
            needs_grad = tuple([getattr(arg, "requires_grad", False) for arg in args])
            needs_grad = needs_grad if True in needs_grad else ()
        loop = self.compiled.get(needs_grad) or self._compile(needs_grad, length)
        return loop(length, *args)

    def _compile(self, needs_grad: tuple[bool, ...], length: int) -> Any:
        self._calls += 1
        if self._calls <= WARMUP_CALLS and length < WARMUP_STEPS:
            return self.replay
        with compiling:
            try:
                from . import compiled  # loads LLVM

                loop = compiled.Differentiable(self, needs_grad) if needs_grad else compiled.Forward(self)
            except Exception as error:
                _logger.info("a scan stays on the replay back end", exc_info=error)
                loop = self.replay  # type: ignore[assignment]
            return self.compiled.setdefault(needs_grad, loop)

    def replay(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        self._step = self._step or replay.compile_graph(self.body, undoes=False)
        carry, rows = self.steps(self._step, length, args)
        return *carry, *(torch.stack(column) for column in zip(*rows, strict=True))

    def steps(self, step: Any, length: int, args: tuple[Any, ...]) -> tuple[Any, list[Any]]:
        """The final carry and each step's outputs, in the order of the rows."""
        split = self.carried + self.scanned
        carry, captured = args[: self.carried], args[split:]
        sequences = [sequence.unbind(0) for sequence in args[self.carried : split]]
        rows: list[Any] = [None] * length
        for index in range(length - 1, -1, -1) if self.reverse else range(length):
            results = step(*carry, *[sequence[index] for sequence in sequences], *captured)
            carry, rows[index] = results[: self.carried], results[self.carried :]
        return carry, rows
