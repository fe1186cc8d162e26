"""Instructions that fetch, check and call Python objects."""

from __future__ import annotations

from ....host.cpython import DICT_VERSION, ITEMS, SIZE, TYPE
from ..codegen.text import Index
from .core import Emitter, instruction
from .kernels import dimensions

_PY_EQ = 2
_GOLDEN_RATIO = -7046029254386353131  # times 2**64, for hashing


def _or_else(m: Emitter, obj: str, default: str) -> str:
    return m.select(m.is_set(obj), obj, default, "ptr")


def _lookup(m: Emitter) -> str:
    """Words 1 to 5: dict, key, what absence yields, and the last lookup's dict version and result."""
    mapping = m.obj(1)

    def search() -> str:
        found = _or_else(m, m.c("PyDict_GetItem", mapping, m.pointer(2)), m.pointer(3))
        if DICT_VERSION is not None:
            m.store("i64", m.load("i64", mapping, DICT_VERSION), m.place(4))
            m.store("ptr", found, m.place(5))
        return found

    if DICT_VERSION is None:
        return search()
    # No two dicts, and no two states of one dict, share a version.
    return m.either(
        "ptr", m.pointer(5), m.test("ne", m.load("i64", mapping, DICT_VERSION), m.word(4)), search
    )


def _ask(m: Emitter, predicate: str, *obj: str) -> None:
    """Check what a Python function returns."""
    answer = m.returned(m.c("PyObject_CallOneArg" if obj else "PyObject_CallNoArgs", predicate, *obj))
    is_true = m.c("PyObject_IsTrue", answer)
    m.release(answer)
    m.check(m.test("eq", is_true, 1, "i32"))


def _after(m: Emitter, index: Index, first: int) -> Index:
    return m.linear([(index, 1)], first)


# Fetching


@instruction
def key(m: Emitter) -> int:
    """register, lookup"""
    m.put(m.keep(_lookup(m)))
    return 6


@instruction
def attributes(m: Emitter) -> int:
    """register, object whose `__dict__` it gets"""
    m.put(m.returned(m.c("PyObject_GenericGetDict", m.obj(1), "null")))
    return 2


@instruction
def field(m: Emitter) -> int:
    """register, object, byte offset, what a null pointer yields"""
    m.put(m.keep(_or_else(m, m.load("ptr", m.obj(1), m.word(2)), m.pointer(3))))
    return 4


@instruction
def item(m: Emitter) -> int:
    """register, tuple or list, index, whether it is a list"""
    sequence, index = m.obj(1), m.word(2)
    m.check(m.test("slt", index, m.load("i64", sequence, SIZE)))
    items = m.select(m.flag(3), m.load("ptr", sequence, ITEMS), m.at(sequence, ITEMS), "ptr")
    m.put(m.keep(m.load("ptr", m.at(items, index, "ptr"))))
    return 4


# Checking


@instruction
def key_is(m: Emitter) -> int:
    """expected object, lookup"""
    m.check(m.same(_lookup(m), m.pointer(0)))
    return 6


@instruction
def key_is_empty(m: Emitter) -> int:
    """type of the builtin container that is expected, lookup"""
    found = _lookup(m)
    m.check(m.same(m.load("ptr", found, TYPE), m.pointer(0)))
    m.check(m.test("eq", m.load("i64", found, SIZE), 0))
    return 6


@instruction
def is_(m: Emitter) -> int:
    """object, object"""
    m.check(m.same(m.obj(0), m.obj(1)))
    return 2


@instruction
def field_is(m: Emitter) -> int:
    """object, byte offset, the word that is expected there"""
    m.check(m.test("eq", m.load("i64", m.obj(0), m.word(1)), m.word(2)))
    return 3


@instruction
def equals(m: Emitter) -> int:
    """object, expected int or str"""
    obj, expected = m.obj(0), m.pointer(1)
    with m.when(m.test("ne", obj, expected, "ptr")):
        m.check(m.same(m.load("ptr", obj, TYPE), m.load("ptr", expected, TYPE)))
        m.check(m.test("eq", m.c("PyObject_RichCompareBool", obj, expected, _PY_EQ), 1, "i32"))
    return 2


@instruction
def accepts(m: Emitter) -> int:
    """object, one that is known to pass, predicate"""
    obj = m.obj(0)
    with m.when(m.test("ne", obj, m.pointer(1), "ptr"), rarely=True):
        _ask(m, m.pointer(2), obj)
    return 3


@instruction
def keys(m: Emitter) -> Index:
    """dict, predicate for when its keys are other objects, count, the keys"""
    mapping, count = m.obj(0), m.word(2)
    m.check(m.test("eq", m.load("i64", mapping, SIZE), count))
    position, found = m.stack("i64"), m.stack("ptr")
    m.store("i64", 0, position)

    def compare(index: Index, differs: list[str]) -> list[str]:
        m.c("PyDict_Next", mapping, position, found, "null")
        is_other = m.test("ne", m.load("ptr", found), m.pointer(_after(m, index, 3)), "ptr")
        return [m.pure(f"or i1 {differs[0]}, {is_other}")]

    with m.when(m.loop(0, count, compare, [("i1", "false")])[0], rarely=True):
        _ask(m, m.pointer(1), mapping)
    return _after(m, count, 3)


@instruction
def strides(m: Emitter) -> Index:
    """tensor of a known rank, predicate for when it has other strides, rank, the strides"""
    tensor, rank = m.obj(0), m.word(2)
    _, actual = dimensions(m, m.load("ptr", tensor, m.layout.impl), rank)

    def compare(dim: Index, differs: list[str]) -> list[str]:
        is_other = m.test("ne", m.load("i64", m.at(actual, dim, "i64")), m.word(_after(m, dim, 3)))
        return [m.pure(f"or i1 {differs[0]}, {is_other}")]

    with m.when(m.loop(0, rank, compare, [("i1", "false")])[0], rarely=True):
        _ask(m, m.pointer(1), tensor)
    return _after(m, rank, 3)


@instruction
def is_inference(m: Emitter) -> int:
    """tensor, whether it should be an inference tensor"""
    keys = m.load("i64", m.load("ptr", m.obj(0), m.layout.impl), m.layout.keys)
    lacks_autograd = m.test("eq", m.pure(f"and i64 {keys}, {~m.layout.key_mask}"), 0)
    m.check(m.test("eq", lacks_autograd, m.flag(1), "i1"))
    return 2


@instruction
def class_(m: Emitter) -> int:
    """address of its version, address of the version last checked, predicate"""
    version = m.pure(f"zext i32 {m.load('i32', m.pointer(0))} to i64")
    with m.when(m.test("ne", version, m.load("i64", m.pointer(1))), rarely=True):
        _ask(m, m.pointer(2))
    return 3


@instruction
def setting(m: Emitter) -> int:
    """C function without arguments, its module, the object that it must return"""
    answer = m.returned(m.do(f"call ptr {m.pointer(0)}(ptr {m.pointer(1)}, ptr null)"))
    m.release(answer)
    m.check(m.same(answer, m.pointer(2)))
    return 3


@instruction
def dispatch_keys(m: Emitter) -> int:
    """`KeyLayout.locate`, the two words that are expected there"""
    guard = m.stack("[4 x i64]")
    m.add(f"call void {m.pointer(0)}(ptr {guard}, i64 0)")
    stored = m.load("ptr", guard)
    for index in (0, 1):
        m.check(m.test("eq", m.load("i64", stored, 8 * index), m.word(1 + index)))
    return 3


@instruction
def flushes(m: Emitter) -> int:
    """a denormal double, whether the processor should take it for zero"""
    is_zero = m.pure(f"fcmp oeq double {m.word(0, 'double')}, 0.0")
    m.check(m.test("eq", is_zero, m.flag(1), "i1"))
    return 2


@instruction
def distinct(m: Emitter) -> Index:
    """count, table size less one, a stamp for this call, the objects, a hash table of (stamp, object)"""
    count, mask, stamp = m.word(0), m.word(1), m.linear([(m.word(2), 1)], 1)
    m.store("i64", stamp, m.place(2))
    table = m.place(_after(m, count, 3))

    def insert(index: Index) -> None:
        obj = m.pure(f"ptrtoint ptr {m.obj(_after(m, index, 3))} to i64")
        start = m.pure(f"lshr i64 {m.linear([(obj, _GOLDEN_RATIO)])}, 40")
        before, probe, taken, free = m.block, m.label(), m.label(), m.label()
        m.add(f"br label %{probe}")
        m.start(probe)
        m.add(f"%probe = phi i64 [{start}, %{before}], [%next_probe, %{taken}]")
        entry = m.at(table, m.pure(f"and i64 %probe, {mask}"), "[2 x i64]")
        m.add(f"br i1 {m.test('eq', m.load('i64', entry), stamp)}, label %{taken}, label %{free}")
        m.start(taken)
        m.add("%next_probe = add i64 %probe, 1")
        with m.scope():
            m.add(f"br i1 {m.test('eq', m.load('i64', entry, 8), obj)}, label %failed, label %{probe}")
        m.start(free)
        m.store("i64", stamp, entry)
        m.store("i64", obj, entry, 8)

    m.each(count, insert)
    return m.linear([(count, 1), (mask, 2)], 5)


# Calling


@instruction
def call(m: Emitter) -> Index:
    """register, function, whether it may fail, keyword names, positional count, count, objects"""
    count = m.word(5)
    m.each(count, lambda i: m.store("ptr", m.obj(_after(m, i, 6)), m.at(m.arguments, i, "ptr")))
    m.put(
        m.returned(m.c("PyObject_Vectorcall", m.pointer(1), m.arguments, m.word(4), m.pointer(3)), m.flag(2))
    )
    return _after(m, count, 6)


@instruction
def pack(m: Emitter) -> Index:
    """register, count, the objects of a tuple"""
    count = m.word(1)
    packed = m.returned(m.c("PyTuple_New", count), "false")
    items = m.at(packed, ITEMS)
    m.each(count, lambda i: m.store("ptr", m.keep(m.obj(_after(m, i, 2))), m.at(items, i, "ptr")))
    m.put(packed)
    return _after(m, count, 2)


@instruction
def drop(m: Emitter) -> int:
    """register"""
    obj = m.load("ptr", m.register(m.word(0)))
    m.put("null")
    m.release(obj)
    return 1


@instruction
def on_failure(m: Emitter) -> int:
    """position in the program"""
    m.store("ptr", m.at(m.program, m.word(0), "i64"), m.handler)
    return 1


@instruction
def return_(m: Emitter) -> None:
    """object"""
    m.store("ptr", m.keep(m.obj(0)), m.result)
    m.add("br label %leave")
