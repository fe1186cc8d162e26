"""Instructions that read torch's tensors, and run kernels on them.

A tensor's *description* is these words: object, two types that it may have, dtype, rank, and a size and
a stride for each dimension.
"""

from __future__ import annotations

from ....host import cpython, torch_layout
from ....host.cpython import TYPE
from ..codegen.text import Index
from ..codegen.vectors import FAILED, OPERANDS
from .core import Emitter, instruction

ANY = -1  # as a stride, any; as a size given to `bind`, the number of rows


def dimensions(m: Emitter, impl: str, rank: str) -> tuple[str, str]:
    """The addresses of a `TensorImpl`'s sizes and strides."""
    inline, is_long = m.at(impl, m.layout.rank + 8), m.test("ugt", rank, torch_layout.INLINE_RANK)
    sizes = m.either("ptr", inline, is_long, lambda: m.load("ptr", inline))
    return sizes, m.at(sizes, m.select(is_long, rank, torch_layout.INLINE_RANK), "i64")


def _described(m: Emitter, first: int, rows: str | None = None) -> tuple[str, Index]:
    """Check the description that starts at word `first`. Returns the `TensorImpl`, and the next word."""
    layout, tensor = m.layout, m.obj(first)
    types = [m.same(m.load("ptr", tensor, TYPE), m.pointer(first + i)) for i in (1, 2)]
    m.check(m.pure(f"or i1 {types[0]}, {types[1]}"))
    impl, rank = m.load("ptr", tensor, layout.impl), m.word(first + 4)
    keys = m.pure(f"and i64 {m.load('i64', impl, layout.keys)}, {layout.key_mask}")
    m.check(m.test("eq", keys, layout.cpu_keys))
    m.check(m.test("eq", m.load("i16", impl, layout.dtype), m.word(first + 3, "i16"), "i16"))
    m.check(m.test("eq", m.load("i64", impl, layout.rank), rank))
    sizes, strides = dimensions(m, impl, rank)

    def compare(dim: Index) -> None:
        for part, actual in enumerate((sizes, strides)):
            expected = m.word(m.linear([(dim, 2)], first + 5 + part))
            found = m.load("i64", m.at(actual, dim, "i64"))
            wildcard = found if part else rows
            if wildcard is not None:
                expected = m.select(m.test("eq", expected, ANY), wildcard, expected)
            m.check(m.test("eq", found, expected))

    m.each(rank, compare)
    return impl, m.linear([(rank, 2)], first + 5)


@instruction
def tensor(m: Emitter) -> Index:
    """requires_grad or -1 for either, description"""
    impl, end = _described(m, 1)
    with m.when(m.test("sge", m.word(0), 0)):
        has_history = m.is_set(m.load("ptr", impl, m.layout.autograd))
        actual = m.either("i8", "0", has_history, lambda: m.c("jitspec_requires_grad", impl))
        m.check(m.test("eq", m.pure(f"and i8 {actual}, 1"), m.word(0, "i8"), "i8"))
    return end


@instruction
def bind(m: Emitter) -> Index:
    """slot, slot that holds its number of rows, bytes in a row, item size, whether written, description"""
    layout, rows = m.layout, m.load("i64", m.slot(1))
    impl, end = _described(m, 5, rows)
    storage = m.load("ptr", impl, layout.storage)
    start = m.pure(f"mul i64 {m.load('i64', impl, layout.offset)}, {m.word(3)}")
    stop = m.linear([(m.pure(f"mul i64 {rows}, {m.word(2)}"), 1)], start)
    data, is_shared = m.load("ptr", storage, layout.data), m.load("i8", storage, layout.shared_flag)
    m.check(m.is_set(data))
    m.check(m.test("sle", stop, m.load("i64", storage, layout.capacity)))
    m.check(m.test("eq", m.pure(f"and i8 {is_shared}, {m.word(4, 'i8')}"), 0, "i8"))
    m.store("ptr", m.at(data, start), m.slot(0))
    return end


@instruction
def bind_float(m: Emitter) -> int:
    """slot, object, the type float"""
    number = m.obj(1)
    m.check(m.same(m.load("ptr", number, TYPE), m.pointer(2)))
    m.store("ptr", m.at(number, cpython.FLOAT_VALUE), m.slot(0))
    return 3


@instruction
def apart(m: Emitter) -> Index:
    """how many are written, count, (slot, bytes) with the written first: those must overlap no other"""
    count = m.word(1)

    def span(index: Index) -> tuple[str, str]:
        start = m.load("ptr", m.slot(m.linear([(index, 2)], 2)))
        return start, m.at(start, m.word(m.linear([(index, 2)], 3)))

    def compare(index: Index) -> None:
        start, end = span(index)

        def with_later(other: Index) -> None:
            low, high = span(other)
            m.check(m.pure(f"or i1 {m.test('ule', end, low, 'ptr')}, {m.test('ule', high, start, 'ptr')}"))

        m.each(count, with_later, m.linear([(index, 1)], 1))

    m.each(m.word(0), compare)
    return m.linear([(count, 2)], 2)


_BY_ADDRESS = """define internal i32 @by_address(ptr %a, ptr %b) nounwind {
  %x = load i64, ptr %a
  %y = load i64, ptr %b
  %above = icmp ugt i64 %x, %y
  %below = icmp ult i64 %x, %y
  %rest = sext i1 %below to i32
  %order = select i1 %above, i32 1, i32 %rest
  ret i32 %order
}
@address.by_address = internal global ptr @by_address"""


@instruction
def apart_many(m: Emitter) -> Index:
    """count, (address, slot, bytes, whether written): as `apart`, in one sweep over the sorted spans

    The spans are sorted in place, under the GIL, and so are mostly in order for the next call.
    """
    count = m.word(0)

    def field(index: Index, number: int) -> Index:
        return m.linear([(index, 4)], 1 + number)

    def locate(index: Index, carried: list[str]) -> list[str]:
        previous, is_unsorted = carried
        start = m.load("i64", m.slot(field(index, 1)))
        m.store("i64", start, m.place(field(index, 0)))
        return [start, m.pure(f"or i1 {is_unsorted}, {m.test('ult', start, previous)}")]

    def sweep(index: Index, ends: list[str]) -> list[str]:
        of_any, of_written = ends
        start, is_written = m.word(field(index, 0)), m.flag(field(index, 3))
        m.check(m.test("uge", start, m.select(is_written, of_any, of_written)))
        end = m.linear([(m.word(field(index, 2)), 1)], start)
        return [m.select(m.test("ugt", end, of_any), end, of_any), m.select(is_written, end, of_written)]

    with m.when(m.loop(0, count, locate, [("i64", "0"), ("i1", "false")])[1]):
        m.declare(_BY_ADDRESS)
        m.c("qsort", m.place(1), count, 32, m.load("ptr", "@address.by_address"))
    m.loop(0, count, sweep, [("i64", "0"), ("i64", "0")])
    return field(count, 0)


@instruction
def kernel(m: Emitter) -> Index:
    """address, parallel tasks or 0, how many words follow, operands and parameters"""
    function, tasks = m.pointer(0), m.word(1)
    m.store("ptr", m.place(3), m.context, OPERANDS)
    with m.when(m.test("eq", tasks, 0)):
        m.add(f"call void {function}(i64 0, i64 0, ptr {m.context})")
    with m.when(m.test("ne", tasks, 0), rarely=True):
        m.check(m.test("eq", m.c("jitspec_parallel_for", 0, tasks, 1, function, m.context), 0, "i32"))
    m.check(m.test("eq", m.load("i64", m.context, FAILED), 0))
    return m.linear([(m.word(2), 1)], 3)


@instruction
def bump(m: Emitter) -> int:
    """tensor, how many writes its version counter should show"""
    counter = m.load("ptr", m.load("ptr", m.obj(0), m.layout.impl), m.layout.version)
    with m.when(m.is_set(counter)):  # inference tensors have none
        m.do(f"atomicrmw add ptr {m.at(counter, m.layout.version_count)}, i32 {m.word(1, 'i32')} monotonic")
    return 2


@instruction
def if_empty(m: Emitter) -> int:
    """register, dict, what the register gets if that is empty, and what otherwise"""
    is_empty = m.test("eq", m.load("i64", m.pointer(1), cpython.SIZE), 0)
    m.put(m.keep(m.select(is_empty, m.pointer(2), m.pointer(3), "ptr")))
    return 4


@instruction
def unlock(m: Emitter) -> int:
    """Lets other threads run Python until `lock`."""
    m.store("ptr", m.c("PyEval_SaveThread"), m.thread)
    return 0


@instruction
def lock(m: Emitter) -> int:
    thread = m.load("ptr", m.thread)
    with m.when(m.is_set(thread)):
        m.c("PyEval_RestoreThread", thread)
        m.store("ptr", "null", m.thread)
    return 0


# Loops


@instruction
def set_(m: Emitter) -> int:
    """slot, word"""
    m.store("i64", m.word(1), m.slot(0))
    return 2


@instruction
def offset(m: Emitter) -> int:
    """slot, source slot, bytes to add, slot that holds how many times"""
    distance = m.pure(f"mul i64 {m.word(2)}, {m.load('i64', m.slot(3))}")
    m.store("ptr", m.at(m.load("ptr", m.slot(1)), distance), m.slot(0))
    return 4


@instruction
def length(m: Emitter) -> int:
    """slot, object that is a positive int"""
    number = m.c("PyLong_AsLongLong", m.obj(1))
    m.check(m.test("sgt", number, 0))
    m.store("i64", number, m.slot(0))
    return 2


@instruction
def count(m: Emitter) -> None:
    """slot, source slot, divisor, whether to take the remainder, position to go to if that gives zero"""
    total, divisor = m.load("i64", m.slot(1)), m.word(2)
    whole, rest = (m.pure(f"{op} i64 {total}, {divisor}") for op in ("udiv", "urem"))
    trips = m.select(m.flag(3), rest, whole)
    m.store("i64", trips, m.slot(0))
    m.branch(m.test("eq", trips, 0), 4)


@instruction
def repeat(m: Emitter) -> None:
    """slot that counts down, mask, position to go back to, position to go to at zero

    Whenever the count has none of the mask's bits, it carries on to the next instruction instead.
    """
    left = m.linear([(m.load("i64", m.slot(0)), 1)], -1)
    m.store("i64", left, m.slot(0))
    with m.when(m.test("ne", m.pure(f"and i64 {left}, {m.word(1)}"), 0)):
        m.go_to(m.word(2))
        m.start(m.label())  # never reached
    m.branch(m.test("eq", left, 0), 3)


@instruction
def jump(m: Emitter) -> None:
    """position"""
    m.go_to(m.word(0))
