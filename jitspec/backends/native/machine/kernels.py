"""Instructions that read torch's tensors, and run kernels on them."""

from __future__ import annotations

from ....host import cpython, torch_layout
from ....host.cpython import TYPE
from ..codegen.text import Index
from ..codegen.vectors import FAILED, OPERANDS
from .core import Emitter
from .fields import (
    ADDRESS,
    BITS,
    CACHE,
    FLAG,
    INTEGER,
    NUMBER,
    OBJECT,
    POSITION,
    REGISTER,
    SLOT,
    Array,
    instruction,
)

ANY = -1  # as a size, a stride or `requires_grad`. It would be the word of a slot that holds no size.
BOUND_RANK = 4  # `bind` checks this many sizes and strides at once, if they are constants


def dimensions(m: Emitter, impl: str, rank: str) -> tuple[str, str]:
    """The addresses of a `TensorImpl`'s sizes and strides."""
    inline, is_long = m.at(impl, m.layout.rank + 8), m.test("ugt", rank, torch_layout.INLINE_RANK)
    sizes = m.either("ptr", inline, is_long, lambda: m.load("ptr", inline))
    return sizes, m.at(sizes, m.select(is_long, rank, torch_layout.INLINE_RANK), "i64")


def _plain_impl(m: Emitter, tensor: str, dtype: str, rank: str) -> str:
    """The `TensorImpl`, which is checked to be an ordinary one on the CPU."""
    layout = m.layout
    impl = m.load("ptr", tensor, layout.impl)
    keys = m.pure(f"and i64 {m.load('i64', impl, layout.keys)}, {layout.key_mask}")
    m.check(m.test("eq", keys, layout.cpu_keys))
    m.check(m.test("eq", m.load("i16", impl, layout.dtype), dtype, "i16"))
    m.check(m.test("eq", m.load("i64", impl, layout.rank), rank))
    return impl


def _check_type(m: Emitter, tensor: str) -> None:
    kind = m.load("ptr", tensor, TYPE)
    first, second = (m.same(kind, m.pointer(name)) for name in ("type", "other_type"))
    m.check(m.pure(f"or i1 {first}, {second}"))


@instruction(
    requires_grad=NUMBER,
    tensor=OBJECT,
    type=ADDRESS,
    other_type=ADDRESS,
    dtype=NUMBER,
    dims=Array(size=INTEGER, stride=INTEGER),
)
def tensor(m: Emitter) -> None:
    """Checks a tensor, which may have either type. `requires_grad` may be `ANY`."""
    obj, rank = m.obj("tensor"), m.length("dims")
    _check_type(m, obj)
    impl = _plain_impl(m, obj, m.word("dtype", kind="i16"), rank)
    sizes, strides = dimensions(m, impl, rank)

    def compare(dim: Index) -> None:
        for field, actual in (("size", sizes), ("stride", strides)):
            expected, found = m.word(field, dim), m.load("i64", m.at(actual, dim, "i64"))
            constant = m.select(m.test("eq", expected, ANY), found, expected)
            with m.when(m.test("ne", found, constant), rarely=True):
                m.check(m.test("eq", found, m.number(field, dim)))

    m.each(rank, compare)
    with m.when(m.test("sge", m.word("requires_grad"), 0)):
        has_history = m.is_set(m.load("ptr", impl, m.layout.autograd))
        actual = m.either("i8", "0", has_history, lambda: m.c("jitspec_requires_grad", impl))
        m.check(m.test("eq", m.pure(f"and i8 {actual}, 1"), m.word("requires_grad", kind="i8"), "i8"))


@instruction(
    type=ADDRESS,
    other_type=ADDRESS,
    tensors=Array(
        slot=SLOT,
        tensor=OBJECT,
        bytes=INTEGER,
        item_bytes=NUMBER,
        is_written=FLAG,
        dtype=NUMBER,
        rank=NUMBER,
        **{f"{name}{dim}": NUMBER for name in ("size", "stride") for dim in range(BOUND_RANK)},
    ),
)
def bind(m: Emitter) -> None:
    """Checks tensors, and puts the address of each one's data in its slot.

    A size or a stride may be `ANY`. All must be if the rank is above `BOUND_RANK`.
    """
    layout, vector = m.layout, f"<{BOUND_RANK} x i64>"

    def differences(found_at: str, expected_at: str) -> str:
        found, expected = (m.do(f"load {vector}, ptr {at}, align 8") for at in (found_at, expected_at))
        matters = m.test("sge", expected, "zeroinitializer", vector)  # it is not `ANY`
        return m.pure(f"and <{BOUND_RANK} x i1> {matters}, {m.test('ne', found, expected, vector)}")

    def bind_one(index: Index, carried: list[str]) -> None:
        obj = m.obj("tensor", index)
        _check_type(m, obj)
        impl = _plain_impl(m, obj, m.word("dtype", index, "i16"), m.word("rank", index))
        sizes = m.at(impl, layout.rank + 8)
        of_sizes = differences(sizes, m.place("size0", index))
        of_strides = differences(m.at(sizes, 8 * torch_layout.INLINE_RANK), m.place("stride0", index))
        lanes = m.pure(f"or <{BOUND_RANK} x i1> {of_sizes}, {of_strides}")
        bits = m.pure(f"bitcast <{BOUND_RANK} x i1> {lanes} to i{BOUND_RANK}")
        m.check(m.test("eq", bits, 0, f"i{BOUND_RANK}"))

        storage = m.load("ptr", impl, layout.storage)
        start = m.pure(f"mul i64 {m.load('i64', impl, layout.offset)}, {m.word('item_bytes', index)}")
        stop = m.linear([(m.number("bytes", index), 1)], start)
        data, is_shared = m.load("ptr", storage, layout.data), m.load("i8", storage, layout.shared_flag)
        m.check(m.is_set(data))
        m.check(m.test("sle", stop, m.load("i64", storage, layout.capacity)))
        m.check(m.test("eq", m.pure(f"and i8 {is_shared}, {m.word('is_written', index, 'i8')}"), 0, "i8"))
        m.store("ptr", m.at(data, start), m.slot("slot", index))

    m.loop(0, m.length("tensors"), bind_one)


@instruction(slot=SLOT, number=OBJECT, float_type=ADDRESS)
def bind_float(m: Emitter) -> None:
    number = m.obj("number")
    m.check(m.same(m.load("ptr", number, TYPE), m.pointer("float_type")))
    m.store("ptr", m.at(number, cpython.FLOAT_VALUE), m.slot("slot"))


@instruction(written=NUMBER, spans=Array(slot=SLOT, bytes=INTEGER))
def apart(m: Emitter) -> None:
    """Checks that the first `written` spans overlap no other."""
    count = m.length("spans")

    def span(index: Index) -> tuple[str, str]:
        start = m.load("ptr", m.slot("slot", index))
        return start, m.at(start, m.number("bytes", index))

    def compare(index: Index) -> None:
        start, end = span(index)

        def with_later(other: Index) -> None:
            low, high = span(other)
            m.check(m.pure(f"or i1 {m.test('ule', end, low, 'ptr')}, {m.test('ule', high, start, 'ptr')}"))

        m.each(count, with_later, m.linear([(index, 1)], 1))

    m.each(m.word("written"), compare)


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


_SPANS = Array(address=CACHE, slot=SLOT, bytes=INTEGER, is_written=FLAG)  # `by_address` sorts by the first


@instruction(spans=_SPANS)
def apart_many(m: Emitter) -> None:
    """As `apart`, in one sweep over the sorted spans.

    The spans are sorted in place, under the GIL, and so are mostly in order for the next call.
    """
    count = m.length("spans")

    def locate(index: Index, carried: list[str]) -> list[str]:
        previous, is_unsorted = carried
        start = m.load("i64", m.slot("slot", index))
        m.store("i64", start, m.place("address", index))
        return [start, m.pure(f"or i1 {is_unsorted}, {m.test('ult', start, previous)}")]

    def sweep(index: Index, ends: list[str]) -> list[str]:
        of_any, of_written = ends
        start, is_written = m.word("address", index), m.flag("is_written", index)
        m.check(m.test("uge", start, m.select(is_written, of_any, of_written)))
        end = m.linear([(m.number("bytes", index), 1)], start)
        return [m.select(m.test("ugt", end, of_any), end, of_any), m.select(is_written, end, of_written)]

    _, is_unsorted = m.loop(0, count, locate, [("i64", "0"), ("i1", "false")])
    with m.when(is_unsorted):
        m.declare(_BY_ADDRESS)
        order = m.load("ptr", "@address.by_address")
        m.c("qsort", m.place("address", 0), count, 8 * len(_SPANS.fields), order)
    m.loop(0, count, sweep, [("i64", "0"), ("i64", "0")])


@instruction(
    code=ADDRESS,
    tasks=INTEGER,
    surplus=INTEGER,
    operands=Array(slot=SLOT, byte_offset=NUMBER),
    parameters=Array(bits=BITS),
    sizes=Array(size=SLOT),
)
def kernel(m: Emitter) -> None:
    """Runs a kernel, which reads the arrays itself. Threads share any `tasks` if `surplus >= 0`."""
    function, has_tasks = m.pointer("code"), m.flag("tasks")
    m.store("ptr", m.place("slot", 0), m.context, OPERANDS)
    with m.when(m.test("eq", has_tasks, "false", "i1")):
        m.add(f"call void {function}(i64 0, i64 0, ptr {m.context})")
    with m.when(has_tasks, rarely=True):
        tasks, surplus = m.number("tasks"), m.number("surplus")
        with m.when(m.test("sgt", tasks, 0)):
            with m.when(m.test("slt", surplus, 0)):
                m.add(f"call void {function}(i64 0, i64 {tasks}, ptr {m.context})")
            with m.when(m.test("sge", surplus, 0)):
                m.check(m.test("eq", m.c("jitspec_parallel_for", 0, tasks, 1, function, m.context), 0, "i32"))
    m.check(m.test("eq", m.load("i64", m.context, FAILED), 0))


@instruction(tensor=OBJECT, writes=NUMBER)
def bump(m: Emitter) -> None:
    """Adds to a tensor's version counter."""
    counter = m.load("ptr", m.load("ptr", m.obj("tensor"), m.layout.impl), m.layout.version)
    with m.when(m.is_set(counter)):  # inference tensors have none
        version, writes = m.at(counter, m.layout.version_count), m.word("writes", kind="i32")
        m.do(f"atomicrmw add ptr {version}, i32 {writes} monotonic")


@instruction(into=REGISTER, mapping=ADDRESS, then=ADDRESS, otherwise=ADDRESS)
def if_empty(m: Emitter) -> None:
    is_empty = m.test("eq", m.load("i64", m.pointer("mapping"), cpython.SIZE), 0)
    m.put(m.keep(m.select(is_empty, m.pointer("then"), m.pointer("otherwise"), "ptr")))


@instruction()
def unlock(m: Emitter) -> None:
    """Releases the GIL until `lock`."""
    m.store("ptr", m.c("PyEval_SaveThread"), m.thread)


@instruction()
def lock(m: Emitter) -> None:
    thread = m.load("ptr", m.thread)
    with m.when(m.is_set(thread)):
        m.c("PyEval_RestoreThread", thread)
        m.store("ptr", "null", m.thread)


# Loops


@instruction(slot=SLOT, value=NUMBER)
def set_(m: Emitter) -> None:
    m.store("i64", m.word("value"), m.slot("slot"))


@instruction(slot=SLOT, source=SLOT, bytes=NUMBER, times=SLOT)
def offset(m: Emitter) -> None:
    """slot = source + bytes * times"""
    distance = m.pure(f"mul i64 {m.word('bytes')}, {m.load('i64', m.slot('times'))}")
    m.store("ptr", m.at(m.load("ptr", m.slot("source")), distance), m.slot("slot"))


@instruction(slot=SLOT, total=SLOT, divisor=NUMBER, remainder=FLAG, if_zero=POSITION)
def count(m: Emitter) -> None:
    """Puts a loop's trip count in the slot: the quotient, or the remainder."""
    total, divisor = m.load("i64", m.slot("total")), m.word("divisor")
    whole, rest = (m.pure(f"{op} i64 {total}, {divisor}") for op in ("sdiv", "srem"))
    trips = m.select(m.flag("remainder"), rest, whole)
    m.store("i64", trips, m.slot("slot"))
    m.branch(m.test("sle", trips, 0), "if_zero")


@instruction(counter=SLOT, mask=NUMBER, start=POSITION, if_zero=POSITION)
def repeat(m: Emitter) -> None:
    """Counts down and goes back to `start`, unless the count has none of the mask's bits."""
    left = m.linear([(m.load("i64", m.slot("counter")), 1)], -1)
    m.store("i64", left, m.slot("counter"))
    with m.when(m.test("ne", m.pure(f"and i64 {left}, {m.word('mask')}"), 0)):
        m.go_to(m.word("start"))
        m.start(m.label())  # never reached
    m.branch(m.test("eq", left, 0), "if_zero")


@instruction(to=POSITION)
def jump(m: Emitter) -> None:
    m.go_to(m.word("to"))
