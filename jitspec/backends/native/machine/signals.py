"""Instructions that let signal handlers and other threads run during a long call."""

from __future__ import annotations

import time

from .core import Emitter
from .fields import ADDRESS, FLAG, INTEGER, NUMBER, OBJECT, POSITION, REGISTER, instruction

# Five times CPython's switch interval, which is what getting the GIL back from a busy thread takes.
POLL_NANOSECONDS = 25_000_000
POLL_WORK = 2_000_000  # scalar operations between two looks at the clock: about 25 µs, which dwarfs the look


@instruction(work=INTEGER, only_unlocked=FLAG, main_thread=NUMBER, to=POSITION)
def unless_due(m: Emitter) -> None:
    """Counts the `work` just done, and jumps unless it is time to let signal handlers run."""
    work = m.linear([(m.number("work"), 1)], m.load("i64", m.work))
    m.store("i64", work, m.work)
    is_barred = m.pure(f"and i1 {m.flag('only_unlocked')}, {m.same(m.load('ptr', m.thread), 'null')}")
    with m.when(m.pure(f"or i1 {is_barred}, {m.test('ult', work, POLL_WORK)}")):
        m.go_to(m.word("to"))
        m.start(m.label())  # never reached
    m.store("i64", 0, m.work)
    clock = m.stack("[2 x i64]")
    m.c("clock_gettime", time.CLOCK_MONOTONIC, clock)
    now = m.linear([(m.load("i64", clock), 10**9)], m.load("i64", clock, 8))
    deadline = m.load("i64", m.deadline)
    is_first, is_late = m.test("eq", deadline, 0), m.test("sge", now, deadline)
    m.store("i64", m.select(is_late, m.linear([(now, 1)], POLL_NANOSECONDS), deadline), m.deadline)
    # Handlers run in the main thread. Any other only has to get out of its way.
    is_other = m.test("ne", m.c("PyThread_get_thread_ident"), m.word("main_thread"))
    is_aside = m.pure(f"and i1 {is_other}, {m.is_set(m.load('ptr', m.thread))}")
    is_needless = m.pure(f"or i1 {is_first}, {is_aside}")
    m.branch(m.pure(f"or i1 {is_needless}, {m.test('slt', now, deadline)}"), "to")


@instruction(into=REGISTER, function=ADDRESS, argument=OBJECT)
def pin(m: Emitter) -> None:
    """Unless it is filled already, the register gets the function's result."""
    with m.when(m.same(m.load("ptr", m.register(m.word("into"))), "null")):
        m.put(m.returned(m.c("PyObject_CallOneArg", m.pointer("function"), m.obj("argument")), "false"))


@instruction()
def signals(m: Emitter) -> None:
    """Runs the handlers of any signals that have come."""
    m.check(m.test("eq", m.c("PyErr_CheckSignals"), 0, "i32"), "leave")


@instruction(to=POSITION)
def on_error(m: Emitter) -> None:
    """Says where to go before an exception leaves the call. 0 is nowhere."""
    m.store("i64", m.word("to"), m.clean_up)


@instruction()
def reraise(m: Emitter) -> None:
    m.leave()
