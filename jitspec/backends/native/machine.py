"""A small register machine, in native code, that runs an entry from its guards to its result.

An entry is a table of instructions for it, so that guards and unrolled loops take no compile time.
It is called as a builtin, `run(args, kwargs)`.

An instruction is an opcode and the words that its method here describes. An *object* word is an address,
or `2 * register + 1`. Each register is written once and owns its reference until the call ends. *Slots*
hold the addresses and counts that kernels use. A failed check jumps to where `on_failure` last pointed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm

from ... import _cpython, _torch
from ..._cpython import DICT_VERSION, ITEMS, SIZE, TYPE
from .codegen import library
from .codegen.target import host
from .codegen.text import Code, Function, Index
from .codegen.vectors import FAILED, OPERANDS, SLOTS, TURN

# The words that begin a program. The offsets are into the call's private memory, which starts with the registers.
HEADER = ("registers", "size", "slots_offset", "arguments_offset", "scratch_offset", "exception")
MAX_SPARE = 64 << 20  # bytes of private memory kept for the next call
ANY = -1
SCRATCH, ONE = 0, 1  # the slots that hold the address of the scratch memory, and the number one
OPCODES: dict[str, int] = {}
_HANDLERS: list[Callable[[_Emitter], Index | None]] = []


def _instruction(method: Callable[[_Emitter], Index | None]) -> Callable[[_Emitter], Index | None]:
    """The method emits the instruction's code, and returns how many words follow the opcode."""
    OPCODES[method.__name__.rstrip("_")] = len(_HANDLERS)
    _HANDLERS.append(method)
    return method


class Machine(NamedTuple):
    layout: _torch.Layout

    def emit(self) -> Code:
        return _Emitter(self.layout).run()


@functools.cache
def entry_point() -> tuple[int, library.Library]:
    layout = _torch.layout()
    llvm.add_symbol("jitspec_requires_grad", layout.requires_grad)
    llvm.add_symbol("jitspec_parallel_for", layout.parallel_for)
    machine = Machine(layout)
    for line in machine.emit().declarations:
        name = line.partition("@")[2].partition("(")[0]
        if name.startswith(("Py", "_Py")):
            llvm.add_symbol(name, _cpython.symbol(name))
    found = library.load([machine], host())[machine]
    return found.addresses[machine], found


class _Emitter(Function):
    def __init__(self, layout: _torch.Layout) -> None:
        super().__init__("ptr", "ptr %owner, ptr %arguments, i64 %count")
        self.layout = layout
        self._jumps: list[str] = []
        self.pc = "%pc"

    def run(self) -> Code:
        self.program = self.call("ptr", "PyByteArray_AsString", ("ptr", self.load("ptr", "%owner", ITEMS)))
        self.header = {name: self.load("i64", self.program, 8 * i) for i, name in enumerate(HEADER)}
        self.result, self.handler, self.thread = (self.stack("ptr") for _ in range(3))
        self.context = self.stack("[4 x i64]")
        self._enter()
        self._jump(self.at(self.program, 8 * len(HEADER)))
        labels = [self.label() for _ in _HANDLERS]
        for label, handler in zip(labels, _HANDLERS, strict=True):
            self.start(label)
            with self.scope():
                if (length := handler(self)) is not None:
                    self._jump(self.at(self.pc, self.linear([(length, 8)], 8)))
        self.start("failed")
        self._jump(self.load("ptr", self.handler))
        self._leave()
        self.start("dispatch")
        self.add(f"%pc = phi ptr {', '.join(self._jumps)}")
        cases = " ".join(f"i64 {opcode}, label %{label}" for opcode, label in enumerate(labels))
        self.add(f"switch i64 {self.load('i64', self.pc)}, label %nowhere [{cases}]")
        self.start("nowhere")
        self.add("unreachable")
        return self.finish()

    def _enter(self) -> None:
        """Take private memory. The lock on the interpreter protects the one spare block."""
        self.declare("@spare = internal global ptr null")
        self.declare("@spare_size = internal global i64 0")
        self.memory_size, spare = self.stack("i64"), self.load("ptr", "@spare")
        self.store("i64", self.load("i64", "@spare_size"), self.memory_size)

        def allocate() -> str:
            self.call("void", "free", ("ptr", spare))
            self.store("i64", self.header["size"], self.memory_size)
            return self.call("ptr", "aligned_alloc", ("i64", "64"), ("i64", self.header["size"]))

        is_small = self.test("ult", self.load("i64", "@spare_size"), self.header["size"])
        self.registers = self.either("ptr", spare, is_small, allocate)
        self.store("ptr", "null", "@spare")
        self.store("i64", 0, "@spare_size")
        self.check(self.test("ne", self.registers, "null", "ptr"), "no_memory")
        cleared = ("i64", str(self.linear([(self.header["registers"], 8)])))
        self.call("ptr", "memset", ("ptr", self.registers), ("i32", "0"), cleared)
        self.slots, self.arguments = (
            self.at(self.registers, self.header[f"{n}_offset"]) for n in ("slots", "arguments")
        )
        self.store("ptr", self.at(self.registers, self.header["scratch_offset"]), self.slots)
        self.store("i64", 1, self.slots, 8 * ONE)
        for register in (0, 1):
            self.store(
                "ptr", self.keep(self.load("ptr", "%arguments", 8 * register)), self.registers, 8 * register
            )
        for place, value in (
            (self.result, "null"),
            (self.thread, "null"),
            (self.at(self.context, SLOTS), self.slots),
        ):
            self.store("ptr", value, place)
        for offset in (FAILED, TURN):
            self.store("i64", 0, self.context, offset)

    def _leave(self) -> None:
        self.start("no_memory")
        self.add(f"ret ptr {self.call('ptr', 'PyErr_NoMemory')}")
        self.start("leave")
        with self.scope():
            self.loop(
                0,
                self.header["registers"],
                lambda i, _: self.release(self.load("ptr", self.at(self.registers, i, "ptr"))),
            )
            size, spare = self.load("i64", self.memory_size), self.load("ptr", "@spare")
            is_taken = self.pure(
                f"or i1 {self.test('ne', spare, 'null', 'ptr')}, {self.test('ugt', size, MAX_SPARE)}"
            )
            with self.when(is_taken, rarely=True):
                self.call("void", "free", ("ptr", self.registers))
            with self.when(self.pure(f"xor i1 {is_taken}, true")):
                self.store("ptr", self.registers, "@spare")
                self.store("i64", size, "@spare_size")
            self.add(f"ret ptr {self.load('ptr', self.result)}")

    # Pieces of instructions

    def _jump(self, address: str) -> None:
        self._jumps.append(f"[{address}, %{self.block}]")
        self.add("br label %dispatch")

    def _branch(self, condition: str, number: int) -> None:
        """Go to the position in word `number`, which is the instruction's last, or else carry on."""
        target = self.at(self.program, self.word(number), "i64")
        self._jump(self.pure(f"select i1 {condition}, ptr {target}, ptr {self.place(number + 1)}"))

    def test(self, how: str, a: Index, b: Index, kind: str = "i64") -> str:
        return self.pure(f"icmp {how} {kind} {a}, {b}")

    def same(self, a: str, b: str) -> str:
        return self.test("eq", a, b, "ptr")

    def check(self, condition: str, otherwise: str = "failed") -> None:
        passed = self.label()
        self.add(
            f'br i1 {condition}, label %{passed}, label %{otherwise}, !prof !{{!"branch_weights", i32 1000, i32 1}}'
        )
        self.start(passed)

    def place(self, number: Index) -> str:
        return self.at(self.pc, self.linear([(number, 8)], 8))

    def word(self, number: Index, kind: str = "i64") -> str:
        return self.load(kind, self.place(number))

    def obj(self, number: Index) -> str:
        word = self.word(number)
        register = self.at(self.registers, self.pure(f"lshr i64 {word}, 1"), "ptr")
        return self.load(
            "ptr",
            self.pure(
                f"select i1 {self.pure(f'trunc i64 {word} to i1')}, ptr {register}, ptr {self.place(number)}"
            ),
        )

    def slot(self, number: Index) -> str:
        return self.at(self.slots, self.word(number), "ptr")

    def put(self, obj: str) -> None:
        """Hand a reference to the register named by word 0."""
        self.store("ptr", obj, self.at(self.registers, self.word(0), "ptr"))

    def _add_reference(self, obj: str, change: int) -> str:
        count = self.load("i64", obj)
        if _cpython.IMMORTALS:
            is_immortal = self.test("slt", self.pure(f"trunc i64 {count} to i32"), 0, "i32")
            change = self.pure(f"select i1 {is_immortal}, i64 0, i64 {change}")  # type: ignore[assignment]
        count = self.pure(f"add i64 {count}, {change}")
        self.store("i64", count, obj)
        return count

    def keep(self, obj: str) -> str:
        self._add_reference(obj, 1)
        return obj

    def release(self, obj: str) -> None:
        with (
            self.when(self.test("ne", obj, "null", "ptr")),
            self.when(self.test("eq", self._add_reference(obj, -1), 0), rarely=True),
        ):
            self.call("void", "_Py_Dealloc", ("ptr", obj))

    def or_else(self, obj: str, default: str) -> str:
        return self.pure(f"select i1 {self.same(obj, 'null')}, ptr {default}, ptr {obj}")

    def returned(self, obj: str, may_fail: str = "true") -> str:
        """After a call into Python: an ordinary exception may count as a failed check."""
        with self.when(self.same(obj, "null"), rarely=True):
            exception = self.pure(f"inttoptr i64 {self.header['exception']} to ptr")
            self.check(may_fail, "leave")
            self.check(
                self.test("ne", self.call("i32", "PyErr_ExceptionMatches", ("ptr", exception)), 0, "i32"),
                "leave",
            )
            self.call("void", "PyErr_Clear")
            self.check("false")
        return obj

    def ask(self, predicate: str, obj: str | None = None) -> None:
        """Check what a Python function returns."""
        name, args = ("PyObject_CallOneArg", [("ptr", obj)]) if obj else ("PyObject_CallNoArgs", [])
        answer = self.returned(self.call("ptr", name, ("ptr", predicate), *args))
        is_true = self.call("i32", "PyObject_IsTrue", ("ptr", answer))
        self.release(answer)
        self.check(self.test("eq", is_true, 1, "i32"))

    def _lookup(self, first: int) -> str:
        """Words from `first`: dict, key, what absence yields, and two that remember the last lookup."""
        mapping = self.obj(first)

        def search() -> str:
            found = self.call("ptr", "PyDict_GetItem", ("ptr", mapping), ("ptr", self.word(first + 1, "ptr")))
            found = self.or_else(found, self.word(first + 2, "ptr"))
            if DICT_VERSION is not None:
                self.store("i64", self.load("i64", mapping, DICT_VERSION), self.place(first + 3))
                self.store("ptr", found, self.place(first + 4))
            return found

        if DICT_VERSION is None:
            return search()
        # No two dicts, and no two states of one dict, share a version.
        is_new = self.test("ne", self.load("i64", mapping, DICT_VERSION), self.word(first + 3))
        return self.either("ptr", self.word(first + 4, "ptr"), is_new, search)

    def _tensor(self, first: int, length: str | None = None) -> tuple[str, Index]:
        """Words from `first`: tensor, two types that it may have, dtype, rank, (size, stride) pairs.

        `ANY` stands for any stride, or as a size for `length`. Returns the impl, and the next word.
        """
        layout, tensor = self.layout, self.obj(first)
        types = [self.same(self.load("ptr", tensor, TYPE), self.word(first + i, "ptr")) for i in (1, 2)]
        self.check(self.pure(f"or i1 {types[0]}, {types[1]}"))
        first += 1
        impl, rank = self.load("ptr", tensor, layout.impl), self.word(first + 3)
        keys = self.pure(f"and i64 {self.load('i64', impl, layout.keys)}, {layout.key_mask}")
        self.check(self.test("eq", keys, layout.cpu_keys))
        self.check(self.test("eq", self.load("i16", impl, layout.dtype), self.word(first + 2, "i16"), "i16"))
        self.check(self.test("eq", self.load("i64", impl, layout.rank), rank))
        with self.when(self.test("ne", rank, 0)):
            inline, is_long = self.at(impl, layout.rank + 8), self.test("ugt", rank, _torch.INLINE_RANK)
            sizes = self.either("ptr", inline, is_long, lambda: self.load("ptr", inline))
            strides = self.at(
                sizes, self.pure(f"select i1 {is_long}, i64 {rank}, i64 {_torch.INLINE_RANK}"), "i64"
            )

            def compare(dim: Index, _: list[str]) -> None:
                for part, actual in enumerate((sizes, strides)):
                    expected = self.word(self.linear([(dim, 2)], first + 4 + part))
                    found = self.load("i64", self.at(actual, dim, "i64"))
                    if length is not None:
                        free = found if part else length
                        expected = self.pure(
                            f"select i1 {self.test('eq', expected, ANY)}, i64 {free}, i64 {expected}"
                        )
                    self.check(self.test("eq", found, expected))

            self.loop(0, rank, compare)
        return impl, self.linear([(rank, 2)], first + 4)

    # Fetching

    @_instruction
    def key(self) -> int:
        """register, lookup"""
        self.put(self.keep(self._lookup(1)))
        return 6

    @_instruction
    def attributes(self) -> int:
        """register, object: its `__dict__`"""
        self.put(
            self.returned(self.call("ptr", "PyObject_GenericGetDict", ("ptr", self.obj(1)), ("ptr", "null")))
        )
        return 2

    @_instruction
    def field(self) -> int:
        """register, object, byte offset, what a null pointer yields"""
        self.put(self.keep(self.or_else(self.load("ptr", self.obj(1), self.word(2)), self.word(3, "ptr"))))
        return 4

    @_instruction
    def item(self) -> int:
        """register, tuple or list, index, whether it is a list"""
        sequence, index = self.obj(1), self.word(2)
        self.check(self.test("slt", index, self.load("i64", sequence, SIZE)))
        items = self.at(sequence, ITEMS)
        items = self.pure(
            f"select i1 {self.test('ne', self.word(3), 0)}, ptr {self.load('ptr', items)}, ptr {items}"
        )
        self.put(self.keep(self.load("ptr", self.at(items, index, "ptr"))))
        return 4

    # Guards

    @_instruction
    def key_is(self) -> int:
        """expected, lookup"""
        self.check(self.same(self._lookup(1), self.word(0, "ptr")))
        return 6

    @_instruction
    def key_is_empty(self) -> int:
        """type of the builtin container that is expected, lookup"""
        found = self._lookup(1)
        self.check(self.same(self.load("ptr", found, TYPE), self.word(0, "ptr")))
        self.check(self.test("eq", self.load("i64", found, SIZE), 0))
        return 6

    @_instruction
    def is_(self) -> int:
        """object, object"""
        self.check(self.same(self.obj(0), self.obj(1)))
        return 2

    @_instruction
    def field_is(self) -> int:
        """object, byte offset, the word that is expected there"""
        self.check(self.test("eq", self.load("i64", self.obj(0), self.word(1)), self.word(2)))
        return 3

    @_instruction
    def equals(self) -> int:
        """object, expected int or str"""
        obj, expected = self.obj(0), self.word(1, "ptr")
        with self.when(self.test("ne", obj, expected, "ptr")):
            self.check(self.same(self.load("ptr", obj, TYPE), self.load("ptr", expected, TYPE)))
            equal = self.call(
                "i32", "PyObject_RichCompareBool", ("ptr", obj), ("ptr", expected), ("i32", "2")
            )
            self.check(self.test("eq", equal, 1, "i32"))
        return 2

    @_instruction
    def accepts(self) -> int:
        """object, one that is known to pass, predicate"""
        obj = self.obj(0)
        with self.when(self.test("ne", obj, self.word(1, "ptr"), "ptr"), rarely=True):
            self.ask(self.word(2, "ptr"), obj)
        return 3

    @_instruction
    def keys(self) -> Index:
        """dict, predicate for keys that are other objects, count, the keys"""
        mapping, count = self.obj(0), self.word(2)
        self.check(self.test("eq", self.load("i64", mapping, SIZE), count))
        position, key = self.stack("i64"), self.stack("ptr")
        self.store("i64", 0, position)

        def compare(index: Index, carried: list[str]) -> list[str]:
            self.call(
                "i32", "PyDict_Next", ("ptr", mapping), ("ptr", position), ("ptr", key), ("ptr", "null")
            )
            differs = self.test(
                "ne", self.load("ptr", key), self.word(self.linear([(index, 1)], 3), "ptr"), "ptr"
            )
            return [self.pure(f"or i1 {carried[0]}, {differs}")]

        with self.when(self.loop(0, count, compare, [("i1", "false")])[0], rarely=True):
            self.ask(self.word(1, "ptr"), mapping)
        return self.linear([(count, 1)], 3)

    @_instruction
    def class_(self) -> int:
        """address of its version, address of the version last checked, predicate"""
        version = self.pure(f"zext i32 {self.load('i32', self.word(0, 'ptr'))} to i64")
        with self.when(self.test("ne", version, self.load("i64", self.word(1, "ptr"))), rarely=True):
            self.ask(self.word(2, "ptr"))
        return 3

    @_instruction
    def tensor(self) -> Index:
        """requires_grad or -1, tensor description"""
        (impl, end), expected = self._tensor(1), self.word(0)
        with self.when(self.test("sge", expected, 0)):
            has_meta = self.test("ne", self.load("ptr", impl, self.layout.autograd), "null", "ptr")
            actual = self.either(
                "i8", "0", has_meta, lambda: self.call("i8", "jitspec_requires_grad", ("ptr", impl))
            )
            self.check(self.test("eq", self.pure(f"and i8 {actual}, 1"), self.word(0, "i8"), "i8"))
        return end

    @_instruction
    def distinct(self) -> Index:
        """count, table size less one, a stamp for this call, the objects, a hash table of (stamp, object)"""
        count, mask = self.word(0), self.word(1)
        stamp = self.pure(f"add i64 {self.word(2)}, 1")
        self.store("i64", stamp, self.place(2))
        table = self.place(self.linear([(count, 1)], 3))

        def insert(index: Index, _: list[str]) -> None:
            obj = self.pure(f"ptrtoint ptr {self.obj(self.linear([(index, 1)], 3))} to i64")
            start = self.pure(f"lshr i64 {self.pure(f'mul i64 {obj}, -7046029254386353131')}, 40")
            before, probe, taken, free = self.block, self.label(), self.label(), self.label()
            self.add(f"br label %{probe}")
            self.start(probe)
            self.add(f"%probe = phi i64 [{start}, %{before}], [%next_probe, %{taken}]")
            entry = self.at(table, self.pure(f"and i64 %probe, {mask}"), "[2 x i64]")
            self.add(
                f"br i1 {self.test('eq', self.load('i64', entry), stamp)}, label %{taken}, label %{free}"
            )
            self.start(taken)
            self.add("%next_probe = add i64 %probe, 1")
            with self.scope():
                self.add(
                    f"br i1 {self.test('eq', self.load('i64', entry, 8), obj)}, label %failed, label %{probe}"
                )
            self.start(free)
            self.store("i64", stamp, entry)
            self.store("i64", obj, entry, 8)

        self.loop(0, count, insert)
        return self.linear([(count, 1), (mask, 2)], 5)

    # Python

    @_instruction
    def call_(self) -> Index:
        """register, function, whether an exception is a failed check, keyword names, positional count, count, objects"""
        count = self.word(5)
        with self.when(self.test("ne", count, 0)):
            self.loop(
                0,
                count,
                lambda i, _: self.store(
                    "ptr", self.obj(self.linear([(i, 1)], 6)), self.at(self.arguments, i, "ptr")
                ),
            )
        args = (
            ("ptr", self.word(1, "ptr")),
            ("ptr", self.arguments),
            ("i64", self.word(4)),
            ("ptr", self.word(3, "ptr")),
        )
        self.put(
            self.returned(self.call("ptr", "PyObject_Vectorcall", *args), self.test("ne", self.word(2), 0))
        )
        return self.linear([(count, 1)], 6)

    @_instruction
    def setting(self) -> int:
        """C function without arguments, its module, the object that it must return"""
        answer = self.returned(
            self.do(f"call ptr {self.word(0, 'ptr')}(ptr {self.word(1, 'ptr')}, ptr null)")
        )
        self.release(answer)
        self.check(self.same(answer, self.word(2, "ptr")))
        return 3

    @_instruction
    def pack(self) -> Index:
        """register, count, objects: a tuple"""
        count = self.word(1)
        packed = self.returned(self.call("ptr", "PyTuple_New", ("i64", count)), "false")
        items = self.at(packed, ITEMS)
        self.loop(
            0,
            count,
            lambda i, _: self.store(
                "ptr", self.keep(self.obj(self.linear([(i, 1)], 2))), self.at(items, i, "ptr")
            ),
        )
        self.put(packed)
        return self.linear([(count, 1)], 2)

    @_instruction
    def drop(self) -> int:
        """register"""
        obj = self.load("ptr", self.at(self.registers, self.word(0), "ptr"))
        self.put("null")
        self.release(obj)
        return 1

    @_instruction
    def on_failure(self) -> int:
        """position in the program"""
        self.store("ptr", self.at(self.program, self.word(0), "i64"), self.handler)
        return 1

    @_instruction
    def return_(self) -> None:
        """object"""
        self.store("ptr", self.keep(self.obj(0)), self.result)
        self.add("br label %leave")

    @_instruction
    def unlock(self) -> int:
        """Lets other threads run Python until `lock`."""
        self.store("ptr", self.call("ptr", "PyEval_SaveThread"), self.thread)
        return 0

    @_instruction
    def lock(self) -> int:
        thread = self.load("ptr", self.thread)
        with self.when(self.test("ne", thread, "null", "ptr")):
            self.call("void", "PyEval_RestoreThread", ("ptr", thread))
            self.store("ptr", "null", self.thread)
        return 0

    # Kernels

    @_instruction
    def bind(self) -> Index:
        """slot, slot that holds its number of rows, bytes in a row, item size, is written, description"""
        rows = self.load("i64", self.slot(1))
        layout, (impl, end) = self.layout, self._tensor(5, rows)
        storage = self.load("ptr", impl, layout.storage)
        start = self.pure(f"mul i64 {self.load('i64', impl, layout.offset)}, {self.word(3)}")
        stop = self.pure(f"add i64 {start}, {self.pure(f'mul i64 {rows}, {self.word(2)}')}")
        data, is_shared = self.load("ptr", storage, layout.data), self.load("i8", storage, layout.shared_flag)
        self.check(self.test("ne", data, "null", "ptr"))
        self.check(self.test("sle", stop, self.load("i64", storage, layout.capacity)))
        self.check(self.test("eq", self.pure(f"and i8 {is_shared}, {self.word(4, 'i8')}"), 0, "i8"))
        self.store("ptr", self.at(data, start), self.slot(0))
        return end

    @_instruction
    def bind_float(self) -> int:
        """slot, object, the type float"""
        number = self.obj(1)
        self.check(self.same(self.load("ptr", number, TYPE), self.word(2, "ptr")))
        self.store("ptr", self.at(number, _cpython.FLOAT_VALUE), self.slot(0))
        return 3

    @_instruction
    def apart(self) -> Index:
        """how many are written, count, (slot, bytes) with the written first: those overlap no other"""
        count = self.word(1)

        def span(index: Index) -> tuple[str, str]:
            start = self.load("ptr", self.slot(self.linear([(index, 2)], 2)))
            return start, self.at(start, self.word(self.linear([(index, 2)], 3)))

        def compare(index: Index, _: list[str]) -> None:
            start, end = span(index)

            def with_later(other: Index, _: list[str]) -> None:
                low, high = span(other)
                self.check(
                    self.pure(
                        f"or i1 {self.test('ule', end, low, 'ptr')}, {self.test('ule', high, start, 'ptr')}"
                    )
                )

            self.loop(self.linear([(index, 1)], 1), count, with_later)

        self.loop(0, self.word(0), compare)
        return self.linear([(count, 2)], 2)

    @_instruction
    def set_(self) -> int:
        """slot, word"""
        self.store("i64", self.word(1), self.slot(0))
        return 2

    @_instruction
    def offset(self) -> int:
        """slot, source slot, bytes to add, slot that holds how many times"""
        distance = self.pure(f"mul i64 {self.word(2)}, {self.load('i64', self.slot(3))}")
        self.store("ptr", self.at(self.load("ptr", self.slot(1)), distance), self.slot(0))
        return 4

    @_instruction
    def length(self) -> int:
        """slot, object: a positive int"""
        number = self.call("i64", "PyLong_AsLongLong", ("ptr", self.obj(1)))
        self.check(self.test("sgt", number, 0))
        self.store("i64", number, self.slot(0))
        return 2

    @_instruction
    def count(self) -> None:
        """slot, source slot, divisor, whether to take the remainder, position to go to if that gives zero"""
        total, divisor = self.load("i64", self.slot(1)), self.word(2)
        whole, rest = (self.pure(f"{op} i64 {total}, {divisor}") for op in ("udiv", "urem"))
        count = self.pure(f"select i1 {self.test('ne', self.word(3), 0)}, i64 {rest}, i64 {whole}")
        self.store("i64", count, self.slot(0))
        self._branch(self.test("eq", count, 0), 4)

    @_instruction
    def repeat(self) -> None:
        """slot that counts down, position to go back to until it is zero"""
        left = self.pure(f"sub i64 {self.load('i64', self.slot(0))}, 1")
        self.store("i64", left, self.slot(0))
        self._branch(self.test("sgt", left, 0), 1)

    @_instruction
    def kernel(self) -> Index:
        """address, parallel tasks or 0, how many words follow, operands and parameters"""
        function, tasks = self.word(0, "ptr"), self.word(1)
        self.store("ptr", self.place(3), self.context, OPERANDS)
        with self.when(self.test("eq", tasks, 0)):
            self.add(f"call void {function}(i64 0, i64 0, ptr {self.context})")
        with self.when(self.test("ne", tasks, 0), rarely=True):
            args = ("i64", "0"), ("i64", tasks), ("i64", "1"), ("ptr", function), ("ptr", self.context)
            self.check(self.test("eq", self.call("i32", "jitspec_parallel_for", *args), 0, "i32"))
        self.check(self.test("eq", self.load("i64", self.context, FAILED), 0))
        return self.linear([(self.word(2), 1)], 3)

    @_instruction
    def bump(self) -> int:
        """tensor, how many writes its version counter should show"""
        counter = self.load("ptr", self.load("ptr", self.obj(0), self.layout.impl), self.layout.version)
        with self.when(self.test("ne", counter, "null", "ptr")):  # inference tensors have none
            self.do(
                f"atomicrmw add ptr {self.at(counter, self.layout.version_count)}, i32 {self.word(1, 'i32')} monotonic"
            )
        return 2
