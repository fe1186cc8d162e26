"""Assembles the code that runs when a call ends early."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import NoReturn

from ....core import ir
from ....core.ir import Node, Value
from ....runtime import undo
from ..ir.statements import Lowered, Statement, can_decline, flattened
from ..ir.views import InTensor
from ..machine.fields import slot_word
from ..optimise.undo_log import uncertain_steps
from .assembler import LATER, Assembler
from .replaying import Replayer


def diverge() -> NoReturn:
    raise ir.Diverged


class _CleanUps:
    """A stack of clean-up steps. Ending early runs those pushed so far, the latest first.

    `instruction` tells the machine where to begin. The first step is the last to run, and must not return.
    """

    def __init__(self, assembler: Assembler, instruction: str) -> None:
        self._assembler, self._instruction = assembler, instruction
        self._previous = 0  # the position of the step that was assembled last
        self.is_empty = True

    def push(self, body: Callable[[], object]) -> None:
        assembler, is_first = self._assembler, self.is_empty
        self.is_empty = False
        selector = assembler.emit(self._instruction, LATER)

        def assemble() -> None:
            following, self._previous = self._previous, assembler.position
            assembler.point_here(selector, "to")
            if not is_first:
                assembler.emit("on_failure", following)  # a step that fails is skipped
            body()
            if not is_first:
                assembler.emit("jump", following)

        assembler.handler(assemble)


class Unwinder:
    """A failed check undoes the effects so far. Any other exception leaves them, as in eager."""

    def __init__(self, assembler: Assembler, lowered: Lowered) -> None:
        self._assembler, self._lowered = assembler, lowered
        self._on_failure = _CleanUps(assembler, "on_failure")
        self._on_error = _CleanUps(assembler, "on_error")
        calls = [step for step in uncertain_steps(lowered.segments) if isinstance(step, Node)]
        planner = undo.writes.Planner(lowered.graph)
        _, self._generators = lowered.graph.at_stake(calls)
        self._writes = {node: planner.writes(node) for node in calls}
        self._unbumped = {v: count for v, count in lowered.bumps.items() if v in lowered.input_buffers}
        self.has_log = bool(self._generators) or any(self._writes.values())
        self._log = 0  # its object word
        self._declined: int | None = None  # a slot, which is 1 while a kernel runs that can decline

    def begin(self, replayer: Replayer | None) -> None:
        """With a `replayer`, a failed check must so far lead to replay."""
        assembler = self._assembler
        if replayer and any(map(can_decline, flattened(self._lowered.statements))):
            replayer.fail_if_paused()
            self._declined = assembler.slot()
            assembler.emit("set", self._declined, 0)
        if self.has_log:
            self._log = assembler.call(undo.Log, list(map(assembler.operand, self._generators)))

        def give_up() -> None:
            assembler.emit("on_error", 0)
            if replayer and self._declined is not None:
                skip = assembler.emit("if_less", slot_word(self._declined), 1, LATER)
                self._start_again(replayer)
                assembler.point_here(skip, "to")
            if self.has_log:
                assembler.call(undo.Log.abandon, [self._log])
            else:
                assembler.call(diverge, [])

        self.undo_with(give_up)

    def _start_again(self, replayer: Replayer) -> None:
        """The trace still holds when a kernel declines, so a new recording would only repeat it."""
        assembler = self._assembler
        if self.has_log:
            assembler.call(undo.Log.roll_back, [self._log])
        result = replayer.call_after_decline()
        if self.has_log:
            assembler.call(undo.draws.discard, [])
        assembler.emit("return", result)

    @contextlib.contextmanager
    def around(self, statement: Statement) -> Iterator[None]:
        """Tell a kernel that declines from any other failure."""
        slot = self._declined if can_decline(statement) else None
        if slot is not None:
            self._assembler.emit("set", slot, 1)
        yield
        if slot is not None:
            self._assembler.emit("set", slot, 0)

    def undo_with(self, body: Callable[[], object]) -> None:
        """From here on, a failed check first runs what `body` assembles."""

        def with_the_gil() -> None:
            self._assembler.emit("lock")
            body()

        self._on_failure.push(with_the_gil)

    def before_call(self, node: Node) -> None:
        assembler, log = self._assembler, self._log

        def restore() -> None:  # in its turn among the restores that kernels do
            assembler.call(operator.call, [assembler.call(list.pop, [log])])

        for write in self._writes.get(node, ()):
            operands = map(assembler.operand, write.operands)
            assembler.call(undo.Log.before, [log, assembler.address(write), *operands], may_fail=True)
            if write.save is not None:
                self.undo_with(restore)

    def before_run(self, run: list[Statement]) -> None:
        """Kernels' writes are counted at the end of a hit, which an exception would skip."""
        written = dict.fromkeys(b.home.value for s in run for b in s.writes if isinstance(b.home, InTensor))
        bumps = {value: self._unbumped.pop(value) for value in written if value in self._unbumped}
        if bumps:
            if self._on_error.is_empty:
                self._on_error.push(lambda: self._assembler.emit("reraise"))
            self._on_error.push(lambda: self._bump(bumps))

    def end(self) -> None:
        self._bump(self._lowered.bumps)
        if not self._on_error.is_empty:
            self._assembler.emit("on_error", 0)

    def _bump(self, bumps: dict[Value, int]) -> None:
        for value, count in bumps.items():
            self._assembler.emit("bump", self._assembler.operand(value), count)
