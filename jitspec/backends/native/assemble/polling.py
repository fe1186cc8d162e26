"""Assembles the points at which a long call releases the GIL and runs signal handlers."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ....core.ir import Node, Value
from ....host import torch_private
from ..ir.statements import Count, Loop, Statement
from .assembler import LATER, Assembler

# Work is counted in scalar operations, as by `Statement.work`. Only the orders of magnitude matter.
UNLOCK_WORK = 8_000_000  # about 100 µs; below it, waiting to get the GIL back would cost more
POLL_WORK = 2_000_000  # between two looks at the clock: about 25 µs, which dwarfs the look
LAUNCH_WORK = 500  # what starting a kernel is worth
# Nothing says what a torch operator costs, so these are generous.
CALL_WORK, WORK_PER_BYTE = POLL_WORK // 16, 16


def is_long(run: list[Statement]) -> bool:
    return sum(statement.work for statement in run) >= UNLOCK_WORK


def may_be_long(run: list[Statement]) -> bool:
    """The length of a scan comes with the call."""
    return is_long(run) or any(isinstance(s, Loop) and isinstance(s.count, Count) for s in run)


class Poller:
    """Counts the work since the last poll. A hit that is known to be short gets none."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._work = 0
        self._polls = False  # in the current run of kernels
        self._unpinned: list[Value] = []

    def after_call(self, node: Node) -> None:
        size = sum(value.tensor.nbytes for value in (*node.inputs, *node.outputs) if value.spec)
        self._work += CALL_WORK + WORK_PER_BYTE * size
        if self._work >= POLL_WORK:
            self._poll()

    def prepare_run(self, run: list[Statement], inputs: list[Value]) -> None:
        """For a run that `may_be_long`, before its `inputs` are bound."""
        self._polls, self._unpinned = True, inputs
        if is_long(run):
            self._pin()
            self._unpinned = []

    def end_run(self) -> None:
        if self._polls:
            self._assembler.emit("lock")
        self._polls, self._unpinned = False, []

    def before(self, statement: Statement) -> None:
        if self._polls and self._work >= POLL_WORK:
            self._poll()
        self._work += statement.work + LAUNCH_WORK

    def repeat(self, loop: Loop, counter: int, body: Callable[[], None]) -> None:
        """Run `body` until the counter is zero, and poll whenever the counter's low bits are zero."""
        assembler, work_after = self._assembler, self._work
        start, self._work = assembler.position, 0
        body()
        trips_per_poll = POLL_WORK // (LAUNCH_WORK + sum(s.work + LAUNCH_WORK for s in loop.body))
        low_bits = (1 << max(trips_per_poll.bit_length() - 1, 0)) - 1
        repeat = assembler.emit("repeat", counter, low_bits if self._polls else -1, start, LATER)
        if self._polls:
            self._poll()
            assembler.emit("jump", start)
        assembler.point_here(repeat, "if_zero")
        self._work = work_after

    def _pin(self) -> None:
        """Other Python code may replace a weight's storage, which must outlive the kernels."""
        for value in self._unpinned:
            storage_of = self._assembler.address(torch_private.TensorBase.untyped_storage)
            self._assembler.produce("pin", storage_of, self._assembler.operand(value))

    def _poll(self) -> None:
        """If a poll is due, the run of kernels has proved long, so it goes on without the GIL."""
        assembler = self._assembler
        skip = assembler.emit("unless_due", threading.main_thread().ident or 0, LATER)
        assembler.emit("lock")
        self._pin()
        assembler.emit("signals")
        if self._polls:
            assembler.emit("unlock")
        assembler.point_here(skip, "to")
        self._work = 0
