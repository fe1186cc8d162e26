"""A traced step, and what it means to repeat it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import passes
from ..backends import replay
from ..ir import Graph


class Steps:
    """`body` takes the carry, a row of each scanned tensor, then what it captures.

    It returns the carry, then its outputs. A whole loop takes `(length, *carry, *scanned, *captured)`, and
    returns the final carry, then the stacked outputs.
    """

    def __init__(self, body: Graph, carried: int, scanned: int, reverse: bool) -> None:
        self.body, self.carried, self.scanned, self.reverse = passes.optimise(body), carried, scanned, reverse
        self.draws = body.at_stake(body.nodes)[1]
        self.may_fail = any(node.may_fail for node in body.nodes)

    @functools.cached_property
    def _replayed_step(self) -> Callable[..., Any]:
        return replay.compile_graph(self.body, undoes=False)

    def replay(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        return self.run(self._replayed_step, length, args)

    def run(self, step: Callable[..., Any], length: int, args: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        split = self.carried + self.scanned
        carry, captured = args[: self.carried], args[split:]
        sequences = [sequence.unbind(0) for sequence in args[self.carried : split]]
        rows: list[Any] = [None] * length
        for index in range(length - 1, -1, -1) if self.reverse else range(length):
            results = step(*carry, *[sequence[index] for sequence in sequences], *captured)
            carry, rows[index] = results[: self.carried], results[self.carried :]
        return *carry, *(torch.stack(column) for column in zip(*rows, strict=True))
