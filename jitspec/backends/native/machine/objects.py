"""Instructions that fetch, check and call Python objects."""

from __future__ import annotations

from ....host.cpython import DICT_VERSION, LIST_ITEMS, SIZE, TUPLE_ITEMS, TYPE
from ..codegen.text import Index
from . import dicts
from .core import Emitter
from .fields import ADDRESS, BITS, CACHE, FLAG, NUMBER, OBJECT, POSITION, REGISTER, Array, Word, instruction
from .kernels import dimensions

_PY_EQ = 2
_GOLDEN_RATIO = -7046029254386353131  # times 2**64, for hashing
_LOOKUP: dict[str, Word] = {
    "mapping": OBJECT,
    "key": ADDRESS,
    "hash": CACHE,  # a `dicts.hash_word`, which listings leave out since it differs between processes
    "if_absent": ADDRESS,
    "last_version": CACHE,  # of the dict, at the last search
    "last_found": CACHE,
}


def _or_else(m: Emitter, obj: str, default: str) -> str:
    return m.select(m.is_set(obj), obj, default, "ptr")


def _lookup(m: Emitter) -> str:
    """Search a dict, given the fields of `_LOOKUP`."""
    mapping, version_at = m.obj("mapping"), DICT_VERSION
    if version_at is None:
        return _or_else(m, dicts.search(m, mapping, m.pointer("key"), m.word("hash")), m.pointer("if_absent"))

    def search() -> str:
        found = _or_else(m, m.c("PyDict_GetItem", mapping, m.pointer("key")), m.pointer("if_absent"))
        m.store("i64", m.load("i64", mapping, version_at), m.place("last_version"))
        m.store("ptr", found, m.place("last_found"))
        return found

    # No two dicts, and no two states of one dict, share a version.
    return m.either(
        "ptr",
        m.pointer("last_found"),
        m.test("ne", m.load("i64", mapping, version_at), m.word("last_version")),
        search,
    )


# Fetching


@instruction(into=REGISTER, **_LOOKUP)
def key(m: Emitter) -> None:
    m.put(m.keep(_lookup(m)))


@instruction(into=REGISTER, owner=OBJECT)
def attributes(m: Emitter) -> None:
    """Fetches an object's `__dict__`."""
    m.put(m.returned(m.c("PyObject_GenericGetDict", m.obj("owner"), "null")))


@instruction(into=REGISTER, owner=OBJECT, byte_offset=NUMBER, if_null=ADDRESS)
def field(m: Emitter) -> None:
    m.put(m.keep(_or_else(m, m.load("ptr", m.obj("owner"), m.word("byte_offset")), m.pointer("if_null"))))


@instruction(into=REGISTER, sequence=OBJECT, index=NUMBER, is_list=FLAG)
def item(m: Emitter) -> None:
    """Fetches an item of a tuple or a list."""
    sequence, index = m.obj("sequence"), m.word("index")
    m.check(m.test("slt", index, m.load("i64", sequence, SIZE)))
    of_list, of_tuple = m.load("ptr", sequence, LIST_ITEMS), m.at(sequence, TUPLE_ITEMS)
    items = m.select(m.flag("is_list"), of_list, of_tuple, "ptr")
    m.put(m.keep(m.load("ptr", m.at(items, index, "ptr"))))


# Checking


@instruction(expected=ADDRESS, **_LOOKUP)
def key_is(m: Emitter) -> None:
    m.check(m.same(_lookup(m), m.pointer("expected")))


@instruction(into=REGISTER, type=ADDRESS, **_LOOKUP)
def key_is_empty(m: Emitter) -> None:
    """As `key`, and checks that it is an empty builtin container of this type."""
    found = _lookup(m)
    m.put(m.keep(found))
    m.check(m.same(m.load("ptr", found, TYPE), m.pointer("type")))
    m.check(m.test("eq", m.load("i64", found, SIZE), 0))


@instruction(first=OBJECT, second=OBJECT)
def is_(m: Emitter) -> None:
    m.check(m.same(m.obj("first"), m.obj("second")))


@instruction(owner=OBJECT, byte_offset=NUMBER, expected=NUMBER)
def field_is(m: Emitter) -> None:
    m.check(m.test("eq", m.load("i64", m.obj("owner"), m.word("byte_offset")), m.word("expected")))


@instruction(actual=OBJECT, expected=ADDRESS)
def equals(m: Emitter) -> None:
    """For an int or a str."""
    obj, expected = m.obj("actual"), m.pointer("expected")
    with m.when(m.test("ne", obj, expected, "ptr")):
        m.check(m.same(m.load("ptr", obj, TYPE), m.load("ptr", expected, TYPE)))
        m.check(m.test("eq", m.c("PyObject_RichCompareBool", obj, expected, _PY_EQ), 1, "i32"))


@instruction(actual=OBJECT, known_to_pass=ADDRESS, predicate=ADDRESS)
def accepts(m: Emitter) -> None:
    obj = m.obj("actual")
    with m.when(m.test("ne", obj, m.pointer("known_to_pass"), "ptr"), rarely=True):
        m.ask(m.pointer("predicate"), obj)


@instruction(mapping=OBJECT, predicate=ADDRESS, keys=Array(key=ADDRESS))
def keys(m: Emitter) -> None:
    """Checks a dict's keys by identity. If they are other objects, the predicate decides."""
    mapping, count = m.obj("mapping"), m.length("keys")
    m.check(m.test("eq", m.load("i64", mapping, SIZE), count))
    position, found = m.stack("i64"), m.stack("ptr")
    m.store("i64", 0, position)

    def compare(index: Index, differs: list[str]) -> list[str]:
        m.c("PyDict_Next", mapping, position, found, "null")
        is_other = m.test("ne", m.load("ptr", found), m.pointer("key", index), "ptr")
        return [m.pure(f"or i1 {differs[0]}, {is_other}")]

    with m.when(m.loop(0, count, compare, [("i1", "false")])[0], rarely=True):
        m.ask(m.pointer("predicate"), mapping)


@instruction(tensor=OBJECT, predicate=ADDRESS, strides=Array(stride=NUMBER))
def strides(m: Emitter) -> None:
    """For a tensor of a known rank. If it has other strides, the predicate decides."""
    tensor, rank = m.obj("tensor"), m.length("strides")
    _, actual = dimensions(m, m.load("ptr", tensor, m.layout.impl), rank)

    def compare(dim: Index, differs: list[str]) -> list[str]:
        is_other = m.test("ne", m.load("i64", m.at(actual, dim, "i64")), m.word("stride", dim))
        return [m.pure(f"or i1 {differs[0]}, {is_other}")]

    with m.when(m.loop(0, rank, compare, [("i1", "false")])[0], rarely=True):
        m.ask(m.pointer("predicate"), tensor)


@instruction(tensor=OBJECT, expected=FLAG)
def is_inference(m: Emitter) -> None:
    keys = m.load("i64", m.load("ptr", m.obj("tensor"), m.layout.impl), m.layout.keys)
    lacks_autograd = m.test("eq", m.pure(f"and i64 {keys}, {~m.layout.key_mask}"), 0)
    m.check(m.test("eq", lacks_autograd, m.flag("expected"), "i1"))


@instruction(version=ADDRESS, checked_version=ADDRESS, predicate=ADDRESS)
def class_(m: Emitter) -> None:
    """If a class's version tag is not the one that was last checked, the predicate decides."""
    version = m.pure(f"zext i32 {m.load('i32', m.pointer('version'))} to i64")
    with m.when(m.test("ne", version, m.load("i64", m.pointer("checked_version"))), rarely=True):
        m.ask(m.pointer("predicate"))


@instruction(function=ADDRESS, module=ADDRESS, expected=ADDRESS)
def setting(m: Emitter) -> None:
    """Calls the C function of a builtin that takes no arguments, and checks what it returns."""
    answer = m.returned(m.do(f"call ptr {m.pointer('function')}(ptr {m.pointer('module')}, ptr null)"))
    m.release(answer)
    m.check(m.same(answer, m.pointer("expected")))


@instruction(function=ADDRESS, first=ADDRESS, second=NUMBER, third=NUMBER, mask=NUMBER, expected=NUMBER)
def c_setting(m: Emitter) -> None:
    """Calls a `torch_getters.Getter`, and checks what it returns."""
    arguments = ", ".join(f"i64 {m.word(name)}" for name in ("first", "second", "third"))
    answer = m.do(f"call i64 {m.pointer('function')}({arguments})")
    m.check(m.test("eq", m.pure(f"and i64 {answer}, {m.word('mask')}"), m.word("expected")))


@instruction(locate=ADDRESS, included=NUMBER, excluded=NUMBER)
def dispatch_keys(m: Emitter) -> None:
    """Checks the thread's dispatch keys, which `KeyLayout.locate` finds."""
    guard = m.stack("[4 x i64]")
    m.add(f"call void {m.pointer('locate')}(ptr {guard}, i64 0)")
    stored = m.load("ptr", guard)
    for offset, name in ((0, "included"), (8, "excluded")):
        m.check(m.test("eq", m.load("i64", stored, offset), m.word(name)))


@instruction(denormal=BITS, expected=FLAG)
def flushes(m: Emitter) -> None:
    """Checks whether the processor takes a denormal double for zero."""
    is_zero = m.pure(f"fcmp oeq double {m.word('denormal', kind='double')}, 0.0")
    m.check(m.test("eq", is_zero, m.flag("expected"), "i1"))


@instruction(stamp=CACHE, objects=Array(object=OBJECT), table=Array(entry_stamp=CACHE, entry=CACHE))
def distinct(m: Emitter) -> None:
    """Checks that no two objects are the same, with a hash table whose length is a power of two.

    An entry counts as taken if it bears this call's stamp, so the table is never cleared.
    """
    mask, stamp = m.linear([(m.length("table"), 1)], -1), m.linear([(m.word("stamp"), 1)], 1)
    m.store("i64", stamp, m.place("stamp"))
    table = m.place("entry_stamp", 0)

    def insert(index: Index) -> None:
        obj = m.pure(f"ptrtoint ptr {m.obj('object', index)} to i64")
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

    m.each(m.length("objects"), insert)


# Calling


@instruction(
    into=REGISTER,
    function=ADDRESS,
    may_fail=FLAG,
    keywords=ADDRESS,
    positional=NUMBER,
    arguments=Array(argument=OBJECT),
)
def call(m: Emitter) -> None:
    """A vectorcall. `keywords` names the arguments that follow the `positional` ones."""
    count, arguments = m.length("arguments"), m.at(m.registers, m.header("arguments_offset"))
    m.each(count, lambda i: m.store("ptr", m.obj("argument", i), m.at(arguments, i, "ptr")))
    positional, keywords = m.word("positional"), m.pointer("keywords")
    result = m.c("PyObject_Vectorcall", m.pointer("function"), arguments, positional, keywords)
    m.put(m.returned(result, m.flag("may_fail")))


@instruction(into=REGISTER, getter=ADDRESS, owner=OBJECT, closure=NUMBER)
def c_get(m: Emitter) -> None:
    """Calls the C function that gets an attribute."""
    arguments = f"ptr {m.obj('owner')}, ptr {m.pointer('closure')}"
    m.put(m.returned(m.do(f"call ptr {m.pointer('getter')}({arguments})")))


@instruction(setter=ADDRESS, owner=OBJECT, second=OBJECT, third=OBJECT)
def c_set(m: Emitter) -> None:
    """Calls a C function that sets an attribute or an item, and returns 0 unless it raises."""
    arguments = ", ".join(f"ptr {m.obj(name)}" for name in ("owner", "second", "third"))
    m.check(m.test("eq", m.do(f"call i32 {m.pointer('setter')}({arguments})"), 0, "i32"), "leave")


@instruction(into=REGISTER, items=Array(item=OBJECT))
def pack(m: Emitter) -> None:
    """Makes a tuple."""
    count = m.length("items")
    packed = m.returned(m.c("PyTuple_New", count), "false")
    items = m.at(packed, TUPLE_ITEMS)
    m.each(count, lambda i: m.store("ptr", m.keep(m.obj("item", i)), m.at(items, i, "ptr")))
    m.put(packed)


@instruction(into=REGISTER)
def drop(m: Emitter) -> None:
    """Empties the register."""
    obj = m.load("ptr", m.register(m.word("into")))
    m.put("null")
    m.release(obj)


@instruction(to=POSITION)
def on_failure(m: Emitter) -> None:
    m.store("ptr", m.at(m.program, m.word("to"), "i64"), m.handler)


@instruction(counter=ADDRESS)
def tally(m: Emitter) -> None:
    m.store("i64", m.linear([(m.load("i64", m.pointer("counter")), 1)], 1), m.pointer("counter"))


@instruction(result=OBJECT)
def return_(m: Emitter) -> None:
    m.store("ptr", m.keep(m.obj("result")), m.result)
    m.leave()
