"""Assembles the points at which a long call releases the GIL and runs signal handlers."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from ....core.ir import Node, Value
from ....core.sizes import Size
from ....host import torch_private
from ..ir.statements import Count, Loop, Statement
from ..machine.signals import POLL_WORK
from .assembler import LATER, Assembler

# Work is counted in scalar operations, as by `Statement.work`. Only the orders of magnitude matter.
UNLOCK_WORK = 8_000_000  # about 100 µs; below it, waiting to get the GIL back would cost more
LAUNCH_WORK = 500  # what starting a kernel is worth
# Nothing says what a torch operator costs, so these are generous.
CALL_WORK, WORK_PER_BYTE = POLL_WORK // 16, 16


def _may_reach(work: int, limit: int) -> bool:
    return type(work) is Size or work >= limit


def _has_scan(run: list[Statement]) -> bool:
    """Its length comes with the call, and its `work` is only a guess."""
    return any(isinstance(s, Loop) and isinstance(s.count, Count) for s in run)


class Poller:
    """Counts the work since the last poll. A hit that is known to be short gets none.

    Work that depends on variables is left to the machine to count.
    """

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._work = 0
        # Of the current run of kernels
        self._run_work = 0
        self.may_be_long = False
        self._has_scan = False
        self._unpinned: list[Value] = []

    def after_call(self, node: Node) -> None:
        size = sum(value.tensor.nbytes for value in (*node.inputs, *node.outputs) if value.spec)
        self._work += CALL_WORK + WORK_PER_BYTE * size
        if _may_reach(self._work, POLL_WORK):
            self._poll(self._work)

    def begin_run(self, run: list[Statement]) -> None:
        self._run_work, self._has_scan = sum(statement.work for statement in run), _has_scan(run)
        self.may_be_long = self._has_scan or _may_reach(self._run_work, UNLOCK_WORK)

    def pin_if_long(self, inputs: list[Value]) -> None:
        """This comes before the run's `inputs` are bound."""
        self._unpinned = inputs
        if _may_reach(self._run_work, UNLOCK_WORK) and inputs:
            with self._if_long():
                self._pin()
            # A scan may yet prove long. Any other run that did not come here does not poll.
            if not (self._has_scan and type(self._run_work) is Size):
                self._unpinned = []

    def unlock_if_long(self) -> None:
        if _may_reach(self._run_work, UNLOCK_WORK):
            with self._if_long():
                self._assembler.emit("unlock")

    def end_run(self) -> None:
        if self.may_be_long:
            self._assembler.emit("lock")
        self.may_be_long, self._has_scan, self._unpinned = False, False, []

    def before(self, statement: Statement) -> None:
        if self.may_be_long and _may_reach(self._work, POLL_WORK):
            self._poll(self._work)
        self._work += statement.work + LAUNCH_WORK

    def repeat(self, loop: Loop, counter: int, body: Callable[[], None]) -> None:
        """Run `body` until the counter is zero, and poll whenever the counter's low bits are zero."""
        assembler, work_after = self._assembler, self._work
        start, self._work = assembler.position, 0
        body()
        trip_work = LAUNCH_WORK + sum(s.work + LAUNCH_WORK for s in loop.body)
        if self.may_be_long and type(trip_work) is not Size:
            low_bits = (1 << max((POLL_WORK // trip_work).bit_length() - 1, 0)) - 1
            repeat = assembler.emit("repeat", counter, low_bits, start, LATER)
            self._poll(POLL_WORK)
            assembler.emit("jump", start)
        else:
            if self.may_be_long:
                self._poll(self._work)
            repeat = assembler.emit("repeat", counter, -1, start, LATER)
        assembler.point_here(repeat, "if_zero")
        self._work = work_after

    @contextlib.contextmanager
    def _if_long(self) -> Iterator[None]:
        assembler = self._assembler
        if type(self._run_work) is Size:
            skip = assembler.emit("if_less", assembler.sizing.word(self._run_work), UNLOCK_WORK, LATER)
            yield
            assembler.point_here(skip, "to")
        else:
            yield

    def _pin(self) -> None:
        """Other Python code may replace a weight's storage, which must outlive the kernels."""
        for value in self._unpinned:
            storage_of = self._assembler.address(torch_private.TensorBase.untyped_storage)
            self._assembler.produce("pin", storage_of, self._assembler.operand(value))

    def _poll(self, work: int) -> None:
        """If a poll is due, the run of kernels has proved long, so it goes on without the GIL."""
        assembler, main_thread = self._assembler, threading.main_thread().ident or 0
        only_unlocked = self.may_be_long and not self._has_scan
        word = assembler.sizing.word(work) if type(work) is Size else min(work, POLL_WORK)
        skip = assembler.emit("unless_due", word, only_unlocked, main_thread, LATER)
        assembler.emit("lock")
        self._pin()
        assembler.emit("signals")
        if self.may_be_long:
            assembler.emit("unlock")
        assembler.point_here(skip, "to")
        self._work = 0
