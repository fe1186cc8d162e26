"""Instructions that read, compute and check the sizes of a general entry, and get its scratch memory.

A result that does not fit in 64 bits, or a division by zero, is a failed check.
"""

from __future__ import annotations

from ....host.cpython import TYPE
from ..codegen.text import Index
from .core import Emitter
from .fields import (
    ADDRESS,
    INTEGER,
    NUMBER,
    OBJECT,
    POSITION,
    REGISTER,
    RELATION,
    SLOT,
    Array,
    instruction,
)
from .kernels import dimensions


@instruction(first=SLOT, tensor=OBJECT, tensor_type=ADDRESS, rank=NUMBER)
def measure(m: Emitter) -> None:
    """Checks a tensor's rank, and fills the slots from `first` on with each size and its stride."""
    tensor, rank, wanted = m.obj("tensor"), m.word("rank"), m.pointer("tensor_type")
    kind = m.load("ptr", tensor, TYPE)
    with m.when(m.test("ne", kind, wanted, "ptr"), rarely=True):
        m.check(m.test("ne", m.c("PyType_IsSubtype", kind, wanted), 0, "i32"))
    impl, first = m.load("ptr", tensor, m.layout.impl), m.slot("first")
    m.check(m.test("eq", m.load("i64", impl, m.layout.rank), rank))
    sizes, strides = dimensions(m, impl, rank)

    def copy(dim: Index) -> None:
        for offset, source in ((0, sizes), (8, strides)):
            m.store("i64", m.load("i64", m.at(source, dim, "i64")), m.at(first, dim, "[2 x i64]"), offset)

    m.each(rank, copy)


@instruction(slot=SLOT, number=OBJECT, int_type=ADDRESS)
def unbox(m: Emitter) -> None:
    """Puts the value of a Python int in the slot."""
    number, overflow = m.obj("number"), m.stack("i32")
    m.check(m.same(m.load("ptr", number, TYPE), m.pointer("int_type")))
    m.store("i64", m.c("PyLong_AsLongLongAndOverflow", number, overflow), m.slot("slot"))
    m.check(m.test("eq", m.load("i32", overflow), 0, "i32"))


@instruction(into=REGISTER, value=INTEGER)
def box(m: Emitter) -> None:
    """Makes a Python int."""
    m.put(m.returned(m.c("PyLong_FromLongLong", m.number("value")), "false"))


@instruction(slot=SLOT, address=SLOT)
def load(m: Emitter) -> None:
    """Reads an int64, such as a count that a kernel has computed."""
    m.store("i64", m.load("i64", m.load("ptr", m.slot("address"))), m.slot("slot"))


def _checked(m: Emitter, op: str, left: str, right: str) -> str:
    kind = "{i64, i1}"
    pair = m.call(kind, f"llvm.s{op}.with.overflow.i64", ("i64", left), ("i64", right))
    m.check(m.test("eq", m.pure(f"extractvalue {kind} {pair}, 1"), "false", "i1"))
    return m.pure(f"extractvalue {kind} {pair}, 0")


@instruction(slot=SLOT, start=INTEGER, factor=NUMBER, left=INTEGER, right=INTEGER)
def add_product(m: Emitter) -> None:
    """slot = start + factor * left * right"""
    product = _checked(m, "mul", m.word("factor"), _checked(m, "mul", m.number("left"), m.number("right")))
    m.store("i64", _checked(m, "add", m.number("start"), product), m.slot("slot"))


@instruction(slot=SLOT, left=INTEGER, right=INTEGER)
def divide(m: Emitter) -> None:
    """slot = left // right, rounded down as in Python"""
    left, right = m.number("left"), m.number("right")
    m.check(m.test("ne", right, 0))
    m.check(m.test("ne", left, -(1 << 63)))  # dividing that by -1 would trap
    quotient, remainder = (m.do(f"{op} i64 {left}, {right}") for op in ("sdiv", "srem"))
    signs_differ = m.test("slt", m.pure(f"xor i64 {remainder}, {right}"), 0)
    was_rounded_up = m.pure(f"and i1 {signs_differ}, {m.test('ne', remainder, 0)}")
    m.store("i64", m.linear([(m.select(was_rounded_up, 1, 0), -1)], quotient), m.slot("slot"))


@instruction(slot=SLOT, left=INTEGER, right=INTEGER)
def largest(m: Emitter) -> None:
    left, right = m.number("left"), m.number("right")
    m.store("i64", m.select(m.test("sgt", left, right), left, right), m.slot("slot"))


@instruction(comparisons=Array(left=INTEGER, relation=RELATION, right=INTEGER))
def holds(m: Emitter) -> None:
    def compare(index: Index) -> None:
        left, right = m.number("left", index), m.number("right", index)
        order = m.select(m.test("slt", left, right), 1, m.select(m.test("eq", left, right), 2, 4))
        m.check(m.test("ne", m.pure(f"and i64 {order}, {m.word('relation', index)}"), 0))

    m.each(m.length("comparisons"), compare)


@instruction(left=INTEGER, right=INTEGER, to=POSITION)
def if_less(m: Emitter) -> None:
    m.branch(m.test("slt", m.number("left"), m.number("right")), "to")


@instruction(slot=SLOT, bytes=INTEGER, unused=SLOT, unused_bytes=INTEGER)
def reserve(m: Emitter) -> None:
    """Puts in the slot the address of scratch memory that lasts until the call ends: `unused`, or more."""
    nbytes, unused = m.number("bytes"), m.load("ptr", m.slot("unused"))
    is_small = m.test("slt", m.number("unused_bytes"), nbytes)
    m.store("ptr", m.either("ptr", unused, is_small, lambda: m.more_memory(nbytes)), m.slot("slot"))
