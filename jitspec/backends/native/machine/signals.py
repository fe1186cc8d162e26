"""Instructions that let signal handlers and other threads run during a long call."""

from __future__ import annotations

import time

from .core import Emitter, instruction

POLL_NANOSECONDS = 25_000_000  # getting the GIL back from a busy thread takes 5 ms


@instruction
def unless_due(m: Emitter) -> None:
    """the main thread's identity, position to go to unless it is time to let signal handlers run"""
    clock = m.stack("[2 x i64]")
    m.c("clock_gettime", time.CLOCK_MONOTONIC, clock)
    now = m.linear([(m.load("i64", clock), 10**9)], m.load("i64", clock, 8))
    deadline = m.load("i64", m.deadline)
    is_first, is_late = m.test("eq", deadline, 0), m.test("sge", now, deadline)
    m.store("i64", m.select(is_late, m.linear([(now, 1)], POLL_NANOSECONDS), deadline), m.deadline)
    # Handlers run in the main thread. Any other only has to get out of its way.
    is_other = m.test("ne", m.c("PyThread_get_thread_ident"), m.word(0))
    is_aside = m.pure(f"and i1 {is_other}, {m.is_set(m.load('ptr', m.thread))}")
    is_needless = m.pure(f"or i1 {is_first}, {is_aside}")
    m.branch(m.pure(f"or i1 {is_needless}, {m.test('slt', now, deadline)}"), 1)


@instruction
def pin(m: Emitter) -> int:
    """register, function, object. Unless it is filled already, the register gets the function's result."""
    with m.when(m.same(m.load("ptr", m.register(m.word(0))), "null")):
        m.put(m.returned(m.c("PyObject_CallOneArg", m.pointer(1), m.obj(2)), "false"))
    return 3


@instruction
def signals(m: Emitter) -> int:
    """Runs the handlers of any signals that have come."""
    m.check(m.test("eq", m.c("PyErr_CheckSignals"), 0, "i32"), "leave")
    return 0


@instruction
def on_error(m: Emitter) -> int:
    """position to go to before an exception leaves the call, or 0 for none"""
    m.store("i64", m.word(0), m.clean_up)
    return 1


@instruction
def reraise(m: Emitter) -> None:
    m.add("br label %leave")
