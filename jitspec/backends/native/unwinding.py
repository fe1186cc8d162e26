"""Assembles the code that runs when a call ends early."""

from __future__ import annotations

from collections.abc import Callable

from .assembler import Assembler


class Unwinder:
    """A stack of clean-up steps. Ending early runs those pushed so far, the latest first.

    `instruction` tells the machine where to begin. The first step is the last to run, and must not return.
    """

    def __init__(self, assembler: Assembler, instruction: str) -> None:
        self._assembler, self._instruction = assembler, instruction
        self._previous = 0  # the position of the step that was assembled last
        self.is_empty = True

    def push(self, body: Callable[[], None]) -> None:
        assembler, is_first = self._assembler, self.is_empty
        self.is_empty = False
        assembler.emit(self._instruction, 0)
        reference = len(assembler.words) - 1

        def assemble() -> None:
            following, self._previous = self._previous, len(assembler.words)
            assembler.words[reference] = self._previous
            if not is_first:
                assembler.emit("on_failure", following)  # a step that fails is skipped
            body()
            if not is_first:
                assembler.emit("jump", following)

        assembler.handler(assemble)
