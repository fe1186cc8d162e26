"""Replays the calls of a program while most of their backward passes have `create_graph=True`.

Such a pass needs an autograd node for each saved tensor. Torch makes those faster in the forward pass than
a compiled program can afterwards.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ..backends import CompiledProgram
from ..backends.replay import Run
from ..host import building
from ..host.lock import lock

# Such a pass loses about twice what a plain one gains, so replay is faster if one call in three has one.
CALLS_PER_PASS = 3
MIN_PASSES = 8  # so that a few, as in a gradient check, change nothing
WINDOW = 64  # calls, after which counting starts afresh
REPLAYED_CALLS = 512  # before the compiled code gets another try, since replayed calls report no passes
REASON = (
    "most have create_graph=True, so the calls replay under autograd. "
    "To compile them, take the derivative inside the jitted function."
)


class PassCounts:
    """Autograd's nodes keep this alive, so it must not refer to the program."""

    def __init__(self) -> None:
        self.calls = self.calls_to_replay = 0
        self._passes: collections.Counter[int] = collections.Counter()

    def note(self, part: object) -> None:
        """A pass with `create_graph=True` has come to this part of a call, for the first time."""
        if self.calls > WINDOW:
            self.start_afresh()
        self._passes[id(part)] += 1
        if self._passes[id(part)] >= max(MIN_PASSES, self.calls / CALLS_PER_PASS):
            self.start_afresh()
            self.calls_to_replay = REPLAYED_CALLS

    def start_afresh(self) -> None:
        self.calls, self._passes = 0, collections.Counter()


def with_switch(
    program: CompiledProgram, counts: PassCounts, compile_replay: Callable[[], CompiledProgram]
) -> CompiledProgram:
    compiled, failures, replayed = program.run, program.failures, program.replayed

    @functools.cache
    def replay() -> Run:
        with lock:
            built = building.attempt("building a replay", compile_replay)
        return compiled if isinstance(built, building.Failure) else replayed.counting(built.run)

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if counts.calls_to_replay <= 0:
            counts.calls += 1
            return compiled(args, kwargs)
        counts.calls_to_replay -= 1
        failures[REASON] = None
        if counts.calls_to_replay <= 0:
            failures.pop(REASON, None)
        return replay()(args, kwargs)

    return dataclasses.replace(program, run=run)
